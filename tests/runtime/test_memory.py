import math
import resource

import pytest

from warmfs.runtime import memory

MACHINE = {"proc/meminfo": "MemTotal:   8 kB\nMemAvailable:   4 kB\nSwapTotal:   1 kB\n"}


@pytest.fixture
def system(monkeypatch, tmp_path):
    def system(files, ulimit=resource.RLIM_INFINITY):
        monkeypatch.setattr(memory, "_ROOT", tmp_path)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (ulimit, ulimit))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return system


@pytest.mark.parametrize(
    ("line", "files", "spare"),
    [
        ("0::/", {"memory.max": "max\n", "memory.current": "5\n"}, 4096),
        ("0::/job/task", {"job/memory.max": "900\n", "job/memory.current": "200\n"}, 700),
        ("0::/job", {"job/memory.high": "100\n", "job/memory.current": "200\n"}, 0),
        (
            "4:memory:/pod",
            {"memory/memory.limit_in_bytes": "90", "memory/memory.usage_in_bytes": "9"},
            81,
        ),
    ],
)
def test_the_tightest_limit_says_what_is_spare(system, line, files, spare):
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    system(MACHINE | groups | {"proc/self/cgroup": f"1:cpu:/\n{line}\n"})
    assert (memory.spare_bytes(), memory.machine_bytes()) == (spare, 9 * 1024)


def test_nothing_is_spare_under_a_ulimit_or_on_an_unknown_system(system):
    system({})
    assert (memory.spare_bytes(), memory.machine_bytes()) == (0, math.inf)
    system(MACHINE, ulimit=2**40)
    assert memory.spare_bytes() == 0
