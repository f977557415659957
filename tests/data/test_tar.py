import io
import pickle
import tarfile

import pytest

from tests.data.shards import archive, shard
from warmfs.data import Snapshot, TarIndex
from warmfs.data.samples import read_samples
from warmfs.data.tar import IndexedSamples, walk

LONG = "é" * 120
MEMBERS = [("BZh.x/", None), ("BZh.x/1.seg.PNG", b"a"), ("README", b"?"), ("BZh.x/1.txt", b"")]
MEMBERS += [("__meta__/1.json", b"?"), ("d/.hidden", b"?"), (f"{LONG}.txt", b"b" * 600), ("2.txt", b"c")]
SAMPLES = [
    {"__key__": "BZh.x/1", "__url__": "u", "seg.png": b"a", "txt": b""},
    {"__key__": LONG, "__url__": "u", "txt": b"b" * 600},
    {"__key__": "2", "__url__": "u", "txt": b"c"},
]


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
        sound[:1540],
        sound[:2100],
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
    (sample,) = read_samples(IndexedSamples(index), [3])
    assert sample == {"__key__": "3", "__url__": f"{url}/0.tar", "cls": b"3", "jpg": b"3"}
    assert ranges == [(f"{root}/0.tar", 3 * 2048, 4 * 2048)]
    assert [each | {"__url__": "u"} for each in read_samples(IndexedSamples(index), [5, 6, 7])] == SAMPLES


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
