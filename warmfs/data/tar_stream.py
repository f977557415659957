"""`TarStream`: a PyTorch dataset that reads tar shards from start to end, with no index.

Each worker has a lane of shards, and a cursor that says how far it has come. Nobody knows how many samples a
shard holds, so a count of batches does not tell where the cursors stood. The workers therefore leave their
cursors for the latest batches in shared memory, where `state_after` finds them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils import data as torch_data

from warmfs.data.epochs import Epochs, check_loader, check_state, this_worker, whole
from warmfs.data.order import Permutation, batches_by_worker
from warmfs.data.snapshot import Snapshot
from warmfs.data.tar import walk
from warmfs.options import MIB

_MAX_BUFFER_BYTES = 128 * MIB
_NEARLY_OVER_BYTES = 16 * MIB  # Before a shard's end, when the next one's start is asked for.
_MAX_WORKERS, _KEPT_BATCHES = 128, 64


class _Piece(NamedTuple):
    """Every so many samples of a shard. All of them, unless there are fewer shards than readers."""

    shard: int
    first: int = 0
    step: int = 1


class _Cursor(NamedTuple):
    piece: int = 0
    offset: int = 0  # In the archive, where the samples of the current buffer start.
    passed: int = 0  # The shard's samples before that.
    taken: int = 0  # From the buffer.
    given: int = 0  # By the lane, in this epoch.


# The shared numbers are the epoch, how many lanes are being resumed, and the lane of the first worker. Then
# each lane has its first cursor, its count of samples in this pass, and its cursors after the latest batches.
_HEAD, _CURSOR = 3, len(_Cursor._fields)
_LANE = _CURSOR + 1 + _KEPT_BATCHES * _CURSOR


class TarStream(Epochs, torch_data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset that streams tar shards, which may be compressed with gzip, bzip2, xz or zstd.

    A sample is a dict as in WebDataset, such as `{"__key__": "a/1", "__url__": ..., "jpg": b"..."}`. The
    shards are shuffled by seed and epoch, and are dealt to the ranks and then to their workers. With fewer
    shards than those, several read the same shard and each keeps its own samples.

    Each rank resumes from its own state, with the same ranks and workers, here or with torchdata's
    `StatefulDataLoader`. A worker then downloads its current buffer again. A compressed shard cannot be
    entered in the middle, so the current one is read from its start.

    Args:
        snapshot: The shards.
        transform: A function from a sample to what the dataset gives. It runs in the worker.
        batch_size: The loader's. `state_after` needs it.
        shuffle: If false, shards and samples come in order.
        shuffle_buffer: How many samples in a row are shuffled together, up to 128 MiB of them.
        samples_per_rank: Makes all ranks take equally many steps, as `DistributedDataParallel` needs. A
            worker then stops early, or starts on its shards again. By default each sample comes just once.
        seed: As for `Sampler`.
        rank: As for `Sampler`.
        world_size: As for `Sampler`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        transform: Callable[[Any], Any] | None = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        shuffle_buffer: int = 1000,
        samples_per_rank: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"Expected a Snapshot, not {type(snapshot).__name__}; use Snapshot.take(url)")
        super().__init__(snapshot.digest, shuffle, seed, rank, world_size, _HEAD + _MAX_WORKERS * _LANE)
        self.transform = transform
        self._snapshot = snapshot
        self._batch_size = 1 if batch_size is None else whole("batch_size", batch_size, 1)
        self._buffer = whole("shuffle_buffer", shuffle_buffer, 1) if shuffle else 1
        self._quota = None if samples_per_rank is None else whole("samples_per_rank", samples_per_rank, 1)

    def __iter__(self) -> Iterator[Any]:
        worker, workers = this_worker()
        if workers > _MAX_WORKERS:
            raise ValueError(f"A TarStream can have {_MAX_WORKERS} workers at most, not {workers}")
        epoch, resumed, first = self._shared.read(0, _HEAD)
        if not resumed:
            return _Pass(self, epoch, worker, workers, _Cursor())
        check_state({"num_workers": resumed}, {"num_workers": workers}, "; to change that, use a TarIndex")
        lane = (first + worker) % workers
        return _Pass(self, epoch, lane, workers, self._first_cursor(lane))

    def state_after(self, loader: Any, batches: int) -> dict[str, Any]:
        """Return this rank's state for `resume`, once so many `batches` have come in this pass over `loader`.

        Call it while the loader stands there. It is a small dict of plain values.
        """
        check_loader(loader, size := self._batch_size)
        if not self._shared.is_own:
            raise ValueError("This dataset was made in another process, so call set_epoch before each pass")
        epoch, resumed, first = self._shared.read(0, _HEAD)
        workers, first = max(loader.num_workers, 1), first if resumed else 0
        lanes = [(first + worker) % workers for worker in range(workers)]
        counts = [self._shared.read(_HEAD + lane * _LANE + _CURSOR, 1)[0] for lane in lanes]
        available = [count // size if loader.drop_last else -(-count // size) for count in counts]
        taken, following = batches_by_worker(whole("batches", batches), available)
        cursors = {}
        for lane, count, made in zip(lanes, taken, available, strict=True):
            if not count:
                cursors[lane] = self._first_cursor(lane) if resumed else _Cursor()
            elif made - count >= _KEPT_BATCHES - 1:
                raise ValueError(f"The workers are too far past batch {batches:,}, and have forgotten it")
            else:
                cursors[lane] = _Cursor(*self._shared.read(_slot(lane, count), _CURSOR))
        position = {
            "epoch": epoch,
            "first": lanes[following],
            "cursors": [[*cursors[n]] for n in range(workers)],
        }
        return self._settings() | position

    def resume(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_after` returned. Every pass starts there until `set_epoch` names another."""
        check_state(state, self._settings())
        cursors = [_cursor_in(each) for each in state.get("cursors", ())]
        if not whole("first", state.get("first")) < len(cursors) <= _MAX_WORKERS:
            raise ValueError("The state is malformed: it lacks a worker's cursor")
        self._shared.adopt()
        self._shared.write(0, [whole("epoch", state.get("epoch")), len(cursors), state["first"]])
        for lane, cursor in enumerate(cursors):
            self._shared.write(_HEAD + lane * _LANE, cursor)

    def _settings(self) -> dict[str, Any]:
        rank, world_size = self._ranks()
        own = {"shuffle_buffer": self._buffer, "samples_per_rank": self._quota}
        return super()._settings() | own | {"world_size": world_size, "rank": rank}

    def _first_cursor(self, lane: int) -> _Cursor:
        return _Cursor(*self._shared.read(_HEAD + lane * _LANE, _CURSOR))


class _Pass(Iterator[Any]):
    """One worker's pass. It opens nothing until torchdata has loaded its state."""

    def __init__(self, stream: TarStream, epoch: int, lane: int, lanes: int, cursor: _Cursor) -> None:
        self._stream = stream
        self._epoch, self._lane, self._lanes = epoch, lane, lanes
        self._cursor = cursor
        self._count = 0  # In this pass.
        self._samples: Iterator[tuple[_Cursor, Any]] | None = None
        self._report()

    def __next__(self) -> Any:
        stream = self._stream
        self._samples = self._samples or _lane(stream, self._epoch, self._lane, self._lanes, self._cursor)
        try:
            self._cursor, sample = next(self._samples)
        except StopIteration:
            self._report()
            raise
        except BaseException:
            self._samples = None  # Or the next call would take the error for the end.
            raise
        self._count += 1
        if not self._count % stream._batch_size:
            self._report()
        return stream.transform(sample) if stream.transform else sample

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "lane": self._lane, "cursor": [*self._cursor]}
        return self._stream._settings() | {"num_workers": self._lanes} | position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._stream._settings() | {"num_workers": self._lanes})
        self._epoch, self._lane = whole("epoch", state.get("epoch")), whole("lane", state.get("lane"))
        self._cursor, self._samples = _cursor_in(state.get("cursor")), None

    def _report(self) -> None:
        shared, batches = self._stream._shared, -(-self._count // self._stream._batch_size)
        shared.write(_slot(self._lane, batches), self._cursor)
        shared.write(_HEAD + self._lane * _LANE + _CURSOR, [self._count])


def _lane(
    stream: TarStream, epoch: int, lane: int, lanes: int, cursor: _Cursor
) -> Iterator[tuple[_Cursor, Any]]:
    """The lane's samples from `cursor` on, each with the cursor that follows it."""
    count, seed = len(stream._snapshot), stream._seed
    shards = range(count) if seed is None else map(Permutation(count, seed, epoch), range(count))
    pieces = _share(_share(list(map(_Piece, shards)), *stream._ranks()), lane, lanes)
    quota = math.inf
    if stream._quota:  # Workers take whole batches in turn.
        rounds, rest = divmod(stream._quota, (size := stream._batch_size) * lanes)
        quota = rounds * size + min(max(rest - lane * size, 0), size)
    while cursor.given < quota and (stream._quota or cursor.piece < len(pieces)):
        if cursor.piece >= len(pieces) and not cursor.given:
            raise ValueError("A worker's shards hold no sample for it, so it cannot meet samples_per_rank")
        is_last = not stream._quota and cursor.piece + 1 == len(pieces)
        piece, following = (pieces[(cursor.piece + ahead) % len(pieces)] for ahead in (0, 1))
        for cursor_after, sample in _piece(
            stream, epoch, piece, cursor, None if is_last else following.shard
        ):
            yield cursor_after, sample
            if (given := cursor_after.given) >= quota:
                return
            cursor = cursor._replace(given=given)
        cursor = _Cursor(cursor.piece + 1, given=cursor.given)


def _piece(
    stream: TarStream, epoch: int, piece: _Piece, cursor: _Cursor, following: int | None
) -> Iterator[tuple[_Cursor, Any]]:
    snapshot, seed = stream._snapshot, stream._seed
    with snapshot.open(piece.shard) as file:
        samples = zip(itertools.count(cursor.passed), walk(file, snapshot.url(piece.shard), cursor.offset))
        is_over = False
        while not is_over:
            buffer, size, after = list[Any](), 0, _Cursor(cursor.piece + 1)
            for number, (start, end, sample, _) in samples:
                if number % piece.step == piece.first:
                    buffer.append(sample)
                    size += end - start
                if len(buffer) == stream._buffer or size >= _MAX_BUFFER_BYTES:
                    after = _Cursor(cursor.piece, end, number + 1)
                    break
            else:
                is_over = True
            if following is not None and file.tell() + _NEARLY_OVER_BYTES > (file.size or 0):
                snapshot._files.fetch_start(following)
                following = None
            if seed is not None and len(buffer) > 1:
                shuffle = Permutation(len(buffer), seed, epoch, *piece, cursor.piece, cursor.offset)
                buffer = [buffer[shuffle(place)] for place in range(len(buffer))]
            for place in range(cursor.taken, len(buffer)):
                at = after if place + 1 == len(buffer) else cursor._replace(taken=place + 1)
                cursor = at._replace(given=cursor.given + 1)
                sample, buffer[place] = buffer[place], None
                yield cursor, sample


def _share(pieces: Sequence[_Piece], reader: int, readers: int) -> Sequence[_Piece]:
    """Whole pieces if there are enough, and otherwise a part of one."""
    if len(pieces) >= readers:
        return pieces[reader::readers]
    turn, place = divmod(reader, len(pieces))
    shard, first, step = pieces[place]
    return [_Piece(shard, first + turn * step, step * len(range(place, readers, len(pieces))))]


def _slot(lane: int, batches: int) -> int:
    return _HEAD + lane * _LANE + _CURSOR + 1 + batches % _KEPT_BATCHES * _CURSOR


def _cursor_in(saved: Any) -> _Cursor:
    if not isinstance(saved, Sequence) or len(saved) != _CURSOR:
        raise ValueError("The state is malformed: it lacks a worker's cursor")
    return _Cursor(*(whole("A cursor's field", each) for each in saved))
