import io
import os
import sys

import pytest

from tests.cli.trees import TREE, contents, fill
from warmfs.client import Client

INSIDE = {name.removeprefix("d/"): data for name, data in TREE.items()}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


@pytest.mark.parametrize(
    ("flags", "sources", "target", "made"),
    [
        ([], ["d/a.txt"], "new", {"new": b"a"}),
        ([], ["d/a.txt"], "old/x", {"old/x": b"a"}),
        ([], ["d/a.txt"], "new/", {"new/a.txt": b"a"}),
        ([], ["d/a.txt"], "old", {"old/a.txt": b"a"}),
        ([], ["d/a.txt", "d/sub/c.txt"], "new", {"new/a.txt": b"a", "new/c.txt": b"ccc"}),
        ([], ["d/*.bin"], "new", {"new/b.bin": b"bb"}),
        ([], ["d/*"], "new", {"new/a.txt": b"a", "new/b.bin": b"bb"}),
        (["-r"], ["d"], "new", under("new", INSIDE)),
        (["-r"], ["d"], "old", under("old", TREE)),
        (["-r"], ["d"], "new/", under("new", TREE)),
        (["-r"], ["d/"], "old", under("old", INSIDE)),
        (["-r"], ["d/*"], "new", under("new", INSIDE)),
        (["-r"], ["d/**"], "new", under("new", INSIDE)),
        (["-r"], ["d/s*"], "new", {"new/sub/c.txt": b"ccc"}),
        (["-r"], ["d/s*", "d/a.txt"], "old", {"old/sub/c.txt": b"ccc", "old/a.txt": b"a"}),
    ],
)
@pytest.mark.parametrize("way", ["up", "down", "within"])
def test_files_go_where_cp_would_put_them(cli, url, way, flags, sources, target, made):
    start, end = ("from" if way == "up" else f"{url}/from"), ("to" if way == "down" else f"{url}/to")
    fill(start, TREE)
    fill(end, {"old/x": b"x"})
    assert cli("cp", *flags, *(f"{start}/{name}" for name in sources), f"{end}/{target}").data == b""
    assert contents(end) == {"old/x": b"x"} | made


def test_sources_may_be_of_several_stores(cli, url):
    fill(url, {"a": b"remote", "b": b"b"})
    fill(".", {"a": b"local"})
    cli("cp", f"{url}/b", "a", "both")
    assert contents("both") == {"a": b"local", "b": b"b"}
    assert "Two sources" in cli.fails(1, "cp", f"{url}/a", "a", "clash")
    assert not os.path.exists("clash")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["d", "new"], "Is a directory; use -r"),
        (["d/s*", "new"], "use -r"),
        (["d/a.txt", "missing", "new"], "No such file"),
        (["d/a.txt/", "new"], "Not a directory"),
        (["d/a.txt", "d/sub/c.txt", "d/b.bin"], "Not a directory"),
        (["d/a.txt", "d/sub/../a.txt"], "are the same"),
        (["d/a.txt", "d"], "are the same"),
        (["-r", "d", "d/sub"], "into itself"),
        (["-r", "memory://", "new"], "the root"),
    ],
)
def test_a_refused_copy_changes_nothing(cli, arguments, cause):
    fill(".", TREE)
    assert cause in cli.fails(1, "cp", *arguments)
    assert contents(".") == TREE


def test_no_clobber_and_dry_run(cli, url):
    fill(".", TREE)
    fill(url, {"d/a.txt": b"theirs"})
    planned = cli("cp", "-rn", "--dry-run", "d", url).lines
    assert planned == [f"Would copy {name} to {url}/{name}" for name in ("d/b.bin", "d/sub/c.txt")]
    assert contents(url) == {"d/a.txt": b"theirs"}
    cli("cp", "-rn", "d", url)
    assert contents(url) == TREE | {"d/a.txt": b"theirs"}


def test_what_is_no_file_is_named_and_the_rest_is_copied(cli, url):
    fill(".", TREE | {"d/empty": b""})
    os.mkfifo("d/pipe")
    for name, target in {"broken": "nowhere", "folder": "sub", "file": "a.txt"}.items():
        os.symlink(target, f"d/{name}")
    status, _, errors = cli.run("cp", "-r", "d", url)
    assert (status, [line.split(": ")[1] for line in errors]) == (1, ["d/broken", "d/pipe"])
    assert contents(url) == TREE | {"d/empty": b"", "d/file": b"a", "d/folder/c.txt": b"ccc"}
    cli("cp", "-r", "d/folder", "named")
    assert contents("named") == {"c.txt": b"ccc"}


def test_pipes_and_devices(cli, url, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"typed")))
    cli("cp", "-", f"{url}/in")
    cli("cp", "-n", "-", f"{url}/in")
    assert cli("cp", f"{url}/in", "-").data == b"typed"
    assert cli("cp", f"{url}/in", os.devnull).data == b""
    assert "needs a file's name" in cli.fails(2, "cp", "-", url)
    reading, writing = os.pipe()
    os.write(writing, b"substituted")
    os.close(writing)
    cli("cp", f"/dev/fd/{reading}", f"{url}/piped")
    os.close(reading)
    assert contents(url) == {"in": b"typed", "piped": b"substituted"}


def test_a_download_keeps_nothing_in_memory(cli, url, monkeypatch):
    def note(driver):
        clients.append(Client(driver))
        return clients[-1]

    clients = []
    monkeypatch.setattr("warmfs.cli.arguments.Client", note)
    fill(url, TREE)
    cli("cp", "-r", url, "copy")
    assert (clients[0].options.cache_bytes, clients[0].statistics().bytes_fetched) == (0, 6)


def test_an_upload_does_not_fill_the_disk_cache(cli, url, monkeypatch):
    fill(".", TREE)
    monkeypatch.setenv("WARMFS_CACHE_DIR", "cache")
    cli("cp", "-r", "d", url)
    assert cli("cache", "info", "--json").json["files"] == 0
    cli("cp", "-r", f"{url}/d", "back")
    assert cli("cache", "info", "--json").json["files"] == 3


def test_a_placeholder_does_not_hide_its_directory(cli, url):
    fill(url, {"data": b"", "data/1": b"one"})
    cli("cp", "-r", f"{url}/data", "to/both")
    cli("cp", "-r", f"{url}/data/", "to/slash")
    cli("cp", "-r", f"{url}/d*", "to/pattern")
    assert contents("to") == dict.fromkeys(["both/1", "slash/1", "pattern/data/1"], b"one")


def test_a_private_file_stays_private(cli):
    fill(".", {"key": b"secret"})
    os.chmod("key", 0o600)
    cli("cp", "key", "copy")
    assert os.stat("copy").st_mode & 0o777 == 0o600
