"""universal-pathlib."""

import os
import pickle
import uuid
import warnings

import pytest

import warmfs
from tests.helpers import run_python
from tools.isolation import NOWHERE
from warmfs.urls import plain_scheme

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error::UserWarning")]

PURE_OPERATIONS = [
    lambda path: [path, path.parts, path.anchor, path.drive, path.name, path.suffix, path.path],
    lambda path: [path.parent, *path.parents, path.parents[-1].parent],
    lambda path: [path / "x" / "y=1", path.joinpath("a", "b"), path / "a#b?c", path / "a//b"],
    lambda path: [type(path)(path, "x"), type(path)(str(path), "x"), path.joinuri("x")],
    lambda path: [path.with_name("b"), path.with_suffix(".gz"), path / "..", (path / "../x").resolve()],
    lambda path: [(inner := path.relative_to(path.parents[1])), inner.name, inner.parent, path / inner],
    lambda path: [path.match("*.csv"), path.is_relative_to(path.parent), path.is_absolute()],
    lambda path: [dict(path.storage_options), dict(type(path)(path.parent, "x").storage_options)],
    lambda path: [pickle.loads(pickle.dumps(path)) == path],
]


@pytest.fixture(autouse=True)
def forget_parsers():
    """It remembers which filesystem parsed a protocol, and the tests change that."""
    from upath._flavour import WrappedFileSystemFlavour

    WrappedFileSystemFlavour.from_protocol.cache_clear()


@pytest.fixture
def chains():
    """universal-pathlib has no class of its own for `warm::`, and says so."""
    warnings.filterwarnings("ignore", "UPath 'warm' filesystem not explicitly implemented")


def results(url):
    from upath import UPath

    path = UPath(url, anon=True)
    return [[plain_scheme(str(each)) for each in operation(path)] for operation in PURE_OPERATIONS]


@pytest.mark.usefixtures("surroundings")
@pytest.mark.parametrize("top", ["s3://b", "s3a://b", "gs://b", "az://c", "abfss://c@a.dfs.core.windows.net"])
def test_paths_behave_as_with_the_usual_library(top):
    from upath._flavour import WrappedFileSystemFlavour

    url = f"{top}/year=2024/a.csv"
    expected = results(url)
    assert results(f"warm{url}") == results(f"warm+{url}") == expected
    warmfs.register()
    WrappedFileSystemFlavour.from_protocol.cache_clear()
    assert results(url) == expected


def test_paths_of_different_stores_do_not_join():
    from upath import UPath

    with pytest.raises(ValueError, match="incompatible"):
        UPath("warm+s3://b/a") / UPath("warm+gs://b/a")


def exercise(top):
    (top / "a/b").mkdir(parents=True)
    (top / "a/b").mkdir(exist_ok=True)
    with pytest.raises(FileExistsError):
        (top / "a/b").mkdir()
    (top / "a/b/1.txt").write_text("one")
    (top / "a/2.txt").write_bytes(b"two")
    (top / "a/3.bin").touch()
    assert sorted((top / "a").iterdir()) == [top / "a/2.txt", top / "a/3.bin", top / "a/b"]
    assert list(top.glob("*/*.txt")) == [top / "a/2.txt"]
    assert sorted(top.rglob("*.txt")) == [top / "a/2.txt", top / "a/b/1.txt"]
    assert sorted(name for _, _, names in top.walk() for name in names) == ["1.txt", "2.txt", "3.bin"]
    assert [(top / name).is_dir() for name in ("a", "a/2.txt", "none")] == [True, False, False]
    assert (top / "a/2.txt").stat().st_size == 3
    assert (top / "a/2.txt").stat().st_mtime == top.fs.info((top / "a/2.txt").path)["mtime"]
    assert (top / "a/2.txt").rename(top / "a/4.txt").read_bytes() == b"two"
    assert ((top / "a/b").copy(top / "c") / "1.txt").read_text() == "one"
    (top / "a/3.bin").unlink()
    (top / "a/b").rmdir(recursive=True)
    assert sorted(str(each.relative_to(top)) for each in top.rglob("*.*")) == ["a/4.txt", "c/1.txt"]


def test_files_and_directories(folder):
    from upath import UPath

    with folder.served():
        exercise(UPath(folder.url))
    assert folder.names() == ["a/4.txt", "c/1.txt"]


@pytest.mark.parametrize("scheme", ["warmfile", "warmmemory", "warm+file", "warm+memory"])
def test_stores_without_buckets(tmp_path, scheme):
    from upath import UPath

    exercise(UPath(f"{scheme}://{tmp_path}"))


def test_a_bucket_is_listed(folder):
    from upath import UPath

    folder.put("a", b"")
    top = UPath(folder.url)
    with folder.served():
        assert top in top.parent.iterdir()


@pytest.mark.parametrize(
    "start", ["UPath(url)", "pickle.loads(bytes.fromhex(pickled))"], ids=["url", "pickle"]
)
def test_no_import_of_warmfs_is_needed(warm_folder, start):
    from upath import UPath

    warm_folder.put("a/b.txt", b"found")
    script = f"""
        import pickle, sys
        from upath import UPath
        url, pickled = sys.argv[1:]
        path = {start}
        (file,) = (path / "a").iterdir()
        print(file.read_text(), file.parent.parent == path, list(path.glob("*/*")) == [file], path.anchor)
    """
    ended = run_python(script, warm_folder.url, pickle.dumps(UPath(warm_folder.url)).hex())
    assert (ended.stdout, ended.stderr) == (f"found True True {warm_folder.bucket.name}/\n", "")


def test_the_recipe(recipe):
    assert recipe("universal-pathlib")["configs"] == {"first": "rate: 0.1"}


@pytest.mark.usefixtures("chains")
@pytest.mark.parametrize(
    ("given", "options", "url", "expected"),
    [
        ("warm+s3://b/run", {"anon": True}, "warm+s3://b/run/k", {"anon": True}),
        ("s3://b/run", {"anon": True}, "s3://b/run/k", {"anon": True}),
        ("abfs://c@acc.dfs.core.windows.net/a", {}, "abfs://c/a/k", {"account_name": "acc"}),
        ("https://127.0.0.1/a", {}, "https://127.0.0.1/a/k", {}),
        ("/a", {}, "/a/k", {}),
        ("a", {}, "a/k", {}),
        ("file:///a", {}, "file:///a/k", {}),
        ("memory://a", {}, "warm:///a/k", {"target_protocol": "memory", "target_options": {}}),
        (
            "warm::s3://b/a",
            {"s3": {"anon": True}},
            "warm://b/a/k",
            {"target_protocol": "s3", "target_options": {"anon": True}},
        ),
    ],
)
def test_the_url_and_options_that_a_path_stands_for(given, options, url, expected):
    from upath import UPath

    from warmfs.urls import to_url

    assert to_url(UPath(given, **options) / "k") == (url, expected)


@pytest.mark.usefixtures("chains")
@pytest.mark.parametrize(
    "start", ["", "file://", "memory://", "warm+memory://", "warm::memory://", "simplecache::memory://"]
)
def test_open_takes_a_path_for_what_it_names(tmp_path, start):
    from upath import UPath

    path = UPath(f"{start}{tmp_path}") / "k"
    with warmfs.open(path, "wb") as file:
        file.write(b"found")
    assert path.read_bytes() == b"found"
    assert (tmp_path / "k").exists() == ("memory" not in start)


def test_a_relative_path_names_no_place():
    from upath import UPath

    with pytest.raises(ValueError, match="is relative"):
        warmfs.open(UPath("s3://b/a/c").relative_to(UPath("s3://b/a")), "wb")


@pytest.mark.parametrize("scheme", ["warms3", "warm+s3", "s3"])
def test_every_way_in_takes_a_path_with_its_options(surroundings, minio, tmp_path, scheme):
    from upath import UPath

    top = UPath(f"{scheme}://{minio.name}/{uuid.uuid4().hex}", **minio.options())
    fs, local = warmfs.filesystem(top), UPath(f"file://{tmp_path}")
    with warmfs.open(top / "a", "wb") as file:
        file.write(b"found")
    warmfs.copy(top / "a", top / "b")
    warmfs.gfile.rename(top / "b", top / "c")
    fs.get(top / "c", local / "d")
    fs.put(UPath(tmp_path) / "d", top / "e")
    with warmfs.gfile.GFile(top / "e") as file:
        assert file.read() == "found"
    assert file.size() == 5
    assert warmfs.gfile.listdir(top) == ["a", "c", "e"]
    assert fs is warmfs.filesystem("s3", **minio.options())
    assert os.listdir() == []


@pytest.mark.usefixtures("chains", "surroundings")
def test_a_path_of_another_filesystem_is_refused(tmp_path):
    from upath import UPath

    s3, local, memory = map(warmfs.filesystem, ["s3", "file", "memory"])
    wrapped = warmfs.filesystem("warm", target_protocol="file")
    remote, elsewhere = UPath("s3://b/k"), UPath("s3://b/k", endpoint_url=NOWHERE)
    others = [(s3, elsewhere), (s3, UPath("gs://b/k")), (s3, UPath("warm::s3://b/k")), (local, remote)]
    others += [(memory, UPath("memory://k")), (wrapped, remote), (wrapped, UPath("warm::memory://k"))]
    for fs, path in others:
        with pytest.raises(ValueError, match="belongs to another filesystem"):
            fs.pipe(path, b"")
    memory.pipe(name := uuid.uuid4().hex, b"")
    for call in (memory.get, memory.get_file, lambda name, path: memory.put(path, name)):
        with pytest.raises(ValueError, match="Expected a local path"):
            call(name, remote)
    with pytest.raises(ValueError, match="expected a local folder"):
        warmfs.filesystem("memory", cache_dir=remote)
    for call in (warmfs.gfile.glob, warmfs.gfile.join, lambda path: next(warmfs.gfile.walk(path))):
        with pytest.raises(ValueError, match="cannot carry"):
            call(elsewhere)
    assert os.listdir() == []
    for start in ("", "file://", "warm::file://"):
        assert wrapped.isdir(UPath(f"{start}{tmp_path}"))


@pytest.mark.parametrize("top_down", [True, False])
def test_walk_gives_what_a_local_one_does_with_few_requests(tmp_path, top_down):
    from upath import UPath

    def walk(top):
        return sorted((str(path)[len(str(top)) :], *map(sorted, rest)) for path, *rest in top.walk(top_down))

    local, stored = UPath(f"file://{tmp_path}"), UPath(f"warm+memory://{uuid.uuid4().hex}")
    for top in (local, stored):
        for number in range(50):
            (top / str(number)).mkdir(parents=True)
            (top / str(number) / "a").write_bytes(b"")
    before, errors = stored.fs.stats().requests, []
    assert walk(stored) == walk(local)
    assert stored.fs.stats().requests - before < 10
    assert [
        *(stored / "0/a").walk(on_error=errors.append),
        *(stored / "x").walk(on_error=errors.append),
    ] == []
    assert list(map(type, errors)) == [NotADirectoryError, FileNotFoundError]
    stored.fs.rm(stored.path, recursive=True)
