"""How much memory the machine has, and how much of it this process could plainly take. Only Linux says."""

import contextlib
import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from warmfs.options import KIB

_ROOT = Path("/")
# By what /proc/self/cgroup calls the hierarchy: its mount, the files with a limit, and that with the usage.
_CGROUPS = {
    "": ("sys/fs/cgroup", ["memory.max", "memory.high"], "memory.current"),
    "memory": ("sys/fs/cgroup/memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes"),
}


def machine_bytes() -> float:
    """Memory and swap, or infinity if that is unknown."""
    return _meminfo("MemTotal|SwapTotal") or math.inf


def spare_bytes() -> int:
    """An estimate that errs low: a container's page cache counts as used, and under a `ulimit` it is 0."""
    limits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(each != resource.RLIM_INFINITY for each in limits):
        return 0
    return min([_meminfo("MemAvailable"), *_cgroup_rooms()])


def _meminfo(names: str) -> int:
    return KIB * sum(map(int, re.findall(rf"^(?:{names}): +(\d+)", _read(_ROOT / "proc/meminfo"), re.M)))


def _cgroup_rooms() -> Iterator[int]:
    """Any ancestor may have the limit. A container may see its own group as the top one."""
    for hierarchy, group in re.findall(r"^\d+:(memory|):/(.*)", _read(_ROOT / "proc/self/cgroup"), re.M):
        mount, limits, usage = _CGROUPS[hierarchy]
        for folder in (_ROOT / mount / each for each in (group, *Path(group).parents)):
            for limit in limits:
                with contextlib.suppress(ValueError):  # It is missing, or says "max".
                    yield max(int(_read(folder / limit)) - int(_read(folder / usage)), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
