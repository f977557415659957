"""What a listing, a link or a slip must never make `sync`, `cp` or `mv` do."""

import errno
import os
import re
from pathlib import Path

import pytest

from tests.cli.trees import TREE, contents, fill
from warmfs import engine
from warmfs.client.transfer import destination
from warmfs.clock import SYSTEM_CLOCK
from warmfs.runtime.stats import Stats
from warmfs.stores import memory
from warmfs.stores.base import Entry, Page, WriteSpec

COMMANDS = [
    "sync --delete {url} to",
    "cp -r {url}/ to",
    "cp -rn {url}/ to",
    "cp -r {url}/* to",
    "mv -r {url}/ to",
]


@pytest.fixture
def listed(root):
    """Adds objects of any name."""

    def add(files):
        for name, data in files.items():
            store.put(WriteSpec(f"{root}/{name}"), memoryview(data))

    store = memory.MemoryStore(SYSTEM_CLOCK, Stats())
    return add


@pytest.fixture
def folding(monkeypatch):
    monkeypatch.setattr(destination, "ignored_differences", lambda directory: (True, True))


@pytest.mark.parametrize("name", ["../out", "d/../../out", "..\\out", "./a", "a\0b"])
@pytest.mark.parametrize("command", COMMANDS[:3])
def test_a_name_that_no_folder_may_take_is_reported_and_the_rest_is_copied(cli, url, listed, command, name):
    listed({name: b"evil", "good": b"1"})
    assert "Skipped" in cli.fails(1, *command.format(url=url).split())
    assert contents(".") == {"to/good": b"1"}


def test_an_absolute_name_stays_inside(cli, url, listed, tmp_path):
    listed({f"{tmp_path}/out": b"evil"})
    assert "empty name" in cli.fails(1, "sync", url, "to")
    cli("cp", "-r", f"{url}/", "to")
    assert (os.path.exists(tmp_path / "out"), contents("to")) == (False, {f"{tmp_path}/out"[1:]: b"evil"})


@pytest.mark.parametrize("name", ["folder/new", "folder/precious", "file", "broken"])
@pytest.mark.parametrize("command", ["sync {url} to", "sync --delete --exclude folder {url} to", *COMMANDS])
def test_nothing_is_written_through_a_link(cli, url, command, name):
    fill(url, {name: b"evil"})
    fill("outside", {"precious": b"mine"})
    os.mkdir("to")
    for link, target in {"folder": "", "file": "precious", "broken": "absent"}.items():
        os.symlink(f"../outside/{target}", f"to/{link}")
    status = cli.run(*command.format(url=url).split()).status
    assert contents("outside") == {"precious": b"mine"}
    is_replaced = "--delete" in command and not ("--exclude" in command and "folder" in name)
    assert status == (0 if is_replaced else 1)
    assert not is_replaced or contents("to")[name] == b"evil"


@pytest.mark.parametrize("twins", [("A", "a"), ("\xe9", "e\u0301"), ("D/x", "d/x")])
@pytest.mark.parametrize("command", COMMANDS)
def test_two_names_never_become_one_file(cli, url, folding, command, twins):
    fill(url, files := dict.fromkeys(twins, b"1"))
    assert cli.run(*command.format(url=url).split()).status == 1
    assert (contents("."), contents(url)) == ({}, files)


def test_a_disk_that_tells_cases_apart_takes_both(cli, url):
    fill(url, {"A": b"1", "a": b"2"})
    fill("to", {"probe": b""})
    is_folding = os.path.exists("to/PROBE")
    assert cli.run("sync", url, "to", "--delete").status == is_folding
    assert contents("to") == ({"probe": b""} if is_folding else {"A": b"1", "a": b"2"})


def test_a_name_whose_case_has_changed_is_deleted_first(cli, url, folding):
    fill(url, {"README": b"1"})
    fill("to", {"Readme": b"1"})
    assert "takes another name" in cli.fails(1, "sync", url, "to")
    assert [line.split()[0] for line in cli("sync", url, "to", "--delete").lines] == ["delete:", "download:"]


def test_a_file_and_a_folder_of_one_name(cli, url):
    fill(url, {"a": b"1", "a/b": b"2", "mark": b"", "mark/c": b"3"})
    assert "both a file and a directory" in cli.fails(1, "sync", url, "to")
    assert contents("to") == {"a/b": b"2", "mark/c": b"3"}


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("typo", "d", "No such file"),
        ("{url}/typo", "d", "No such file"),
        ("{url}/", "d/a.txt", "Not a directory"),
        ("d/a.txt", "d/sub", "Not a directory"),
        ("d", "d/", "overlap"),
        ("d/sub", "d", "overlap"),
        ("d", "d/sub", "overlap"),
        ("d", "d/new/newer", "overlap"),
        ("link", "d", "overlap"),
        ("holder", "d", "overlap"),
        ("warm::file://{here}/d/sub", "d", "overlap"),
        ("{url}/d/sub", "{url}/d", "overlap"),
        ("{url}", "~", "home directory"),
        ("d", "memory://", "the root"),
    ],
)
def test_a_refused_sync_deletes_nothing(cli, url, source, target, cause):
    for place in (".", url):
        fill(place, TREE)
    os.mkdir("holder")
    os.symlink("d/sub", "link")
    os.symlink("../d/sub", "holder/inner")
    ends = (each.format(url=url, here=os.getcwd()) for each in (source, target))
    assert cause in cli.fails(1, "sync", *ends, "--delete")
    assert (contents(url), {f"d/{name}": data for name, data in contents("d").items()}) == (TREE, TREE)


@pytest.mark.parametrize("gap", ["unreadable", "broken link", "loop"])
def test_a_gap_in_a_local_listing_stops_deletes_and_manifests(cli, url, monkeypatch, gap):
    fill("from", {"a": b"1", "manifest.json": b"{}"})
    fill(url, old := {"sub/c": b"", "extra": b""})
    if gap == "unreadable":  # Root may read anything.
        os.mkdir("from/sub")
        scandir = os.scandir
        monkeypatch.setattr(
            os, "scandir", lambda p: os.open("/", os.O_WRONLY) if "/sub" in str(p) else scandir(p)
        )
    else:
        os.symlink("." if gap == "loop" else "unmounted", "from/sub")
    status, _, errors = cli.run("sync", "from", url, "--delete")
    assert (status, "from/sub" in errors[0], contents(url)) == (1, True, old | {"a": b"1"})
    cli("sync", "from", url, "--delete", "--exclude", "sub*")
    assert contents(url).keys() == {"a", "manifest.json", "sub/c"}


def test_a_listing_that_breaks_off_changes_nothing(cli, url, root, monkeypatch):
    def list_page(store, prefix, *, token, **more):
        if token:
            raise OSError(5, "Gone", prefix)
        return Page([Entry(f"{root}/d/a.txt", 1, "v")], "next")

    fill(".", TREE)
    with monkeypatch.context() as patch:
        patch.setattr(memory.MemoryStore, "list_page", list_page)
        assert "Gone" in cli.fails(1, "sync", f"{url}/d", "d", "--delete")
    assert contents(".") == TREE


def test_the_order_of_a_listing_does_not_matter(cli, url):
    names = ["a/b", "a-b", "a.b", "a0", "é", "\uffff", "😀", "Z", *map(str, range(1100))]
    fill(url, files := dict.fromkeys(reversed(names[:8]), b""))
    fill("to", dict.fromkeys(names[:8], b""))
    for name in names[8:]:
        open(f"to/{name}", "w").close()
    assert len(cli("sync", url, "to", "--delete").lines) == 1100
    assert contents("to") == files


@pytest.mark.parametrize("size", [1, 300_000])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_power_cut_leaves_no_name_without_its_bytes(cli, url, monkeypatch, command, size):
    def watch(owner, name, describe):
        def watched(*given, **named):
            events.append(describe(*given))
            return real(*given, **named)

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    fill(url, {"from/d/a": bytes(size), "other": b""})
    events = []
    watch(os, "fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    if engine.IS_USED:
        watch(engine.native, "sync_files", lambda paths: os.stat(*paths).st_ino)
    watch(os, "replace", lambda *names: "named")
    watch(os, "link", lambda *names: "named")
    watch(memory.MemoryStore, "delete", lambda *given: "deleted")
    cli(*command.format(url=f"{url}/from").split())
    assert events[:2] == [os.stat("to/d/a").st_ino, "named"]
    if command.startswith("mv"):
        assert {os.stat(each).st_ino for each in (".", "to", "to/d")} <= set(
            events[: events.index("deleted")]
        )


def test_a_disk_error_during_a_download_is_not_left_to_the_last_fsync(cli, url, monkeypatch):
    """The system reports each error only once."""

    def write_back(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("warmfs.client.transfer.download.write_back", write_back)
    fill(url, {"a": bytes(300_000)})
    assert "Input/output error" in cli.fails(1, "sync", url, "to")
    assert contents("to") == {}


@pytest.mark.skipif(not engine.IS_USED, reason="only the engine syncs files together")
def test_of_files_that_are_synced_together_only_the_failed_one_is_left_out(cli, url, monkeypatch):
    def sync_files(paths):
        return [errno.EIO * (Path(path).read_bytes() == b"bad") for path in paths]

    monkeypatch.setattr(engine.native, "sync_files", sync_files)
    fill(url, {"a": b"1", "b": b"bad", "c": b"3"})
    assert re.search("Input/output error.*to/b|to/b.*Input/output error", cli.fails(1, "sync", url, "to"))
    assert sorted(os.listdir("to")) == ["a", "c"]


@pytest.mark.parametrize("pattern", ["{here}/to/keep/*", "{url}/keep/*", "keep/"])
@pytest.mark.parametrize("is_link", [False, True])
def test_delete_spares_an_excluded_folder_however_it_is_named(cli, url, pattern, is_link):
    fill(url, {"a": b"1"})
    fill(".", {"to/extra": b"", "keep/mine": b"2"})
    os.symlink("../keep", "to/keep") if is_link else os.rename("keep", "to/keep")
    cli("sync", url, "to", "--delete", "--exclude", pattern.format(here=os.getcwd(), url=url))
    assert (sorted(os.listdir("to")), os.listdir("to/keep")) == (["a", "keep"], ["mine"])


def test_no_folder_makes_way_for_what_cannot_be_copied(cli):
    fill(".", {"from/a": b"1", "to/pipe/mine": b"2"})
    os.mkfifo("from/pipe")
    assert cli.run("sync", "from", "to", "--delete").status == 1
    assert contents("to") == {"a": b"1", "pipe/mine": b"2"}


@pytest.mark.parametrize(
    "ends", ["warm::file://{here}/a a", "a warm::file://{here}/a", "warm::file://{here}/a link/a"]
)
def test_a_file_is_not_moved_onto_itself_by_another_route(cli, ends):
    fill(".", {"a": b"1"})
    os.symlink(".", "link")
    cli.run("mv", *ends.format(here=os.getcwd()).split())
    assert Path("a").read_bytes() == b"1"
