"""An object that is written in parts gets a checksum by which it can be read, where the server allows."""

import base64

import pytest

from integration.clouds.conftest import PART, key_of, only_minio, only_moto
from integration.clouds.s3.test_services import copy_in_parts, replying
from integration.clouds.test_checksums import damage
from tests.helpers import MIB, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.runtime.hashing import crc
from warmfs.runtime.loop import run
from warmfs.stores.base import WriteSpec

DATA = random_bytes(11 * MIB + 9)


def encoded_crc(data):
    return base64.b64encode(crc("crc32c", memoryview(data)).to_bytes(4)).decode()


def assert_checked(proxy, connect, path, data):
    proxy.reset()
    damage(proxy)
    with pytest.raises(OSError, match="have the CRC32C"):
        connect().cat(path)
    proxy.reset()
    assert connect().cat(path) == data


def write(fs, path, mode, data):
    with fs.open(path, mode) as file:
        file.write(data)


def starts(proxy):
    return [request for request in proxy.requests if "uploads" in request.query]


@only_minio
def test_unequal_parts(proxy, connect, fs, root):
    fs.exists(path := f"{root}/a")  # The reply shows which server it is.
    upload = run(fs.client._session.store.start_upload(WriteSpec(path)))
    for number, start, end in [(3, 11 * MIB, None), (1, 0, PART), (2, PART, 11 * MIB)]:
        run(upload.put_part(number, start, memoryview(DATA)[start:end]))
    run(upload.complete())
    assert proxy.requests[-1].headers["x-amz-checksum-crc32c"] == encoded_crc(DATA)
    assert_checked(proxy, connect, path, DATA)


@only_minio
def test_a_large_append_to_a_small_object(proxy, connect, fs, root):
    fs.pipe(path := f"{root}/a", b"old")
    write(fs, path, "ab", DATA)
    assert_checked(proxy, connect, path, b"old" + DATA)


@only_minio
def test_an_append_whose_old_bytes_pass_through(proxy, connect, fs, direct, root):
    direct.pipe(path := f"{root}/a", DATA)
    fs.client._session.store._dialect.learn(copies_parts=False)
    write(fs, path, "ab", b"!")
    assert_checked(proxy, connect, path, DATA + b"!")


@only_minio
@pytest.mark.parametrize("way", ["copy", "append"])
@pytest.mark.parametrize("tells", [True, False])
def test_parts_that_are_copied_as_amazon_does(proxy, connect, fs, direct, bucket, root, way, tells):
    def copy_part(request, forward):
        part = bucket.client.upload_part(
            Bucket=bucket.name,
            Key=key_of(target),
            UploadId=request.query["uploadId"],
            PartNumber=int(request.query["partNumber"]),
            Body=DATA,
            ChecksumCRC32C=encoded_crc(DATA),
        )
        stated = f"<ChecksumCRC32C>{part['ChecksumCRC32C']}</ChecksumCRC32C>" * tells
        return Response(200, f"<CopyPartResult><ETag>{part['ETag']}</ETag>{stated}</CopyPartResult>".encode())

    direct.pipe(source := f"{root}/a", DATA)
    target, added = (source, b"!") if way == "append" else (f"{root}/b", b"")
    fs.client._session.store._dialect.learn(sums_copied_parts=True)
    proxy.spoil(copy_part, when=lambda request: "x-amz-copy-source" in request.headers)
    write(fs, target, "ab", added) if added else copy_in_parts(fs, source, target)
    assert ("GET" in proxy.methods()) != tells
    assert_checked(proxy, connect, target, DATA + added)


@only_minio
def test_a_server_that_refuses_the_whole_checksum_is_asked_once(proxy, connect, fs, root):
    proxy.spoil(faults.error(400, "InvalidRequest"), when=lambda r: "x-amz-checksum-type" in r.headers)
    for name in "ab":
        write(fs, f"{root}/{name}", "wb", DATA)
    assert len(starts(proxy)) == 3
    assert_checked(proxy, connect, f"{root}/b", DATA)


@only_minio
def test_a_server_that_does_not_confirm_the_whole_checksum_is_sent_none(proxy, fs, root):
    proxy.spoil(replying("MinIO", without="x-amz-checksum-type"), query="uploads")
    write(fs, f"{root}/a", "wb", DATA)
    assert "x-amz-checksum-crc32c" not in proxy.requests[-1].headers
    assert fs.cat(f"{root}/a") == DATA


@only_moto
def test_an_unknown_server_is_not_given_the_chance_to_state_a_wrong_one(proxy, fs, root):
    proxy.spoil(replying("other"))  # moto would confirm it, and then state a CRC32.
    write(fs, f"{root}/a", "wb", DATA)
    assert (len(starts(proxy)), fs.cat(f"{root}/a")) == (1, DATA)
