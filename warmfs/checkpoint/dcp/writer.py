"""Each rank writes its own shards, and the coordinator commits them all with one manifest."""

import io
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.checkpoint import BytesStorageMetadata, StorageWriter
from torch.distributed.checkpoint.storage import WriteResult

from warmfs.checkpoint.arrays import of_torch
from warmfs.checkpoint.attempt import Attempt, Order
from warmfs.checkpoint.format.manifest import Shard
from warmfs.checkpoint.state.encoding import Encoder

if TYPE_CHECKING:
    from warmfs.checkpoint.manager import CheckpointManager


class _Written(NamedTuple):
    node: dict[str, Any]
    shards: list[Shard]  # All of the rank's, with its first item.


class Writer(StorageWriter):  # type: ignore[misc]
    """A rank learns nothing through its plan, since a planner that caches plans hands back old ones."""

    def __init__(self, manager: "CheckpointManager", order: Order) -> None:
        self._manager = manager  # It can be pickled, for a save in another process.
        self._order = order
        self._attempt: Attempt | None = None  # The coordinator's.

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise ValueError("Leave checkpoint_id out: the manager's URL and the step say where to save")

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        is_alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
        if not (kwargs.get("use_collectives", True) or is_alone):
            raise ValueError("One commit for all ranks needs use_collectives=True")
        self._attempt = None

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        saver = self._manager._saver
        self._attempt = saver.new_attempt(self._order)
        with self._attempt.cleaning_up():
            saver.begin(self._attempt)
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        saver, encoder = self._manager._saver, Encoder()
        nodes = [encoder.encode(_value_of(item, planner), (_name_of(item),)) for item in plan.items]
        attempt = self._attempt or saver.new_attempt(self._order)
        begin = attempt.begin if nodes and not self._attempt else lambda: None
        with attempt.cleaning_up():
            shards = saver.write(attempt, encoder.held, begin, may_change=True)
        sizes = {tensor.name: tensor.size for tensor, _ in encoder.held}
        results = [
            WriteResult(
                item.index,
                sizes[node.get("array") or node["bytes"]],
                _Written(node, [] if number else shards),
            )
            for number, (item, node) in enumerate(zip(plan.items, nodes, strict=True))
        ]
        future = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        with attempt.cleaning_up():
            written = {result.index: result.storage_data for some in results for result in some}
            shards = [shard for each in written.values() for shard in each.shards]
            self._manager._saver.commit(attempt, shards, _trees(metadata, written))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def _value_of(item: Any, planner: Any) -> Any:
    value = planner.resolve_data(item)
    return value.getvalue() if isinstance(value, io.BytesIO) else value.detach()


def _name_of(item: Any) -> str:
    """A whole tensor keeps its own name."""
    data = item.tensor_data
    if data is None or data.chunk.sizes == data.size:
        return str(item.index.fqn)
    return f"{item.index.fqn}@{'x'.join(map(str, data.chunk.sizes))}+{','.join(map(str, data.chunk.offsets))}"


def _trees(metadata: Any, written: dict[Any, _Written]) -> dict[str, Any]:
    nodes: dict[str, Any] = {}
    for key, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, BytesStorageMetadata):
            dtype = of_torch.name_of_dtype(stored.properties.dtype)
            nodes[key] = {"chunks": [], "dtype": dtype, "shape": list(stored.size)}
    for index, (node, _) in written.items():
        if "array" in node:
            nodes[index.fqn]["chunks"].append(node | {"offsets": list(index.offset or ())})
        else:
            nodes[index.fqn] = node
    encoder = Encoder()
    extras = encoder.encode({"planner_data": metadata.planner_data})
    if encoder.held:
        raise TypeError("Cannot save the planner's data: it holds arrays or bytes")
    return {"state": {"dict": [[key, nodes[key]] for key in metadata.state_dict_metadata]}, "dcp": extras}
