import contextlib
import dataclasses
import gzip
import io
import pickle
import re
import zlib

import fsspec
import numpy as np
import pytest

import warmfs
from tests.helpers import in_threads, start_fork

pytestmark = pytest.mark.needs("writing")


class Boom(Exception):
    pass


@pytest.fixture
def path(fs, root):
    fs.pipe(f"{root}/a", b"old")
    return f"{root}/a"


@pytest.fixture(params=["fs.open", "warmfs.open", "fsspec.open"])
def opener(request, fs, site):
    if request.param == "fs.open":
        return lambda mode, **how: fs.open(site.url("a"), mode, **how)
    function = warmfs.open if request.param == "warmfs.open" else fsspec.open
    return lambda mode, **how: function(site.url("a"), mode, **how, **site.settings())


def test_a_write_appears_whole_at_close(fs, rival, path, large):
    with fs.open(path, "wb") as file:
        assert (file.tell(), file.write(b"abcd"), file.tell()) == (0, 4, 4)
        assert (file.readable(), file.seekable(), file.writable()) == (False, True, True)
        file.write(large)
        file.flush()
        assert rival.cat(path) == b"old"
    assert rival.cat(path) == b"abcd" + large
    file.close()
    with pytest.raises(ValueError, match="closed"):
        file.write(b"x")


@pytest.mark.parametrize(("parts", "more"), [(1, -1), (1, 0), (1, 1), (2, 0)])
def test_sizes_around_a_part(fs, root, parts, more, part, large):
    size = parts * part + more
    fs.pipe(f"{root}/piped", large[:size])
    with fs.open(f"{root}/written", "wb") as file:
        file.write(large[:size])
    assert fs.cat(f"{root}/piped") == fs.cat(f"{root}/written") == large[:size]


@pytest.mark.not_on("moto")
def test_a_stream_longer_than_the_most_parts_of_the_first_size_completes(site, root, part):
    fs = site.client(part_size=None)
    store = fs.client._session.store
    store.limits = dataclasses.replace(store.limits, max_parts=5, first_part_size=part)
    with fs.open(f"{root}/a", "wb") as file:
        for index in range(6):
            file.write(bytes([index]) * part)
    assert fs.cat(f"{root}/a") == b"".join(bytes([index]) * part for index in range(6))


@pytest.mark.parametrize("size", [1, None])
@pytest.mark.parametrize(("mode", "compression"), [("wb", None), ("w", None), ("wb", "gzip"), ("w", "gzip")])
def test_an_exception_in_a_with_block_keeps_the_old_object(
    fs, path, opener, mode, compression, size, caplog, large, monkeypatch
):
    compressor = zlib.compressobj  # Random bytes do not shrink, and trying to is slow.
    monkeypatch.setattr(zlib, "compressobj", lambda level, *others: compressor(0, *others))
    with pytest.raises(Boom), opener(mode, compression=compression, encoding="latin-1") as file:  # noqa: PT012
        file.write(large[:size] if "b" in mode else large[:size].decode("latin-1"))
        raise Boom
    del file
    assert fs.cat(path) == b"old"
    assert caplog.text.count("Nothing was written") == 1


@pytest.mark.parametrize(
    "wrap",
    [
        contextlib.closing,
        io.BufferedWriter,
        lambda file: contextlib.closing(io.TextIOWrapper(file)),
        lambda file: gzip.GzipFile(fileobj=file, mode="wb"),
    ],
)
def test_nor_does_a_wrapper_publish_on_an_exception(fs, path, wrap):
    def save():
        with wrap(fs.open(path, "wb")):
            raise Boom

    with contextlib.suppress(Boom):
        save()
    assert fs.cat(path) == b"old"


def test_a_close_by_the_user_writes_even_in_an_except_block(fs, path, opener):
    opened = opener("wb")
    file = opened.open() if isinstance(opened, fsspec.core.OpenFile) else opened
    try:
        file.write(b"so far")
        raise Boom
    except Boom:
        opened.close()
    assert fs.cat(path) == b"so far"


@pytest.mark.parametrize(("mode", "compression"), [("wb", None), ("w", "gzip")])
def test_an_emergency_save_is_written(fs, path, opener, mode, compression):
    @contextlib.contextmanager
    def saving_on_failure():
        try:
            yield
        except Boom:
            with opener(mode, compression=compression) as file:
                file.write(b"saved" if "b" in mode else "saved")

    with saving_on_failure():
        raise Boom
    assert fs.open(path, compression=compression).read() == b"saved"


def test_a_writer_that_is_never_closed_is_written_when_collected(fs, path, large):
    pickle.dump(large, fs.open(path, "wb"))
    assert pickle.loads(fs.cat(path)) == large


def test_only_the_process_that_opened_a_file_writes_it(fs, path, large):
    holder = [fs.open(path, "wb")]
    holder[0].write(large)

    def child():
        with pytest.raises(OSError, match="Only the process that opened"):
            holder[0].write(b"x")
        holder.clear()

    start_fork(child)()
    assert fs.cat(path) == b"old"
    holder.clear()
    assert fs.cat(path) == large


def test_a_buffer_may_be_reused_once_write_returns(fs, path, part):
    buffer = bytearray(part)
    with fs.open(path, "wb") as file:
        for fill in b"abc":
            buffer[:] = bytes([fill]) * part
            file.write(buffer)
        buffer.clear()
    assert fs.cat(path) == b"a" * part + b"b" * part + b"c" * part


def test_arrays_are_written_as_their_bytes_and_text_is_refused(fs, path):
    array = np.arange(12.0).reshape(3, 4)
    with fs.open(path, "wb") as file:
        assert file.write(array) == 96
        with pytest.raises(TypeError):
            file.write("text")
    assert fs.cat(path) == array.tobytes()


def test_two_writers_of_one_name_do_not_mix(fs, rival, path, part):
    """On Azure the first to finish discards the blocks of the other, who is told."""
    winner = b"A"
    with fs.open(path, "wb") as first:
        with rival.open(path, "wb") as second:
            for _ in range(2):
                first.write(b"A" * (part + 1))
                second.write(b"B" * (part + 1))
        try:
            first.close()
        except warmfs.ObjectChangedError:
            winner = b"B"
    assert fs.cat(path) == winner * 2 * (part + 1)
    assert winner == b"A" or "az" in fs.protocol


@pytest.mark.parametrize(("parts", "more"), [(0, 0), (0, 1), (2, 0), (2, 7)])
def test_append(fs, root, parts, more, part, large):
    path, size = f"{root}/a", parts * part + more
    for data in (large[:size], b"y", b""):
        with fs.open(path, "ab") as file:
            file.write(data)
            end = file.tell()
        assert fs.size(path) == end
    assert fs.stats().bytes_fetched == 0
    assert fs.cat(path) == large[:size] + b"y"


def test_a_header_is_patched_or_else_the_old_object_stays(fs, path, large, request):
    file = fs.open(path, "wb")
    file.write(large)
    file.seek(4)
    file.write(b"size")
    file.seek(0, io.SEEK_END)
    file.write(b"end")
    # These take their bytes only in order, as does any emulator of GCS that --cloud-path leads to.
    is_emulated = fs.client._session.store.endpoint.startswith("gs http://") and "cloud" in request.node.name
    if is_emulated or re.search("resumable|emulator|wrapped", request.node.name):
        with pytest.raises(OSError, match=r"has been sent.*/a'"):
            file.close()
        assert fs.cat(path) == b"old"
    else:
        file.close()
        assert fs.cat(path) == large[:4] + b"size" + large[8:] + b"end"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_appending_text(fs, root, opener, encoding):
    for mode in "wa":
        with opener(mode, encoding=encoding) as file:
            file.write("é\n")
    assert fs.cat(f"{root}/a") == "é\né\n".encode(encoding)


@pytest.mark.parametrize(("mode", "exists"), [("ab", True), ("ab", False), ("xb", False)])
@pytest.mark.parametrize("parts", [0, 1])
@pytest.mark.needs("conditions")
def test_a_rivals_write_in_between_is_an_error_and_stays(fs, rival, root, mode, exists, parts, part, large):
    path = f"{root}/a"
    if exists:
        fs.pipe(path, b"x")
    file = fs.open(path, mode)
    file.write(large[: parts * part + 1])
    rival.pipe(path, b"rival")
    with pytest.raises(warmfs.ObjectChangedError if exists else FileExistsError):
        file.close()
    assert fs.cat(path) == b"rival"


@pytest.mark.needs("atomic conditions")
def test_one_of_many_creators_wins(fs, root):
    def create(index):
        with contextlib.suppress(FileExistsError):
            fs.pipe_file(f"{root}/a", bytes([index]), mode="create")
            return bytes([index])
        return None

    assert list(filter(None, in_threads(8, create))) == [fs.cat(f"{root}/a")]


def test_touch(fs, root, path):
    fs.touch(path, truncate=False)
    fs.touch(f"{root}/b", truncate=False)
    assert fs.cat([path, f"{root}/b"]) == {path: b"old", f"{root}/b": b""}
    fs.touch(path)
    assert fs.size(path) == 0


@pytest.mark.parametrize(
    "how",
    [
        {"mode": "r+b"},
        {"mode": "wbt"},
        {"mode": "w", "encoding": "nope"},
        {"mode": "wb", "compression": "nope"},
    ],
)
def test_a_bad_open_changes_nothing(fs, path, how):
    with pytest.raises((ValueError, LookupError), match=r"mode|nope"):
        fs.open(path, **how)
    assert fs.cat(path) == b"old"


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_transaction_defers_every_kind_of_write(fs, rival, root, path, tmp_path, succeeds, large):
    (tmp_path / "local").write_bytes(b"put")
    with contextlib.suppress(Boom), fs.transaction:
        with fs.open(path, "wb") as file:
            file.write(large)
        fs.write_text(f"{root}/text", "text")
        fs.pipe({f"{root}/piped": b"piped", f"{root}/empty": b""})
        fs.put(tmp_path / "local", f"{root}/put")
        assert rival.cat(f"{root}/*") == {path: b"old"}
        if not succeeds:
            raise Boom
    written = {"a": large, "text": b"text", "piped": b"piped", "empty": b"", "put": b"put"}
    assert fs.cat(f"{root}/*") == {
        f"{root}/{k}": v for k, v in (written if succeeds else {"a": b"old"}).items()
    }


def test_a_file_opened_in_an_except_block_is_still_discarded_by_a_later_exception(fs, path):
    try:
        raise Boom
    except Boom:
        file = fs.open(path, "w")
    with contextlib.suppress(Boom), contextlib.closing(file):
        raise Boom
    assert fs.cat(path) == b"old"


@pytest.mark.needs("conditions")
def test_an_abandoned_writer_that_wrote_nothing_empties_nothing(fs, root, path):
    fs.open(path, "wb")
    fs.open(f"{root}/new", "wb")
    assert fs.cat(f"{root}/*") == {path: b"old", f"{root}/new": b""}


@pytest.mark.needs("conditions")
def test_writes_go_on_after_a_failed_commit(fs, root, path):
    with pytest.raises(FileExistsError), fs.transaction:  # noqa: PT012
        fs.pipe(path, b"new", mode="create")
        fs.pipe(f"{root}/dropped", b"new")
    fs.pipe(f"{root}/later", b"later")
    assert fs.cat(f"{root}/*") == {path: b"old", f"{root}/later": b"later"}


def test_transactions_nest(fs, root):
    with fs.transaction:
        fs.pipe(f"{root}/outer", b"1")
        with fs.transaction:
            fs.pipe(f"{root}/inner", b"2")
        with contextlib.suppress(Boom), fs.transaction:
            fs.pipe(f"{root}/failed", b"3")
            raise Boom
        assert fs.ls(root) == []
    assert fs.ls(root) == [f"{root}/inner", f"{root}/outer"]


def test_no_thread_joins_a_transaction_unasked(fs, root):
    def own(_):
        fs.start_transaction()
        fs.pipe(f"{root}/own", b"1")
        fs.end_transaction()

    with contextlib.suppress(Boom), fs.transaction:
        in_threads(1, lambda _: fs.pipe(f"{root}/apart", b"2"))
        in_threads(1, own)
        raise Boom
    assert fs.ls(root) == [f"{root}/apart", f"{root}/own"]
