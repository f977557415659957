"""A server of one resource, whose abilities each test takes away."""

import dataclasses
import re

import pytest

import warmfs
from tests.helpers import KIB, random_bytes
from tools.fault_proxy import FaultProxy, Response

DATA = random_bytes(100 * KIB + 7)
BLOCK = 4 * KIB


@dataclasses.dataclass
class Resource:
    data: bytes = DATA
    validators: dict = dataclasses.field(default_factory=lambda: {"etag": '"1"'})
    has_ranges: bool = True
    has_length: bool = True

    def __call__(self, request):
        if request.method != "GET":
            return Response(405)
        size, asked = len(self.data), re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if not (asked and self.has_ranges):
            return Response(200, self.data, dict(self.validators), is_chunked=not self.has_length)
        start = int(asked[1]) if asked[1] else max(size - int(asked[2]), 0)
        end = min(int(asked[2]) + 1, size) if asked[1] and asked[2] else size
        if start >= size:
            return Response(416)
        span = {"content-range": f"bytes {start}-{end - 1}/{size if self.has_length else '*'}"}
        return Response(206, self.data[start:end], self.validators | span)


KINDS = {
    "strong": {},
    "weak": {"validators": {"etag": 'W/"1"'}},
    "dated": {"validators": {"last-modified": "Wed, 01 Jan 2020 00:00:00 GMT"}},
    "unversioned": {"validators": {}},
    "no ranges": {"has_ranges": False},
    "no length": {"has_ranges": False, "has_length": False},
    "ranges of an unknown whole": {"has_length": False},
    "nothing": {"validators": {}, "has_ranges": False, "has_length": False},
}


def kinds(*names):
    return pytest.mark.parametrize("resource", names or KINDS, indirect=True)


@pytest.fixture
def resource(request):
    return Resource(**KINDS[getattr(request, "param", "strong")])


@pytest.fixture
def server(resource):
    with FaultProxy(resource) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/data.bin"


@pytest.fixture
def clock():
    return warmfs.FakeClock(0)


@pytest.fixture
def connect(clock):
    defaults = {"clock": clock, "cache_block_size": BLOCK, "skip_instance_cache": True}
    return lambda **options: warmfs.filesystem("http", **defaults | options)


@pytest.fixture
def fs(connect):
    return connect()
