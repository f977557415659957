import io
import pickle
import tarfile
import zlib

import pytest

from tests.data.shards import archive, shard
from warmfs.data import Snapshot, TarIndex
from warmfs.data.samples import decoded, read_samples
from warmfs.data.tar import IndexedSamples, walk
from warmfs.stores.blocking import BytesDownload
from warmfs.stores.checksums import DamagedDownload
from warmfs.stores.memory import MemoryStore

LONG = "é" * 120
MEMBERS = [("BZh.x/", None), ("BZh.x/1.seg.PNG", b"a"), ("README", b"?"), ("BZh.x/1.txt", b"")]
MEMBERS += [("__meta__/1.json", b"?"), ("d/.hidden", b"?"), (f"{LONG}.txt", b"b" * 600), ("2.txt", b"c")]
SAMPLES = [
    {"__key__": "BZh.x/1", "__url__": "u", "seg.png": b"a", "txt": b""},
    {"__key__": LONG, "__url__": "u", "txt": b"b" * 600},
    {"__key__": "2", "__url__": "u", "txt": b"c"},
]


def samples_at(index, *numbers):
    source = IndexedSamples(index)
    return [decoded(source, *each) for each in read_samples(source, numbers)]


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_by_key_and_a_walk_can_start_after_any_sample(compression, form):
    data = archive(MEMBERS, compression, format=form)
    found = list(walk(io.BytesIO(data), "u"))
    assert [each.sample for each in found] == SAMPLES
    for count, each in enumerate(found, 1):
        assert list(walk(io.BytesIO(data), "u", each.end)) == found[count:]


def test_a_damaged_shard_loses_no_sample_in_silence():
    sound, packed = shard(range(3), size=100), shard(range(3), "gz")
    flipped = sound[:2048] + b"x" + sound[2049:]
    for data in [
        b"",
        b"no tar" * 200,
        flipped,
        *(sound[:size] for size in range(256, 3 * 2048 + 512, 256)),
        sound * 2,
        packed[:-5],
        packed[:99],
    ]:
        with pytest.raises(ValueError, match="'u' is not a whole tar archive"):
            list(walk(io.BytesIO(data), "u"))
    with pytest.raises(ValueError, match=r"'1\.TXT' twice"):
        list(walk(io.BytesIO(archive([("1.txt", b""), ("1.TXT", b"")])), "u"))


def test_an_index_reads_just_its_samples(fs, root, url, cold, ranges):
    fs.pipe(
        {f"{root}/0.tar": shard(range(5)), f"{root}/1.tar": archive([]), f"{root}/2.tar": archive(MEMBERS)}
    )
    built = TarIndex.build(Snapshot.take(f"{url}/*.tar"), keep_at=f"{url}/index")
    index = TarIndex.load(f"{url}/index", Snapshot.take(f"{url}/*.tar", **cold()))
    assert len(index) == len(pickle.loads(pickle.dumps(built))) == 8
    ranges.clear()
    (sample,) = samples_at(index, 3)
    assert sample == {"__key__": "3", "__url__": f"{url}/0.tar", "cls": b"3", "jpg": b"3"}
    assert ranges == [(f"{root}/0.tar", 3 * 2048, 4 * 2048)]
    assert [each | {"__url__": "u"} for each in samples_at(index, 5, 6, 7)] == SAMPLES


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_does_not_leave_a_sample_without_its_field(kind):
    def with_link(name):
        link = tarfile.TarInfo(name)
        link.type, link.linkname = kind, "0.jpg"
        return list(walk(io.BytesIO(link.tobuf() + shard([1])), "u"))

    assert len(with_link("latest")) == 1
    with pytest.raises(ValueError, match=r"'1\.png' as a link.*--dereference"):
        with_link("1.png")


def test_an_index_has_the_crc_of_each_range(fs, root, url):
    fs.pipe(f"{root}/0.tar", data := archive(MEMBERS, pax_headers={"comment": "as git writes"}))
    source = IndexedSamples(TarIndex.build(Snapshot.take(url)))
    parts = list(map(source.part, range(3)))
    assert [part.crc32 for part in parts] == [zlib.crc32(data[part.span]) for part in parts]


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_damaged_sample_is_fetched_again_and_is_not_kept(
    fs, root, url, cold, tmp_path, monkeypatch, has_disk
):
    fs.pipe(f"{root}/0.tar", data := shard(range(3), size=600_000))
    TarIndex.build(Snapshot.take(url), keep_at=tmp_path / "index")
    index = TarIndex.load(tmp_path / "index", Snapshot.take(url, **cold(cache_dir=has_disk and tmp_path)))
    read, damages = MemoryStore.read, [True] * 4

    def spoiled(store, name, start, end, version=None):
        sound = read(store, name, start, end, version)
        body = bytearray(data[sound.position : sound.end])
        body[5000] ^= damages.pop() if damages else 0
        return BytesDownload(sound.entry, sound.position, memoryview(body))

    monkeypatch.setattr(MemoryStore, "read", spoiled)
    with pytest.raises(DamagedDownload):
        samples_at(index, 0)
    assert samples_at(index, 0)[0]["jpg"] == b"0" * 600_000
    assert not damages


def test_what_cannot_be_indexed_is_refused(fs, root, url):
    fs.pipe({f"{root}/0.tar": shard([1]), f"{root}/1.tgz": shard([2], "gz")})
    TarIndex.build(Snapshot.take(f"{url}/0.tar")).save(f"{url}/index")
    with pytest.raises(ValueError, match=r"1\.tgz' is compressed.*use TarStream"):
        TarIndex.build(Snapshot.take(f"{url}/*.t*"))
    fs.pipe(f"{root}/0.tar", shard([3]))
    with pytest.raises(ValueError, match="index of other shards"):
        TarIndex.load(f"{url}/index", Snapshot.take(f"{url}/0.tar"))
    with pytest.raises(ValueError, match="not a saved snapshot"):
        Snapshot.load(f"{url}/index")
