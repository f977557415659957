"""A file that is being written gets the bytes that a local one would, or leaves the old object."""

import contextlib
import gzip
import io
import random
import wave
import zipfile

import fsspec
import pytest

import warmfs
from tests.helpers import MIB, random_bytes


@pytest.mark.parametrize("part_size", [16, 64, 1024])
def test_random_seeks_give_the_right_bytes_or_the_old_object(make_fs, root, tmp_path, part_size):
    fs, written = make_fs(part_size=part_size), 0
    for seed in range(60):
        chance = random.Random(seed)
        fs.pipe(f"{root}/a", b"old")
        file, has_failed = fs.open(f"{root}/a", "wb"), False
        with open(tmp_path / "a", "wb") as local:
            for _ in range(12):
                name, *arguments = chance.choice(
                    [("write", chance.randbytes(chance.randrange(30)))] * 4
                    + [("seek", chance.randrange(20)), ("seek", chance.randrange(3), io.SEEK_CUR)]
                    + [("seek", 0, io.SEEK_END), ("tell",), chance.choice([("tell",), ("truncate",)])]
                )
                expected = getattr(local, name)(*arguments)
                try:
                    assert getattr(file, name)(*arguments) == expected or has_failed
                except OSError:
                    has_failed = True
        with pytest.raises(OSError, match="Nothing") if has_failed else contextlib.nullcontext():
            file.close()
        assert fs.cat(f"{root}/a") == (b"old" if has_failed else (tmp_path / "a").read_bytes())
        written += not has_failed
    assert written >= (60 if part_size == 1024 else 10)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_bytes_that_were_not_copied_can_be_patched(make_fs, root, is_deferred):
    fs, data = make_fs(part_size=MIB), random_bytes(3 * MIB + 500)
    with fs.transaction if is_deferred else contextlib.nullcontext(), fs.open(f"{root}/a", "wb") as file:
        file.write(data)
        file.seek(1)
        file.write(b"head")
        file.seek(-2, io.SEEK_END)
        file.write(b"tail")
    assert fs.cat(f"{root}/a") == data[:1] + b"head" + data[5:-2] + b"tail"


def test_a_sound_file_gets_its_header(make_fs, root):
    def record(file):
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            for seed in range(10):
                sound.writeframes(random_bytes(100, seed))

    record(expected := io.BytesIO())
    with make_fs(part_size=64).open(f"{root}/a", "wb") as file:
        record(file)
    assert make_fs().cat(f"{root}/a") == expected.getvalue()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_archive_is_streamed(make_fs, root, compression):
    fs, members = make_fs(part_size=64), {name: random_bytes(500, name) for name in "abc"}
    with fs.open(f"{root}/a", "wb", compression=compression) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    with zipfile.ZipFile(io.BytesIO(fs.open(f"{root}/a", compression=compression).read())) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == members


@pytest.mark.parametrize("old", [None, b"old"])
@pytest.mark.parametrize("position", [0, 5, 99])
def test_an_append_writes_at_the_end_wherever_it_has_sought(make_fs, root, tmp_path, old, position):
    fs, ends = make_fs(), []
    if old:
        fs.pipe(f"{root}/a", old)
        (tmp_path / "a").write_bytes(old)
    with fs.open(f"{root}/a", "ab") as ours, open(tmp_path / "a", "ab", buffering=0) as local:
        for file in (ours, local):
            file.write(b"????body")
            file.seek(position)
            file.write(b"size")
            ends.append(file.tell())
    assert (fs.cat(f"{root}/a"), ends[0]) == ((tmp_path / "a").read_bytes(), ends[1])


def in_a_batch(url, mode, **options):
    return fsspec.open_files([url], mode, **options)[0]


either_opener = pytest.mark.parametrize("opener", [warmfs.open, fsspec.open, in_a_batch])


@either_opener
@pytest.mark.parametrize(
    ("mode", "compression"), [("ab", "gzip"), ("wb", "gzip"), ("wt", "bz2"), ("wb", "xz"), ("wb", "zip")]
)
@pytest.mark.parametrize("going_back", ["seek", "truncate"])
def test_a_patch_that_cannot_be_made_is_not_published_though_its_error_is_swallowed(
    make_fs, root, opener, mode, compression, going_back
):
    (fs := make_fs()).pipe(f"{root}/a", b"old")
    stack = contextlib.ExitStack()
    file = stack.enter_context(opener(f"warm+memory://{root}/a", mode, compression=compression))
    for step, given in (("write", b"????body"), (going_back, 0), ("write", b"size")):
        with contextlib.suppress(OSError):
            getattr(getattr(file, "buffer", file), step)(given)
    with pytest.raises(OSError, match="Nothing was written"):
        stack.close()
    assert fs.cat(f"{root}/a") == b"old"


@either_opener
def test_a_compressed_file_fills_a_gap_with_zeros(make_fs, root, opener):
    with opener(f"warm+memory://{root}/a", "wb", compression="gzip") as file:
        file.write(b"a")
        assert (file.seek(MIB), file.seek(2, io.SEEK_CUR)) == (MIB, MIB + 2)
        file.write(b"b")
    assert gzip.decompress(make_fs().cat(f"{root}/a")) == b"a" + bytes(MIB + 1) + b"b"


@either_opener
def test_a_compressed_append_counts_its_position_as_it_writes(make_fs, root, opener):
    make_fs().pipe(f"{root}/a", gzip.compress(b"old"))
    with opener(f"warm+memory://{root}/a", "ab", compression="gzip") as file:
        start = file.seek(0)
        file.seek(start + 2)
        file.write(b"new")
        assert file.tell() == start + 5
    assert gzip.decompress(make_fs().cat(f"{root}/a")) == b"old\0\0new"


@either_opener
def test_an_append_does_not_hide_a_zip_archive(make_fs, root, opener):
    with opener(url := f"warm+memory://{root}/a", "ab", compression="zip") as file:
        file.write(b"old")
    with pytest.raises(ValueError, match="Cannot append"), opener(url, "ab", compression="zip") as file:
        file.write(b"new")
    assert warmfs.open(url, compression="zip").read() == b"old"


def test_a_codec_that_a_program_takes_from_fsspec_leaves_the_file_open(make_fs, root):
    with make_fs().open(f"{root}/a", "wb") as file:
        for piece in (b"one", b"two"):
            with fsspec.compression.compr["gzip"](file, mode="wb") as member:
                member.write(piece)
    assert gzip.decompress(make_fs().cat(f"{root}/a")) == b"onetwo"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("modes", ["waa", "aa", "xa"])
@pytest.mark.parametrize("compression", [None, "gzip"])
@either_opener
def test_text_has_one_byte_order_mark(make_fs, root, encoding, modes, opener, compression):
    for mode in modes:
        with opener(
            f"warm+memory://{root}/a", f"{mode}t", encoding=encoding, compression=compression
        ) as file:
            file.write("é")
    data = make_fs().cat(f"{root}/a")
    assert (gzip.decompress(data) if compression else data) == ("é" * len(modes)).encode(encoding)


def test_a_gfile_patches_its_header(make_fs, root):
    with warmfs.gfile.GFile(f"memory://{root}/a", "w") as file:
        file.write("????body")
        file.seek(0)
        file.write("size")
        assert (file.tell(), file.size()) == (4, 8)
    assert make_fs().cat(f"{root}/a") == b"sizebody"
