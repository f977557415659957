"""S3 behind the fault proxy. The clock is fake, so backing off takes no time."""

import uuid

import pytest

import warmfs
from tests.helpers import MIB
from tools.fault_proxy import FaultProxy

PART = 5 * MIB

only_moto = pytest.mark.parametrize("bucket", ["moto"], indirect=True)
only_minio = pytest.mark.parametrize("bucket", [pytest.param("minio", marks=pytest.mark.full)], indirect=True)


def pytest_generate_tests(metafunc):
    chosen = any(mark.args[0] == "bucket" for mark in metafunc.definition.iter_markers("parametrize"))
    if "bucket" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("bucket", ["moto", pytest.param("minio", marks=pytest.mark.full)], indirect=True)


@pytest.fixture
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def root(bucket):
    directory = uuid.uuid4().hex
    yield f"{bucket.name}/{directory}"
    assert bucket.pending_uploads(directory) == []
    if bucket.keys(directory):
        warmfs.filesystem("s3", endpoint_url=bucket.endpoint).rm(f"{bucket.name}/{directory}", recursive=True)
    assert bucket.keys(directory) == []


@pytest.fixture
def proxy(bucket):
    with FaultProxy(bucket.endpoint) as proxy:
        yield proxy


@pytest.fixture
def clock():
    return warmfs.FakeClock(0)


@pytest.fixture
def connect(proxy, clock):
    defaults = {"endpoint_url": proxy.url, "clock": clock, "part_size": PART, "skip_instance_cache": True}
    return lambda **options: warmfs.filesystem("s3", **defaults | options)


@pytest.fixture
def fs(connect):
    return connect()


@pytest.fixture
def direct(bucket):
    """A client that does not go through the proxy."""
    return warmfs.filesystem("s3", endpoint_url=bucket.endpoint, cache_bytes=0)


def key_of(path):
    return path.partition("/")[2]
