"""What the sampler and the iterable datasets share: the seed, the epoch, the rank, and saved states.

A loader's workers hold copies of the dataset, and persistent ones keep theirs from one epoch to the next. So
whatever changes is kept in shared memory.
"""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

_FORMAT = 1  # Of states, and so of the order that they refer to.


class SharedNumbers:
    """Integers that a process shares with its loaders' workers, whether those are forked or spawned."""

    def __init__(self, count: int) -> None:
        self._numbers = torch.zeros(count, dtype=torch.int64, device="cpu").share_memory_()
        self._owner = os.getpid()

    @property
    def is_own(self) -> bool:
        return self._owner == os.getpid()

    def adopt(self) -> None:
        """Stop sharing with the process that made them, as a rank must that was handed its dataset."""
        if not self.is_own:
            self._numbers, self._owner = self._numbers.clone().share_memory_(), os.getpid()

    def read(self, start: int, count: int) -> list[int]:
        return list(self._numbers[start : start + count].tolist())

    def write(self, start: int, values: Sequence[int]) -> None:
        self._numbers[start : start + len(values)] = torch.tensor(values, dtype=torch.int64, device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._numbers.share_memory_()  # A plain pickle holds a copy.


class Epochs:
    """The first shared number is the epoch. The second is 0 unless that epoch is being resumed."""

    def __init__(
        self,
        digest: str,
        shuffle: bool,
        seed: int,
        rank: int | None,
        world_size: int | None,
        numbers: int = 2,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither")
        if world_size is not None and whole("rank", rank) >= whole("world_size", world_size, 1):
            raise ValueError(f"rank must be below world_size, which is {world_size}, not {rank}")
        self._digest = digest
        self._seed = operator.index(seed) if shuffle else None
        self._given = None if rank is None or world_size is None else (int(rank), int(world_size))
        self._parents: tuple[int, int] | None = None  # For a spawned worker, which is in no process group.
        self._shared = SharedNumbers(numbers)

    @property
    def epoch(self) -> int:
        """The epoch that was last set or resumed. It starts at 0."""
        return self._shared.read(0, 1)[0]

    def set_epoch(self, epoch: int) -> None:
        """Choose the order for the next pass. After `resume`, naming the same epoch keeps the position."""
        self._shared.adopt()
        if whole("epoch", epoch) != self.epoch:
            self._shared.write(0, [epoch, 0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parents": ranks_of_group() or self._parents}

    def _ranks(self) -> tuple[int, int]:
        if found := self._given or ranks_of_group() or self._parents:
            return found
        is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched else (0, 1)

    def _settings(self) -> dict[str, Any]:
        """What a state is valid for."""
        return {"format": _FORMAT, "snapshot": self._digest, "seed": self._seed}


def check_state(state: Mapping[str, Any], settings: Mapping[str, Any], advice: str = "") -> None:
    for name, value in settings.items():
        if not isinstance(state, Mapping) or name not in state:
            raise ValueError(f"This is not a state of this kind of dataset or sampler: it has no {name!r}")
        if state[name] != value:
            found = "another snapshot" if name == "snapshot" else f"{name}={state[name]}, and not {value}"
            raise ValueError(f"Cannot resume, since the state was saved with {found}{advice}")


def check_loader(loader: Any, batch_size: int) -> None:
    """For `state_after`. Batches must be the dataset's, and come from the workers in turn."""
    if not getattr(loader, "in_order", True):
        raise ValueError("With in_order=False, a count of batches does not tell which samples remain")
    if (loader.batch_size or 1) != batch_size:
        raise ValueError(f"To resume, make the dataset with its loader's batch_size={loader.batch_size}")


def ranks_of_group() -> tuple[int, int] | None:
    group = torch.distributed
    return (
        (group.get_rank(), group.get_world_size())
        if group.is_available() and group.is_initialized()
        else None
    )


def this_worker() -> tuple[int, int]:
    """Its number, and how many there are. A loader without workers counts as one."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def whole(name: str, value: Any, least: int = 0) -> int:
    if not hasattr(type(value), "__index__") or not least <= operator.index(value) < 2**63:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return operator.index(value)
