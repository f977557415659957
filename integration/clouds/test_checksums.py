"""A download that is damaged on its way is never handed over or cached as if it were whole."""

import base64
import contextlib
import dataclasses
import io
import random
import re
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import warmfs
from integration.clouds.conftest import key_of, only, only_minio, only_moto
from integration.clouds.test_faults import asked_range
from tests.helpers import KIB, MIB, random_bytes
from tools import fault_proxy as faults
from warmfs.client.read import checker, doubt, sealing, verification
from warmfs.client.read.coverage import BlockSums
from warmfs.client.read.ranges import Policy, read_ranges
from warmfs.client.read.versions import ObjectVersion
from warmfs.runtime.loop import run
from warmfs.stores.checksums import CrcTally

SMALL, SEVERAL_BLOCKS = random_bytes(5000), random_bytes(300 * KIB + 1)

each_cloud = only("minio", "gcs", "azurite")


@pytest.fixture
def fs(connect):
    return connect(cache_block_size=64 * KIB)


def stored(direct, root, data):
    direct.pipe(path := f"{root}/{uuid.uuid4().hex}", data)
    return path


def damage(proxy, times=float("inf")):
    def is_for_data(request):
        return asked_range(request) and not asked_range(request).endswith("=0-0")

    proxy.spoil(faults.flip_a_byte_of_the_reply, method="GET", when=is_for_data, times=times)


@pytest.fixture(params=["cat", "read", "readinto", "get", "copy", "prefetch", "local_path"])
def download(request, connect, bucket, tmp_path):
    options = {"cache_dir": tmp_path / "cache"} if request.param == "local_path" else {}
    fs = connect(cache_block_size=64 * KIB, **options)

    def download(path):
        match request.param:
            case "cat":
                return fs.cat(path)
            case "read":
                return fs.open(path).read()
            case "readinto":
                buffer = bytearray(MIB)
                return bytes(buffer[: fs.open(path).readinto(buffer)])
            case "get":
                fs.get_file(path, tmp_path / "got")
                return (tmp_path / "got").read_bytes()
            case "copy":
                target = f"memory://{uuid.uuid4().hex}/copy"
                warmfs.copy(fs.unstrip_protocol(path), target, source_options=fs.storage_options)
                return warmfs.filesystem("memory").cat(target)
            case "prefetch":
                fs.prefetch(path)
                return fs.cat_file(path, 0, 1) + fs.cat_file(path, 1)
            case "local_path":
                with fs.local_path(path) as local, open(local, "rb") as file:
                    return file.read()

    return download


@each_cloud
@pytest.mark.parametrize("data", [SMALL, SEVERAL_BLOCKS], ids=len)
def test_damage_is_mended_by_another_download_or_else_raised(proxy, direct, root, download, data):
    path = stored(direct, root, data)
    damage(proxy, times=1)
    assert download(path) == data

    path = stored(direct, root, data)
    damage(proxy)
    with pytest.raises(OSError, match=f"The bytes that arrived have the .*{path}"):
        download(path)
    proxy.reset()
    assert download(path) == data


@only("minio", "gcs")
def test_an_object_from_parts(proxy, fs, direct, root, large, tmp_path):
    path = stored(fs, root, large)
    damage(proxy, times=1)
    assert fs.cat(path) == large
    fs.invalidate_cache()
    damage(proxy)
    with pytest.raises(OSError, match="CRC32C"):
        fs.get_file(stored(fs, root, large), tmp_path / "got")
    assert list(tmp_path.iterdir()) == []


@each_cloud
@pytest.mark.parametrize("step", [1000, 100 * KIB])
def test_a_stream_fails_by_its_last_read_and_leaves_the_cache_clean(proxy, fs, direct, root, step):
    path = stored(direct, root, SEVERAL_BLOCKS)
    damage(proxy, times=1)
    with fs.open(path) as file:
        with pytest.raises(OSError, match="The bytes that arrived"):
            list(iter(lambda: file.read(step), b""))
        with pytest.raises(OSError, match="The bytes that arrived"):
            file.read(step)
    with fs.open(path) as file:
        assert b"".join(iter(lambda: file.read(step), b"")) == SEVERAL_BLOCKS


@each_cloud
def test_lines_and_overlapping_reads_pass_the_check(fs, direct, root):
    assert list(fs.open(stored(direct, root, SEVERAL_BLOCKS))) == list(io.BytesIO(SEVERAL_BLOCKS))
    with fs.open(stored(direct, root, SEVERAL_BLOCKS)) as file:
        for start in range(0, len(SEVERAL_BLOCKS), 7000):
            file.seek(start)
            assert file.read(9000) == SEVERAL_BLOCKS[start : start + 9000]


@each_cloud
def test_the_check_can_be_turned_off(proxy, connect, direct, root):
    path = stored(direct, root, SMALL)
    damage(proxy)
    assert connect(verify_downloads=False, cache_bytes=0).cat(path) != SMALL
    assert len(proxy.requests) == 1


@only_minio
@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256", "SHA1"])
def test_the_checksums_of_other_clients(proxy, fs, bucket, root, algorithm):
    data = random_bytes(9 * MIB)
    bucket.client.put_object(
        Bucket=bucket.name, Key=key_of(root) + "/a", Body=data, ChecksumAlgorithm=algorithm
    )
    damage(proxy)
    with pytest.raises(OSError, match=f"have the {algorithm} "):
        fs.cat(f"{root}/a")
    proxy.reset()
    assert fs.cat(f"{root}/a") == data


@only_minio
def test_parts_that_only_seem_equal_are_not_taken_for_damage(fs, bucket, root):
    parts = [random_bytes(size) for size in (6 * MIB, 5 * MIB, 7 * MIB, 1)]
    where = {"Bucket": bucket.name, "Key": key_of(root) + "/a"}
    where["UploadId"] = bucket.client.create_multipart_upload(**where, ChecksumAlgorithm="CRC32")["UploadId"]
    listed = []
    for number, part in enumerate(parts, 1):
        answer = bucket.client.upload_part(**where, PartNumber=number, Body=part, ChecksumAlgorithm="CRC32")
        listed.append(
            {"PartNumber": number, "ETag": answer["ETag"], "ChecksumCRC32": answer["ChecksumCRC32"]}
        )
    bucket.client.complete_multipart_upload(**where, MultipartUpload={"Parts": listed})
    assert fs.cat(f"{root}/a") == b"".join(parts)
    assert fs.stats().bytes_fetched == sum(map(len, parts))


ETAG_SIZES = [5000, pytest.param(6 * MIB, marks=pytest.mark.full)]


def with_opaque_etags(proxy, server="another"):
    """The ETags still look like MD5s, in listings too."""

    def backwards(text):
        return re.sub(r'(?:(?<=")|(?<=&#34;)|(?<=&quot;))[0-9a-f]{32}', lambda match: match[0][::-1], text)

    def opaque(request, forward):
        condition = backwards(request.headers.get("if-match", ""))
        reply = forward(dataclasses.replace(request, headers=request.headers | {"if-match": condition}))
        if "list-type" in request.query:
            return dataclasses.replace(reply, body=backwards(reply.body.decode()).encode())
        return dataclasses.replace(reply, headers=reply.headers | {"etag": backwards(reply.headers["etag"])})

    proxy.spoil(as_server(server, opaque))


def rot(proxy, *paths, server="another"):
    """Their first byte, however they are read."""

    def flip(request, forward):
        if (reply := forward(request)).headers.get("content-range", "bytes 0-").startswith("bytes 0-"):
            reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]
        return reply

    names = {f"/{path}" for path in paths}
    proxy.spoil(as_server(server, flip), method="GET", when=lambda request: request.path in names)


def deny_listing(proxy):
    proxy.spoil(faults.error(403, "AccessDenied"), when=lambda request: "list-type" in request.query)


def as_server(name, fault):
    def renamed(request, forward):
        reply = fault(request, forward)
        return dataclasses.replace(reply, headers=reply.headers | {"server": name}) if name else reply

    return renamed


def put_whole(bucket, root, data):
    """In one request, and with no checksum but its ETag."""
    path = f"{root}/{uuid.uuid4().hex}"
    warmfs.filesystem("s3", **bucket.options(), part_size=16 * MIB).pipe(path, data)
    return path


@only_moto
@pytest.mark.parametrize(("size", "server"), [(5000, "another"), (6 * MIB, "another"), (5000, "AmazonS3")])
def test_etags_that_only_look_like_md5s_are_given_up_on(proxy, fs, bucket, root, caplog, size, server):
    data = random_bytes(size)
    first, *others = [put_whole(bucket, root, data) for _ in range(3)]
    with_opaque_etags(proxy, server)
    assert fs.cat(first) == data
    fetched = fs.stats().bytes_fetched
    assert [fs.cat(path) for path in others] == [data] * 2
    assert (fs.stats().bytes_fetched - fetched, caplog.text.count("none will be checked")) == (2 * size, 1)


@only_moto
@pytest.mark.parametrize("size", ETAG_SIZES)
@pytest.mark.parametrize("where", ["", "/elsewhere"])
def test_rot_in_the_first_objects_of_an_unknown_server_is_never_served(proxy, fs, bucket, root, size, where):
    data = random_bytes(size)
    rotten = [put_whole(bucket, root + where, data) for _ in range(2 if where else 4)]
    put_whole(bucket, root, data + b"more")
    rot(proxy, *rotten)
    for path in rotten:
        with pytest.raises(OSError, match="The bytes that arrived"):
            fs.cat(path)
    proxy.reset()
    assert fs.cat(rotten[0]) == data


@only_moto
@pytest.mark.parametrize("size", ETAG_SIZES)
def test_with_no_right_to_list_a_sound_object_is_read_whatever_its_etag(proxy, fs, bucket, root, size):
    path = put_whole(bucket, root, data := random_bytes(size))
    deny_listing(proxy)
    with_opaque_etags(proxy)
    assert fs.cat(path) == data


@only_moto
@pytest.mark.parametrize("size", ETAG_SIZES)
def test_rot_needs_no_other_object_on_a_server_whose_etags_are_md5s(proxy, fs, bucket, root, size):
    deny_listing(proxy)
    rot(proxy, path := put_whole(bucket, root, random_bytes(size)), server=None)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat(path)


@only_moto
@pytest.mark.parametrize("size", ETAG_SIZES)
@pytest.mark.parametrize("on_disk", [False, True])
def test_rot_that_passed_is_dropped_once_another_etag_matches(
    proxy, connect, bucket, root, tmp_path, size, on_disk
):
    data, fs = random_bytes(size), connect(**{"cache_dir": tmp_path} if on_disk else {})
    rotten, sound = put_whole(bucket, root, data), put_whole(bucket, root, data)
    deny_listing(proxy)
    rot(proxy, rotten)
    proxy.spoil(as_server("another", lambda request, forward: forward(request)))
    assert (fs.cat(rotten)[1:], fs.cat(sound)) == (data[1:], data)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat(rotten)


@only_moto
@pytest.mark.parametrize("count", [1, 4])
def test_damage_to_every_reply_is_not_taken_for_etags_that_are_no_md5s(proxy, fs, bucket, root, count):
    paths = [put_whole(bucket, root, SMALL) for _ in range(count)]
    flip = as_server("another", faults.flip_a_byte_of_the_reply)
    proxy.spoil(flip, method="GET", when=lambda request: not request.query)
    for path in paths:
        with pytest.raises(OSError, match="The bytes that arrived"):
            fs.cat(path)


@only_moto
@pytest.mark.parametrize("size", ETAG_SIZES)
def test_the_md5s_of_smaller_objects_say_nothing_of_objects_from_parts(proxy, fs, bucket, root, size):
    smaller, large = put_whole(bucket, root, bytes(size)), put_whole(bucket, root, data := bytes(9 * MIB))
    assert fs.cat(smaller) == bytes(size)
    deny_listing(proxy)
    with_opaque_etags(proxy)
    assert fs.cat(large) == data


@only_moto
@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_a_stated_checksum_needs_no_other_object_to_bear_it_out(proxy, fs, bucket, root, algorithm):
    for name in "abc":
        key = f"{key_of(root)}/{name}"
        bucket.client.put_object(
            Bucket=bucket.name, Key=key, Body=SEVERAL_BLOCKS, ChecksumAlgorithm=algorithm
        )
    damage(proxy)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat(f"{root}/a")


@only("azurite")
@pytest.mark.parametrize("cache_bytes", [0, 128 * KIB])
@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_md5_checks_what_was_read_backwards_and_has_left_the_caches(
    proxy, connect, direct, root, monkeypatch, cache_bytes, opens, is_damaged
):
    monkeypatch.setattr(checker, "_MAX_BACKLOG_READS", 1)  # As for an object of many megabytes.
    path, size = stored(direct, root, SEVERAL_BLOCKS), 64 * KIB
    fs = connect(cache_block_size=size, cache_bytes=cache_bytes)
    file = fs.open(path) if opens else None

    def read(start):
        return (file.seek(start), file.read(size))[1] if opens else fs.cat_file(path, start, start + size)

    pieces = [read(4 * size)]
    damage(proxy, times=int(is_damaged))
    with pytest.raises(OSError, match="The bytes that arrived") if is_damaged else contextlib.nullcontext():
        pieces += [read(index * size) for index in (3, 2, 1, 0)]
    assert is_damaged or b"".join(reversed(pieces)) == SEVERAL_BLOCKS


@each_cloud
def test_a_file_that_failed_its_check_gives_the_right_bytes_or_none(proxy, fs, direct, root):
    path = stored(direct, root, SEVERAL_BLOCKS)
    damage(proxy)
    with fs.open(path) as file:
        for _ in range(2):
            file.seek(0)
            with pytest.raises(OSError, match="The bytes that arrived"):
                file.read()
        proxy.reset()
        file.seek(0)
        assert file.read() == SEVERAL_BLOCKS


@each_cloud
def test_the_tail_and_then_all(proxy, fs, direct, root):
    path = stored(direct, root, SEVERAL_BLOCKS)
    damage(proxy, times=1)
    assert fs.cat_file(path, -9) == SEVERAL_BLOCKS[-9:]
    assert fs.cat(path) == SEVERAL_BLOCKS


@only("minio", "gcs")
@pytest.mark.parametrize("cache_bytes", [0, 128 * KIB, MIB])
def test_a_file_that_is_read_in_any_order_is_checked(proxy, connect, direct, root, cache_bytes):
    path, starts = stored(direct, root, SEVERAL_BLOCKS), list(range(0, len(SEVERAL_BLOCKS), 64 * KIB))
    random.Random(0).shuffle(starts)
    damage(proxy, times=1)
    with connect(cache_block_size=64 * KIB, cache_bytes=cache_bytes).open(path) as file:
        proxy.reset()
        damage(proxy, times=1)
        with pytest.raises(OSError, match="The bytes that arrived"):
            [(file.seek(start), file.read(64 * KIB)) for start in starts]


@each_cloud
@pytest.mark.parametrize("cache", ["ram", "too small", "none", "disk"])
@pytest.mark.parametrize("opens", [False, True])
def test_separate_reads_that_add_up_to_an_object_are_checked(
    proxy, connect, direct, root, tmp_path, cache, opens
):
    options = {"cache_bytes": {"ram": MIB, "too small": 64 * KIB}.get(cache, 0)}
    fs = connect(cache_block_size=64 * KIB, cache_dir=tmp_path if cache == "disk" else None, **options)
    path, middle = stored(direct, root, SEVERAL_BLOCKS), 192 * KIB

    def read(start, end):
        if not opens:
            return fs.cat_file(path, start, end)
        with fs.open(path) as file:
            file.seek(start)
            return file.read(end - start)

    damage(proxy, times=1)
    assert read(0, middle) != SEVERAL_BLOCKS[:middle]
    with pytest.raises(OSError, match="The bytes that arrived"):
        read(middle, len(SEVERAL_BLOCKS))
    assert read(0, middle) == SEVERAL_BLOCKS[:middle]


@only("minio", "gcs")
def test_ranges_of_one_call_that_add_up_to_an_object_are_mended(proxy, connect, direct, root):
    path, starts, ends = stored(direct, root, SEVERAL_BLOCKS), [KIB, 0], [None, 2 * KIB]
    damage(proxy, times=1)
    found = connect(cache_block_size=64 * KIB, cache_bytes=0).cat_ranges([path] * 2, starts, ends)
    assert found == [SEVERAL_BLOCKS[KIB:], SEVERAL_BLOCKS[: 2 * KIB]]


@each_cloud
def test_a_small_object_that_is_read_in_pieces_with_no_cache(proxy, connect, direct, root):
    path = stored(direct, root, SMALL)
    damage(proxy, times=1)
    with connect(cache_bytes=0).open(path) as file, pytest.raises(OSError, match="The bytes that arrived"):
        list(iter(lambda: file.read(2000), b""))


@only("gcs")
@pytest.mark.parametrize("cache_bytes", [256 * KIB, MIB])
def test_thousands_of_small_reads_in_any_order(proxy, connect, direct, root, cache_bytes):
    path, starts = stored(direct, root, SEVERAL_BLOCKS), list(range(0, len(SEVERAL_BLOCKS), 100))
    random.Random(0).shuffle(starts)
    starts.sort(key=lambda start: start // (128 * KIB))  # Or the small cache would fetch all the time.
    damage(proxy, times=1)
    file = connect(cache_block_size=64 * KIB, cache_bytes=cache_bytes).open(path)
    with pytest.raises(OSError, match="The bytes that arrived"):
        [(file.seek(start), file.read(100)) for start in starts]


@each_cloud
def test_every_pass_of_an_open_file_is_checked(proxy, connect, direct, root):
    file = connect(cache_block_size=64 * KIB, cache_bytes=0).open(stored(direct, root, SEVERAL_BLOCKS))
    assert b"".join(iter(lambda: file.read(100 * KIB), b"")) == SEVERAL_BLOCKS
    damage(proxy, times=1)
    file.seek(0)
    with pytest.raises(OSError, match="The bytes that arrived"):
        list(iter(lambda: file.read(100 * KIB), b""))


@only("gcs")
def test_a_reader_is_not_covered_by_anothers_sound_copy(proxy, connect, direct, root):
    fs, path = connect(cache_block_size=64 * KIB, cache_bytes=0), stored(direct, root, SEVERAL_BLOCKS)
    assert fs.cat_file(path, 0, 200 * KIB) == SEVERAL_BLOCKS[: 200 * KIB]
    damage(proxy, times=1)
    with fs.open(path) as file, pytest.raises(OSError, match="The bytes that arrived"):
        list(iter(lambda: file.read(100 * KIB), b""))


@only("gcs")
def test_after_a_failure_no_other_reader_is_served_the_damage(proxy, connect, direct, root):
    lines = b"".join(b"%04d\n" % number for number in range(4000))
    path, small_blocks = stored(direct, root, lines), {"cache_block_size": 4 * KIB}
    damage(proxy)
    file, other = connect(**small_blocks).open(path), connect(cache_bytes=MIB, **small_blocks)
    assert file.readline() == b"0000\n"
    assert other.cat_file(path, 0, 8 * KIB) != lines[: 8 * KIB]
    with pytest.raises(OSError, match="The bytes that arrived"):
        connect(cache_bytes=2 * MIB, **small_blocks).cat(path)
    proxy.reset()
    assert other.cat_file(path, 0, 8 * KIB) == lines[: 8 * KIB]
    found = [b"0000\n"]
    with pytest.raises(OSError, match="The bytes that arrived"):  # It has looked ahead into the damage.
        found.extend(file)
    assert lines.startswith(b"".join(found))


@pytest.fixture
def later(connect, tmp_path):
    """Makes a filesystem that shares the disk with earlier ones and nothing else, like a new process."""

    def connect_later(**options):
        verification._in_use.clear()
        return connect(cache_block_size=64 * KIB, cache_dir=tmp_path, clock=warmfs.FakeClock(), **options)

    return connect_later


@pytest.fixture
def too_large_to_seal(monkeypatch):
    """Then damage stays on disk until one process reads all of the object."""
    monkeypatch.setattr(sealing, "MAX_SEALED_BYTES", 0)


@each_cloud
@pytest.mark.usefixtures("too_large_to_seal")
@pytest.mark.parametrize("way", ["cat", "stream", "prefetch", "local_path"])
def test_damage_that_other_processes_left_on_disk(proxy, later, direct, root, way):
    path, middle = stored(direct, root, SEVERAL_BLOCKS), 192 * KIB
    damage(proxy, times=1)
    assert later().cat_file(path, 0, middle) != SEVERAL_BLOCKS[:middle]
    assert later().cat_file(path, middle) == SEVERAL_BLOCKS[middle:]
    if way == "cat":
        assert later().cat(path) == SEVERAL_BLOCKS
    elif way == "stream":
        with later().open(path) as file, pytest.raises(OSError, match="The bytes that arrived"):
            list(iter(lambda: file.read(10_000), b""))
    elif way == "prefetch":
        later().prefetch(path)
    else:
        with later().local_path(path) as local, open(local, "rb") as file:
            assert file.read() == SEVERAL_BLOCKS
    assert later().cat_file(path, 0, middle) == SEVERAL_BLOCKS[:middle]


@each_cloud
@pytest.mark.parametrize("is_checksum_saved", [True, False])
def test_what_was_prefetched_needs_no_request_for_its_checksum(proxy, later, direct, root, is_checksum_saved):
    path, fs = stored(direct, root, SEVERAL_BLOCKS), later(metadata_ttl="inf")
    fs.prefetch(path)
    if not is_checksum_saved:  # As in a folder of the first release.
        version = ObjectVersion(fs.client._session, run(fs.client._session.store.stat(path)))
        key = doubt.record_key(version)
        assert fs.client._session.disk.load_record(key, renew=False)
        fs.client._session.disk.save_record(key, None)
    proxy.reset()
    assert later(metadata_ttl="inf").cat(path) == SEVERAL_BLOCKS
    with later(metadata_ttl="inf").open(path) as file:
        assert b"".join(iter(lambda: file.read(10_000), b"")) == SEVERAL_BLOCKS
    assert proxy.requests == []


@only_minio
def test_an_append_does_not_store_a_damaged_download(proxy, fs, direct, root, large):
    for old in (SMALL, SEVERAL_BLOCKS, large):
        path = stored(direct, root, old)
        proxy.reset()
        damage(proxy, times=1)
        with fs.open(path, "ab") as file:
            file.write(b"new")
        assert direct.cat(path) == old + b"new"


@each_cloud
@pytest.mark.parametrize("call", ["append", "local_path"])
def test_a_sound_copy_in_ram_does_not_vouch_for_a_new_download(proxy, connect, direct, root, tmp_path, call):
    fs, path = connect(cache_block_size=64 * KIB), stored(direct, root, SEVERAL_BLOCKS)
    assert fs.cat(path) == SEVERAL_BLOCKS
    damage(proxy, times=1)
    if call == "append":
        with fs.open(path, "ab") as file:
            file.write(b"new")
        assert direct.cat(path) == SEVERAL_BLOCKS + b"new"
    else:
        with_disk = connect(cache_block_size=64 * KIB, cache_dir=tmp_path)  # The two share their RAM.
        with with_disk.local_path(path) as local, open(local, "rb") as file:
            assert file.read() == SEVERAL_BLOCKS


@each_cloud
def test_a_sound_copy_in_ram_does_not_vouch_for_a_prefetch_to_disk(
    proxy, fs, connect, direct, root, tmp_path
):
    fs.cat(path := stored(direct, root, SEVERAL_BLOCKS))
    damage(proxy, times=1)
    connect(cache_block_size=64 * KIB, cache_dir=tmp_path).prefetch(path)
    from_disk = connect(cache_block_size=64 * KIB, cache_dir=tmp_path, cache_bytes=0, verify_downloads=False)
    assert from_disk.cat(path) == SEVERAL_BLOCKS


def evict_and_damage(fs, proxy, path):
    session = fs.client._session
    session.pool.drop(session.cache_name(path))
    damage(proxy, times=1)


@each_cloud
@pytest.mark.parametrize("is_damaged", [True, False])
@pytest.mark.parametrize("reader", ["file", "calls"])
def test_an_eviction_midway_does_not_end_the_check(proxy, fs, direct, root, reader, is_damaged):
    path, cut = stored(direct, root, SEVERAL_BLOCKS), 100 * KIB
    if reader == "file":  # Its first read is then of a checked copy.
        fs.cat(path)
    with fs.open(path) as file:
        head = file.read(cut) if reader == "file" else fs.cat_file(path, 0, cut)
        evict_and_damage(fs, proxy, path)
        if not is_damaged:
            proxy.reset()
        with contextlib.suppress(*[OSError] * is_damaged):
            assert head + (file.read() if reader == "file" else fs.cat_file(path, cut)) == SEVERAL_BLOCKS


def read_range(fs, path, start, end, *, opens):
    if not opens:
        return fs.cat_file(path, start, end)
    with fs.open(path) as file:
        file.seek(start)
        return file.read(end - start)


@only("gcs", "azurite")
@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("history", ["hit", "part, then all", "most"])
@pytest.mark.parametrize("rest", ["ram", "disk", "none"])
def test_reads_that_follow_a_checked_copy_are_compared_with_it(
    proxy, fs, connect, direct, root, tmp_path, opens, history, rest
):
    path, size = stored(direct, root, SEVERAL_BLOCKS), len(SEVERAL_BLOCKS)
    cut = 260 * KIB if history == "most" else 100 * KIB  # The former brings every block.
    if history == "hit":
        fs.cat(path)
    assert read_range(fs, path, 0, cut, opens=opens) == SEVERAL_BLOCKS[:cut]
    if history == "part, then all":
        fs.cat(path)
    options = {"ram": {}, "disk": {"cache_dir": tmp_path}, "none": {"cache_bytes": 0}}[rest]
    later = connect(cache_block_size=64 * KIB, **options)
    evict_and_damage(fs, proxy, path)
    damage(proxy)
    with pytest.raises(OSError, match="The bytes that arrived"):
        read_range(later, path, cut, size, opens=opens)
    proxy.reset()
    assert read_range(later, path, cut, size, opens=opens) == SEVERAL_BLOCKS[cut:]


@only("gcs")
def test_a_failure_between_separate_reads_does_not_end_their_check(proxy, connect, direct, root):
    def read(start, end, flipped=None):
        def flip(request, forward):
            body = bytearray((reply := forward(request)).body)
            body[flipped - int(asked_range(request)[6:].partition("-")[0])] ^= 1
            return dataclasses.replace(reply, body=bytes(body))

        fs.client._session.pool.drop_all()
        proxy.reset()
        if flipped is not None:
            proxy.spoil(flip, method="GET", when=asked_range, times=1)
        return read_range(fs, path, start, end, opens=True)

    fs, data = connect(cache_block_size=4 * KIB), SEVERAL_BLOCKS[: 12 * KIB]
    path = stored(direct, root, data)
    assert read(0, 1000) == data[:1000]
    with pytest.raises(OSError, match="The bytes that arrived"):  # noqa: PT012
        read(1000, 9000, flipped=500)  # Only the copy in RAM is damaged, and not what is handed over.
        read(9000, len(data), flipped=10_000)


@only("gcs")
def test_a_file_is_not_served_a_damaged_block_in_place_of_a_checked_one(proxy, fs, direct, root):
    fs.cat(path := stored(direct, root, SEVERAL_BLOCKS))
    with fs.open(path) as file:
        file.read(1)
        pool, version = fs.client._session.pool, file._source
        pool._drop_block(pool.find(version.key, 0))
        damage(proxy, times=1)
        run(read_ranges(version, [(0, 1)], None, Policy(is_verified=False)))  # As read-ahead does.
        pool.find(version.key, 0).is_popular = True
        with pytest.raises(OSError, match="The bytes that arrived"):
            file.read(40 * KIB)
        assert file.read(40 * KIB) == SEVERAL_BLOCKS[1 : 40 * KIB + 1]


@only("gcs")
def test_a_small_object_that_is_evicted_midway_comes_whole_again(proxy, fs, direct, root):
    with fs.open(path := stored(direct, root, SMALL)) as file:
        file.read(1000)
        evict_and_damage(fs, proxy, path)
        with pytest.raises(OSError, match="The bytes that arrived"):
            file.read()
        assert file.read() == SMALL[1000:]


@only("gcs")
def test_reading_all_of_an_object_takes_no_crcs_of_its_blocks(fs, direct, root, monkeypatch):
    path, taken = stored(direct, root, SEVERAL_BLOCKS), []
    monkeypatch.setattr(BlockSums, "take", lambda sums, block: taken.append(block))
    for _ in range(2):
        with fs.open(path) as file:
            assert b"".join(iter(lambda: file.read(10_000), b"")) == fs.cat(path)
    fs.client._session.pool.drop_all()
    assert not taken


@only("gcs", "azurite")
@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("first", [100, 30 * KIB])
def test_many_objects_that_are_read_in_turn_are_checked(proxy, connect, direct, root, opens, first):
    data, paths = SEVERAL_BLOCKS[: 48 * KIB], [f"{root}/{number}" for number in range(40)]
    direct.pipe(dict.fromkeys(paths, data))
    fs, damaged = connect(cache_block_size=16 * KIB, cache_bytes=128 * KIB), paths[::13]

    def flip_the_first_byte(request, forward):
        reply = forward(request)
        return dataclasses.replace(reply, body=bytes([reply.body[0] ^ 1]) + reply.body[1:])

    for path in paths:
        proxy.reset()
        if path in damaged:
            proxy.spoil(flip_the_first_byte, method="GET", when=asked_range, times=1)
        assert (read_range(fs, path, 0, first, opens=opens) == data[:first]) == (path not in damaged)
    proxy.reset()
    for path in paths:
        failure = pytest.raises(OSError, match="The bytes that arrived")
        with failure if path in damaged else contextlib.nullcontext():
            assert read_range(fs, path, first, len(data), opens=opens) == data[first:]


@only("gcs")
def test_what_is_remembered_of_objects_is_bounded(connect, direct, root, monkeypatch):
    monkeypatch.setattr("warmfs.client.session._MAX_VERIFICATION_BYTES", 16 * KIB)
    fs, paths = connect(cache_bytes=0), [stored(direct, root, SMALL) for _ in range(10)]
    for path in paths:
        fs.cat_file(path, 0, 1)
    assert len(kept := fs.client._session.recent_verifications) == 5
    for start in range(0, 60, 2):
        fs.cat_file(paths[0], start, start + 1)
    assert len(kept) == 1


@only("gcs")
@pytest.mark.parametrize("tier", ["ram", "disk"])
@pytest.mark.parametrize("call", ["cat", "open", "prefetch"])
def test_what_was_cached_unchecked_is_not_trusted(proxy, connect, direct, root, tmp_path, tier, call):
    path = stored(direct, root, SMALL)
    options = {"cache_dir": tmp_path, "cache_bytes": 0} if tier == "disk" else {}
    careless = connect(verify_downloads=False, **options)
    damage(proxy, times=1)
    getattr(careless, call)(path)
    assert careless.cat(path) != SMALL  # It has cached the damage.
    assert connect(**options).cat(path) == SMALL


@only("gcs")
def test_what_is_small_only_to_others_is_checked_on_its_way_to_disk(proxy, connect, direct, root, tmp_path):
    path = stored(direct, root, SEVERAL_BLOCKS)
    damage(proxy, times=1)
    connect(cache_dir=tmp_path, cache_bytes=MIB).cat_file(path, 0, 1)
    assert connect(cache_dir=tmp_path).cat(path) == SEVERAL_BLOCKS


@each_cloud
def test_a_copy_whose_source_is_evicted_midway_is_checked(proxy, fs, direct, root):
    class Evicting(fsspec.Callback):
        def branched(self, *paths):
            return self

        def set_size(self, size):
            if size == len(SEVERAL_BLOCKS) and not evictions:  # The first part has been read.
                evictions.append(evict_and_damage(fs, proxy, path))

    fs.cat(path := stored(direct, root, SEVERAL_BLOCKS))
    target, evictions = f"memory://{uuid.uuid4().hex}/copy", []
    options = {"source_options": fs.storage_options, "target_options": {"part_size": 128 * KIB}}
    warmfs.copy(fs.unstrip_protocol(path), target, callback=Evicting(), **options)
    assert evictions
    assert warmfs.filesystem("memory").cat(target) == SEVERAL_BLOCKS


@only_moto
def test_an_append_in_equal_parts_does_not_store_a_damaged_remainder(proxy, connect, direct, root):
    path = stored(direct, root, old := random_bytes(5 * MIB + 1000))
    damage(proxy, times=1)
    with connect(fixed_upload_size=True).open(path, "ab") as file:
        file.write(b"new")
    assert direct.cat(path) == old + b"new"


@only_moto
def test_a_crc_from_an_unknown_server_is_believed(proxy, fs, direct, root):
    def rotten(request, forward):
        reply = faults.flip_a_byte_of_the_reply(request, forward)
        crc = base64.b64encode(zlib.crc32(SMALL).to_bytes(4)).decode()
        return dataclasses.replace(
            reply, headers=reply.headers | {"server": "x", "x-amz-checksum-crc32": crc}
        )

    path = stored(direct, root, SMALL)
    proxy.spoil(rotten)
    with pytest.raises(OSError, match="have the CRC32 "):
        fs.cat(path)


@only_moto
def test_an_etag_of_an_unknown_server_checks_a_stream_too(proxy, fs, bucket, root):
    bucket.client.put_object(Bucket=bucket.name, Key=key_of(root) + "/a", Body=SEVERAL_BLOCKS)
    proxy.spoil(faults.flip_a_byte_of_the_reply, method="GET", times=1)
    with fs.open(f"{root}/a") as file, pytest.raises(OSError, match="The bytes that arrived"):
        list(iter(lambda: file.read(10_000), b""))


@only_minio
def test_a_change_that_asking_for_the_checksum_shows_ends_the_trust(connect, direct, root, large, tmp_path):
    fs, path = connect(cache_dir=tmp_path, metadata_ttl="inf"), f"{root}/a"
    direct.pipe(path, large)
    assert fs.cat_file(path, 0, 1) == large[:1]
    assert connect(cache_dir=tmp_path, verify_downloads=False).cat(path) == large
    direct.pipe(path, SMALL)
    assert fs.cat(path) == SMALL


@only("gcs")
@pytest.mark.parametrize("data", [SMALL, SEVERAL_BLOCKS], ids=len)
@pytest.mark.parametrize("cache_bytes", [0, MIB])
def test_no_part_of_a_failed_version_is_served_until_it_proves_sound(
    proxy, connect, direct, root, data, cache_bytes
):
    fs, path = connect(cache_block_size=64 * KIB, cache_bytes=cache_bytes), stored(direct, root, data)
    damage(proxy)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat(path)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat_file(path, 0, 100)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.open(path).read(100)
    proxy.reset()
    assert fs.cat_file(path, 0, 100) == data[:100]
    proxy.reset()
    assert fs.cat_file(path, 0, 100) == data[:100]
    assert len(proxy.requests) == 1


@only("gcs")
def test_a_read_that_is_overtaken_by_the_last_one_gives_the_verdict(
    proxy, connect, direct, root, monkeypatch
):
    def overtaken(tally, *arguments, **options):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fs.cat_file, path, middle).result()
        return add(tally, *arguments, **options)

    fs, add = connect(cache_block_size=64 * KIB, cache_bytes=0), CrcTally.add
    path, middle = stored(direct, root, SEVERAL_BLOCKS), 260 * KIB
    monkeypatch.setattr(CrcTally, "add", overtaken)
    damage(proxy, times=1)
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat_file(path, 0, middle)


@only("gcs")
def test_a_copy_whose_parts_are_read_at_once_is_checked(proxy, connect, direct, root):
    options, target = connect(cache_bytes=0).storage_options, f"memory://{uuid.uuid4().hex}/copy"
    source = direct.unstrip_protocol(stored(direct, root, random_bytes(MIB) * 25))
    proxy.spoil(faults.flip_a_byte_of_the_reply, method="GET", when=asked_range)
    with pytest.raises(OSError, match="The bytes that arrived"):
        warmfs.copy(source, target, source_options=options)
    assert not warmfs.filesystem("memory").exists(target)


@only("gcs")
def test_a_signal_handlers_part_of_a_small_object_is_checked(proxy, fs, direct, root, monkeypatch):
    with fs.open(path := stored(direct, root, SMALL)) as file:
        file.read(1000)
        evict_and_damage(fs, proxy, path)
        monkeypatch.setattr("warmfs.client.read.ranges.handler_depth", lambda: 1)
        with pytest.raises(OSError, match="The bytes that arrived"):
            file.read()
        assert file.read() == SMALL[1000:]


def evict_from_disk(folder):
    blocks = list(folder.rglob("*.block"))
    assert blocks
    for block in blocks:
        block.unlink()


@only("gcs", "azurite")
@pytest.mark.parametrize("history", ["cat", "prefetch"])
def test_a_block_that_is_fetched_again_is_checked_by_itself(proxy, later, direct, root, tmp_path, history):
    getattr(later(), history)(path := stored(direct, root, SEVERAL_BLOCKS))
    evict_from_disk(tmp_path)
    damage(proxy, times=1)
    assert later().cat_file(path, 0, 64 * KIB) == SEVERAL_BLOCKS[: 64 * KIB]
    assert later().cat(path) == SEVERAL_BLOCKS


@only("gcs")
def test_the_block_that_opening_fetches_again_is_checked_by_itself(proxy, later, direct, root, tmp_path):
    later().prefetch(path := stored(direct, root, SEVERAL_BLOCKS))
    evict_from_disk(tmp_path)
    damage(proxy, times=1)
    with later().open(path) as file:
        assert file.read(64 * KIB) == SEVERAL_BLOCKS[: 64 * KIB]


@only("gcs")
@pytest.mark.parametrize("call", ["prefetch", "local_path"])
def test_a_large_object_that_was_kept_unchecked_is_not_trusted(proxy, later, direct, root, call):
    def read(**options):
        fs = later(metadata_ttl="inf", **options)
        if call == "prefetch":
            fs.prefetch(path)
            return fs.cat(path)
        with fs.local_path(path) as local, open(local, "rb") as file:
            return file.read()

    path = stored(direct, root, data := SEVERAL_BLOCKS * 4)
    damage(proxy, times=1)
    assert read(verify_downloads=False) != data
    assert read() == data
    proxy.reset()
    assert read(verify_downloads=False) == data
    assert proxy.requests == []


@only("gcs")
def test_an_unchecked_download_does_not_replace_a_checked_one(proxy, later, direct, root, tmp_path):
    later().cat(path := stored(direct, root, SMALL))
    with later(verify_downloads=False).open(path) as file:
        evict_from_disk(tmp_path)
        damage(proxy, times=1)
        assert file.read() != SMALL
    assert later().cat(path) == SMALL


@only("gcs")
@pytest.mark.usefixtures("too_large_to_seal")
def test_a_small_object_that_others_left_in_pieces_is_checked(proxy, later, connect, direct, root, tmp_path):
    path, middle = stored(direct, root, SEVERAL_BLOCKS), 192 * KIB
    damage(proxy, times=1)
    assert later().cat_file(path, 0, middle) != SEVERAL_BLOCKS[:middle]
    later().cat_file(path, middle)
    assert connect(cache_dir=tmp_path, clock=warmfs.FakeClock()).cat(path) == SEVERAL_BLOCKS
