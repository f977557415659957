import math
import resource

import pytest

import warmfs
from tests.helpers import KIB, MIB
from warmfs.options import Options


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("cache_bytes", "2GiB", 2 * 2**30),
        ("cache_bytes", "2 gb", 2 * 10**9),
        ("cache_bytes", "500M", 500 * 10**6),
        ("cache_bytes", " '1.5 mib' ", 1536 * KIB),
        ("cache_bytes", "4Gi", 4 * 2**30),
        ("cache_bytes", "1_000", 1000),
        ("cache_bytes", 1e9, 10**9),
        ("cache_bytes", 0, 0),
        ("cache_bytes", "INF", math.inf),
        ("cache_bytes", math.inf, math.inf),
        ("cache_bytes", "", 512 * MIB),
        ("cache_bytes", None, 512 * MIB),
        ("metadata_ttl", "5m", 300),
        ("metadata_ttl", '"0.5"', 0.5),
        ("cache_max_age", "2 Hours", 7200),
        ("max_concurrency", " 8\r\n", 8),
        ("max_concurrency", "inf", 1024),
    ],
)
def test_values_as_people_type_them(monkeypatch, name, typed, value):
    assert getattr(Options.parse({name: typed}), name) == value
    monkeypatch.setenv(f"WARMFS_{name.upper()}", "" if typed is None else str(typed))
    assert getattr(Options.parse({}), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("cache_bytes", typed) for typed in [-1, "lots", "1,5GB", "2 GiBs", math.nan, True, [1]]),
        *(("cache_block_size", typed) for typed in [0, "inf"]),
        *(("max_concurrency", typed) for typed in [0, 1.5, "8 threads"]),
        ("metadata_ttl", "5GB"),
        ("part_size", "1MiB"),
        ("clock", warmfs.FakeClock),
        ("anon", "maybe"),
        ("region_name", "eu/west"),
        *(
            ("endpoint_url", typed)
            for typed in ["ftp://127.0.0.1", "http:/127.0.0.1", "http://127.0.0.1:x", "a b"]
        ),
        ("client_kwargs", {"regoin_name": "x"}),
        ("client_kwargs", {"verify": "no-such-file.pem"}),
    ],
)
def test_a_bad_value_is_named(name, typed):
    with pytest.raises(ValueError, match=f"Bad value for {name}"):
        warmfs.filesystem("s3", **{name: typed})


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"Unknown option 'cache_byte'. Did you mean 'cache_bytes'"):
        warmfs.filesystem("memory", cache_byte=1)
    with pytest.raises(ValueError, match="Did you mean 'cache_bytes'"):
        warmfs.filesystem("memory", cache_size=1)
    with pytest.raises(ValueError, match="Unknown option 'anon'"):
        warmfs.filesystem("memory", anon=True)
    with pytest.raises(ValueError, match="Unknown argument 'recursve'"):
        warmfs.filesystem("memory").rm("a", recursve=True)


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("WARMFS_ENDPOINT", "pass endpoint_url=, or for S3 set AWS_ENDPOINT_URL$"),
        ("warmfs_profile", "pass profile=, or for S3 set AWS_PROFILE$"),
        ("WARMFS_ANON", "pass anon=$"),
    ],
)
def test_a_variable_that_would_choose_the_server_or_account_is_not_ignored(monkeypatch, variable, advice):
    monkeypatch.setenv(variable, "x")
    with pytest.raises(ValueError, match=f"{variable}.*{advice}"):
        Options.parse({})


def test_variables(monkeypatch):
    monkeypatch.setenv("WARMFS_SOMEONE_ELSES", "x")
    monkeypatch.setenv("WARMFS_CACHE_BYTES", "lots")
    assert Options.parse({"cache_bytes": 1}).cache_bytes == 1
    with pytest.raises(ValueError, match="Bad value for WARMFS_CACHE_BYTES"):
        Options.parse({})
    monkeypatch.delenv("WARMFS_CACHE_BYTES")
    monkeypatch.setenv("WARMFS_METADATA_TLL", "1")
    with pytest.raises(ValueError, match=r"WARMFS_METADATA_TLL. Did you mean WARMFS_METADATA_TTL"):
        Options.parse({})


@pytest.mark.parametrize(("ulimit", "requests"), [(128, 32), (256, 64), (resource.RLIM_INFINITY, 64)])
def test_the_default_concurrency_leaves_descriptors_for_local_files(monkeypatch, ulimit, requests):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (ulimit, ulimit))
    options = Options.parse({"transport": "requests"})
    assert (options.concurrency, options.small_concurrency) == (requests, requests)
    assert Options.parse({"max_concurrency": 100}).concurrency == 100
