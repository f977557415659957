"""An operation needs no more rights than it would with the vendor's own client."""

import fsspec
import pytest
from upath import UPath

from integration.clouds.conftest import only
from tools.fault_proxy import error, lose_reply
from warmfs import gfile

pytestmark = only("moto", "gcs", "azurite")

DENIED = error(403, "AccessDenied")


def is_marker(request):
    return request.method in ("PUT", "POST") and (
        "x-ms-meta-hdi_isfolder" in request.headers
        or request.query.get("name", request.path).endswith("/")
        or b'/"' in request.body
    )


def write(bucket, proxy, name):
    with fsspec.open(f"warm+{bucket.protocol}://{name}", "wb", **bucket.options(proxy.url)) as file:
        file.write(b"new")


def test_the_right_to_delete_is_enough_for_names(fs, direct, proxy, root):
    direct.pipe({f"{root}/{name}": b"" for name in ("a", "b", "c", "d[1]", "d1", "sub/e")})
    proxy.spoil(DENIED, when=lambda request: request.method in ("GET", "HEAD"))
    fs.rm(f"{root}/a")
    fs.rm_file(f"{root}/b")
    fs.rm([f"{root}/c", f"{root}/d[1]"])
    for name, recursive in [("sub", True), ("sub/", False), ("d*", False)]:
        with pytest.raises(PermissionError):
            fs.rm(f"{root}/{name}", recursive=recursive)
    with pytest.raises(PermissionError):
        fs.mv(f"{root}/d1", f"{root}/d2")
    proxy.spoil(DENIED)
    with pytest.raises(PermissionError):
        fs.rm(f"{root}/d1")
    assert direct.find(root) == [f"{root}/d1", f"{root}/sub/e"]


def test_a_bucket_that_may_not_be_listed_is_neither_created_nor_missing(bucket, fs, direct, proxy, root):
    proxy.spoil(DENIED, when=lambda request: request.method in ("GET", "HEAD"))
    write(bucket, proxy, root)
    assert len([request for request in proxy.requests if request.method in ("PUT", "POST")]) == 1
    assert direct.cat(root) == b"new"
    with pytest.raises(PermissionError):
        fs.exists(bucket.name)


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "InvalidArgument"), (403, "AccessDenied"), (405, "MethodNotAllowed"), (501, "NotImplemented")],
)
def test_files_are_written_where_markers_are_refused(bucket, fs, direct, proxy, root, tmp_path, status, code):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a").write_bytes(b"")
    direct.put(tmp_path, f"{root}/marked", recursive=True)
    proxy.spoil(error(status, code), when=is_marker)
    write(bucket, proxy, f"{root}/opened/a")
    assert any(map(is_marker, proxy.requests))
    fs.put(tmp_path, f"{root}/put", recursive=True)
    fs.copy(f"{root}/marked", f"{root}/copied", recursive=True)
    fs.mv(f"{root}/marked", f"{root}/moved", recursive=True)
    names = ["copied/sub/a", "moved/sub/a", "opened/a", "put/sub/a"]
    assert direct.find(root) == [f"{root}/{name}" for name in names]


def test_a_directory_that_may_not_be_made_is_an_error(fs, proxy, root, tmp_path):
    proxy.spoil(DENIED, when=is_marker)
    with pytest.raises(PermissionError):
        fs.makedirs(f"{root}/empty")
    with pytest.raises(PermissionError):
        fs.put(tmp_path, f"{root}/empty", recursive=True)


def test_the_right_to_write_is_enough_to_create(fs, direct, proxy, root):
    proxy.spoil(DENIED, when=lambda request: request.method in ("GET", "HEAD"))
    with fs.open(f"{root}/a", "xb") as file:
        file.write(b"first")
    with pytest.raises(FileExistsError), fs.open(f"{root}/a", "xb") as file:
        file.write(b"second")
    fs.touch(f"{root}/a", truncate=False)
    with pytest.raises(PermissionError):
        fs.open(f"{root}/a", "ab")
    assert direct.cat(f"{root}/a") == b"first"


def test_the_right_to_write_is_enough_for_gfile_and_to_delete_for_a_upath(
    bucket, direct, proxy, root, tmp_path
):
    target = UPath(f"warm{bucket.protocol}://{root}/a", **bucket.options(proxy.url))
    (source := tmp_path / "a").write_bytes(b"first")
    proxy.spoil(DENIED, when=lambda request: request.method in ("GET", "HEAD"))
    gfile.copy(source, target)
    source.write_bytes(b"second")
    with pytest.raises(FileExistsError):
        gfile.copy(source, target)
    assert direct.cat(f"{root}/a") == b"first"
    target.unlink()
    assert direct.find(root) == []


def test_the_rights_to_list_and_delete_are_enough_for_a_tree(fs, direct, proxy, root):
    def is_reading(request):
        return request.method in ("GET", "HEAD") and root.partition("/")[2] in request.path

    direct.pipe({f"{root}/{name}": b"1" for name in ("a", "ab", "sub/b", "sub/deep/c", "d1")})
    proxy.spoil(DENIED, when=is_reading)
    for name in ("sub", "a", "d*"):
        fs.rm(f"{root}/{name}", recursive=True)
    with pytest.raises(FileNotFoundError):
        fs.rm(f"{root}/a", recursive=True)
    assert direct.find(root) == [f"{root}/ab"]


def test_a_directory_that_may_not_be_listed_is_not_called_missing(fs, direct, proxy, root, tmp_path):
    direct.pipe(f"{root}/sub/a", b"1")
    proxy.spoil(DENIED, when=lambda request: "prefix" in request.query)
    for call, targets in [
        (fs.rm, []),
        (fs.copy, [f"{root}/b"]),
        (fs.mv, [f"{root}/b"]),
        (fs.get, [tmp_path]),
    ]:
        with pytest.raises(PermissionError):
            call(f"{root}/sub", *targets, recursive=True)
    assert not fs.exists(f"{root}/missing")
    assert direct.find(root) == [f"{root}/sub/a"]


def test_without_the_right_to_read_a_lost_reply_leaves_the_outcome_unknown(fs, direct, proxy, root, caplog):
    proxy.spoil(DENIED, when=lambda request: request.method in ("GET", "HEAD"))
    proxy.spoil(lose_reply, times=1)
    with pytest.raises(OSError, match="unknown whether the write landed") as raised:
        fs.pipe_file(f"{root}/a", b"ours", mode="create")
    assert (type(raised.value), direct.cat(f"{root}/a")) == (OSError, b"ours")
    assert "unknown outcome" in caplog.text
    assert "nothing was written" not in caplog.text.lower()
