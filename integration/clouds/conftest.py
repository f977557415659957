"""Each cloud behind the fault proxy. The clock is fake, so backing off takes no time."""

import uuid

import pytest

import warmfs
from integration.conftest import on_server
from tests.helpers import MIB, random_bytes
from tools.fault_proxy import FaultProxy

PART = 5 * MIB

_BY_FOLDER = {
    "clouds": ["minio", "gcs", "gcs_resumable", "azurite"],
    "s3": ["moto", "minio"],
    "gcs": ["gcs"],
    "azure": ["azurite"],
}


def only(*names):
    return pytest.mark.parametrize("bucket", list(map(on_server, names)), indirect=True)


only_moto = only("moto")
only_minio = only("minio")


def pytest_generate_tests(metafunc):
    chosen = any(mark.args[0] == "bucket" for mark in metafunc.definition.iter_markers("parametrize"))
    if "bucket" in metafunc.fixturenames and not chosen:
        names = _BY_FOLDER[metafunc.definition.path.parent.name]
        metafunc.parametrize("bucket", list(map(on_server, names)), indirect=True)


@pytest.fixture
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def root(bucket, direct):
    directory = uuid.uuid4().hex
    yield f"{bucket.name}/{directory}"
    assert bucket.pending_uploads(directory) == []
    if bucket.keys(directory):
        direct.rm(f"{bucket.name}/{directory}", recursive=True)
    assert bucket.keys(directory) == []


@pytest.fixture
def proxy(bucket):
    with FaultProxy(bucket.endpoint) as proxy:
        yield proxy


@pytest.fixture
def clock():
    return warmfs.FakeClock(0)


@pytest.fixture
def connect(bucket, proxy, clock):
    defaults = {"clock": clock, "part_size": bucket.part_size, "skip_instance_cache": True}
    return lambda **options: warmfs.filesystem(
        bucket.protocol, **bucket.options(proxy.url) | defaults | options
    )


@pytest.fixture
def fs(connect):
    return connect()


@pytest.fixture
def direct(bucket):
    """A client that does not go through the proxy."""
    return warmfs.filesystem(bucket.protocol, **bucket.options(), cache_bytes=0)


@pytest.fixture
def without_acls(bucket, request):
    """As a new bucket on Amazon is. `test_kept_access` counts the requests where lists are in force."""
    if is_moto := request.node.callspec.params["bucket"] == "moto":
        rules = {"Rules": [{"ObjectOwnership": "BucketOwnerEnforced"}]}
        bucket.client.put_bucket_ownership_controls(Bucket=bucket.name, OwnershipControls=rules)
    yield
    if is_moto:
        bucket.client.delete_bucket_ownership_controls(Bucket=bucket.name)


@pytest.fixture
def large(bucket):
    """Three parts."""
    return random_bytes(2 * bucket.part_size + 1000)


def key_of(path):
    return path.partition("/")[2]
