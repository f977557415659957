"""Modes `a` and `x` with few rights. Without the right to list, S3 answers 403 for a missing key."""

import dataclasses

import pytest

from integration.clouds.conftest import PART, only_moto
from integration.clouds.s3.test_part_checksums import write
from integration.clouds.s3.test_services import CONDITIONS, oss
from integration.clouds.test_rights import DENIED
from tests.helpers import random_bytes
from tools import fault_proxy as faults

pytestmark = only_moto

each_size = pytest.mark.parametrize("data", [b"", b"new", random_bytes(PART + 9)], ids=len)


def is_reading(request):
    return request.method in ("GET", "HEAD")


def without_listing(request, forward):
    reply = forward(request)
    return DENIED(request, forward) if reply.status == 404 or "list-type" in request.query else reply


@pytest.fixture
def amazon(fs):
    fs.client._session.store._dialect.learn(keeps_conditions=True)
    return fs


@each_size
def test_reading_and_writing_are_enough_to_append_to_a_new_key(proxy, amazon, direct, root, data):
    proxy.spoil(without_listing, when=is_reading)
    write(amazon, f"{root}/a", "ab", data)
    write(amazon, f"{root}/a", "ab", b"!")
    assert direct.cat(f"{root}/a") == data + b"!"


@each_size
def test_an_append_spares_an_object_that_may_not_be_read(proxy, amazon, direct, root, data):
    direct.pipe(f"{root}/a", b"secret")
    proxy.spoil(DENIED, when=is_reading)
    with pytest.raises(PermissionError):
        write(amazon, f"{root}/a", "ab", data)
    assert direct.cat(f"{root}/a") == b"secret"


def test_so_it_does_on_a_server_that_ignores_conditions(proxy, fs, direct, root):
    direct.pipe(f"{root}/a", b"secret")
    proxy.spoil(DENIED, when=is_reading)
    proxy.spoil(faults.without_headers(*CONDITIONS))
    with pytest.raises(PermissionError):
        write(fs, f"{root}/a", "ab", b"new")
    assert direct.cat(f"{root}/a") == b"secret"


def test_oss_says_why_mode_x_needs_the_right_to_read(proxy, fs, direct, root):
    def denied(request, forward):
        return dataclasses.replace(DENIED(request, forward), headers={"server": "AliyunOSS"})

    proxy.spoil(denied, when=is_reading)
    proxy.spoil(oss)
    with pytest.raises(PermissionError, match="has to look first; grant the right to read"):
        write(fs, f"{root}/a", "xb", b"new")
    assert not direct.exists(f"{root}/a")
