"""Storage for `torch.distributed.checkpoint`. Importing this module imports PyTorch.

Each rank writes its own shards, and the coordinator commits them all with one manifest. On a load, each rank
fetches the blocks that its plan touches, all at once.

DCP pickles every value that is not a tensor. A tensor whose elements are not plain memory, and a planner's
own data, are stored that way too. Only `Reader` unpickles those, and with `weights_only`.
"""

import dataclasses
import io
import math
import pickle
import time
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from warmfs.checkpoint.arrays import Body, FlatBody, Unsupported
from warmfs.checkpoint.arrays.torch import dtype_name, parse_dtype, window
from warmfs.checkpoint.errors import MAX_DIMENSIONS, Malformed, brief, dimensions, expect, field, parsing
from warmfs.checkpoint.fetch import read_tensors
from warmfs.checkpoint.logs import log_restore
from warmfs.checkpoint.manifest import Shard
from warmfs.checkpoint.run.folder import Run, Step
from warmfs.checkpoint.save import Attempt, Saver, SaveRequest
from warmfs.checkpoint.state.encoder import Encoder
from warmfs.checkpoint.state.tree import ArrayRef, BytesRef, ChunkedRef, Typed
from warmfs.errors import logger
from warmfs.runtime.buffers import allocate
from warmfs.runtime.loop import signal_safe

_PICKLED = "dcp.pickled_tensor"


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
            size = len(node["hex"]) // 2 if "hex" in node else sizes[node.get("array") or node["bytes"]]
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
        self._metadata = dcp.Metadata(described, _planner_data_in(step.manifest.dcp))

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
            offsets = tuple(item.storage_index.offset or ())
            if isinstance(stored, Typed):
                stored = next(
                    each["data"] for each in stored.content["chunks"] if (*each["offsets"],) == offsets
                )
            if isinstance(stored, bytes):
                blobs.append((item, memoryview(stored)))
            elif isinstance(stored, BytesRef):
                blobs.append((item, memory := allocate(stored.tensor.size)))
                bodies.setdefault(stored.tensor.name, []).append(FlatBody(memory))
            else:
                chunk, target = stored.chunks[offsets], planner.resolve_tensor(item).detach()
                staged = (
                    None if _is_memory(target) else torch.empty(target.shape, dtype=parse_dtype(chunk.dtype))
                )
                tensors.append((item, target, staged))
                body = _window(item, _as_tensor(target) if staged is None else staged, chunk)
                bodies.setdefault(chunk.tensor.name, []).append(body)
        read_tensors(self._run, self._step, bodies)
        for item, target, staged in tensors:
            planner.commit_tensor(item, target if staged is None else target.copy_(staged))
        for item, memory in blobs:
            if isinstance(self._stored[item.storage_index.fqn], Typed):
                _load_pickled(item, memory, planner)
            else:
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
    value = value.detach()
    return _as_tensor(value) if _is_memory(value) and value.dim() < MAX_DIMENSIONS else _pickled(value.cpu())


def _is_memory(tensor: Any) -> bool:
    """False for a quantized tensor, and for a subclass that wraps others, as torchao's do."""
    return not tensor.is_quantized and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _as_tensor(tensor: Any) -> Any:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _pickled(value: Any) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def _unpickled(data: bytes | memoryview) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _load_pickled(item: Any, data: memoryview, planner: Any) -> None:
    part = _unpickled(data)
    for axis, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        part = part if length == part.size(axis) else part.narrow(axis, start, length)
    (target := planner.resolve_tensor(item).detach()).copy_(part)
    planner.commit_tensor(item, target)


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
            chunks.append((found.node, list(chunk.offsets), list(chunk.sizes)))
            count += chunk.sizes.numel()
    if count != stored.size.numel():
        raise ValueError(f"The ranks in this save wrote only part of {key!r}, so nothing was kept")
    dtype = dtype_name(stored.properties.dtype)
    form = {"dtype": dtype, "shape": list(stored.size)}
    if all("array" in node for node, _, _ in chunks):
        return {"chunks": [node | {"offsets": offsets} for node, offsets, _ in chunks], **form}
    if any("array" in node for node, _, _ in chunks):
        raise TypeError(f"The ranks hold {key!r} in tensors of different kinds, so nothing was kept")
    nodes = [{"dict": list(zip(("data", "offsets", "sizes"), each, strict=True))} for each in chunks]
    return {"object": _PICKLED, "content": {"dict": [("chunks", nodes), *form.items()]}}


def _trees(metadata: Any, written: dict[Any, _Written]) -> dict[str, Any]:
    described, data = metadata.state_dict_metadata, metadata.planner_data
    nodes = [_node_of(key, stored, written) for key, stored in described.items()]
    state = Encoder().encode(dict.fromkeys(described))
    pairs = ([pair[0], node] for pair, node in zip(state["dict"], nodes, strict=True))
    extras = {"planner_data": data} if _is_plain(data) else {"pickled_planner_data": _pickled(data).hex()}
    return {
        "state": state | {"dict": nodes if "keys" in state else list(pairs)},
        "dcp": Encoder().encode(extras),
    }


def _is_plain(value: Any) -> bool:
    """Whether parsing its node gives it back."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _planner_data_in(extras: dict[str, Any]) -> Any:
    if "pickled_planner_data" not in extras:
        return extras.get("planner_data")
    try:
        return _unpickled(bytes.fromhex(extras["pickled_planner_data"]))
    except (pickle.UnpicklingError, EOFError, RuntimeError, TypeError, ValueError):  # Few loads need it.
        logger.warning("The planner's data is left out; torch.serialization.add_safe_globals can allow it")
        return None


def _window(item: Any, target: Any, chunk: ArrayRef) -> Body:
    if target.size() != item.lengths:
        raise ValueError(f"The planner gave {target.size()} for {item.lengths} of {item.dest_index.fqn!r}")
    try:
        return window(target, chunk, tuple(item.storage_offsets))
    except Unsupported as reason:
        raise TypeError(f"Cannot fill {item.dest_index.fqn!r}: it is {reason}") from None


def _metadata_of(key: str, stored: object) -> Any:
    if isinstance(stored, BytesRef | bytes):
        return dcp.BytesStorageMetadata()
    if isinstance(stored, Typed) and stored.name == _PICKLED:
        return _metadata_of_pickled(stored.content)
    if not isinstance(stored, ChunkedRef):
        raise Malformed(f"{brief(key)} is neither chunks nor bytes")
    chunks = []
    for offsets, chunk in stored.chunks.items():
        if math.prod(chunk.shape) * parse_dtype(chunk.dtype).itemsize != chunk.tensor.size:
            raise Malformed(f"the bytes of {brief(key)} do not fit its type, {brief(chunk.dtype)}")
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(chunk.shape)))
    properties = TensorProperties(parse_dtype(stored.dtype))
    return dcp.TensorStorageMetadata(properties, torch.Size(stored.shape), chunks)


def _metadata_of_pickled(content: object) -> Any:
    chunks = []
    for each in field(content, "chunks", list):
        field(each, "data", BytesRef)
        offsets, sizes = (torch.Size(dimensions(each, name)) for name in ("offsets", "sizes"))
        chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
    properties = TensorProperties(parse_dtype(field(content, "dtype", str)))
    return dcp.TensorStorageMetadata(properties, torch.Size(dimensions(content, "shape")), chunks)
