"""Servers without HEAD, and with or without ranges, lengths and validators."""

import dataclasses
import io
import itertools
import pickle
import random
import zipfile

import fsspec
import pytest

import warmfs
from integration.web.conftest import BLOCK, DATA, kinds
from tests.helpers import MIB, in_threads, random_bytes, start_fork
from tools import fault_proxy as faults

STREAMED = "unversioned", "no ranges", "no length", "ranges of an unknown whole", "nothing"
WITHOUT_VERSION = "weak", "dated", "unversioned", "nothing"


@kinds()
@pytest.mark.parametrize("cache_bytes", [0, 5 * BLOCK, MIB])
def test_a_file_behaves_like_a_local_one(connect, url, cache_bytes):
    generator, model = random.Random(0), io.BytesIO(DATA)
    with connect(cache_bytes=cache_bytes).open(url) as file:
        for _ in range(40):
            size = generator.choice([0, 1, 100, BLOCK, 5 * BLOCK, -1])
            offset, whence = generator.choice(
                [(generator.randrange(len(DATA) + 99), 0), (7, 1), (-50, 2), (0, 1)]
            )
            assert file.seek(offset, whence) == model.seek(offset, whence)
            assert (file.read(size), file.readline(), file.tell()) == (
                model.read(size),
                model.readline(),
                model.tell(),
            )


@kinds()
@pytest.mark.parametrize("size", [0, BLOCK, 2 * BLOCK + 50])
def test_ranges_are_python_slices(connect, resource, url, size):
    resource.data = data = DATA[:size]
    spans = list(itertools.product([None, 5, BLOCK + 1, 99_999, -4], [None, 5, 2 * BLOCK, -4]))
    warm = connect()
    for start, end in spans:
        cold = connect(clock=warmfs.FakeClock(0))
        assert cold.cat_file(url, start, end) == warm.cat_file(url, start, end) == data[start:end], (
            start,
            end,
        )
    assert warm.cat_ranges([url] * len(spans), *zip(*spans, strict=True)) == [data[s:e] for s, e in spans]
    assert warm.info(url)["size"] == (size if resource.has_length else None) or not size


@kinds()
def test_get_and_copy_are_whole(resource, url, tmp_path):
    resource.data = random_bytes(8 * MIB + 1)
    warmfs.filesystem("http").get(f"{url}?signature=hush", f"{tmp_path}/")
    warmfs.copy(url, tmp_path / "copy", target_options={"part_size": "1MiB"})
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == dict.fromkeys(
        ["data.bin", "copy"], resource.data
    )


@kinds("no ranges", "no length", "nothing")
@pytest.mark.parametrize("cache_bytes", [2 * BLOCK, MIB])
def test_without_ranges_reading_through_is_one_request(connect, server, url, cache_bytes):
    with connect(cache_bytes=cache_bytes).open(url) as file:
        assert b"".join(iter(lambda: file.read(1000), b"")) == DATA
    assert (len(server.requests), file.size) == (1, len(DATA))


@kinds(*WITHOUT_VERSION)
def test_what_has_no_version_is_not_shared_between_opens(fs, resource, url):
    for resource.data in (DATA, DATA[::-1], DATA):
        assert fs.open(url).read() == fs.cat(url) == resource.data
    assert "version" not in fs.info(url)
    assert fs.stats().ram_bytes <= len(DATA)


@kinds(*WITHOUT_VERSION)
def test_unless_metadata_ttl_allows_it(connect, clock, server, resource, url):
    fs = connect(metadata_ttl=60)
    assert fs.cat(url) == DATA
    resource.data, asked = DATA[::-1], len(server.requests)
    assert (fs.cat(url), fs.open(url).read(), len(server.requests)) == (DATA, DATA, asked)
    assert connect().cat(url) == DATA[::-1]
    clock.sleep(61)
    assert fs.cat(url) == DATA[::-1]


@kinds("strong", "no ranges", "no length")
def test_a_strong_etag_is_a_version(fs, resource, url):
    assert fs.cat(url) == fs.cat(url) == DATA
    assert fs.stats().bytes_fetched == len(DATA)
    resource.data, resource.validators = DATA[::-1], {"etag": '"2"'}
    assert fs.cat(url) == DATA[::-1]


@kinds()
def test_a_change_in_mid_read_gives_the_old_bytes_or_an_error(connect, resource, url):
    file = connect(cache_bytes=0).open(url)
    start = file.read(2 * BLOCK + 10)
    resource.data = DATA[::-1]
    resource.validators = {name: value.replace("1", "2") for name, value in resource.validators.items()}
    if isinstance(file, io.BufferedReader):
        assert start + file.read() == DATA
        file.seek(0)
    with pytest.raises(warmfs.ObjectChangedError):
        file.read()


@kinds()
def test_a_cut_download_goes_on(fs, server, url):
    server.spoil(faults.cut_after(70_000), times=3)
    assert fs.cat(url) == DATA
    assert fs.stats().retries >= 1


@kinds("unversioned", "nothing")
@pytest.mark.parametrize("replacement", [DATA[::-1], DATA[:1000]])
def test_a_cut_download_is_not_finished_with_other_content(fs, server, resource, url, replacement):
    def cut_and_change(request, forward):
        reply = faults.cut_after(70_000)(request, forward)
        resource.data = replacement
        return reply

    server.spoil(
        cut_and_change, when=lambda r: r.headers["range"] == "bytes=0-" or not resource.has_ranges, times=1
    )
    with pytest.raises(warmfs.ObjectChangedError):
        fs.open(url).read()


@kinds()
def test_open_files_are_pickled_and_forked(connect, url):
    with connect(cache_bytes=2 * BLOCK).open(url) as file:
        start = file.read(3 * BLOCK + 1)
        copy = pickle.loads(pickle.dumps(file))

        def read_on():
            assert start + file.read() == DATA

        start_fork(read_on)()
        read_on()
    assert start + copy.read() == DATA


@kinds(*STREAMED)
def test_open_streams_hold_no_request_slot(connect, url):
    fs = connect(max_concurrency=1)
    files = [fs.open(url) for _ in range(4)]
    assert in_threads(4, lambda index: files[index].read()) == [DATA] * 4


@kinds()
def test_an_archive_is_opened_through_a_chain(resource, url):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writing:
        writing.writestr("a.csv", "é,b\n" * 9999)
    resource.data = archive.getvalue()
    with fsspec.open(f"zip://a.csv::warm+{url}", "r", encoding="utf-8") as file:
        assert file.read() == "é,b\n" * 9999


def test_an_etag_made_of_this_second_is_not_trusted_until_the_second_is_over(server, resource, url):
    now, later = "Wed, 01 Jan 2020 00:00:00 GMT", "Wed, 01 Jan 2020 00:00:01 GMT"
    resource.validators = {"etag": '"5e0be100-19007"', "last-modified": now, "date": now}
    clock = warmfs.FakeClock(0)
    fs = warmfs.filesystem("http", clock=clock)
    for resource.data in (DATA, DATA[::-1]):
        assert fs.cat(url) == resource.data
    resource.validators["date"] = later
    assert (clock.now_seconds(), fs.info(url)["version"]) == (2, "5e0be100-19007")


@pytest.mark.parametrize("fault", [faults.without_headers("range"), faults.error(501, "Unsupported")])
def test_a_server_that_takes_every_range_but_a_suffix(fs, server, url, fault):
    server.spoil(fault, when=lambda request: "=-" in request.headers.get("range", ""))
    assert (fs.tail(url, 8), fs.stats().bytes_fetched) == (DATA[-8:], BLOCK + 7)


@pytest.mark.parametrize("changes", [{}, {"is_chunked": True}, {"body": DATA}], ids=lambda c: "".join(c))
def test_a_200_with_a_content_range_is_a_part_unless_it_is_as_long_as_the_whole(fs, server, url, changes):
    server.spoil(lambda request, forward: dataclasses.replace(forward(request), status=200, **changes))
    assert (fs.size(url), fs.cat_file(url, 9000, 9010)) == (len(DATA), DATA[9000:9010])
    assert fs.open(url).read() == DATA


def test_a_part_that_is_longer_than_its_range_is_refused(fs, server, url):
    server.spoil(lambda request, forward: dataclasses.replace(forward(request), body=DATA))
    with pytest.raises(OSError, match="more than its range"):
        fs.cat_file(url, 9000, 9010)


@kinds("strong", "unversioned")
def test_a_server_that_caps_its_ranges(fs, server, url):
    def cap(request, forward):
        start = int(request.headers["range"].removeprefix("bytes=").partition("-")[0])
        request.headers["range"] = f"bytes={start}-{start + 9999}"
        return forward(request)

    server.spoil(cap)
    assert (fs.cat(url), fs.stats().retries) == (DATA, 0)
