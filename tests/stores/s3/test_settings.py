"""Profiles, variables and ARNs lead where they lead botocore. No request leaves either client."""

import re
from urllib.parse import unquote, urlsplit

import botocore.httpsession
import botocore.session
import pytest
from botocore.config import Config

import warmfs
from warmfs.runtime.loop import run
from warmfs.stores.base import Entry, WriteSpec
from warmfs.transport.transport import Transport

POINT = "arn:aws:s3:us-west-2:123456789012:accesspoint/reports"
_LOADER = botocore.session.Session().get_component("data_loader")  # It keeps the models, which load slowly.
# The oldest botocore that warmfs allows is no oracle for these.
_KNOWS_CHECKSUMS = "response_checksum_validation" in Config.OPTION_DEFAULTS
_KNOWS_EUROPE = "aws-eusc" in str(_LOADER.load_data("partitions"))


class Stopped(BaseException):
    pass


@pytest.fixture(autouse=True)
def configure(monkeypatch, tmp_path):
    def ours(transport, method, url, headers, body=None, **_):
        raise Stopped(url, headers)

    def theirs(session, request):
        texts = {n.lower(): v.decode() if isinstance(v, bytes) else v for n, v in request.headers.items()}
        raise Stopped(request.url, texts)

    def configure(profile="", **variables):
        (tmp_path / "config").write_text(f"[default]\n{profile}\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    monkeypatch.setattr(Transport, "send", ours)
    monkeypatch.setattr(botocore.httpsession.URLLib3Session, "send", theirs)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    return configure


def stopped(call):
    with pytest.raises(Stopped) as caught:
        call()
    return caught.value.args


def destination(call):
    url, headers = stopped(call)
    scope = re.search(r"/\d{8}/([^,]+)", headers["authorization"])[1]
    return url, scope, _KNOWS_CHECKSUMS and headers.get("x-amz-checksum-mode")


def connect(**options):
    return warmfs.filesystem("s3", skip_instance_cache=True, **options)


def oracle(**config):
    session = botocore.session.Session()
    session.register_component("data_loader", _LOADER)
    return session.create_client("s3", config=Config(**config))


@pytest.mark.parametrize(
    ("profile", "variables", "config"),
    [
        ("endpoint_url = https://store.example\ns3 =\n  addressing_style = virtual", {}, {}),
        ("endpoint_url = http://store.example\ns3 =\n  addressing_style = virtual", {}, {}),
        ("s3 =\n  addressing_style = path", {}, {}),
        ("s3 =\n  addressing_style = path", {}, {"s3": {"addressing_style": "virtual"}}),
        ("use_fips_endpoint = true", {"AWS_DEFAULT_REGION": "us-gov-west-1"}, {}),
        ("use_fips_endpoint = true", {"AWS_USE_FIPS_ENDPOINT": "false"}, {}),
        ("", {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_USE_DUALSTACK_ENDPOINT": "True"}, {}),
        ("", {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_ENDPOINT_URL": "https://store.example"}, {}),
        ("", {"AWS_DEFAULT_REGION": "fips-us-east-2"}, {}),
        ("", {}, {"use_fips_endpoint": True, "use_dualstack_endpoint": True}),
        ("use_dualstack_endpoint = true", {"AWS_DEFAULT_REGION": "cn-north-1"}, {}),
        ("s3 =\n  use_dualstack_endpoint = true", {"AWS_USE_DUALSTACK_ENDPOINT": "false"}, {}),
        ("use_dualstack_endpoint = true", {}, {"use_dualstack_endpoint": False}),
        ("endpoint_url = https://store.example", {}, {"ignore_configured_endpoint_urls": True}),
        ("response_checksum_validation = when_required", {}, {}),
        ("", {"AWS_RESPONSE_CHECKSUM_VALIDATION": "WHEN_REQUIRED"}, {}),
        ("", {}, {"response_checksum_validation": "when_required"}),
        *(
            ("", {"AWS_DEFAULT_REGION": region}, {})
            for region in (
                "eusc-de-east-1",
                "us-iso-east-1",
                "us-isob-east-1",
                "eu-isoe-west-1",
                "us-isof-south-1",
            )
        ),
    ],
)
def test_a_read_goes_where_botocores_does(configure, profile, variables, config):
    if config.keys() - Config.OPTION_DEFAULTS.keys() or ("eusc" in str(variables) and not _KNOWS_EUROPE):
        pytest.skip("this botocore predates the setting")
    configure(profile, **variables)
    fs, client = connect(config_kwargs=config), oracle(**config)
    for bucket in ("bucket", "dotted.bucket"):
        theirs = destination(lambda: client.get_object(Bucket=bucket, Key="a b"))  # noqa: B023
        assert destination(lambda: fs.cat_file(f"s3://{bucket}/a b")) == theirs  # noqa: B023


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("s3.cn-north-1.amazonaws.com.cn", "us-east-1"),
        ("s3.us-gov-west-1.amazonaws.com", "us-east-1"),
        ("s3.eu-west-1.amazonaws.com", "cn-north-1"),
        ("s3.amazonaws.com", "cn-north-1"),
        ("s3.amazonaws.com.cn", "us-east-1"),
    ],
)
def test_no_region_leads_out_of_an_endpoints_partition(host, region):
    fs = connect(endpoint_url=f"https://{host}", region_name=region)
    found = urlsplit(stopped(lambda: fs.cat_file("bucket/a"))[0]).netloc
    assert found.endswith(host.removeprefix("s3"))


@pytest.mark.parametrize("more", ["", "  use_dualstack_endpoint = true", "  addressing_style = path"])
def test_acceleration_is_for_what_it_can_carry(configure, more):
    configure(f"s3 =\n  use_accelerate_endpoint = true\n{more}")
    fs, client = connect(), oracle()
    theirs = destination(lambda: client.get_object(Bucket="bucket", Key="a"))
    assert destination(lambda: fs.cat_file("bucket/a")) == theirs
    store = fs.client._session.store
    for call in (
        lambda: fs.ls(""),
        lambda: fs.cat_file("a.b/c"),
        lambda: run(store.make_directory("bucket")),
    ):
        assert "accelerate" not in stopped(call)[0]


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("use_fips_endpoint = true\ns3 =\n  use_accelerate_endpoint = true", "do not go together"),
        ("use_fips_endpoint = maybe", "the profile's use_fips_endpoint"),
        ("s3 =\n  addressing_style = dns", "the profile's addressing_style"),
        ("services = absent", "services section .absent. does not exist"),
    ],
)
def test_a_bad_setting_is_named(configure, profile, message):
    configure(profile)
    with pytest.raises(ValueError, match=message):
        connect()


@pytest.mark.parametrize(
    "profile",
    [
        "",
        "use_fips_endpoint = true\nuse_dualstack_endpoint = true",
        "endpoint_url = https://accesspoint.vpce-1a.s3.us-west-2.vpce.amazonaws.com",
    ],
)
def test_an_access_points_arn_stands_for_a_bucket(configure, profile):
    configure(profile)
    fs, client = connect(), oracle()
    theirs = destination(lambda: client.get_object(Bucket=POINT, Key="d/a"))
    assert destination(lambda: fs.cat_file(f"{POINT}/d/a")) == theirs
    assert destination(lambda: warmfs.open(f"s3://{POINT}/d/a", skip_instance_cache=True)) == theirs
    source = Entry(fs._strip_protocol(f"{POINT}/a b"), 1, "v")
    sources = [
        unquote(stopped(call)[1]["x-amz-copy-source"])
        for call in (
            lambda: run(fs.client._session.store.copy(source, WriteSpec("bucket/b"))),
            lambda: client.copy_object(Bucket="bucket", Key="b", CopySource={"Bucket": POINT, "Key": "a b"}),
        )
    ]
    assert sources[0] == sources[1]


def test_another_kind_of_arn_is_unsupported_and_not_missing():
    with pytest.raises(OSError, match="Only the ARN of an access point"):
        connect().exists("arn:aws:s3-object-lambda:us-west-2:123456789012:accesspoint/a/b")


@pytest.mark.parametrize(
    ("options", "variables", "host"),
    [
        ({"region_name": "cn-north-1"}, {}, "sts.cn-north-1.amazonaws.com.cn"),
        ({}, {"AWS_REGION": "us-gov-west-1"}, "sts.us-gov-west-1.amazonaws.com"),
        (
            {"region_name": "us-east-2", "config_kwargs": {"use_fips_endpoint": True}},
            {},
            "sts-fips.us-east-2.",
        ),
    ],
)
def test_a_role_is_assumed_in_the_region(configure, monkeypatch, tmp_path, options, variables, host):
    (token := tmp_path / "token").write_text("token")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    configure(f"role_arn = arn:aws:iam::123456789012:role/a\nweb_identity_token_file = {token}", **variables)
    assert stopped(lambda: connect(**options).cat_file("bucket/a"))[0].startswith(f"https://{host}")


_KEYS = "aws_access_key_id = filed\naws_secret_access_key = s\n"
_SERVICES = "services = own\nendpoint_url = https://all.example\n[services own]\n"


@pytest.mark.parametrize(
    ("profile", "variables"),
    [
        (_KEYS, {}),
        (_KEYS, {"AWS_ACCESS_KEY_ID": ""}),
        (_KEYS, {"AWS_PROFILE": "default", "AWS_SESSION_TOKEN": "new"}),
        ("", {"AWS_SESSION_TOKEN": "new", "AWS_SECURITY_TOKEN": "old"}),
        ("", {"AWS_SESSION_TOKEN": "new", "AWS_SECURITY_TOKEN": ""}),
        ("[profile b]\nendpoint_url = https://b.example", {"AWS_PROFILE": "b"}),
        (
            "[profile b]\nendpoint_url = https://b.example",
            {"AWS_PROFILE": "default", "AWS_DEFAULT_PROFILE": "b"},
        ),
        (_SERVICES + "s3 =\n  endpoint_url = https://s3.example", {}),
        (_SERVICES + "sts =\n  endpoint_url = https://sts.example", {}),
        (_SERVICES + "s3 =\n  endpoint_url = https://s3.example", {"AWS_ENDPOINT_URL": "https://a.example"}),
        ("", {"AWS_ENDPOINT_URL": "https://a.example", "AWS_ENDPOINT_URL_S3": "https://b.example"}),
        ("", {"AWS_ENDPOINT_URL": "https://a.example", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "1"}),
        ("ignore_configured_endpoint_urls = True", {"AWS_ENDPOINT_URL": "https://a.example"}),
        (
            "ignore_configured_endpoint_urls = true\nendpoint_url = https://a.example",
            {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false"},
        ),
    ],
)
def test_keys_and_endpoints_are_those_that_botocore_finds(configure, profile, variables):
    def found(call):
        url, headers = stopped(call)
        return url, headers["authorization"].partition("/")[0], headers.get("x-amz-security-token")

    configure(profile, **variables)
    fs, client = connect(), oracle()
    assert found(lambda: fs.cat_file("bucket/a")) == found(
        lambda: client.get_object(Bucket="bucket", Key="a")
    )


def test_a_named_profile_outranks_the_variables_and_the_credentials_file_the_other(configure, tmp_path):
    (keys := tmp_path / "credentials").write_text(f"[b]\n{_KEYS}endpoint_url = https://keys.example")
    configure("[profile b]\nendpoint_url = https://config.example", AWS_SHARED_CREDENTIALS_FILE=str(keys))
    url, headers = stopped(lambda: connect(profile="b").cat_file("bucket/a"))
    assert (url, "Credential=filed/" in headers["authorization"]) == ("https://keys.example/bucket/a", True)


def test_keys_in_variables_can_expire(configure):
    configure(AWS_CREDENTIAL_EXPIRATION="2001-01-01T00:00:00Z")
    with pytest.raises(PermissionError, match="expired"):
        connect().cat_file("bucket/a")
