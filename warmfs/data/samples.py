"""Numbered samples, each a file or a range of one, and fetching them ahead in a known order."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from warmfs.client import Part, PinnedFiles
from warmfs.data.snapshot import Snapshot
from warmfs.options import MIB
from warmfs.runtime.background import spawn, wake_background
from warmfs.runtime.cancellation import Cancelled, Scope
from warmfs.runtime.loop import Task, run

Result = bytes | Exception

# So many small requests at once hide the wait for a cloud's first byte.
_CHUNK_SAMPLES, _MAX_CHUNKS = 32, 8
_CHUNK_BYTES, _MAX_AHEAD_BYTES = 4 * MIB, 48 * MIB


class Sample(NamedTuple):
    """One file of a dataset: its `name` in the snapshot, such as `cat/1.jpg`, and its bytes as `data`."""

    name: str
    data: bytes


class Samples(Protocol):
    digest: str  # Equal only for the same samples in the same order.

    @property
    def files(self) -> PinnedFiles: ...

    def __len__(self) -> int: ...

    def part(self, number: int) -> Part: ...

    def size(self, number: int) -> int: ...

    def decode(self, number: int, data: bytes) -> Any: ...


class LooseFiles:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.digest = snapshot.digest

    @property
    def files(self) -> PinnedFiles:
        return self._snapshot._files

    def __len__(self) -> int:
        return len(self._snapshot)

    def part(self, number: int) -> Part:
        return Part(number)

    def size(self, number: int) -> int:
        size = self._snapshot._table.size(number)
        return _CHUNK_BYTES if size < 0 else size

    def decode(self, number: int, data: bytes) -> Sample:
        return Sample(self._snapshot._table.name(number), data)


def read_samples(samples: Samples, numbers: Sequence[int]) -> list[tuple[int, Result]]:
    """Each number with its bytes or its error. They are read in parallel, with nothing fetched ahead."""
    results = run(samples.files.read_many(list(map(samples.part, numbers))))[0]
    return list(zip(numbers, results, strict=True))


def decoded(samples: Samples, number: int, result: Result) -> Any:
    if isinstance(result, Exception):
        raise result
    return samples.decode(number, result)


class _Chunk(NamedTuple):
    numbers: list[int]
    size: int
    task: Task[tuple[Sequence[Result], bool]]


class Fetcher(Iterator[tuple[int, Result]]):
    """Yields each number with its bytes, or with its error.

    While the caches have the samples, it reads them one by one, which is the cheapest way. After a miss it
    fetches chunks of them in the background, until a whole window of those has needed no download.
    """

    def __init__(self, samples: Samples, numbers: Iterable[int]) -> None:
        self._scope = Scope()
        self._process = os.getpid()
        self._samples = samples
        self._files = samples.files
        self._numbers = iter(numbers)
        self._missed: list[int] = []  # The sample that the next chunk starts with.
        self._chunks_due = 0
        self._chunks: deque[_Chunk] = deque()
        self._ready: deque[tuple[int, Result]] = deque()
        run(self._files.grants.load())

    @property
    def is_inherited(self) -> bool:
        """If so, its chunks will never come."""
        return self._process != os.getpid()

    def __next__(self) -> tuple[int, Result]:
        if self._ready:
            return self._ready.popleft()
        if not self._chunks and not self._chunks_due:
            number = next(self._numbers)
            if (data := self._files.read_cached(self._samples.part(number))) is not None:
                return number, data
            self._missed, self._chunks_due = [number], _MAX_CHUNKS
        self._top_up()
        if not self._chunks:
            raise StopIteration
        run(self._chunks[0].task.done.wait())
        numbers, _, task = self._chunks.popleft()
        results, has_missed = task.result()
        self._ready.extend(zip(numbers, results, strict=True))
        if has_missed:
            self._chunks_due = _MAX_CHUNKS
        self._top_up()
        return self._ready.popleft()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._chunks and not (is_finalizing() or self.is_inherited):
            self._scope.cancel()
            wake_background()

    def _top_up(self) -> None:
        samples, chunks = self._samples, self._chunks
        while (
            self._chunks_due and len(chunks) < _MAX_CHUNKS and sum(c.size for c in chunks) < _MAX_AHEAD_BYTES
        ):
            numbers, self._missed = self._missed, []
            size = sum(map(samples.size, numbers))
            while len(numbers) < _CHUNK_SAMPLES and size < _CHUNK_BYTES:
                if (number := next(self._numbers, None)) is None:
                    break
                numbers.append(number)
                size += samples.size(number)
            if not numbers:
                return
            chunks.append(_Chunk(numbers, size, spawn(_fetch(samples, numbers), self._scope)))
            self._chunks_due -= 1


async def _fetch(samples: Samples, numbers: list[int]) -> tuple[Sequence[Result], bool]:
    try:
        return await samples.files.read_many(list(map(samples.part, numbers)))
    except Cancelled:
        return [], False
    except Exception as error:
        return [error] * len(numbers), False
