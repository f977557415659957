import logging
import uuid

import pytest

import warmfs
from tests.helpers import MIB


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / f"cache-{uuid.uuid4().hex}"


@pytest.fixture
def clock():
    return warmfs.FakeClock(0)


@pytest.fixture
def store():
    """A client of the memory store with no cache."""
    return warmfs.filesystem("memory", cache_bytes=0)


@pytest.fixture
def connect(make_fs, cache_dir):
    """Each filesystem has a clock of its own, so it shares only the folder, as another process would."""
    return lambda **options: make_fs(**{"cache_dir": cache_dir} | options)


@pytest.fixture
def flood(connect, store, root):
    """Reads more than a limit of 4 MiB holds, which evicts whatever is not pinned."""

    def run():
        store.pipe(f"{root}/flood", bytes(6 * MIB))
        connect(cache_dir_bytes="4MiB").cat_file(f"{root}/flood")

    return run


@pytest.fixture
def warnings(caplog, tmp_path):
    """But for those about the folders of earlier tests, whose pruners may still be running."""

    def messages():
        found = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        return [each for each in found if str(tmp_path) in each or str(tmp_path.parent) not in each]

    return messages
