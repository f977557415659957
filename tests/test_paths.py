import pytest
from hypothesis import given, settings, strategies

from warmfs import paths


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        (("/foo", "bar"), "/foo/bar"),
        (("foo", "bar"), "foo/bar"),
        (("foo", "/bar"), "foo/bar"),
        (("/foo", "/bar"), "/foo/bar"),
        (("", "/bar"), "/bar"),
        (("", "bar"), "bar"),
        (("/foo", ""), "/foo"),
        (("/foo/bar/baz/", "/blah/blink/biz"), "/foo/bar/baz/blah/blink/biz"),
        (("/foo", "bar", "baz", "blah"), "/foo/bar/baz/blah"),
        (("gs://bucket/run", "/step-1"), "gs://bucket/run/step-1"),
        (("gs://", "bucket", "a#1?%"), "gs://bucket/a#1?%"),
        ((), ""),
    ],
)
def test_join(parts, joined):
    assert paths.join(*parts) == joined


def test_is_absolute():
    assert all(map(paths.is_absolute, ["/foo", "/foo/bar/../baz"]))
    assert not any(map(paths.is_absolute, ["", "../foo", "foo", "./foo", "foo/bar/baz/", "gs://b/x"]))


@pytest.mark.parametrize(
    ("path", "directory", "base"),
    [
        ("hdfs://127.0.0.1:9000/train.csv.tfrecords", "hdfs://127.0.0.1:9000/", "train.csv.tfrecords"),
        ("/hello/", "/hello", ""),
        ("/hello", "/", "hello"),
        ("hello/world", "hello", "world"),
        ("hello/", "hello", ""),
        ("world", "", "world"),
        ("/", "/", ""),
        ("", "", ""),
        ("gs://b", "gs://b", ""),
        ("warm+s3://b/a?x/c#1", "warm+s3://b/a?x", "c#1"),
    ],
)
def test_dirname_and_basename(path, directory, base):
    assert (paths.dirname(path), paths.basename(path)) == (directory, base)


@pytest.mark.parametrize(
    ("path", "extension"),
    [
        ("foo.gif", "gif"),
        ("/a/path/to/foo.gif", "gif"),
        ("/a/path.bar/to/foo.html", "html"),
        ("/a/path.bar/to/foo.bar.baz", "baz"),
        ("s3://b/a.txt?v=1", "txt?v=1"),
        *((path, "") for path in ["foo.", "", "/", "foo", "foo/", "/a/path.bar/to/foo", "s3://a.b"]),
    ],
)
def test_extension(path, extension):
    assert paths.extension(path) == extension


@pytest.mark.parametrize(
    ("path", "cleaned"),
    [
        ("", "."),
        *((path, path) for path in ["x", "/a/b/c/d", "/a/b/c/d/*", "gs://b", "gs://", "s3://b/%2E%2E/a#?"]),
        ("/a/b/c/d/", "/a/b/c/d"),
        ("/a//b", "/a/b"),
        ("//a//b/", "/a/b"),
        ("/a/b/..", "/a"),
        ("//a//../x//", "/x"),
        ("../../a/b/../c", "../../a/c"),
        ("../../a/b/../c/../..", "../.."),
        ("foo/../../../bar", "../../bar"),
        *((path, "/") for path in ["/..", "/././././", "/a/b/../../..", "//a//b/..////../..//"]),
        ("gs://b/", "gs://b"),
        ("gs://b//a/./c/../d/", "gs://b/a/d"),
        ("gs://b/a/..", "gs://b"),
        ("gs://b/..a", "gs://b/..a"),
        ("file:///a/../..", "file:///"),
    ],
)
def test_clean(path, cleaned):
    assert paths.clean(path) == cleaned


@pytest.mark.parametrize("url", ["gs://b/..", "gs://b/../other/x", "gs://b/a/../../x"])
def test_clean_never_leaves_a_bucket(url):
    with pytest.raises(ValueError, match="leads out of the bucket or host in 'gs://b"):
        paths.clean(url)


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("http://foo", ("http", "foo", "")),
        ("file:///usr/local/foo", ("file", "", "/usr/local/foo")),
        ("local.file:///usr/local/foo", ("local.file", "", "/usr/local/foo")),
        *((f"hdfs://localhost:8020{p}", ("hdfs", "localhost:8020", p)) for p in ["", "/", "/path/to/file"]),
        ("a-b:///foo", ("a-b", "", "/foo")),
        ("warm+s3://b/a%20b?x=1#2\n", ("warm+s3", "b", "/a%20b?x=1#2\n")),
        *(
            (p, ("", "", p))
            for p in ["/encrypted/://foo", "/usr/local/foo", ":///foo", "9dfd:///foo", "file:", "file:/"]
        ),
    ],
)
def test_parse_url_and_its_inverse(url, parts):
    assert paths.parse_url(url) == parts
    assert paths.build_url(*parts) == url


@settings(derandomize=True, database=None, deadline=None)
@given(strategies.text("ab+-.:/#?%\n"))
def test_any_text_survives_parsing(text):
    assert paths.build_url(*paths.parse_url(text)) == text
