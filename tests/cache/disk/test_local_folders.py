"""`local_path` of a folder, and of many files at once."""

import contextlib
import errno
import os
import resource
import signal
from pathlib import Path

import pytest

import warmfs
from tests.cache.disk.folders import blocks_in, files_in
from tests.helpers import KIB, MIB, in_threads, random_bytes, start_fork
from tools.disk_usage import usage
from warmfs.cache.disk import pins
from warmfs.stores.memory import MemoryStore

FILES = {
    "config.json": b"{}",
    "empty": b"",
    "model.safetensors": random_bytes(2 * MIB + 5),
    "onnx/model.onnx": random_bytes(100 * KIB),
    "onnx/deep/日本 [1].txt": b"odd",
}
BYTES = sum(map(len, FILES.values()))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in files_in(Path(folder))}


@pytest.fixture
def model(store, root):
    store.pipe({f"{root}/model/{name}": data for name, data in FILES.items()})
    return f"{root}/model"


@pytest.mark.parametrize("form", ["{}", "{}/", "memory://{}"])
def test_it_has_the_real_names_and_each_byte_is_fetched_and_stored_once(connect, model, cache_dir, form):
    for fetched in (BYTES, 0):
        fs = connect(cache_dir_bytes="2.5MiB")
        with fs.local_path(form.format(model)) as folder:
            assert (os.path.basename(folder), contents(folder)) == ("model", FILES)
            assert not any(path.is_symlink() for path in Path(folder).rglob("*"))
            assert usage(cache_dir) <= 2.5 * MIB
        assert fs.stats().bytes_fetched == fetched
    assert files_in(cache_dir, "*.draft") == blocks_in(cache_dir) == list(cache_dir.glob("*/held/*")) == []


@pytest.mark.parametrize("ttl", [0, 60])
def test_a_placeholder_stands_for_its_folder(connect, store, model, ttl):
    store.pipe(model, b"")
    for _ in range(2):
        with connect(metadata_ttl=ttl).local_path(model) as folder:
            assert contents(folder) == FILES
        with connect(metadata_ttl=ttl).local_path(f"{model}/empty") as file:
            assert Path(file).read_bytes() == b""


def test_many_at_once_make_one_download(connect, model, ranges):
    def use(_):
        with connect().local_path(model) as folder:
            return contents(folder)

    assert in_threads(4, use) == [FILES] * 4
    assert sum(end - start for _, start, end in ranges) == BYTES


def test_the_next_call_shows_changes_and_a_holder_keeps_its_view(connect, store, model, cache_dir, flood):
    fs = connect(cache_dir_bytes="4MiB")
    with fs.local_path(model) as old:
        store.pipe(changes := {f"{model}/config.json": b"new", f"{model}/added": b"added"})
        store.rm(f"{model}/onnx", recursive=True)
        with fs.local_path(model) as new:
            flood()
            kept = {name: FILES[name] for name in ("empty", "model.safetensors")}
            assert contents(new) == kept | {os.path.basename(name): data for name, data in changes.items()}
            assert (contents(old), os.path.exists(f"{new}/onnx")) == (FILES, False)
            assert usage(cache_dir) <= 4 * MIB


def test_a_file_that_is_deleted_after_the_listing_is_left_out(connect, store, model, monkeypatch):
    make_view = pins.Hold.make_view
    monkeypatch.setattr(
        pins.Hold, "make_view", lambda *given: store.rm(f"{model}/empty") or make_view(*given)
    )
    with connect().local_path(model) as folder:
        assert contents(folder).keys() == FILES.keys() - {"empty"}


def test_it_stays_while_in_use_and_no_longer(connect, model, cache_dir, clock, flood, tmp_path):
    with connect(cache_dir_bytes="4MiB", clock=clock).local_path(model) as folder:
        os.link(f"{folder}/model.safetensors", tmp_path / "exported")
        flood()
        clock.sleep(8 * 86400)
        assert usage(cache_dir) <= 4 * MIB
        with (fs := connect()).local_path(model) as again:
            assert (contents(folder), contents(again), fs.stats().bytes_fetched) == (FILES, FILES, 0)
    flood()
    assert files_in(cache_dir, "*.whole*") == []


@pytest.mark.parametrize("cleaner", ["a writer", "the pruner"])
def test_a_holder_that_is_killed_lets_go(connect, model, cache_dir, clock, flood, cleaner):
    if not (child := os.fork()):
        try:
            with connect().local_path(model):
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    fs = connect(clock=clock)
    flood() if cleaner == "a writer" else clock.sleep(8 * 86400)
    assert files_in(cache_dir, "*.whole*") == list(cache_dir.glob("*/held/*")) == []
    assert cleaner == "a writer" or fs.stats().disk_bytes == 0


@pytest.mark.parametrize("holders", [16, 1])
def test_after_a_fork_it_stays_until_both_have_let_go(connect, model, flood, monkeypatch, holders):
    monkeypatch.setattr(pins, "_MAX_HOLDERS", holders)
    fs, (reading, writing) = connect(), os.pipe()

    def child():
        os.read(reading, 1)
        assert contents(folder) == FILES

    with fs.local_path(f"{model}/onnx"), contextlib.ExitStack() as holding:
        folder = holding.enter_context(fs.local_path(model))
        start_fork(holding.close)()
        wait = start_fork(child)
        holding.close()
        flood()
    flood()
    os.write(writing, b"x")
    wait()
    flood()
    assert not os.path.exists(folder)
    os.close(reading)
    os.close(writing)


def test_what_a_user_writes_there_reaches_no_other_reader(connect, model, cache_dir, flood):
    fs = connect(cache_dir_bytes="8MiB")
    with fs.local_path(model) as folder:
        Path(folder, "notes").write_bytes(b"mine")
        Path(folder, "empty").unlink()
        for name in ("config.json", "model.safetensors"):
            Path(folder, name).chmod(0o600)
            with open(Path(folder, name), "r+b") as file:
                file.write(b"!")
        assert connect().cat_file(f"{model}/config.json") == b"{}"
        with connect().local_path(model) as other:
            assert contents(other) == FILES
            assert fs.stats().disk_bytes > 4 * MIB  # The spoilt copy counts for as long as it is held.
    assert connect().cat_file(f"{model}/model.safetensors") == FILES["model.safetensors"]


def test_what_cannot_fit_is_refused_before_any_download(connect, store, root, model):
    fs = connect(cache_dir_bytes="2MiB")
    with (
        pytest.raises(OSError, match=r"do not fit in cache_dir_bytes.*model") as caught,
        fs.local_path(model),
    ):
        pass
    assert (caught.value.errno, fs.stats().bytes_fetched) == (errno.ENOSPC, 0)
    store.pipe(f"{root}/other/a", bytes(2 * MIB))
    with connect(cache_dir_bytes="4MiB").local_path(f"{root}/other"):
        with pytest.raises(OSError, match=r"beside the .* in use"), fs.local_path(model):
            pass
        assert fs.stats().bytes_fetched == 0


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"exclude": "*.safetensors"}, FILES.keys() - {"model.safetensors"}),
        ({"exclude": ["onnx/", "e*"]}, {"config.json", "model.safetensors"}),
        ({"include": ["*.json", "onnx"], "exclude": "*/deep"}, {"config.json", "onnx/model.onnx"}),
    ],
)
def test_patterns_choose_the_files(connect, model, choice, expected):
    fs = connect()
    with fs.local_path(model, **choice) as folder:
        assert contents(folder).keys() == expected
    assert fs.stats().bytes_fetched == sum(len(FILES[name]) for name in expected)


@pytest.mark.parametrize(
    ("name", "choice", "error"),
    [
        ("", {"include": "*.jsn"}, FileNotFoundError),
        ("", {"exclude": [1]}, TypeError),
        ("/config.json", {"exclude": "*.bin"}, NotADirectoryError),
        ("/missing/", {}, FileNotFoundError),
    ],
)
def test_a_choice_that_makes_no_sense_is_refused(connect, model, name, choice, error):
    with pytest.raises(error), connect().local_path(model + name, **choice):
        pass


@pytest.mark.parametrize("name", ["../../../../out", "/out", "a/./b", "a\0b", "x" * 256, "config.json/a"])
def test_no_listed_name_leads_outside(connect, model, monkeypatch, name):
    list_page = MemoryStore.list_page

    def with_stray(*given, **named):
        page = list_page(*given, **named)
        return page._replace(entries=[*page.entries, page.entries[-1]._replace(name=f"{model}/{name}")])

    monkeypatch.setattr(MemoryStore, "list_page", with_stray)
    fs = connect()
    with pytest.raises(ValueError, match="cannot hold"), fs.local_path(model):
        pass
    assert fs.stats().bytes_fetched == 0
    with fs.local_path(model, include="model.*") as folder:
        assert os.listdir(folder) == ["model.safetensors"]


@pytest.mark.parametrize("first", ["prefetch", "local_path"])
def test_it_works_offline(connect, model, first):
    if first == "prefetch":
        connect().prefetch(model)
    else:
        with connect().local_path(model):
            pass
    fs = connect(metadata_ttl="inf")
    with fs.local_path(model) as folder, fs.local_path(f"{model}/onnx") as part:
        assert (contents(folder), len(contents(part)), fs.stats().requests) == (FILES, 2, 0)


def test_the_asynchronous_filesystem_has_it_too(model, cache_dir):
    with warmfs.filesystem("memory", cache_dir=cache_dir, asynchronous=True).local_path(model) as folder:
        assert contents(folder) == FILES


@pytest.mark.parametrize("way", ["one folder", "each file", "each folder"])
def test_holding_more_files_than_descriptors(connect, store, root, cache_dir, clock, way):
    store.pipe(files := {f"{root}/{index}/a": b"%d" % index for index in range(100)})

    def hold():
        fs = connect(clock=clock)
        most = len(os.listdir("/dev/fd")) + 70
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with contextlib.ExitStack() as holding:
            take = lambda name: holding.enter_context(fs.local_path(name))  # noqa: E731
            if way == "one folder":
                folder = take(root)
                paths = [folder + name.removeprefix(root) for name in files]
            else:
                paths = [take(name) if way == "each file" else take(name[:-2]) + "/a" for name in files]
            clock.sleep(8 * 86400)
            assert len(files_in(cache_dir, "*.whole")) == len(files)
            assert [Path(path).read_bytes() for path in paths] == list(files.values())
        clock.sleep(8 * 86400)
        assert (files_in(cache_dir, "*.*"), fs.stats().disk_bytes) == ([], 0)

    start_fork(hold)()
