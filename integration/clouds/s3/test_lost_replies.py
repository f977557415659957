"""A write whose reply is lost, on a service that stores no metadata."""

import dataclasses

import pytest

from integration.clouds.conftest import PART, key_of, only_moto
from integration.clouds.s3.test_part_checksums import write
from tests.helpers import random_bytes
from tools import fault_proxy as faults
from warmfs import ObjectChangedError

LARGE = random_bytes(PART + 9)
UNKNOWN = "unknown whether the write landed"


@pytest.fixture
def fs(connect):
    (fs := connect()).client._session.store._dialect.learn(drops_metadata=True)
    return fs


def is_commit(request):
    return (
        "uploadId" in request.query
        if request.method == "POST"
        else request.method == "PUT" and not request.query
    )


def without_metadata(request, forward):
    headers = {name: text for name, text in request.headers.items() if not name.startswith("x-amz-meta-")}
    return forward(dataclasses.replace(request, headers=headers))


def lose_commit(proxy, *, lands, then=lambda: None):
    def lost(request, forward):
        if lands:
            without_metadata(request, forward)
        then()

    proxy.spoil(lost, when=is_commit, times=1)
    if lands:  # moto would let a completion be repeated.
        proxy.spoil(faults.error(404, "NoSuchUpload"), method="POST", query="uploadId")
    proxy.spoil(without_metadata)


@only_moto
@pytest.mark.parametrize(
    ("mode", "old", "new"),
    [
        ("xb", b"", b"new"),
        ("ab", b"old", b"new"),
        ("xb", b"", LARGE),
        ("wb", b"", LARGE),
        ("ab", LARGE, b"new"),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else value,
)
def test_the_content_shows_that_it_landed(proxy, fs, bucket, root, caplog, mode, old, new):
    key = key_of(path := f"{root}/a")
    if old:
        bucket.put(key, old)
    lose_commit(proxy, lands=True)
    write(fs, path, mode, new)
    assert (bucket.get(key).data, fs.stats().retries, caplog.text) == (old + new, 1, "")


@only_moto
@pytest.mark.parametrize("theirs", [b"old!", b"oldNEW", b"oldNEWER"])
def test_the_content_shows_that_a_rival_won(proxy, fs, bucket, root, caplog, theirs):
    bucket.put(key := key_of(f"{root}/a"), b"old")
    lose_commit(proxy, lands=False, then=lambda: bucket.put(key, theirs))
    with pytest.raises(ObjectChangedError, match="nothing was written"):
        write(fs, f"{root}/a", "ab", b"new")
    assert (bucket.get(key).data, caplog.text.count("Nothing was written")) == (theirs, 1)


@only_moto
def test_an_append_that_another_has_followed_is_not_called_lost(proxy, fs, bucket, root, caplog):
    bucket.put(key := key_of(f"{root}/a"), b"old")
    lose_commit(proxy, lands=True, then=lambda: bucket.put(key, b"oldnew, and theirs"))
    with pytest.raises(OSError, match=UNKNOWN) as raised:
        write(fs, f"{root}/a", "ab", b"new")
    assert type(raised.value) is OSError
    assert "unknown outcome" in caplog.text
    assert "nothing was written" not in caplog.text.lower()


@only_moto
def test_an_empty_file_may_be_a_rivals_lock(proxy, fs, bucket, root):
    lose_commit(proxy, lands=False, then=lambda: bucket.put(key_of(f"{root}/a"), b""))
    with pytest.raises(OSError, match=UNKNOWN):
        write(fs, f"{root}/a", "xb", b"")


@pytest.mark.parametrize("data", [b"", b"same"])
def test_where_metadata_is_kept_a_rival_with_the_same_bytes_is_a_rival(proxy, connect, bucket, root, data):
    proxy.spoil(lambda *_: bucket.put(key_of(f"{root}/a"), data) and None, when=is_commit, times=1)
    with pytest.raises(FileExistsError):
        write(connect(), f"{root}/a", "xb", data)
