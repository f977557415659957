"""Small exchanges between the ranks of a job, over `torch.distributed` or `jax.distributed`.

They go from host to host, so they wait for no device, and they never mix with the job's own collectives. All
ranks must make the same calls in the same order, from one thread. A process on its own is a job of one rank.
"""

import functools
import itertools
import json
import sys
from typing import Any

_JAX_PATIENCE_MS = 30 * 60 * 1000  # As long as gloo's.


class Ranks:
    """A job of one rank."""

    rank = 0
    group: Any = None  # A process group, under PyTorch.

    def any(self, flag: bool) -> bool:
        """Whether any rank passed true."""
        return flag

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, in order of rank. Under JAX, it must be JSON."""
        return [value]


def current_ranks() -> Ranks:
    """The first call in a process group is itself a collective."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return _torch_ranks(dist.group.WORLD)
    # JAX's public collectives all run on devices, and its preemption service loses to any Python handler.
    return _jax_ranks(service) if (service := jax_service()) else Ranks()


def jax_service() -> Any:
    """None outside a distributed job. JAX has no public name for it; its own checkpoints use this one."""
    module = sys.modules.get("jax._src.distributed")
    return module and module.global_state.client


class _TorchRanks(Ranks):
    def __init__(self, world: Any) -> None:
        import torch

        self._dist = torch.distributed
        self._flag = torch.zeros(1, dtype=torch.int32, device="cpu")
        self.rank, self.group = self._dist.get_rank(world), self._dist.new_group(backend="gloo")

    def any(self, flag: bool) -> bool:
        self._dist.all_reduce(self._flag.fill_(flag), group=self.group)
        return bool(self._flag)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.group.size()
        self._dist.all_gather_object(values, value, group=self.group)
        return values


class _JaxRanks(Ranks):
    """Through the coordinator's store of keys."""

    def __init__(self, client: Any) -> None:
        self._client, self.rank = client, sys.modules["jax"].process_index()
        self._rounds = itertools.count()

    def any(self, flag: bool) -> bool:
        return bool(self._exchange("true" if flag else None))  # So an ordinary step leaves no key behind.

    def gather(self, value: Any) -> list[Any]:
        return self._exchange(json.dumps(value))

    def _exchange(self, text: str | None) -> list[Any]:
        folder = f"warmfs/ranks/{next(self._rounds)}"
        if text is not None:
            self._client.key_value_set(f"{folder}/{self.rank:09}", text)
        self._client.wait_at_barrier("warmfs/ranks", _JAX_PATIENCE_MS)
        return [json.loads(each) for _, each in sorted(self._client.key_value_dir_get(folder))]


_torch_ranks = functools.lru_cache(maxsize=1)(_TorchRanks)
_jax_ranks = functools.lru_cache(maxsize=1)(_JaxRanks)
