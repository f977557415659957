import pytest

from tests.data.shards import shard
from warmfs.data import Snapshot


@pytest.fixture(autouse=True)
def quiet_loaders(recwarn):
    """PyTorch warns of more workers than cores, and torchdata of what PyTorch has deprecated."""


@pytest.fixture
def files(tmp_path):
    """23 files, each of which holds its number."""
    (folder := tmp_path / "files").mkdir()
    for number in range(23):
        (folder / f"{number:02}").write_text(str(number))
    return Snapshot.take(folder, cache_bytes=0)


@pytest.fixture
def make_shards(tmp_path):
    def make(*counts, compression="", size=1):
        (folder := tmp_path / "shards").mkdir()
        for number, count in enumerate(counts):
            first = sum(counts[:number])
            (folder / f"{number}.tar").write_bytes(shard(range(first, first + count), compression, size))
        return Snapshot.take(folder, cache_bytes=0)

    return make
