"""Storage for `torch.distributed.checkpoint`. Importing this module imports PyTorch.

Each rank writes its own shards, and the coordinator commits them all with one manifest. On a load, each rank
fetches the blocks that its plan touches, all at once.
"""

import dataclasses
import io
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from warmfs.checkpoint.arrays import Body, FlatBody, Unsupported
from warmfs.checkpoint.arrays.torch import dtype_name, parse_dtype, window
from warmfs.checkpoint.errors import Malformed, brief, expect, parsing
from warmfs.checkpoint.fetch import read_tensors
from warmfs.checkpoint.logs import log_restore
from warmfs.checkpoint.manifest import Shard
from warmfs.checkpoint.run import Run, Step
from warmfs.checkpoint.save import Attempt, Saver, SaveRequest
from warmfs.checkpoint.state import Encoder
from warmfs.checkpoint.tree import ArrayRef, BytesRef, ChunkedRef
from warmfs.runtime.buffers import allocate
from warmfs.runtime.loop import signal_safe


class _Written(NamedTuple):
    node: dict[str, Any]
    shards: list[Shard]  # A rank's first item carries all its shards.


class Writer(dcp.StorageWriter):  # type: ignore[misc]
    """Plans carry nothing from rank to rank, since a planner that caches plans hands back old ones."""

    def __init__(self, saver: Saver, request: SaveRequest) -> None:
        self._saver = saver
        self._request = request
        self._is_coordinator = False
        self._attempt: Attempt | None = None  # The coordinator's.

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise ValueError("Leave checkpoint_id out: the manager's URL and the step say where to save")

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        is_alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
        if not (kwargs.get("use_collectives", True) or is_alone):
            raise ValueError("One commit for all ranks needs use_collectives=True")
        self._is_coordinator, self._attempt = is_coordinator, None

    @signal_safe
    def prepare_local_plan(self, plan: Any) -> Any:
        """The step is admitted here. A later refusal would leave a cached plan that the ranks never got."""
        if self._is_coordinator:
            attempt = Attempt(self._saver, self._request)
            with attempt.cleaning_up():
                attempt.begin()
            self._attempt = attempt
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @signal_safe
    def write_data(self, plan: Any, planner: Any) -> Any:
        encoder = Encoder()
        nodes = [encoder.encode(_value_of(item, planner), (_name_of(item),)) for item in plan.items]
        attempt = self._attempt or Attempt(self._saver, self._request)
        begin = attempt.admit if nodes and not self._attempt else lambda: None
        with attempt.cleaning_up():
            shards = attempt.write(encoder.tensors, begin, may_change=True)
        sizes = {tensor.name: tensor.size for tensor, _ in encoder.tensors}
        results: list[Any] = []
        for item, node in zip(plan.items, nodes, strict=True):
            size = sizes[node.get("array") or node["bytes"]]
            results.append(WriteResult(item.index, size, _Written(node, [] if results else shards)))
        return _done(results)

    @signal_safe
    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        with attempt.cleaning_up():
            written = [(result.index, result.storage_data) for some in results for result in some]
            shards = [shard for _, each in written for shard in each.shards]
            attempt.adopt(shards)
            _check_names(shards)
            attempt.commit(shards, _trees(metadata, dict(written)))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Reader(dcp.StorageReader):  # type: ignore[misc]
    def __init__(self, run: Run, step: Step) -> None:
        if step.manifest.dcp is None:
            raise ValueError(f"Step {step.number} was not saved through dcp_writer; read it with restore")
        self._run = run
        self._step = step
        # DCP would turn an error from `read_metadata` into an AssertionError.
        with parsing(run.url, f"Step {step.number}"):
            self._stored = expect(step.manifest.state, dict, "the state")
            described = {key: _metadata_of(key, stored) for key, stored in self._stored.items()}
        self._metadata = dcp.Metadata(described, step.manifest.dcp.get("planner_data"))

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise ValueError("Leave checkpoint_id out: the manager's URL and the step say what to load")

    def read_metadata(self) -> Any:
        return self._metadata

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=(self._step.number, self._step.manifest.attempt))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len(found := {plan.storage_data for plan in plans}) > 1:
            steps = sorted(step for step, _ in found)
            raise RuntimeError(f"The ranks opened different saves, of steps {steps}; give them all one step")
        return plans

    @signal_safe
    def read_data(self, plan: Any, planner: Any) -> Any:
        bodies: dict[str, list[Body]] = {}
        tensors, blobs, started = [], [], time.monotonic()
        for item in plan.items:
            stored = self._stored[item.storage_index.fqn]
            if isinstance(stored, BytesRef):
                blobs.append((item, memory := allocate(stored.tensor.size)))
                bodies.setdefault(stored.tensor.name, []).append(FlatBody(memory))
                continue
            chunk = stored.chunks[tuple(item.storage_index.offset or ())]
            tensors.append((item, target := planner.resolve_tensor(item).detach()))
            bodies.setdefault(chunk.tensor.name, []).append(_window(item, target, chunk))
        read_tensors(self._run, self._step, bodies)
        for item, target in tensors:
            planner.commit_tensor(item, target)
        for item, memory in blobs:
            planner.load_bytes(item, io.BytesIO(memory))
        log_restore(self._run, self._step, bodies, started)
        return _done(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _done(result: object) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


def _value_of(item: Any, planner: Any) -> Any:
    value = planner.resolve_data(item)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if value.size() != (planned := item.tensor_data.chunk.sizes):
        raise ValueError(f"The planner gave {value.size()} for {planned} of {item.index.fqn!r}")
    return value.detach()


def _name_of(item: Any) -> str:
    """A whole tensor keeps its own name."""
    data = item.tensor_data
    if data is None or data.chunk.sizes == data.size:
        return str(item.index.fqn)
    return f"{item.index.fqn}@{'x'.join(map(str, data.chunk.sizes))}+{','.join(map(str, data.chunk.offsets))}"


def _check_names(shards: list[Shard]) -> None:
    """Each rank chose its tensors' names, and a manifest with one name twice cannot be read."""
    for name, count in Counter(tensor.name for shard in shards for tensor in shard.tensors).items():
        if count > 1:
            raise ValueError(f"Several ranks wrote a tensor named {name!r}, so nothing was kept")


def _node_of(key: Any, stored: Any, written: dict[Any, _Written]) -> dict[str, Any]:
    """DCP does not check that its plan was carried out, nor that a lone rank holds all of a tensor."""
    if isinstance(stored, dcp.BytesStorageMetadata):
        if found := written.get(MetadataIndex(key)):
            return found.node
        raise ValueError(f"No rank wrote {key!r}, so nothing was kept")
    chunks, count = [], 0
    for chunk in stored.chunks:
        if found := written.get(MetadataIndex(key, chunk.offsets)):
            chunks.append(found.node | {"offsets": list(chunk.offsets)})
            count += chunk.sizes.numel()
    if count != stored.size.numel():
        raise ValueError(f"The ranks in this save wrote only part of {key!r}, so nothing was kept")
    dtype = dtype_name(stored.properties.dtype)
    return {"chunks": chunks, "dtype": dtype, "shape": list(stored.size)}


def _trees(metadata: Any, written: dict[Any, _Written]) -> dict[str, Any]:
    pairs = [[key, _node_of(key, stored, written)] for key, stored in metadata.state_dict_metadata.items()]
    encoder = Encoder()
    extras = encoder.encode({"planner_data": metadata.planner_data})
    if encoder.tensors:
        raise TypeError("Cannot save the planner's data: it holds arrays or bytes")
    return {"state": {"dict": pairs}, "dcp": extras}


def _window(item: Any, target: Any, chunk: ArrayRef) -> Body:
    if target.size() != item.lengths:
        raise ValueError(f"The planner gave {target.size()} for {item.lengths} of {item.dest_index.fqn!r}")
    try:
        return window(target, chunk, tuple(item.storage_offsets))
    except Unsupported as reason:
        raise TypeError(f"Cannot fill {item.dest_index.fqn!r}: it is {reason}") from None


def _metadata_of(key: str, stored: object) -> Any:
    if isinstance(stored, BytesRef):
        return dcp.BytesStorageMetadata()
    if not isinstance(stored, ChunkedRef):
        raise Malformed(f"{brief(key)} is neither chunks nor bytes")
    chunks = []
    for offsets, chunk in stored.chunks.items():
        if math.prod(chunk.shape) * parse_dtype(chunk.dtype).itemsize != chunk.tensor.size:
            raise Malformed(f"the bytes of {brief(key)} do not fit its type, {brief(chunk.dtype)}")
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(chunk.shape)))
    properties = TensorProperties(parse_dtype(stored.dtype))
    return dcp.TensorStorageMetadata(properties, torch.Size(stored.shape), chunks)
