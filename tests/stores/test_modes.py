"""Neither a copy nor a replacement is open to more people than the original, even while it is written."""

import os
import struct
import sys
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import warmfs

STARTS = ["file://", "warm::file://"]
COPIES = {
    "copy": lambda fs, source, target: fs.copy(source, target, recursive=True),
    "get": lambda fs, source, target: fs.get(source, target, recursive=True),
    "put": lambda fs, source, target: fs.put(source, target, recursive=True),
    "to plain": lambda fs, source, target: warmfs.copy(fs.unstrip_protocol(source), target, recursive=True),
    "from plain": lambda fs, source, target: warmfs.copy(source, fs.unstrip_protocol(target), recursive=True),
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(params=STARTS)
def fs(request):
    return warmfs.api.filesystem_of(request.param, {})


def mode_of(path):
    return path.stat().st_mode & 0o7777


def make(path, mode):
    path.write_bytes(b"secret")
    path.chmod(mode)
    return path


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
@pytest.mark.parametrize("opening", ["wb", "ab"])
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(fs, tmp_path, mode, opening):
    path = make(tmp_path / "a", mode)
    with fs.transaction:
        with fs.open(path, opening) as file:
            file.write(b"new")
        assert {mode_of(hidden) for hidden in tmp_path.glob(".warmfs-*")} <= {0o600}
    assert (mode_of(path), path.read_bytes()[-3:]) == (mode, b"new")


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_modes_of_its_source(fs, tmp_path, way, monkeypatch):
    (source := tmp_path / "source").mkdir(0o700)
    (source / "group").mkdir(0o750)
    for name, mode in {"key": 0o600, "group/tool": 0o4755, "fixed": 0o400, "open": 0o666}.items():
        make(source / name, mode)
    created, real_open = [], os.open

    def recording(path, flags, mode=0o777, **named):
        if flags & os.O_CREAT:
            created.append(mode)
        return real_open(path, flags, mode, **named)

    monkeypatch.setattr(os, "open", recording)
    COPIES[way](fs, str(source), str(target := tmp_path / "target"))
    expected = {"": 0o700, "group": 0o750, "key": 0o600, "group/tool": 0o755, "fixed": 0o400, "open": 0o644}
    assert {name: mode_of(target / name) for name in expected} == expected
    assert sorted(created) == [0o600, 0o600, 0o666, 0o755]


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_over_a_file_keeps_the_mode_of_that(fs, tmp_path, way):
    COPIES[way](fs, str(make(tmp_path / "source", 0o644)), str(make(tmp_path / "target", 0o600)))
    assert mode_of(tmp_path / "target") == 0o600


def test_a_new_file_follows_the_umask(fs, root, tmp_path):
    fs.pipe(tmp_path / "written", b"")
    warmfs.filesystem("memory").pipe(f"{root}/a", b"")
    warmfs.copy(f"memory://{root}/a", fs.unstrip_protocol(str(tmp_path / "copied")))
    assert mode_of(tmp_path / "written") == mode_of(tmp_path / "copied") == 0o644


def test_through_a_directory_filesystem(tmp_path):
    fs = warmfs.filesystem("warm", fs=DirFileSystem(str(tmp_path), fsspec.filesystem("file")))
    fs.pipe(make(tmp_path / "a", 0o600).name, b"new")
    fs.copy("a", "b")
    assert mode_of(tmp_path / "a") == mode_of(tmp_path / "b") == 0o600


def test_through_sftp(tmp_path, monkeypatch):
    class Remote(LocalFileSystem):
        protocol = ("sftp", "ssh")
        ftp = SimpleNamespace(stat=os.stat, chmod=os.chmod)

    monkeypatch.setattr("warmfs.stores.wrapped.local_path", lambda fs, name: None)
    fs = warmfs.filesystem("warm", fs=Remote())
    fs.pipe(make(tmp_path / "a", 0o600), b"new")
    fs.put(tmp_path / "a", tmp_path / "b")
    assert mode_of(tmp_path / "a") == mode_of(tmp_path / "b") == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_and_group_stay_or_the_group_loses_its_rights(fs, tmp_path, monkeypatch):
    os.chown(path := make(tmp_path / "a", 0o640), 1234, 5678)
    fs.pipe(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", lambda *given: None)
    fs.pipe(path, b"newer")
    assert mode_of(path) == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="the attribute is Linux's")
def test_an_append_keeps_extended_attributes(fs, tmp_path):
    fs.pipe(path := str(tmp_path / "a"), b"old")
    try:
        os.setxattr(path, "user.owner", b"them")
    except (AttributeError, OSError):
        pytest.skip("this mount has no extended attributes")
    with fs.open(path, "ab") as file:
        file.write(b"!")
    assert os.getxattr(path, "user.owner") == b"them"


def test_an_access_list_stays(fs, tmp_path):
    path, name, nobody = make(tmp_path / "a", 0o600), "system.posix_acl_access", 2**32 - 1
    rules = [(1, 6, nobody), (2, 4, 1234), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *rule) for rule in rules)
    try:
        os.setxattr(path, name, access)
    except OSError:
        pytest.skip("this mount has no access lists")
    fs.pipe(path, b"new")
    assert os.getxattr(path, name) == access
