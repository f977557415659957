"""PyTorch datasets and a sampler over numbered samples: a snapshot's files, or a tar index's samples."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import data as torch_data

from warmfs.data.epochs import Epochs, check_loader, check_state, ranks_of_group, this_worker, whole
from warmfs.data.order import UNEVEN, Order, batches_in_turn
from warmfs.data.samples import Fetcher, LooseFiles, Result, Samples, decoded, read_samples
from warmfs.data.snapshot import Snapshot
from warmfs.data.tar import IndexedSamples, TarIndex
from warmfs.errors import logger
from warmfs.options import one_of, parse_one

Transform = Callable[[Any], Any]


class _Index(int):
    """An index that tells the worker where in the sampler's order it stands, and so what will follow."""

    order: Order
    position: int


@dataclass(slots=True)
class _Pattern:
    """The positions that one worker is asked for: runs of `size`, which start `stride` apart.

    A run is a batch, but a dataset that wraps ours may ask for it one sample at a time.
    """

    order: Order
    size: int
    stride: int
    start: int  # Of the latest run, which has come as far as `end`.
    end: int
    is_kept: bool = True
    fetcher: Fetcher | None = None

    def follow(self, position: int, count: int) -> None:
        if position > self.end:
            seen, self.start = (self.end - self.start, position - self.start), position
            if seen == (self.size, self.stride):
                self.is_kept = True
            else:  # Unless the workers simply take turns, it must come twice.
                (self.size, self.stride), self.fetcher = seen, None
                self.is_kept = self.stride == self.size * this_worker()[1]
        self.end = position + count
        if self.size < min(self.end - self.start, self.stride):
            self.is_kept, self.fetcher = False, None


class MapDataset(torch_data.Dataset):  # type: ignore[misc]
    """A map-style dataset. It works with any sampler, and fetches each batch's samples in parallel.

    With a `Sampler`, each worker also fetches its next 256 samples ahead, in about 50 MiB at most.

    Args:
        source: A `Snapshot`, whose samples are each a `Sample`, or a `TarIndex`, whose samples are dicts.
        transform: A function from a sample to what the dataset gives. It runs in the worker.
    """

    def __init__(self, source: Snapshot | TarIndex, transform: Transform | None = None) -> None:
        self._samples = _samples_of(source)
        self.transform = transform
        self._batch: dict[int, Result] = {}  # What `__getitems__` has read for `__getitem__`.

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        found = self._batch.get(number := self._number(index))
        sample = decoded(self._samples, number, self._read([index])[number] if found is None else found)
        return self.transform(sample) if self.transform else sample

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """A subclass's `__getitem__` is not bypassed. One with another length has indexes of its own."""
        try:
            if len(indexes) and len(self) == len(self._samples):
                self._batch = self._read(indexes)
            return [self[index] for index in indexes]
        finally:
            self._batch = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pattern"}

    def _number(self, index: int) -> int:
        if not -(count := len(self._samples)) <= (number := operator.index(index)) < count:
            raise IndexError(f"The dataset has {count:,} samples, and so none at {number}")
        return number % count

    def _read(self, indexes: Sequence[int]) -> dict[int, Result]:
        return dict(self._read_ahead(indexes) or read_samples(self._samples, [*map(self._number, indexes)]))

    def _read_ahead(self, indexes: Sequence[int]) -> list[tuple[int, Result]] | None:
        """None unless they keep to a pattern. Something between sampler and dataset may break that."""
        first, count = indexes[0], len(indexes)
        if not isinstance(first, _Index) or first.order.samples != len(self._samples):
            return None
        order, position = first.order, first.position
        if [getattr(index, "position", None) for index in indexes] != [*range(position, position + count)]:
            return None
        pattern: _Pattern | None = self.__dict__.pop("_pattern", None)  # No other thread may have it too.
        if pattern and (pattern.order, pattern.end) == (order, position + count):  # It is asked for twice.
            self._pattern = pattern
            return None
        if not pattern or pattern.order != order or position < pattern.end:
            pattern = _Pattern(order, count, count * this_worker()[1], position, position)
        pattern.follow(position, count)
        if pattern.is_kept and (not pattern.fetcher or pattern.fetcher.is_inherited):
            start, size, stride = pattern.start, pattern.size, pattern.stride
            positions = batches_in_turn(start, order.length, size, stride, position - start)
            pattern.fetcher = Fetcher(self._samples, order.numbers(positions))
        fetched = list(itertools.islice(pattern.fetcher, count)) if pattern.fetcher else []
        self._pattern = pattern
        return fetched if [number for number, _ in fetched] == list(indexes) else None


class _Ordered(Epochs):
    """The second shared number is how many samples all ranks have consumed."""

    def __init__(
        self,
        samples: Samples,
        shuffle: bool,
        seed: int,
        uneven: str | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        super().__init__(samples.digest, shuffle, seed, rank, world_size)
        self._samples = samples
        self._uneven = parse_one("uneven", one_of(*UNEVEN), uneven or "keep")
        if uneven is None and ranks_of_group() and len(samples) % (ranks := self._ranks()[1]):
            logger.warning(
                "%d samples do not divide among %d ranks, so one rank may take a step more and hang "
                'DistributedDataParallel. Pass uneven="drop" or "pad", or "keep" if that does no harm.',
                *(len(samples), ranks),
            )

    def __len__(self) -> int:
        return self._order().length

    def resume(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_after` returned, on any number of ranks and workers, at any batch size.

        Every pass starts there until `set_epoch` names another epoch. Nothing before it is downloaded.
        """
        check_state(state, self._settings())
        self._shared.adopt()
        self._shared.write(0, self._position_in(state))

    def _order(self) -> Order:
        epoch, start = self._shared.read(0, 2)
        return Order(len(self._samples), self._seed, epoch, start, *self._ranks(), self._uneven)

    def _state(self, order: Order, position: int) -> dict[str, Any]:
        return self._settings() | {"epoch": order.epoch, "start": order.start_after(position)}

    def _position_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        return whole("epoch", state.get("epoch")), min(whole("start", state.get("start")), len(self._samples))


class Sampler(_Ordered, torch_data.DistributedSampler):  # type: ignore[misc]
    """Shuffles a `MapDataset` by seed and epoch, gives this rank its share, and lets workers fetch ahead.

    It is a `DistributedSampler`, so Lightning does not split it over the ranks a second time. It works with
    torchdata's `StatefulDataLoader`, whose state then suits any number of ranks.

    Args:
        dataset: The dataset.
        shuffle: If false, the samples come in the snapshot's order.
        seed: With the epoch, it decides the order. Give every rank the same one.
        uneven: What to do if the samples do not divide among the ranks. `"keep"` gives some ranks one more,
            so that none is lost or repeated. `"drop"` leaves out the last few of the epoch's order, and
            `"pad"` repeats the first few. The default is `"keep"`, with a warning in a process group.
        rank: By default, that of `torch.distributed`, or else the variable `RANK`, or else 0.
        world_size: By default, that of `torch.distributed`, or else the variable `WORLD_SIZE`, or else 1.
    """

    def __init__(
        self,
        dataset: MapDataset,
        *,
        shuffle: bool = True,
        seed: int = 0,
        uneven: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, MapDataset):
            raise TypeError(f"A Sampler is for a warmfs.data.MapDataset, not {type(dataset).__name__}")
        super().__init__(dataset._samples, shuffle, seed, uneven, rank, world_size)
        self.dataset = dataset

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def num_replicas(self) -> int:
        return self._ranks()[1]

    def __iter__(self) -> Iterator[int]:
        return _Indexes(self, self._order())

    def state_after(self, loader: Any, batches: int) -> dict[str, Any]:
        """Return a state for `resume`, once so many `batches` have come in this pass over the `loader`.

        It is a small dict of plain values, and is the same on every rank.
        """
        size = getattr(loader.batch_sampler, "batch_size", None) if loader.batch_sampler is not None else 1
        if size is None or not getattr(loader, "in_order", True):
            raise ValueError("Only a count of equal batches, in order, tells which samples remain")
        return self._state(self._order(), whole("batches", batches) * size)


class _Indexes(Iterator[int]):
    """One pass of a `Sampler`. torchdata saves and loads its state."""

    def __init__(self, sampler: Sampler, order: Order) -> None:
        self._sampler = sampler
        self._start(order)

    def __next__(self) -> int:
        index = _Index(next(self._numbers))
        index.order, index.position = self._order, self._position
        self._position += 1
        return index

    def state_dict(self) -> dict[str, Any]:
        return self._sampler._state(self._order, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._sampler._settings())
        epoch, start = self._sampler._position_in(state)
        self._start(self._order._replace(epoch=epoch, start=start))

    def _start(self, order: Order) -> None:
        self._order, self._position = order, 0
        self._numbers = order.numbers(range(order.length))


class IterableDataset(_Ordered, torch_data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset that shuffles, splits itself over ranks and workers, and fetches ahead.

    Each worker fetches its next 256 samples ahead, in about 50 MiB at most. With torchdata's
    `StatefulDataLoader`, each rank resumes from its own state, with the same ranks and workers.

    Args:
        source: A `Snapshot`, whose samples are each a `Sample`, or a `TarIndex`, whose samples are dicts.
        transform: A function from a sample to what the dataset gives. It runs in the worker.
        batch_size: The loader's. Workers then take whole batches in turn, so the order does not depend on
            their number, and only the last batch is short. `state_after` needs it.
        shuffle: As for `Sampler`.
        seed: As for `Sampler`.
        uneven: As for `Sampler`.
        rank: As for `Sampler`.
        world_size: As for `Sampler`.
    """

    def __init__(
        self,
        source: Snapshot | TarIndex,
        transform: Transform | None = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        uneven: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(_samples_of(source), shuffle, seed, uneven, rank, world_size)
        self.transform = transform
        self._batch_size = 1 if batch_size is None else whole("batch_size", batch_size, 1)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self, self._order())

    def state_after(self, loader: Any, batches: int) -> dict[str, Any]:
        """Return a state for `resume`, once so many `batches` have come in this pass over the `loader`.

        It is a small dict of plain values, and is the same on every rank.
        """
        check_loader(loader, self._batch_size if loader.num_workers > 1 else loader.batch_size or 1)
        return self._state(self._order(), whole("batches", batches) * (loader.batch_size or 1))


class _Pass(Iterator[Any]):
    """One worker's pass over an `IterableDataset`. It starts late, so that torchdata can load a state."""

    def __init__(self, dataset: IterableDataset, order: Order) -> None:
        self._dataset = dataset
        self._order = order
        self._worker, self._workers = this_worker()
        self._taken = 0
        self._fetcher: Fetcher | None = None

    def __next__(self) -> Any:
        dataset = self._dataset
        if self._fetcher is None or self._fetcher.is_inherited:
            size, order = dataset._batch_size, self._order
            positions = batches_in_turn(
                self._worker * size, order.length, size, self._workers * size, self._taken
            )
            self._fetcher = Fetcher(dataset._samples, order.numbers(positions))
        number, result = next(self._fetcher)
        self._taken += 1
        sample = decoded(dataset._samples, number, result)
        return dataset.transform(sample) if dataset.transform else sample

    def state_dict(self) -> dict[str, Any]:
        return self._dataset._state(self._order, 0) | self._layout() | {"taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._dataset._settings())
        check_state(state, self._layout(), "; to change that, save with state_after")
        epoch, start = self._dataset._position_in(state)
        self._order = self._order._replace(epoch=epoch, start=start)
        self._taken, self._fetcher = whole("taken", state.get("taken")), None

    def _layout(self) -> dict[str, Any]:
        """Ranks keep in step, so any rank's state will do."""
        size = self._dataset._batch_size
        return {"world_size": self._order.world_size, "num_workers": self._workers, "batch_size": size}


def _samples_of(source: Snapshot | TarIndex) -> Samples:
    if isinstance(source, Snapshot):
        return LooseFiles(source)
    if isinstance(source, TarIndex):
        return IndexedSamples(source)
    raise TypeError(f"Expected a Snapshot or a TarIndex, not {type(source).__name__}; use Snapshot.take(url)")
