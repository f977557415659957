"""Which tensors share a shard. A shard is copied only if all of it is unchanged, so like goes with like."""

from collections.abc import Sequence
from typing import NamedTuple

from warmfs.checkpoint.format.manifest import Shard
from warmfs.checkpoint.state.encoding import Held
from warmfs.options import MIB

SHARD_BYTES = 128 * MIB  # A larger tensor has a shard to itself.

_MOST_TENSORS = 10_000  # Keeps a header far below the safetensors library's limit.
# Biases, norms and adapters are small. One that rests for a step must not spoil a shard of frozen weights.
_SMALL_BYTES = MIB


class Pack(NamedTuple):
    held: list[Held]
    same_as: Shard | None = None  # In the previous step.


def pack(held: Sequence[Held], previous: Sequence[Shard]) -> list[Pack]:
    """The tensors must have their checksums."""
    left = {each.tensor: each for each in held}
    packs = [
        Pack([left.pop(tensor) for tensor in shard.tensors], shard)
        for shard in previous
        if shard.tensors and all(tensor in left for tensor in shard.tensors)
    ]
    unchanged = {tensor for shard in previous for tensor in shard.tensors}
    groups: dict[tuple[bool, bool], list[Held]] = {}
    for tensor, each in left.items():
        groups.setdefault((tensor in unchanged, tensor.size < _SMALL_BYTES), []).append(each)
    for group in groups.values():
        packs += (Pack(sorted(some, key=lambda each: -each.tensor.dtype.size)) for some in _cut(group))
    return packs


def _cut(group: list[Held]) -> list[list[Held]]:
    cuts: list[list[Held]] = []
    size = 0
    for each in group:
        if not cuts or size + each.body.size > SHARD_BYTES or len(cuts[-1]) == _MOST_TENSORS:
            cuts.append([])
            size = 0
        cuts[-1].append(each)
        size += each.body.size
    return cuts
