import pickle
import tomllib
import uuid
from pathlib import Path

import fsspec
import pytest

import warmfs
from tests.helpers import in_threads, run_python
from tools.isolation import NOWHERE


def test_the_public_names():
    assert warmfs.__all__ == [
        "FakeClock",
        "ObjectChangedError",
        "cache",
        "copy",
        "filesystem",
        "gfile",
        "open",
        "paths",
        "register",
    ]
    assert warmfs.cache.__all__ == ["BlockCache"]


def test_the_public_names_are_loaded_on_first_use():
    script = """
        import sys, warmfs
        print("fsspec" in sys.modules, set(warmfs.__all__) <= set(dir(warmfs)), hasattr(warmfs, "nothing"))
        from warmfs import *
        print(open is sys.modules["warmfs.api"].open, gfile.__name__, "numpy" in sys.modules)
        print(warmfs.checkpoint.__name__)
    """
    lines = run_python(script).stdout.splitlines()
    assert lines == ["False True False", "True warmfs.gfile False", "warmfs.checkpoint"]


def test_the_first_use_may_come_at_exit(tmp_path):
    script = """
        import atexit, sys, warmfs
        atexit.register(lambda: warmfs.filesystem("file").pipe(sys.argv[1], b"saved"))
    """
    assert run_python(script, tmp_path / "last").stderr == ""
    assert (tmp_path / "last").read_bytes() == b"saved"


def test_entry_points_need_no_import_and_plain_schemes_need_register():
    script = """
        import sys, fsspec
        with fsspec.open("warm+memory://a", "w") as file:
            file.write("hello")
        print(fsspec.open("warm+memory://a", "r").open().read(), "botocore" in sys.modules)
        print(*(fsspec.get_filesystem_class("warm+" + name).__name__ for name in ("s3", "s3a", "file")))
        print("s3" in fsspec.registry)
        sys.modules["warmfs"].register()
        clouds = ["s3 s3a warm+s3a", "gs gcs warm+gs warm+gcs", "az abfs abfss warm+az warm+abfs warm+abfss"]
        print(*(len({id(fsspec.filesystem(name)) for name in names.split()}) for names in clouds))
    """
    lines = run_python(script).stdout.splitlines()
    assert lines == ["hello False", "S3FileSystem S3FileSystem LocalFileSystem", "False", "1 1 1"]


def test_requests_is_imported_only_for_the_fallback_or_a_proxy():
    script = """
        import sys, warmfs
        warmfs.filesystem("memory")
        print("requests" in sys.modules)
        fs = warmfs.filesystem("http", client_kwargs={"trust_env": False})
        print(("requests" in sys.modules) == (fs.stats().transport == "requests"))
        warmfs.filesystem("http", proxy="http://127.0.0.1:1")
        print("requests" in sys.modules)
    """
    assert run_python(script).stdout.split() == ["False", "True", "True"]


def test_every_scheme_has_its_entry_points_and_a_form_without_a_plus():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    ours = {scheme: cls for scheme, cls in warmfs.api._BY_SCHEME.items() if scheme.startswith("warm")}
    assert project["entry-points"]["fsspec.specs"] == {
        scheme: f"warmfs.filesystems:{cls.__name__}" for scheme, cls in ours.items()
    }
    with_paths = {scheme for scheme in ours if scheme != "warm" and "http" not in scheme}
    assert project["entry-points"]["universal_pathlib.implementations"].keys() == with_paths
    for scheme, cls in ours.items():
        assert ours[scheme.replace("+", "")] is cls
        assert cls.protocol[0] == cls.protocol[-1] in ours  # Libraries build URLs from either.
        assert cls.protocol[0].isalnum()


@pytest.mark.parametrize(
    "url", ["warmmemory:///a/b", "warmfile:///a/b", "warmhttp://127.0.0.1/a?b", "warms3://a/b"]
)
def test_a_url_comes_back_as_it_went_in(url):
    fs, name = fsspec.url_to_fs(url)
    assert (fs, name) == fsspec.url_to_fs(url.replace("warm", "warm+"))
    assert fs.unstrip_protocol(name) == url


@pytest.mark.parametrize(
    ("module", "scheme", "package", "extra"),
    [
        ("botocore", "s3", "botocore", "s3"),
        ("google", "gs", "google-auth", "gcs"),
        ("azure", "az", "azure-identity", "azure"),
    ],
)
def test_a_missing_extra_is_named(module, scheme, package, extra):
    script = f"import sys; sys.modules['{module}'] = None; import warmfs; warmfs.open('{scheme}://b/k')"
    result = run_python(script, AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={NOWHERE}/account")
    assert f"needs {package}, which is not installed. Install warmfs[{extra}]" in result.stderr


def test_equal_options_give_one_filesystem_until_the_environment_changes(monkeypatch):
    fs = warmfs.filesystem("memory", cache_bytes=7, metadata_ttl=1)
    assert in_threads(1, lambda _: fsspec.filesystem("warm+memory", metadata_ttl=1, cache_bytes=7))[0] is fs
    assert pickle.loads(pickle.dumps(fs)) is fs
    assert fsspec.AbstractFileSystem.from_json(fs.to_json()) is fs
    monkeypatch.setenv("WARMFS_MAX_CONCURRENCY", "3")
    assert warmfs.filesystem("memory", cache_bytes=7, metadata_ttl=1) is not fs


def test_equal_cache_options_share_one_cache():
    clock, name = warmfs.FakeClock(0), uuid.uuid4().hex
    first = warmfs.filesystem("memory", clock=clock, cache_bytes="1MiB")
    second = warmfs.filesystem("memory", clock=clock, cache_bytes=2**20, max_concurrency=2)
    first.pipe(name, b"data")
    assert first.cat(name) == second.cat(name) == b"data"
    assert (first.stats().bytes_fetched, second.stats().bytes_fetched) == (4, 0)
    assert second.stats().to_dict()["ram_hits"] == 1


def test_open_takes_local_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with warmfs.open("a b#1.txt", "w", encoding="utf-8") as file:
        file.write("é")
    for spelling in (
        tmp_path / "a b#1.txt",
        "~/a b#1.txt",
        "./x/../a b#1.txt",
        f"FILE://{tmp_path}/a b#1.txt",
    ):
        with warmfs.open(spelling) as file:
            assert file.read() == "é".encode()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        *(
            (url, "Malformed URL")
            for url in ["s3:/b/k", "s3//b/k", " s3://b/k", "'s3://b/k'", "://b/k", "s3:///k", "warms3:/b/k"]
        ),
        *(
            (url, "chained URL")
            for url in ["simplecache::warms3://b/k", "filecache::k", "zip::blockcache::warm+s3://b/k"]
        ),
        (Path("simplecache::s3://b/k"), "chained URL"),
        (Path("s3://b/k"), "pathlib"),
        ("s4://b/k", "Unknown protocol 's4'; warmfs has abfs"),
        ("s3://b/../other/k", "out of the bucket"),
        ("s3://b/a/./k", "warmfs.paths.clean"),
        ("memory://b/../k", "leads out"),
        ("s3://my bucket/k", "not a bucket name"),
        ("s3://key:hush@b/k", "holds no credentials"),
        ("s3://key:hush/hush/hush/hush/hush@b/k", "holds no credentials"),
        ("s3://127.0.0.1:9000/b/k", "endpoint_url"),
        ("gs://b/../other/k", "out of the bucket"),
        ("gs:///k", "bucket is missing"),
        ("az://c/k?sv=1&sig=hush", "sas_token"),
        ("abfs://c@account.example.com/k", "container@account.dfs.core.windows.net"),
        ("https:///k?hush", "Malformed URL"),
        ("https://me:hush@host:port/k", "Malformed URL"),
        ("", "empty"),
    ],
)
@pytest.mark.parametrize("mode", ["rb", "wb"])
def test_a_bad_url_is_refused_and_changes_nothing(tmp_path, monkeypatch, url, message, mode):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message) as caught:
        warmfs.open(url, mode)
    assert "hush" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_filesystem_refuses_the_urls_of_another():
    with pytest.raises(ValueError, match="cannot open a gs:// URL"):
        warmfs.filesystem("s3").cat("gs://b/k")
