"""A blob of blocks has no MD5, so warmfs keeps a CRC in its metadata."""

import base64

import anycrc
import pytest

from integration.clouds.azure.test_stored_md5 import is_check
from integration.clouds.conftest import key_of
from tests.helpers import MIB, random_bytes
from tools import fault_proxy as faults
from tools.fault_proxy import Response
from warmfs.runtime.loop import run

# As Microsoft's SDKs define it, with the polynomial 0x9A6C9329AC4BC9B5 reversed.
ONES = 2**64 - 1
crc64 = anycrc.CRC(width=64, poly=0xAD93D23594C93659, init=ONES, refin=True, refout=True, xorout=ONES).calc


def stored_crc(bucket, path):
    return bucket.get(key_of(path)).metadata.get("warmfs_crc64")


def crc_for(data):
    return f"{len(data)}:{crc64(data):016x}"


def append(fs, path, data):
    with fs.open(path, "ab") as file:
        file.write(data)


def test_damage_is_mended_or_raised_and_never_kept(proxy, connect, bucket, root, large, tmp_path):
    with connect().open(path := f"{root}/a", "wb", metadata={"a": "b"}) as file:
        file.write(large)
    assert (stored_crc(bucket, path), connect().metadata(path)) == (crc_for(large), {"a": "b"})
    proxy.spoil(faults.flip_a_byte_of_the_reply, method="GET")
    with pytest.raises(OSError, match="have the CRC64NVME"):
        connect(cache_dir=tmp_path).cat(path)
    proxy.reset()
    proxy.spoil(faults.flip_a_byte_of_the_reply, method="GET", times=1)
    assert connect(cache_dir=tmp_path).cat(path) == large


def test_the_check_costs_no_request(proxy, fs, direct, root, large):
    direct.pipe(f"{root}/a", large)
    assert (fs.cat(f"{root}/a"), len(proxy.requests)) == (large, 1)


def test_a_first_part_that_is_sent_again_counts_once(fs, bucket, root, large):
    with fs.open(path := f"{root}/a", "wb") as file:
        file.write(large)
        file.seek(0)
        file.write(b"head")
    assert stored_crc(bucket, path) == crc_for(b"head" + large[4:])


@pytest.mark.parametrize("has_that_size", [True, False])
@pytest.mark.parametrize("kind", ["other content", "malformed"])
def test_a_wrong_crc_does_not_make_a_sound_blob_unreadable(
    proxy, fs, bucket, root, large, has_that_size, kind
):
    blob = bucket.client.get_blob_client(key_of(path := f"{root}/a"))
    blob.stage_block("only", large)
    stale = crc_for(bytes(len(large) + (not has_that_size))) + "?" * (kind == "malformed")
    blob.commit_block_list(["only"], metadata={"warmfs_crc64": stale})
    assert fs.cat(path) == large
    assert any(map(is_check, proxy.requests)) == (has_that_size and kind == "other content")
    append(fs, path, large)
    assert stored_crc(bucket, path) == crc_for(large * 2)


@pytest.mark.parametrize("has_crc", [True, False])
def test_an_append_that_reuses_blocks_extends_their_crc(proxy, connect, bucket, root, has_crc):
    connect(part_size=4 * MIB).pipe(path := f"{root}/a", old := random_bytes(9 * MIB))
    if not has_crc:
        bucket.client.get_blob_client(key_of(path)).set_blob_metadata({})
    append(fs := connect(), path, b"!")
    assert b"<Committed>" in proxy.requests[-1].body
    assert (stored_crc(bucket, path), fs.cat(path)) == (crc_for(old + b"!") if has_crc else None, old + b"!")


@pytest.mark.parametrize("way", ["new", "only if new", "over another"])
def test_a_copy_has_the_crc(fs, bucket, root, large, way):
    fs.pipe(f"{root}/a", large)
    if way == "over another":
        fs.pipe(f"{root}/b", large[::-1])
    target = fs.client.place_of(f"{root}/b")
    run(fs.client.copy_file(f"{root}/a", fs.client, target, overwrite=way != "only if new"))
    assert stored_crc(bucket, f"{root}/b") == crc_for(large)


@pytest.mark.parametrize("tells", [True, False])
def test_the_service_tells_the_crc_of_a_block_that_it_copies(proxy, fs, direct, bucket, root, large, tells):
    def copy_block(request, forward):
        start, last = map(int, request.headers["x-ms-source-range"].removeprefix("bytes=").split("-"))
        block, blob = large[start : last + 1], bucket.client.get_blob_client(key_of(path))
        # The public method takes only ids that are text.
        blob._client.block_blob.stage_block(
            block_id=request.query["blockid"], content_length=len(block), body=block
        )
        stated = base64.b64encode(crc64(block).to_bytes(8, "little")).decode()
        return Response(201, headers={"x-ms-content-crc64": stated} if tells else {})

    direct.pipe(path := f"{root}/a", large)
    proxy.spoil(copy_block, when=lambda request: "x-ms-source-range" in request.headers)
    append(fs, path, b"!")
    assert fs.stats().bytes_fetched == 0
    assert (stored_crc(bucket, path), fs.cat(path)) == (
        crc_for(large + b"!") if tells else None,
        large + b"!",
    )
