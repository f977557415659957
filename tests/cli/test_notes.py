"""What `sync` keeps between runs: it is private and bounded, and no result depends on it."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.cli.trees import TREE, contents, fill
from warmfs.client.transfer import compare


@pytest.fixture
def folder(cli):
    return Path.home() / ".cache/warmfs-sync"


def test_without_notes_an_edit_under_the_old_time_is_seen(cli, url, folder):
    fill(url, {"a": b"1"})
    cli("sync", url, "to")
    shutil.rmtree(folder)
    before = os.stat("to/a")
    while os.stat("to/a").st_ctime_ns - before.st_ctime_ns < compare._CHANGE_TICK_NANOSECONDS:
        Path("to/a").write_bytes(b"2")
        os.utime("to/a", ns=(before.st_atime_ns, before.st_mtime_ns))
    cli("sync", url, "to")
    assert contents("to") == {"a": b"1"}


def test_notes_are_private(cli, url, folder):
    folder.mkdir(0o755, parents=True)
    fill("from", TREE)
    cli("sync", "from", url)
    assert [each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("fault", ["another user's", "no home"])
def test_notes_go_to_no_doubtful_place(cli, url, folder, monkeypatch, fault):
    if fault == "no home":
        monkeypatch.setenv("XDG_CACHE_HOME", "relative")
        monkeypatch.setattr(os.path, "expanduser", str)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: -1)
    fill("from", TREE)
    cli("sync", "from", url)
    assert (list(folder.glob("*")), os.listdir(), contents(url)) == ([], ["from"], TREE)


@pytest.mark.parametrize(("limit", "value", "left"), [("_MOST_RECORDS", 2, 2), ("_MOST_BYTES", 1, 1)])
def test_old_notes_make_room(cli, url, folder, monkeypatch, limit, value, left):
    monkeypatch.setattr(compare, limit, value)
    fill("from", TREE)
    for number in range(3):
        cli("sync", "from", f"{url}/{number}")
    assert len(os.listdir(folder)) == left


def test_notes_on_files_that_have_gone_are_dropped(cli, url, folder):
    for number in range(3):
        shutil.rmtree("from", ignore_errors=True)
        fill("from", {f"{number}a": b"1", f"{number}b": b"1"})
        cli("sync", "from", url)
    with contextlib.closing(sqlite3.connect(*folder.iterdir())) as notes:
        assert notes.execute("SELECT path FROM equal").fetchall() == [(b"2a",), (b"2b",)]


def test_a_run_does_without_notes_that_another_holds(cli, url, folder):
    fill("from", TREE)
    cli("sync", "from", url)
    fill("from", change := {"d/a.txt": b"A"})
    with contextlib.closing(sqlite3.connect(*folder.iterdir())) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert len(cli("sync", "from", url).lines) == 1
    assert (cli("sync", "from", url).lines, contents(url)) == ([], TREE | change)
