import pytest

import warmfs
from tests.helpers import random_bytes


@pytest.fixture
def fs():
    return warmfs.filesystem("memory", cache_bytes=0)


@pytest.fixture
def url(root):
    return f"memory:/{root}"


@pytest.fixture
def files(fs, root):
    made = {f"{'ab'[n % 2]}/{n:02}.bin": random_bytes(100 + n, n) for n in range(40)}
    fs.pipe({f"{root}/{name}": data for name, data in made.items()})
    return dict(sorted(made.items()))


@pytest.fixture
def cold():
    """Options that give a filesystem and a RAM cache of their own, as a new process has."""
    return lambda **options: {"clock": warmfs.FakeClock(0), **options}
