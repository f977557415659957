"""All the shards of one attempt, on their way."""

import functools
from collections.abc import Callable, Sequence

from warmfs.checkpoint.arrays.bodies import Flat
from warmfs.checkpoint.format import names
from warmfs.checkpoint.format.checks import shown
from warmfs.checkpoint.format.headers import build_header
from warmfs.checkpoint.format.manifest import Shard, checksum
from warmfs.checkpoint.hashing import with_checksums
from warmfs.checkpoint.packing import pack
from warmfs.checkpoint.run import Run, Step
from warmfs.checkpoint.sending import copy_shard, upload_shard
from warmfs.checkpoint.state.encoding import Held
from warmfs.filesystems.names import prefix_of

_UPLOADS_AT_ONCE = 8  # Each sends its own parts in parallel, and may hold one buffer beyond their bound.


class ShardWriter:
    def __init__(
        self, run: Run, step: int, attempt: str, held: Sequence[Held], previous: Step | None
    ) -> None:
        self._backend = run.backend
        self._folder = prefix_of(run.folder(step))
        self._previous = previous
        self._packs = pack(held, previous.manifest.shards if previous else [])
        self._headers: list[bytes] = []
        self.shards: list[Shard] = []
        for number, (some, _) in enumerate(self._packs):
            tensors = tuple(each.tensor for each in some)
            self._headers.append(header := build_header(tensors))
            self.shards.append(
                Shard(names.shard_name(attempt, number), len(header), checksum(header), tensors)
            )

    def write(self, *, may_change: bool) -> None:
        each = self._backend.workers.map
        numbers = sorted(range(len(self.shards)), key=lambda number: -self.shards[number].size)
        copies = [number for number in numbers if self._can_copy(number)]
        is_copied: dict[int, bool] = {}

        def upload(some: list[int]) -> None:
            each(functools.partial(self._upload, may_change=may_change), some, most=_UPLOADS_AT_ONCE)

        jobs: list[Callable[[], None]] = [
            lambda: upload(sorted(set(numbers) - set(copies), key=numbers.index)),
            lambda: is_copied.update(zip(copies, each(self._copy, copies), strict=True)),
        ]
        each(lambda job: job(), jobs)
        upload([number for number in copies if not is_copied[number]])

    def _can_copy(self, number: int) -> bool:
        old = self._packs[number].same_as
        is_same = old is not None and old.header_checksum == self.shards[number].header_checksum
        return is_same and self._backend.store.limits.has_own_copy

    def _copy(self, number: int) -> bool:
        old = self._packs[number].same_as
        assert old is not None
        assert self._previous is not None
        source = prefix_of(self._previous.folder) + old.name
        return copy_shard(self._backend, source, old.version, self._folder + self.shards[number].name)

    def _upload(self, number: int, *, may_change: bool) -> None:
        held = self._packs[number].held
        bodies = [Flat(memoryview(self._headers[number])), *(each.body for each in held)]
        upload_shard(self._backend, self._folder + self.shards[number].name, bodies)
        # Otherwise the step would be committed, and found to fail its checksums only when it was needed.
        for before, after in zip(
            held, with_checksums(self._backend.workers, held) if may_change else (), strict=False
        ):
            if before.tensor != after.tensor:
                raise RuntimeError(
                    f"{shown(before.tensor.name)} changed while it was being saved, so nothing was kept; "
                    "with wait=False, a copy is saved"
                )
