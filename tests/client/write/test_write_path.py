"""Parts, their memory, and writers that nobody closes."""

import contextlib
import dataclasses
import errno
import gc
import gzip
import threading

import pytest

import warmfs
from tests.helpers import KIB, MIB, WAIT, random_bytes, run_python, start_fork
from warmfs.client.write import multipart, unclosed, upload
from warmfs.client.write.multipart import PartSizes
from warmfs.stores import memory
from warmfs.stores.base import Limits


@pytest.fixture
def limit_parts(monkeypatch):
    return lambda **limits: monkeypatch.setattr(
        memory.MemoryStore, "limits", dataclasses.replace(Limits(), **limits)
    )


@pytest.fixture
def on_part(monkeypatch):
    """Calls a hook, with the part's number and data, before the memory store takes each part."""
    put_part = memory._Upload.put_part

    def install(hook):
        def hooked(upload, number, offset, *pieces):
            hook(number, *pieces)
            put_part(upload, number, offset, *pieces)

        monkeypatch.setattr(memory._Upload, "put_part", hooked)

    return install


def test_a_stream_of_more_than_ten_thousand_first_size_parts_completes(make_fs, root, limit_parts, on_part):
    limit_parts(first_part_size=16)
    numbers, data, fs = [], random_bytes(16 * 25_000), make_fs()
    on_part(lambda number, _: numbers.append(number))
    with fs.open(f"{root}/a", "wb") as file:
        file.write(data)
    assert fs.cat(f"{root}/a") == data
    assert sorted(numbers) == list(range(1, len(numbers) + 1))
    assert 1000 < len(numbers) <= 10_000


def test_the_default_parts_reach_five_tebibytes():
    sizes = PartSizes(Limits(), None, None)
    assert sum(sizes.size(number) for number in range(1, 10_001)) > 5 * 2**40
    assert sizes.size(10_000) <= Limits().max_part_size


def test_fixed_parts_are_equal_and_running_out_keeps_the_old_object(make_fs, root, limit_parts, on_part):
    limit_parts(max_parts=20)
    fs, sizes = make_fs(part_size=10), []
    on_part(lambda _, data: sizes.append(len(data)))
    fs.pipe(f"{root}/a", bytes(195))
    assert sorted(sizes) == [5] + [10] * 19
    with pytest.raises(OSError, match="raise part_size"), fs.open(f"{root}/a", "wb") as file:
        file.write(bytes(201))
    assert fs.size(f"{root}/a") == 195


def test_parts_go_in_parallel_before_close(make_fs, root, on_part):
    together = threading.Barrier(5, timeout=WAIT)
    on_part(lambda number, _: number > 4 or together.wait())
    with make_fs(part_size=KIB).open(f"{root}/a", "wb") as file:
        file.write(bytes(4 * KIB + 1))
        together.wait()
    assert make_fs().size(f"{root}/a") == 4 * KIB + 1


def test_upload_buffers_are_bounded_and_reused(make_fs, root, monkeypatch):
    allocated, allocate = [], multipart.allocate
    for module in (multipart, upload):
        monkeypatch.setattr(
            module, "allocate", lambda size, **how: allocated.append(size) or allocate(size, **how)
        )
    is_full, reserve = threading.Event(), multipart.PartBuffers.reserve  # Nothing is sent until then.
    monkeypatch.setattr(multipart.PartBuffers, "reserve", lambda *given: reserve(*given) or is_full.set())
    monkeypatch.setattr(memory._Upload, "put_part", lambda *_: is_full.wait(WAIT))
    fs = make_fs(cache_bytes=0)
    with fs.open(f"{root}/a", "wb") as file:
        for _ in range(256):
            file.write(bytes(MIB))
    assert sum(allocated) == (64 + 8) * MIB


def test_a_failed_part_fails_every_later_call_and_is_logged(make_fs, root, on_part, limit_parts, caplog):
    def fail(number, _):
        if number == 2:
            raise OSError(errno.ENOSPC, "full")

    limit_parts(max_parts=10**9)  # Without the GIL, the writer may get far ahead of the senders.
    on_part(fail)
    fs = make_fs(part_size=10)
    file = fs.open(f"{root}/a", "wb")
    with pytest.raises(OSError, match="full"):  # noqa: PT012
        while True:
            file.write(bytes(10))
    for call in (lambda: file.write(b"x"), file.close):
        with pytest.raises(OSError, match=r"Nothing was written.*full"):
            call()
    assert not fs.exists(f"{root}/a")
    assert caplog.text.count("Nothing was written") == 1


def test_a_large_copy_goes_in_parts(make_fs, root, limit_parts, monkeypatch):
    limit_parts(max_whole_copy=100)
    monkeypatch.setattr(memory.MemoryStore, "copy", None)
    fs, data = make_fs(), random_bytes(1010)
    fs.pipe(f"{root}/a", data)
    fs.cp(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == data


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_text_writer_in_a_reference_cycle_is_written_whole(make_fs, root, compression):
    fs = make_fs()
    cycle = [fs.open(f"{root}/a", "w", compression=compression)]
    cycle.append(cycle)
    cycle[0].write("text")
    del cycle
    gc.collect()
    assert (gzip.decompress if compression else bytes)(fs.cat(f"{root}/a")) == b"text"


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zip"])
def test_a_compressed_file_is_written_whole_or_discarded_quietly(make_fs, root, compression):
    fs = make_fs()
    with fs.open(f"{root}/a", "wb", compression=compression) as file:
        file.write(b"kept")
    file = fs.open(f"{root}/a", "wb", compression=compression)
    file.write(b"dropped")
    file.discard()
    del file
    gc.collect()  # A finalizer's complaint fails the test.
    with fs.open(f"{root}/a", compression=compression) as file:
        assert file.read() == b"kept"


def test_collection_in_the_middle_of_an_operation_hands_the_write_to_another_thread(
    make_fs, root, monkeypatch
):
    fs, written = make_fs(), threading.Event()
    holder = [fs.open(f"{root}/a", "wb")]
    holder[0].write(b"data")
    put, stat, writers = memory.MemoryStore.put, memory.MemoryStore.stat, []

    def noting_put(*arguments):
        put(*arguments)
        writers.append(threading.get_ident())
        written.set()

    monkeypatch.setattr(memory.MemoryStore, "put", noting_put)
    monkeypatch.setattr(memory.MemoryStore, "stat", lambda *arguments: (holder.clear(), stat(*arguments))[1])
    fs.exists(f"{root}/other")
    assert written.wait(WAIT)
    assert writers != [threading.get_ident()]
    assert fs.cat(f"{root}/a") == b"data"


@pytest.mark.parametrize(
    "opener",
    [
        "warmfs.open(url, 'w')",
        "warmfs.open(url, 'w', compression='gzip')",
        "fsspec.open(url, 'w').open()",
        "fsspec.open(url, 'w', compression='gzip').open()",
    ],
)
def test_a_writer_left_open_is_written_at_exit(tmp_path, opener):
    script = f"import sys, fsspec, warmfs; url = sys.argv[1]; file = {opener}; file.write('text')"
    result = run_python(script, f"warm+file://{tmp_path}/a")
    assert (result.returncode, result.stderr) == (0, "")
    assert (gzip.decompress if "gzip" in opener else bytes)((tmp_path / "a").read_bytes()) == b"text"


def test_a_crash_does_not_publish_what_was_left_open(tmp_path):
    (tmp_path / "a").write_text("old")
    script = (
        "import sys, warmfs; file = warmfs.open(sys.argv[1], 'wb', part_size=1); file.write(b'half'); 1 / 0"
    )
    assert "Nothing was written" in run_python(script, tmp_path / "a").stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_child_that_exits_normally_leaves_its_parents_writer_alone(tmp_path):
    script = """
        import os, sys, warmfs
        with warmfs.open(sys.argv[1], "wb", part_size=2) as file:
            file.write(b"first")
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(os.path.exists(sys.argv[1]))
            file.write(b" second")
    """
    assert run_python(script, tmp_path / "a").stdout == "False\n"
    assert (tmp_path / "a").read_bytes() == b"first second"


def test_closed_writers_are_not_kept(root):
    with warmfs.open(f"memory://{root}/a", "wb") as file:
        assert file in unclosed._open_writers
    assert file not in unclosed._open_writers


def test_a_child_forked_inside_a_transaction_writes_for_itself(tmp_path):
    fs = warmfs.filesystem("file")
    with fs.transaction:
        start_fork(lambda: fs.pipe(tmp_path / "a", b"child"))()
        assert (tmp_path / "a").read_bytes() == b"child"


def test_large_bytes_are_sent_as_they_are_and_all_else_is_copied(make_fs, root, on_part):
    frozen, changing, sent = random_bytes(3 * MIB), bytearray(random_bytes(3 * MIB, 1)), []
    writes = [b"head", frozen, changing, frozen, b"between", memoryview(frozen)[1:], frozen, frozen, b"tail"]
    expected = b"".join(writes)
    on_part(lambda number, *pieces: sent.extend(pieces))
    with (fs := make_fs()).open(f"{root}/a", "wb") as file:
        for data in writes:
            file.write(data)
            if data is changing:
                changing[:] = bytes(len(changing))
    assert fs.cat(f"{root}/a") == expected
    assert sum(len(piece) for piece in sent if piece.obj is frozen) == 4 * len(frozen)


@pytest.mark.parametrize("mode", ["wb", "ab"])
@pytest.mark.parametrize("is_deferred", [False, True])
def test_such_bytes_in_an_object_of_one_part(make_fs, root, mode, is_deferred):
    fs, data = make_fs(), random_bytes(MIB)
    fs.pipe(f"{root}/a", b"old")
    with fs.transaction if is_deferred else contextlib.nullcontext(), fs.open(f"{root}/a", mode) as file:
        file.writelines([b"<", data, data, b">"])
    assert fs.cat(f"{root}/a") == b"old" * (mode == "ab") + b"<" + data + data + b">"
