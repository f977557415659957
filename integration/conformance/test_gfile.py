"""`warmfs.gfile` on every store."""

import contextlib

import pytest

from tests.helpers import in_threads
from warmfs import gfile

pytestmark = [pytest.mark.needs("writing"), pytest.mark.not_on("moto")]


@pytest.fixture
def top(site, monkeypatch):
    """gfile takes no options, so the server is named in the environment."""
    variables = {
        "s3": "AWS_ENDPOINT_URL",
        "gs": "STORAGE_EMULATOR_HOST",
        "az": "AZURE_STORAGE_CONNECTION_STRING",
    }
    if place := site.options.get("endpoint_url") or site.options.get("connection_string"):
        monkeypatch.setenv(variables[site.protocol], place)
    return site.url("").removeprefix("warm+").removeprefix("file://").rstrip("/")


def write(path, content=b"data"):
    with gfile.GFile(path, "wb") as file:
        file.write(content)


def read(path):
    with gfile.GFile(path, "rb") as file:
        return file.read()


def test_looking_around(top):
    for name in ("a", "d/b", "d/e/c"):
        write(f"{top}/{name}")
    gfile.makedirs(f"{top}/empty/inner")
    gfile.mkdir(f"{top}/d")
    assert gfile.listdir(top) == gfile.listdir(f"{top}/".encode()) == ["a", "d", "empty"]
    looks = [(gfile.exists(f"{top}/{name}"), gfile.isdir(f"{top}/{name}")) for name in ("a", "d", "z")]
    assert looks == [(True, False), (True, True), (False, False)]
    file, directory = gfile.stat(f"{top}/a"), gfile.stat(f"{top}/d")
    assert (file.length, file.is_directory, file.mtime_nsec > 1.5e18, directory.is_directory) == (
        4,
        False,
        True,
        True,
    )
    levels = [(f"{top}/d", ["e"], ["b"]), (f"{top}/d/e", [], ["c"])]
    assert (list(gfile.walk(f"{top}/d")), list(gfile.walk(f"{top}/d", topdown=False))) == (
        levels,
        levels[::-1],
    )
    errors = []
    assert list(gfile.walk(f"{top}/z", onerror=errors.append)) == list(gfile.walk(f"{top}/a")) == []
    assert list(map(type, errors)) == [FileNotFoundError]
    with pytest.raises(NotADirectoryError):
        gfile.listdir(f"{top}/a")
    with pytest.raises(FileExistsError):
        gfile.mkdir(f"{top}/a")


def test_what_is_missing_fails_at_once_and_is_never_a_pattern(top):
    write(f"{top}/a")
    moves = [lambda path, call=call: call(path, f"{top}/b") for call in (gfile.copy, gfile.rename)]
    for call in (gfile.stat, gfile.listdir, gfile.remove, gfile.rmtree, gfile.GFile, *moves):
        with pytest.raises(FileNotFoundError):
            call(f"{top}/*")
    assert gfile.listdir(top) == ["a"]


def test_glob(top):
    for name in ("a1", "a2", "b*", "x[1]/c", "x[1]/d/e"):
        write(f"{top}/{name}")
    expected = {
        "a?": ["a1", "a2"],
        "a[^1]": ["a2"],
        "[a-b][1*]": ["a1", "b*"],
        "?\\*": ["b*"],
        "**": ["a1", "a2", "b*", "x[1]"],
        "x\\[1\\]/*": ["x[1]/c", "x[1]/d"],
        "*/*/e": ["x[1]/d/e"],
        "a1": ["a1"],
        "z/*": [],
    }
    assert {p: gfile.glob(f"{top}/{p}") for p in expected} == {
        p: [f"{top}/{n}" for n in v] for p, v in expected.items()
    }
    assert gfile.glob([f"{top}/b*", f"{top}/a1"]) == [f"{top}/b*", f"{top}/a1"]


@pytest.mark.parametrize("call", [gfile.copy, gfile.rename])
@pytest.mark.parametrize("content", [b"", b"new"])
def test_nothing_is_replaced_without_overwrite(top, call, content):
    write(f"{top}/a", content)
    write(f"{top}/b", b"old")
    with pytest.raises(FileExistsError):
        call(f"{top}/a", f"{top}/b")
    call(f"{top}/a", f"{top}/c")
    call(f"{top}/c", f"{top}/b", overwrite=True)
    assert read(f"{top}/b") == content
    assert gfile.listdir(top) == (["a", "b", "c"] if call is gfile.copy else ["b"])


@pytest.mark.needs("atomic conditions")
@pytest.mark.parametrize("call", [gfile.copy, gfile.rename])
def test_one_of_many_racing_copies_wins(top, call):
    def race(index):
        with contextlib.suppress(FileExistsError):
            call(f"{top}/{index}", f"{top}/target")
            return bytes([index])
        return None

    for index in range(6):
        write(f"{top}/{index}", bytes([index]))
    assert list(filter(None, in_threads(6, race))) == [read(f"{top}/target")]
    assert len(gfile.listdir(top)) == (7 if call is gfile.copy else 6)


def test_trees_are_renamed_within_and_between_stores(top, tmp_path):
    write(f"{top}/d/e/a")
    gfile.mkdir(f"{top}/d/empty")
    with pytest.raises(IsADirectoryError):
        gfile.copy(f"{top}/d", f"{top}/e")
    for source, target in [
        (f"{top}/d", f"{top}/e"),
        (f"{top}/e", tmp_path / "f"),
        (tmp_path / "f", f"{top}/g"),
    ]:
        gfile.rename(source, target)
        assert (gfile.exists(source), gfile.listdir(target), read(f"{target}/e/a")) == (
            False,
            ["e", "empty"],
            b"data",
        )
    gfile.rmtree(f"{top}/g")
    assert gfile.listdir(top) == []


def test_an_exception_keeps_the_old_file_and_writing_nothing_makes_one(top):
    write(f"{top}/a", b"old")
    with contextlib.suppress(ZeroDivisionError), gfile.GFile(f"{top}/a", "w") as file:
        file.write("new")
        raise ZeroDivisionError
    gfile.GFile(f"{top}/b", "w").close()
    gfile.GFile(f"{top}/c", "a").write("never closed")
    assert [read(f"{top}/{name}") for name in "abc"] == [b"old", b"", b"never closed"]
