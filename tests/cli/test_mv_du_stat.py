"""`mv`, `du`, `stat`, and the totals of `ls`. `integration/test_command.py` has `mb`, `sign` and `-v`."""

import os

import pytest

from tests.cli.trees import TREE, contents, fill


@pytest.mark.parametrize("way", ["up", "down", "within", "local"])
def test_mv_puts_files_where_cp_would(cli, url, way):
    start, end = (
        ("from" if way in ("up", "local") else f"{url}/from"),
        (f"{url}/to" if way in ("up", "within") else "to"),
    )
    fill(start, TREE | {"stays": b""})
    lines = [f"move: {start}/{name} to {end}/{name}" for name in TREE]
    assert cli("mv", "-r", "--dryrun", f"{start}/d", f"{end}/").lines == [
        f"(dryrun) {each}" for each in lines
    ]
    assert cli("mv", "-r", f"{start}/d", f"{end}/").lines == lines
    assert (contents(start), contents(end)) == ({"stays": b""}, TREE)
    assert cli("mv", f"{start}/stays", f"{end}/renamed", "-q").data == b""
    assert contents(end) == TREE | {"renamed": b""}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["d", "new"], "use -r"),
        (["d/a.txt", "d"], "are the same"),
        (["d/a.txt", "missing", "new"], "No such file"),
        (["d/[ab].txt", "new"], "only a pattern with *"),
        (["-r", "d", "d/sub"], "into itself"),
        (["-r", "~", "new"], "home directory"),
    ],
)
def test_a_refused_move_changes_nothing(cli, arguments, cause):
    fill(".", TREE)
    assert cause in cli.fails(1, "mv", *arguments)
    assert contents(".") == TREE


def test_du_gives_each_directory_and_the_total(cli, url):
    for place in (".", url):
        fill(place, TREE | {"d/sub/deep/e": bytes(1533)})
    assert cli("du", "d").lines == ["1536  2 files  d/sub/", "1539  4 files  d"]
    assert cli("du", "-sh", f"{url}/d/sub", "d/a.txt").lines[0] == f"1.5 KiB  2 files  {url}/d/sub"
    assert cli("du", "--json", f"{url}/d/*.*").json == [{"url": f"{url}/d/*.*", "size": 3, "files": 2}]
    assert "No such file" in cli.fails(1, "du", f"{url}/missing")
    assert cli("ls", "d", "--recursive", "--summarize").lines[-2:] == [
        "Total Objects: 4",
        "   Total Size: 1539",
    ]


def test_a_long_listing_is_in_order_and_is_json(cli):
    names = sorted(["a/b", "a-b", "a0", *map(str, range(1001))])
    os.mkdir("a")
    for name in names:
        open(name, "w").close()
    assert [each["url"] for each in cli("ls", "-r", "--json", ".").json] == [f"./{name}" for name in names]


def test_stat_describes_files_and_directories(cli):
    fill(".", TREE)
    os.utime("d/b.bin", (0, 0))
    lines = cli("stat", "d/b.bin").lines
    assert lines[:4] == [
        "url       d/b.bin",
        "type      file",
        "size      2",
        "modified  1970-01-01T00:00:00Z",
    ]
    file, folder = cli("stat", "--json", "d/b.bin", "d").json
    assert (lines[4], file["metadata"], folder["type"]) == (f"version   {file['version']}", {}, "directory")
    assert "No such file" in cli.fails(1, "stat", "missing")
    assert "no signed URLs" in cli.fails(1, "presign", "d/b.bin")
