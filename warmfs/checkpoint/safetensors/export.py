"""Writing a step, or a part of it, as a model.

The tensors pass through one buffer, a batch at a time: each is fetched, checked, put together from its chunks
and cast there, and is uploaded while the next is fetched. It takes NumPy alone, whoever saved the step.
"""

import contextlib
import dataclasses
import difflib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint.arrays import Body, Index, Overlap
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import Malformed, brief, parsing
from warmfs.checkpoint.fetch import read_tensors
from warmfs.checkpoint.manifest import BYTE, Dtype
from warmfs.checkpoint.run.folder import Run, Step
from warmfs.checkpoint.safetensors import weights
from warmfs.checkpoint.safetensors.header import FLOAT4, WRITABLE, parse_cast
from warmfs.checkpoint.safetensors.weights import ADAPTER_CONFIG, CONFIG, DOCUMENTS, Weight
from warmfs.checkpoint.safetensors.write import ModelWriter, Written
from warmfs.checkpoint.state.tree import ArrayRef, ChunkedRef, children_of
from warmfs.client import Client, Place
from warmfs.options import MIB
from warmfs.runtime.buffers import allocate

BATCH_BYTES = 128 * MIB

_MODEL = "model"


class Export(NamedTuple):
    """What is to be written, and where."""

    client: Client
    place: Place
    only: Any = None
    dtype: Any = None
    given: Mapping[str, bytes] = {}  # The documents of the user's own config.
    max_shard_size: Any = None
    meter: Callable[[int], Any] = lambda size: contextlib.nullcontext()  # Gives what has an `advance`.

    def run(self, run: Run, number: int | None) -> tuple[int, Written]:
        """Returns the step too."""
        if not isinstance(self.only, str | None):
            raise TypeError(
                f"only takes one key, such as 'model' or 'state_dict.model', not {brief(self.only)}"
            )
        cast, writer = parse_cast(self.dtype), ModelWriter(self.client, self.place, self.max_shard_size)

        def write(step: Step) -> tuple[int, Written]:
            texts = step.manifest.metadata
            own = {name: texts[name].encode() for name in DOCUMENTS if name in texts}
            documents, only = weights.prepared({**own, **self.given}, cast), self.only
            has_config = CONFIG in documents or ADAPTER_CONFIG in documents
            if only is None and has_config and _MODEL in (children_of(step.manifest.state) or ()):
                only = _MODEL
            with parsing(run.client.url(step.folder), f"Step {step.number}"):
                found = [_weight(name, stored, cast) for name, stored in _part_of(step, only).items()]
            found = weights.without_ties(found, documents)
            with self.meter(sum(weight.tensor.size for weight in found)) as progress:
                stream = functools.partial(_stream, _Fetcher(run, step), progress)
                return step.number, writer.write(
                    found, stream, documents if writer.is_folder or self.given else {}
                )

        return run.with_step(number, write)


def _part_of(step: Step, only: str | None) -> dict[str, ArrayRef | ChunkedRef]:
    """The tensors under `only`, by the rest of their names. DCP has joined the keys already."""
    named = [
        each for each in weights.leaves(step.manifest.state) if isinstance(each[1], ArrayRef | ChunkedRef)
    ]
    if not named:
        raise ValueError(f"Step {step.number} has no tensors")
    if only is None:
        return weights.unwrapped([(name or "state", stored) for name, stored in named])
    start = only.strip().replace("/", ".").strip(".") + "."
    part = [
        (name[len(start) :] or name.rpartition(".")[2], stored)
        for name, stored in named
        if f"{name.replace('/', '.')}.".startswith(start)
    ]
    if not part:
        keys = list(dict.fromkeys(".".join(name.split(".")[: start.count(".")]) for name, _ in named))
        near = difflib.get_close_matches(start[:-1], keys) or keys
        raise ValueError(
            f"Step {step.number} has no tensors under {brief(only)}; it has some under {brief(near)}"
        )
    return weights.unwrapped(part)


def _weight(name: str, stored: ArrayRef | ChunkedRef, cast: Dtype | None) -> Weight:
    """Its source is its chunks, by offsets, each of a type that NumPy has."""
    tensor, chunks = weights.tensor_for(name, stored.dtype, stored.shape, cast), {}
    whole = stored.chunks if isinstance(stored, ChunkedRef) else {(0,) * len(stored.shape): stored}
    for offsets, chunk in whole.items():
        if (
            chunk.dtype != stored.dtype
            or chunk.tensor.size != math.prod(chunk.shape) * WRITABLE[stored.dtype].size
        ):
            raise Malformed(f"the bytes of {brief(name)} do not fit its type, {brief(stored.dtype)}")
        chunks[offsets] = (
            dataclasses.replace(chunk, raw_dtype=BYTE.name) if chunk.dtype == FLOAT4.name else chunk
        )
    identity = stored.dtype, tuple((offsets, chunk.tensor.name) for offsets, chunk in chunks.items())
    return Weight(tensor, chunks, identity)


class _Fetcher:
    """Shows `read_tensors` only the shards that a batch needs, since a large step has thousands."""

    def __init__(self, run: Run, step: Step) -> None:
        self._run, self._step = run, step
        self._homes = {tensor.name: shard for shard in step.manifest.shards for tensor in shard.tensors}

    def fetch(self, bodies: Mapping[str, Sequence[Body]]) -> None:
        shards = {self._homes[name].name: self._homes[name] for name in bodies}
        manifest = self._step.manifest._replace(shards=list(shards.values()))
        read_tensors(self._run, self._step._replace(manifest=manifest), bodies)


def _stream(fetcher: _Fetcher, progress: Any, some: Sequence[Weight]) -> Iterator[memoryview]:
    """The weights are in order of falling element size, so a batch ends between two elements."""
    left = sum(weight.tensor.size for weight in some)
    batch, filled = allocate(min(left, BATCH_BYTES), huge_pages=True), 0
    bodies = defaultdict[str, list[Body]](list)
    for weight in some:
        offset = 0
        while size := min(weight.tensor.size - offset, len(batch) - filled):
            for name, body in _bodies(weight, offset, batch[filled : filled + size]):
                bodies[name].append(body)
            offset, filled, left = offset + size, filled + size, left - size
            if filled == len(batch) or not left:
                fetcher.fetch(bodies)
                yield batch[:filled]
                if progress:
                    progress.advance(filled)
                bodies.clear()
                filled = 0


def _bodies(weight: Weight, offset: int, memory: memoryview) -> Iterator[tuple[str, Body]]:
    """What fills `memory` with the weight's bytes from `offset` on, by the name of the stored tensor."""
    _, dtype, shape, _ = weight.tensor
    elements = np.frombuffer(memory, numpy_adapter.parse_dtype((BYTE if dtype == FLOAT4 else dtype).name))
    for box, _ in Overlap(shape, dtype.size, (0,) * len(shape), shape).boxes(offset, len(memory)):
        array = elements[box.first - offset // dtype.size :][: math.prod(box.shape)].reshape(
            shape and box.shape
        )
        for offsets, chunk in weight.source.items():
            corner: Index = tuple(map(operator.sub, box.corner, offsets))
            if not Overlap(chunk.shape, 1, corner, array.shape).is_empty:
                yield chunk.tensor.name, numpy_adapter.window(array, chunk, corner)
