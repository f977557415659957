"""What people pass to s3fs."""

import base64
import datetime

import botocore
import pytest

import warmfs
from integration.clouds.conftest import key_of, only_minio, only_moto
from tools.isolation import KEY, NOWHERE, SECRET


def creations(proxy):
    return [r for r in proxy.requests if "uploads" in r.query or (r.method == "PUT" and not r.query)]


@only_moto
def test_encryption_and_class_reach_every_new_object(proxy, connect, bucket, root, large):
    extra = {
        "ServerSideEncryption": "aws:kms",
        "SSEKMSKeyId": "key",
        "StorageClass": "STANDARD_IA",
        "ACL": "private",
    }
    fs = connect(s3_additional_kwargs=extra)
    fs.pipe({f"{root}/small": b"x", f"{root}/large": large})
    fs.cp(f"{root}/small", f"{root}/copy")
    fs.mkdir(f"{root}/directory")
    with fs.open(f"{root}/small", "ab") as file:
        file.write(b"y")
    assert [request.headers["x-amz-acl"] for request in creations(proxy)] == [
        "private"
    ] * 6  # One is a probe.
    for key in bucket.keys(key_of(root)):
        found = bucket.client.head_object(Bucket=bucket.name, Key=key)
        assert {name: found[name] for name in extra if name != "ACL"}.items() <= extra.items()


@only_moto
def test_the_arguments_of_put_object_go_with_one_write(fs, bucket, root):
    given = {
        "ContentType": "a/b",
        "CacheControl": "no-cache",
        "Metadata": {"k": "v"},
        "StorageClass": "ONEZONE_IA",
    }
    expires = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    with fs.open(f"{root}/a", "wb", acl=False, Expires=expires, **given):
        pass
    fs.pipe(f"{root}/b", b"", s3_additional_kwargs=given | {"Expires": expires})
    for name in "ab":
        found = bucket.client.head_object(Bucket=bucket.name, Key=key_of(f"{root}/{name}"))
        assert given.items() <= found.items()
        assert found["Expires"] == expires


@only_moto
def test_a_customers_key_goes_with_whatever_touches_the_bytes(proxy, connect, root, large):
    fs = connect(s3_additional_kwargs={"SSECustomerAlgorithm": "AES256", "SSECustomerKey": b"k" * 32})
    fs.pipe(f"{root}/a", large)
    fs.cp(f"{root}/a", f"{root}/b")
    assert fs.cat(f"{root}/b") == large
    key = base64.b64encode(b"k" * 32).decode()
    for request in proxy.requests:
        sent = [
            request.headers.get(f"x-amz-{role}server-side-encryption-customer-key")
            for role in ("", "copy-source-")
        ]
        is_copy = "x-amz-copy-source" in request.headers
        assert sent == [None if "list-type" in request.query else key, key if is_copy else None]


@only_minio
def test_a_typical_set_of_options(proxy, root):
    fs = warmfs.filesystem(
        "s3",
        username=KEY,
        password=SECRET,
        use_ssl=False,
        client_kwargs={"endpoint_url": proxy.url, "region_name": "us-east-1"},
        config_kwargs={
            "signature_version": "s3v4",
            "s3": {"addressing_style": "path"},
            "retries": {"max_attempts": 10, "mode": "adaptive"},
            "max_pool_connections": 50,
            "connect_timeout": 3,
            "read_timeout": 60,
        },
        default_block_size=2**26,
        default_cache_type="readahead",
        default_fill_cache=False,
        cache_regions=True,
        session=None,
    )
    fs.pipe(f"{root}/a", b"data", chunksize=2**26, max_concurrency=4)
    assert (
        fs.open(f"{root}/a", block_size=5, cache_type="none", version_id=None, requester_pays=False).read()
        == b"data"
    )
    assert fs.ls(root, versions=False) == [f"{root}/a"]
    with pytest.raises(ValueError, match="versions"):
        fs.ls(root, versions=True)
    info = fs.info(f"{root}/a")
    assert (info["ETag"], info["LastModified"]) == (
        '"8d777f385d3dfec8815d20f7496026dc"',
        fs.modified(f"{root}/a"),
    )
    assert fs.find(root, prefix="a") + fs.find(root, prefix="b") == [f"{root}/a"]


@only_moto
def test_unsigned_requests_and_proxies(proxy, root, direct):
    config = {"signature_version": botocore.UNSIGNED, "proxies": {"http": proxy.url}}
    direct.pipe(f"{root}/a", b"data", acl="public-read")
    assert warmfs.filesystem("s3", endpoint_url=NOWHERE, config_kwargs=config).cat(f"{root}/a") == b"data"
    (request,) = proxy.requests
    assert (request.target, "authorization" in request.headers) == (f"{NOWHERE}/{root}/a", False)
