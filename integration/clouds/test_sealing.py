"""An object that becomes whole on disk is checked, although each process reads only a slice of it."""

import contextlib

import pytest

import warmfs
from integration.clouds.conftest import only
from integration.clouds.test_checksums import SEVERAL_BLOCKS, damage, each_cloud, read_range, stored
from tests.helpers import KIB
from tools import fault_proxy as faults
from warmfs.cache.disk import Claimant, DiskObject
from warmfs.client.read import sealing, verification
from warmfs.client.read.ranges import fetch_ahead
from warmfs.client.read.versions import Extent, ObjectVersion, RangeRequest
from warmfs.data import Snapshot
from warmfs.runtime.loop import run

DATA, BLOCK = SEVERAL_BLOCKS, 64 * KIB
MIDDLE, SIZE = 3 * BLOCK, len(DATA)
HEAD, TAIL = DATA[:MIDDLE], DATA[MIDDLE:]


@pytest.fixture
def process(connect, tmp_path):
    def start(**options):
        verification._in_use.clear()
        return connect(cache_block_size=BLOCK, cache_dir=tmp_path, clock=warmfs.FakeClock(), **options)

    return start


@pytest.fixture
def path(direct, root):
    return stored(direct, root, DATA)


@pytest.fixture(autouse=True)
def background(monkeypatch):
    """Checks that have been left to the background. They run only when the test says."""
    waiting = []
    monkeypatch.setattr(sealing, "spawn", lambda work, scope: waiting.append(work))
    yield waiting
    for work in waiting:
        work.close()


@pytest.fixture
def huge(monkeypatch):
    monkeypatch.setattr(sealing, "_AWAITED_BYTES", 0)
    monkeypatch.setattr(sealing, "_AWAITED_READS", 0)


@pytest.fixture
def checks(monkeypatch):
    """One for each time that an object is read again from disk."""
    made, maker = [], sealing.SealMaker
    monkeypatch.setattr(sealing, "SealMaker", lambda *arguments: made.append(1) or maker(*arguments))
    return made


@pytest.fixture
def damaged_head(proxy, process, path):
    damage(proxy, times=1)
    assert process().cat_file(path, 0, MIDDLE) != HEAD


def finish(background):
    while background:
        run(background.pop())


def version_of(fs, path):
    session = fs.client._session
    return ObjectVersion(session, run(session.store.stat(path)))


def store_unnoticed(fs, path, start=0):
    """As a process does that is killed just after its last write."""
    disk = version_of(fs, path).disk
    for at in range(start, SIZE, BLOCK):
        assert disk.store(at, memoryview(DATA)[at : at + BLOCK])


@each_cloud
@pytest.mark.usefixtures("damaged_head")
@pytest.mark.parametrize("opens", [False, True])
def test_whoever_stores_the_last_slice_finds_the_damage(process, path, opens):
    assert read_range(process(), path, MIDDLE, SIZE, opens=opens) == TAIL
    assert not version_of(process(), path).disk.has(0, 1)
    assert process().cat_file(path, 0, MIDDLE) == HEAD


@only("gcs")
def test_damage_that_was_handed_over_is_reported_though_a_retry_has_failed_too(proxy, process, path):
    def is_from_the_start(request):
        return request.headers.get("range", "").startswith("bytes=0-")

    fs = process(cache_bytes=0)
    proxy.spoil(faults.flip_a_byte_of_the_reply, when=is_from_the_start, times=2)
    assert fs.cat_file(path, 0, MIDDLE) != HEAD
    store_unnoticed(fs, path, MIDDLE + BLOCK)
    assert fs.cat_file(path, MIDDLE, MIDDLE + BLOCK) == TAIL[:BLOCK]
    with pytest.raises(OSError, match="The bytes that arrived"):
        fs.cat_file(path, MIDDLE + BLOCK)


@each_cloud
def test_sound_slices_are_checked_once_and_sealed(proxy, process, path, checks):
    assert process().cat_file(path, MIDDLE) == TAIL
    assert process().cat_file(path, 0, MIDDLE) == HEAD
    assert version_of(process(), path).disk.load_seal()
    proxy.reset()
    assert process().cat_file(path, 0, MIDDLE) == HEAD
    assert (len(checks), len(proxy.requests)) == (1, 1)


@each_cloud
@pytest.mark.usefixtures("damaged_head")
@pytest.mark.parametrize("opens", [False, True])
def test_the_next_reader_makes_up_for_a_process_that_was_killed(process, path, opens):
    store_unnoticed(process(), path, MIDDLE)
    assert read_range(process(), path, 0, MIDDLE, opens=opens) == HEAD


@only("gcs")
@pytest.mark.usefixtures("damaged_head", "huge")
def test_no_read_waits_for_a_huge_object_and_one_process_checks_it(process, path, background, checks):
    for _ in range(3):
        assert process().cat_file(path, MIDDLE) == TAIL
    assert (len(background), checks) == (3, [])
    disk = version_of(process(), path).disk
    with contextlib.closing(Claimant(disk.tier.claims)) as another:
        assert another.take(disk.identity.hex())
        run(background.pop())
    assert checks == []
    finish(background)
    assert len(checks) == 1
    assert process().cat_file(path, 0, MIDDLE) == HEAD


@only("gcs")
@pytest.mark.usefixtures("huge")
@pytest.mark.parametrize("opens", [False, True])
def test_a_failure_in_the_background_does_not_hide_what_was_handed_over(
    proxy, process, path, background, opens
):
    store_unnoticed(process(), path, MIDDLE)
    damage(proxy, times=1)
    fs = process()
    file = fs.open(path) if opens else None
    assert (file.read(MIDDLE) if opens else fs.cat_file(path, 0, MIDDLE)) != HEAD
    assert background
    finish(background)
    with pytest.raises(OSError, match="The bytes that arrived"):
        file.read() if opens else fs.cat_file(path, MIDDLE)


@only("gcs")
@pytest.mark.usefixtures("damaged_head")
def test_blocks_that_were_read_ahead_complete_an_object(process, path, background):
    run(fetch_ahead(version_of(process(), path), RangeRequest(MIDDLE, SIZE, [Extent(MIDDLE, SIZE)])))
    finish(background)
    assert not version_of(process(), path).disk.has(0, 1)


@only("gcs")
@pytest.mark.usefixtures("huge")
def test_a_block_that_comes_while_another_process_finds_it_missing(process, path, background, monkeypatch):
    def overtaken(disk, end):
        found = look(disk, end)
        monkeypatch.setattr(DiskObject, "end_of_last_gap", look)
        process().cat_file(path, 0, BLOCK)
        finish(background)
        return found

    look = DiskObject.end_of_last_gap
    process().cat_file(path, BLOCK)
    monkeypatch.setattr(DiskObject, "end_of_last_gap", overtaken)
    finish(background)
    assert version_of(process(), path).disk.load_seal()


@only("gcs")
@pytest.mark.parametrize("stop", [SIZE, SIZE - 2])
def test_a_file_that_fetches_everything_is_read_again_only_if_it_stops_short(
    process, path, background, checks, stop
):
    with process(cache_bytes=0).open(path) as file:
        assert b"".join(iter(lambda: file.read(min(BLOCK, stop - file.tell())), b"")) == DATA[:stop]
    finish(background)
    assert version_of(process(), path).disk.load_seal()
    assert len(checks) == (stop < SIZE)


@only("gcs")
def test_reads_of_an_object_with_a_gap_look_through_it_once(process, path, monkeypatch):
    store_unnoticed(process(), path, 2 * BLOCK)
    look, looks = DiskObject.end_of_last_gap, []
    monkeypatch.setattr(DiskObject, "end_of_last_gap", lambda *given: looks.append(1) or look(*given))
    fs = process(cache_bytes=0)
    for start in (2 * BLOCK, 0, MIDDLE, 1):
        fs.cat_file(path, start, start + 1)
    assert len(looks) == 1


@only("gcs")
def test_an_object_with_no_checksum_is_asked_about_once(process, path, checks, monkeypatch):
    async def no_checksum(store, name, entry):
        asked.append(name)

    store_unnoticed(fs := process(), path)
    monkeypatch.setattr(type(fs.client._session.store), "checksum", no_checksum)
    asked = []
    for _ in range(2):
        assert process().cat_file(path, 0, MIDDLE) == HEAD
    assert (asked, checks) == ([path], [])


@only("minio", "gcs")
@pytest.mark.usefixtures("huge")
@pytest.mark.parametrize("is_checksum_saved", [False, True])
def test_an_offline_reader_makes_no_request(proxy, process, path, background, is_checksum_saved):
    process(metadata_ttl="inf").prefetch(path)
    (version := version_of(process(), path)).disk.save_seal(None)
    if not is_checksum_saved:
        version.disk.tier.save_record(verification.record_key(version), None)
    proxy.reset()
    assert process(metadata_ttl="inf").cat_file(path, 0, MIDDLE) == HEAD
    finish(background)
    assert (proxy.requests, bool(version.disk.load_seal())) == ([], is_checksum_saved)


@only("minio")
def test_nor_does_the_reader_of_a_snapshot(proxy, bucket, process, path, tmp_path):
    options = bucket.options(proxy.url) | {"cache_dir": tmp_path, "cache_block_size": BLOCK, "cache_bytes": 0}
    (snapshot := Snapshot.take([f"s3://{path}"], **options)).prefetch()
    (version := version_of(process(), path)).disk.save_seal(None)
    version.disk.tier.save_record(verification.record_key(version), None)
    snapshot.save(saved := tmp_path / "snapshot")
    verification._in_use.clear()
    later = Snapshot.load(saved, **options, skip_instance_cache=True)
    proxy.reset()
    assert (later.read(0, 0, MIDDLE), proxy.requests) == (HEAD, [])
