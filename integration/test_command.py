"""The command on servers. `tests/cli` has the rest."""

import hashlib
import json
import os
import re
import shutil
import urllib.request
import uuid

import pytest
from azure.storage.blob import ContentSettings

from integration.conftest import on_server
from tests.cli import conftest
from tests.cli.trees import TREE, contents, fill
from tools import fault_proxy as faults
from tools.fault_proxy import FaultProxy, Response
from tools.isolation import ACCOUNT_KEY, NOWHERE, SECRET
from warmfs import engine
from warmfs.cli import doctor
from warmfs.client.transfer import compare

cli = conftest.cli

HUSH = "hush" * 8
CLOUDS = list(map(on_server, ["moto", "gcs", "gcs_folders", "azurite"]))


def flags(options, side=""):
    return [word for name, value in options.items() for word in ("-o", f"{side}{name}={value}")]


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def proxy(moto, monkeypatch):
    with FaultProxy(moto.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url.removeprefix("http://"))
        yield proxy


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr(doctor, "_SIZES", (1024, 2**20))


def test_a_tree_goes_through_two_clouds_and_comes_back(cli, moto, gcs, proxy, key):
    s3, gs = f"s3://{moto.name}/{key}", f"gs://{gcs.name}/{key}"
    fill(".", TREE)
    cli("cp", "-r", "d", f"{s3}/first/", "-o", "metadata.owner=me")
    assert moto.get(f"{key}/first/d/a.txt") == (b"a", "text/plain", {"owner": "me"})
    proxy.reset()
    cli("cp", "-r", f"{s3}/first", f"{s3}/second")
    assert sum("x-amz-copy-source" in request.headers for request in proxy.requests) == len(TREE)
    cli("cp", "-r", f"{s3}/second", gs, *flags(gcs.options(), "target."))
    cli("cp", "-r", gs, "back", *flags(gcs.options()))
    assert contents("back") == TREE
    assert cli("ls", "-r", f"S3://{moto.name}/{key}/first/").lines[-1].endswith(f"{key}/first/d/sub/c.txt")
    assert f"s3://{moto.name}/" in cli("ls", "s3://").lines
    cli("rm", "-r", s3)
    assert moto.keys(key) == []


def test_an_object_is_told_from_the_folder_of_its_name_and_rm_keeps_buckets(cli, moto, proxy, key):
    for name in ("a", "a/x", "b", "b/x", "bb"):
        moto.put(f"{key}/{name}", b"")
    cli("cp", "-r", f"s3://{moto.name}/{key}/a", "whole")
    cli("cp", "-r", f"s3://{moto.name}/{key}/a/*", "copy")
    assert contents("whole") == contents("copy") == {"x": b""}
    cli("rm", "-r", f"s3://{moto.name}/{key}/a/", f"s3://{moto.name}/{key}/b")
    assert moto.keys(key) == [f"{key}/a", f"{key}/bb"]
    moto.client.create_bucket(Bucket=key)
    moto.client.put_object(Bucket=key, Key="d/x")
    assert "bucket" in cli.fails(1, "rm", "-r", f"s3://{key[:-1]}*")
    cli("rm", "-r", f"s3://{key}/*")
    assert moto.client.list_objects_v2(Bucket=key)["KeyCount"] == 0
    moto.client.delete_bucket(Bucket=key)


@pytest.mark.parametrize("server", CLOUDS)
def test_sync_up_within_across_and_down(cli, request, server, moto, key, monkeypatch):
    bucket = request.getfixturevalue(server)
    url, other = f"{bucket.protocol}://{bucket.name}/{key}", f"s3://{moto.name}/{key}-other"
    here, there = flags(bucket.options()), flags(moto.options())
    routes = [
        ["from", f"{url}/1", *here],
        [f"{url}/1", f"{url}/2", *here],
        [f"{url}/2", other, *flags(bucket.options(), "source."), *flags(moto.options(), "target.")],
        [other, "to", *there],
    ]

    def counts():
        return [len(cli("sync", "--delete", *route).lines) for route in routes]

    fill("from", TREE | {"gone/soon": b"", "odd +%20é": b"1"})
    assert counts() == [5] * 4
    with monkeypatch.context() as patch:
        patch.setattr(compare, "has_same_content", lambda *given: pytest.fail("compared"))
        assert counts() == [0] * 4
    shutil.rmtree("from/gone")
    shutil.rmtree(os.path.expanduser("~/.cache/warmfs-sync"))
    fill("from", {"d/a.txt": b"A"})
    assert counts() == [2] * 4
    assert contents("to") == contents("from")
    assert cli("du", "--json", url, *here).json[-1] == {"url": url, "size": 14, "files": 8}
    cli("rm", "-r", url, *here)
    assert bucket.keys(f"{key}/") == []


@pytest.mark.parametrize("is_upload", [False, True])
def test_sync_does_not_believe_a_stale_md5(cli, azurite, key, is_upload):
    fill("here", {"a": b"old bytes"})
    azurite.put(f"{key}/a", b"new bytes")
    stale = ContentSettings(content_md5=bytearray(hashlib.md5(b"old bytes").digest()))
    azurite.client.get_blob_client(f"{key}/a").set_http_headers(stale)
    route = ["here", f"az://{azurite.name}/{key}"]
    cli("sync", *(route if is_upload else route[::-1]), *flags(azurite.options()))
    wanted = b"old bytes" if is_upload else b"new bytes"
    assert (contents("here"), azurite.get(f"{key}/a").data) == ({"a": wanted}, wanted)


def test_sync_takes_one_request_a_file_and_aborts_what_a_kill_has_left(cli, moto, proxy, key):
    url = f"s3://{moto.name}/{key}"
    fill("from", TREE)
    cli("sync", "from", url)
    assert sorted(proxy.methods()) == ["GET", "HEAD", "PUT", "PUT", "PUT"]
    fill("from", {"large": bytes(5 * 2**20 + 1)})
    for name in ("large", "theirs"):
        moto.client.create_multipart_upload(Bucket=moto.name, Key=f"{key}/{name}")
    cli("sync", "from", url, "-o", "target.part_size=5MiB")
    assert len(moto.pending_uploads(key)) == 1
    moto.abort_uploads(key)


def test_one_bucket_by_two_endpoints_still_overlaps(cli, moto, proxy, key):
    for name in ("a", "sub/b"):
        moto.put(f"{key}/{name}", b"1")
    url, options = f"s3://{moto.name}/{key}", flags(moto.options(), "source.")
    assert "overlap" in cli.fails(1, "sync", f"{url}/sub", url, "--delete", *options)
    assert len(moto.keys(key)) == 2


@pytest.mark.parametrize("server", [each for each in CLOUDS if "folders" not in str(each)])
def test_mb_and_stat(cli, request, server, key):
    bucket = request.getfixturevalue(server)
    url, options = f"{bucket.protocol}://{key}", flags(bucket.options())
    assert cli("mb", url, *options, *["-o", "project=test"] * (server == "gcs")).lines == [
        f"make_bucket: {key}"
    ]
    assert "exists" in cli.fails(1, "mb", url, *options)
    bucket.put(key, b"1", metadata={"owner": "me"})
    (record,) = cli("stat", "--json", f"{bucket.protocol}://{bucket.name}/{key}", *options).json
    assert (record["size"], record["metadata"]) == (1, {"owner": "me"})


def test_the_aws_flags_sign_and_verbose(cli, moto, proxy, key):
    moto.put(key, b"1")
    url, direct = f"s3://{moto.name}/{key}", ["--endpoint-url", moto.endpoint, "--region", "eu-west-1"]
    (signed,) = cli("presign", url, "--expires-in", "2m", *direct).lines
    assert re.match(f"{moto.endpoint}/.*eu-west-1.*X-Amz-Expires=120", signed)
    with urllib.request.urlopen(signed) as reply:
        assert reply.read() == b"1"
    proxy.spoil(moto.error(503), times=1)
    status, data, errors = cli.run(
        "-v", "cat", url, "-o", f"token={HUSH}", "-o", "key=k", "-o", f"secret={HUSH}"
    )
    assert (status, data, len(errors)) == (0, b"1", 3)
    assert re.search(f"GET .*{key}.* 503 .*trying again.* 206 ", "".join(errors))
    web = proxy.url.replace("://", f"://me:{HUSH}@")
    errors += cli.run("cat", f"{web}/{moto.name}/{key}?code={HUSH}", "--verbose").errors
    assert len(errors) > 3
    assert HUSH not in "".join(errors)
    cli.run("ls", url, "--no-sign-request")
    assert "authorization" not in proxy.requests[-1].headers
    cli("cat", url)  # Silent again.


def test_a_refusal_is_one_safe_line(cli, moto, proxy, key):
    body = "<Error><Code>AccessDenied</Code><Message>No\n\x9b2J\u202e way</Message></Error>".encode()
    proxy.spoil(lambda request, forward: Response(403, body), method="PUT")
    fill(".", TREE)
    line = cli.fails(1, "cp", "-r", "d", f"s3://{moto.name}/{key}")
    assert re.fullmatch("[ -~]*AccessDenied[ -~]*way[ -~]*", line)


@pytest.mark.parametrize("server", CLOUDS)
def test_doctor_measures_and_cleans_up(cli, request, server, key):
    bucket = request.getfixturevalue(server)
    url, options = f"{bucket.protocol}://{bucket.name}/{key}", flags(bucket.options())
    report = cli("doctor", url, "--write", "--json", *options).json
    assert report["endpoint"].startswith(bucket.endpoint)
    assert (report["create_only"], report["error"]) == (True, None)
    assert report["settings"]["transport"]["value"] == ("native" if engine.IS_USED else "requests")
    assert min(report["latency"], report["read"]["bytes_per_second"], report["write"]["bytes_per_second"]) > 0
    assert "No such file" in cli.fails(1, "ls", url, *options)
    assert ACCOUNT_KEY not in json.dumps(report)


def test_doctor_only_reads_unless_told_and_goes_past_the_cache(cli, moto, proxy, key):
    url = f"s3://{moto.name}/{key}"
    assert "not measured" in cli("doctor", url).lines[-1]
    moto.put(f"{key}/small", b"x")
    moto.put(f"{key}/sub/large", bytes(500))
    cli("prefetch", url, "-o", "cache_dir=cache")
    proxy.reset()
    report = cli("doctor", url, "--json", "-o", "cache_dir=cache").json
    assert (report["read"]["size"], report["write"], report["create_only"]) == (500, None, None)
    assert (set(proxy.methods()), proxy.requests[-1].path.rpartition("/")[2]) == ({"GET", "HEAD"}, "large")
    assert cli.fails(1, "doctor", f"s3://no-{key}/folder").endswith("check its name and the endpoint")


@pytest.mark.parametrize(
    "fault", [faults.without_headers("if-none-match"), faults.error(501, "NotImplemented")]
)
def test_doctor_finds_a_store_without_create_only_writes(cli, moto, proxy, key, fault):
    proxy.spoil(fault, when=lambda request: "if-none-match" in request.headers)
    report = cli("doctor", f"s3://{moto.name}/{key}", "--write", "--json").json
    assert (report["create_only"], report["write"] is None, moto.keys(key)) == (False, False, [])


def test_doctor_cleans_up_after_a_failure_or_names_what_is_left(cli, moto, proxy, key):
    url = f"s3://{moto.name}/{key}"
    proxy.spoil(moto.error(403), method="PUT", when=lambda request: len(request.body) > 100, times=1)
    assert "AccessDenied" in cli.fails(1, "doctor", url, "--write")
    assert moto.keys(key) == []
    proxy.spoil(moto.error(403), when=lambda request: request.method in ("DELETE", "POST"))
    errors = cli.run("doctor", url, "--write").errors
    (left,) = moto.keys(key)
    assert left in errors[0]


def test_doctor_reports_the_region_that_the_bucket_names(cli, moto, proxy):
    moved = faults.error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")
    proxy.spoil(moved, when=lambda request: "eu-west-1" not in request.headers["authorization"])
    assert cli("doctor", f"s3://{moto.name}", "--json").json["region"] == "eu-west-1"


@pytest.mark.parametrize(
    ("url", "options", "variables", "origin"),
    [
        ("s3://bucket", {}, {}, "the variables AWS_ACCESS_KEY_ID"),
        ("s3://bucket", {"key": "k", "secret": HUSH, "token": HUSH}, {}, "the options key and secret"),
        ("s3://bucket", {"anon": "Yes"}, {}, "none, by the option anon"),
        (
            "s3://bucket",
            {"profile": "dev"},
            {"AWS_SHARED_CREDENTIALS_FILE": "keys"},
            "the profile dev in keys",
        ),
        ("s3://bucket", {}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "none were found"),
        ("gs://bucket", {}, {}, "none, since STORAGE_EMULATOR_HOST is set"),
        ("gs://bucket", {"token": f"ya29.{HUSH}"}, {}, "the option token"),
        (
            "gs://bucket",
            {"token": "google_default"},
            {"GOOGLE_APPLICATION_CREDENTIALS": "keys"},
            "file keys, by",
        ),
        ("az://container", {}, {}, "the account's key, from the AZURE_STORAGE_* variables"),
        ("az://container", {"sas_token": f"sv=1&sig={HUSH}"}, {}, "signature, from the options"),
        (f"http://me:{HUSH}@{{host}}/a?{HUSH}", {"headers.X-Key": HUSH}, {}, "the URL, the header x-key"),
    ],
)
def test_doctor_says_whose_credentials_were_refused_and_shows_none(
    cli, monkeypatch, loopback_only, url, options, variables, origin
):
    fill(".", {"keys": f"[dev]\naws_access_key_id=k\naws_secret_access_key={HUSH}".encode()})
    with FaultProxy(lambda request: Response(403)) as server:
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_CONNECTION_STRING"):
            monkeypatch.setenv(name, os.environ[name].replace(NOWHERE, server.url))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        arguments = ["doctor", url.format(host=server.url.removeprefix("http://")), *flags(options)]
        text, document = cli.run(*arguments), cli.run(*arguments, "--json")
    assert (text.status, document.status, len(text.errors)) == (1, 1, 1)
    assert origin in document.json["credentials"]
    assert f"warmfs: {document.json['error']}" == text.errors[0]
    assert text.lines[1].startswith(f"endpoint           {server.url}")
    assert not any(secret in str([text, document]) for secret in (HUSH, SECRET, ACCOUNT_KEY))


def test_doctor_names_a_proxy_without_its_login(cli):
    with FaultProxy(lambda request: Response(200, b"page")) as server:
        proxy = server.url.replace("://", f"://me:{HUSH}@")
        report = cli("doctor", f"{NOWHERE}/page", "-o", f"proxy={proxy}", "--json").json
    assert (report["proxy"], report["read"]["size"]) == (server.url, 4)
