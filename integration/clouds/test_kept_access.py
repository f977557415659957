"""An append leaves who may read an object, and what locks it, as they were."""

import contextlib
import datetime
import json
import threading

import pytest

import warmfs
from integration.clouds.conftest import key_of, only, only_minio, only_moto
from tests.helpers import MIB, WAIT
from tools import fault_proxy as faults
from tools.fault_proxy import Response

only_gcs = only("gcs", "gcs_resumable")
every_size = pytest.mark.parametrize("size", [3, 6 * MIB])
EVERYONE = 'uri="http://acs.amazonaws.com/groups/global/AllUsers"'
FEW = [{"entity": "user-owner", "role": "OWNER"}, {"entity": "group-few", "role": "READER"}]


def append(fs, path, data=b"!", **options):
    with fs.open(path, "ab", **options) as file:
        file.write(data)


def place(bucket, path):
    return {"Bucket": bucket.name, "Key": key_of(path)}


def grants(bucket, path):
    found = bucket.client.get_object_acl(**place(bucket, path))["Grants"]
    return sorted((each["Permission"], each["Grantee"].get("ID") or each["Grantee"]["URI"]) for each in found)


def sets_acl(request):
    return any(name.startswith(("x-amz-acl", "x-amz-grant-")) for name in request.headers)


def count(proxy, query):
    return sum(query in request.query for request in proxy.requests)


def with_reply_headers(headers):
    def fault(request, forward):
        (reply := forward(request)).headers.update(headers)
        return reply

    return fault


def last_write(proxy):
    return [request for request in proxy.requests if request.method == "PUT"][-1]


@only_moto
@every_size
@pytest.mark.parametrize("default", [{}, {"acl": "authenticated-read"}])
@pytest.mark.parametrize(
    "acl",
    [
        {"ACL": "public-read"},
        {"ACL": "private"},
        {"GrantRead": f'id="a", {EVERYONE}', "GrantReadACP": 'id="b"'},
    ],
)
def test_s3_keeps_the_list(connect, bucket, root, size, default, acl):
    (fs := connect(**default)).pipe(path := f"{root}/a", bytes(size))
    append(fs, path)
    bucket.client.put_object_acl(**place(bucket, path), **acl)
    before = grants(bucket, path)
    append(fs, path)
    assert (grants(bucket, path), fs.size(path)) == (before, size + 2)


@only_moto
@pytest.mark.parametrize(
    "acl", [{"ACL": "public-read"}, {"GrantFullControl": EVERYONE}, {"GrantFullControl": 'id="guest"'}]
)
def test_a_list_that_is_changed_just_after_a_write_of_ours_is_kept(fs, bucket, root, acl):
    fs.pipe(path := f"{root}/a", b"old")
    private = grants(bucket, path)
    bucket.client.put_object_acl(**place(bucket, path), **acl)
    append(fs, path)
    assert grants(bucket, path) != private
    bucket.client.put_object_acl(**place(bucket, path), ACL="private")
    append(fs, path)
    assert grants(bucket, path) == private


@only_moto
def test_a_refusal_to_show_a_list_holds_for_that_object_and_for_a_while(
    proxy, fs, direct, bucket, clock, root
):
    direct.pipe({f"{root}/{name}": b"old" for name in "ab"}, acl="public-read")
    public = grants(bucket, f"{root}/a")
    proxy.spoil(faults.error(403, "AccessDenied"), query="acl", times=1)
    for name in "ab":
        append(fs, f"{root}/{name}")
    assert grants(bucket, f"{root}/b") == public
    bucket.client.put_object_acl(**place(bucket, f"{root}/a"), ACL="public-read")
    clock.sleep(600)
    append(fs, f"{root}/a")
    assert grants(bucket, f"{root}/a") == public


@only_moto
def test_a_server_that_fails_at_every_list_can_be_appended_to(proxy, fs, direct, root, caplog):
    direct.pipe(path := f"{root}/a", b"old")
    proxy.spoil(
        faults.error(502, "BadGateway"),
        when=lambda request: {"acl", "ownershipControls"} & request.query.keys(),
    )
    append(fs, path)
    assert (direct.cat(path), "goes on without" in caplog.text) == (b"old!", True)


@only_moto
@pytest.mark.parametrize(
    "grant",
    [b"default", b"<Grantee><ID>Doe, J</ID></Grantee><Permission>READ</Permission>"],
)
def test_a_list_that_no_header_can_say_is_left_to_the_store(proxy, fs, direct, root, grant):
    direct.pipe(path := f"{root}/a", b"old")
    body = (
        b"<AccessControlPolicy><AccessControlList><Grant>%s</Grant></AccessControlList></AccessControlPolicy>"
    )
    proxy.spoil(lambda *_: Response(200, body % grant), query="acl")
    append(fs, path)
    assert not sets_acl(last_write(proxy))


@only_moto
def test_refused_grants_do_not_give_way_to_a_public_default(proxy, connect, bucket, root):
    bucket.client.put_object(**place(bucket, path := f"{root}/a"), Body=b"old", GrantRead='id="guest"')
    proxy.spoil(faults.error(400, "InvalidArgument"), when=lambda r: "x-amz-grant-read" in r.headers)
    append(connect(acl="public-read"), path)
    assert last_write(proxy).headers["x-amz-acl"] == "private"


@only_moto
def test_a_bucket_that_has_disabled_its_lists_is_not_asked_for_one(proxy, fs, direct, bucket, root):
    rule = b"<Rule><ObjectOwnership>BucketOwnerEnforced</ObjectOwnership></Rule>"
    proxy.spoil(
        lambda *_: Response(200, b"<OwnershipControls>%s</OwnershipControls>" % rule),
        query="ownershipControls",
    )
    for name in "ab":
        direct.pipe(path := f"{root}/{name}", b"old")
        append(fs, path)
    assert (count(proxy, "acl"), count(proxy, "ownershipControls")) == (0, 1)


@only_moto
@pytest.mark.parametrize("default", [{}, {"acl": "bucket-owner-full-control"}])
def test_amazon_is_told_the_old_owner_unless_objects_go_to_the_buckets(
    proxy, connect, direct, bucket, root, default
):
    direct.pipe(path := f"{root}/a", b"old", acl="private")
    fs = connect(**default)
    fs.client._session.store._dialect.endpoint.is_amazon = True
    ((_, owner),) = grants(bucket, path)
    append(fs, path)
    sent = [last_write(proxy).headers.get(name) for name in ("x-amz-acl", "x-amz-grant-full-control")]
    assert sent == ([default["acl"], None] if default else [None, f'id="{owner}"'])


@only_moto
def test_s3_takes_a_list_that_is_given_or_is_changed_while_the_file_is_open(fs, bucket, clock, root):
    fs.pipe(path := f"{root}/a", b"old")
    private = grants(bucket, path)
    append(fs, path, acl="public-read")
    assert grants(bucket, path) != private
    with fs.open(path, "ab") as file:
        file.write(b"!")
        bucket.client.put_object_acl(**place(bucket, path), ACL="private")
        clock.sleep(2)
    assert grants(bucket, path) == private


@only_moto
def test_the_list_is_asked_for_beside_the_stat(proxy, fs, root):
    def meet(request, forward):
        both_are_sent.wait(WAIT)
        return forward(request)

    fs.pipe(path := f"{root}/a", b"old")
    append(fs, path)
    proxy.reset()
    both_are_sent = threading.Barrier(2)
    proxy.spoil(meet, when=lambda request: request.method != "PUT")
    append(fs, path)
    assert sorted(proxy.methods()) == ["GET", "HEAD", "PUT"]


@only_moto
def test_the_list_of_a_replaced_version_is_not_given_to_the_next(proxy, fs, direct, bucket, root):
    def replace_afterwards(request, forward):
        reply = forward(request)
        direct.pipe(path, b"secret")
        is_replaced.set()
        return reply

    fs.pipe(path := f"{root}/a", b"old", acl="public-read")
    append(fs, path)
    is_replaced = threading.Event()
    proxy.spoil(replace_afterwards, query="acl", times=1)
    proxy.spoil(lambda request, forward: is_replaced.wait(WAIT) and forward(request), method="HEAD")
    append(fs, path)
    assert (direct.cat(path), len(grants(bucket, path))) == (b"secret!", 1)


@only_moto
@pytest.mark.parametrize(
    "fault",
    [
        faults.error(403, "AccessDenied"),
        faults.error(501, "NotImplemented"),
        lambda *_: Response(404, b"no such route"),
        lambda *_: Response(200, b"the object itself"),
    ],
)
def test_a_list_that_cannot_be_read_is_asked_for_once(proxy, fs, root, fault):
    proxy.spoil(fault, when=lambda request: {"acl", "ownershipControls"} & request.query.keys())
    fs.pipe(path := f"{root}/a", b"old", acl="public-read")
    for _ in range(3):
        append(fs, path)
    assert (fs.cat(path), count(proxy, "acl"), count(proxy, "ownershipControls")) == (b"old!!!", 1, 1)


@only_moto
@every_size
@pytest.mark.parametrize(
    "refusal",
    [
        (400, "AccessControlListNotSupported"),
        (403, "AccessDenied"),
        (403, "SignatureDoesNotMatch"),
        (404, "NoSuchUser"),
        (431, "TooLarge"),
        (501, "NotImplemented"),
    ],
)
def test_a_list_that_cannot_be_set_is_tried_once(proxy, fs, direct, root, caplog, size, refusal):
    direct.pipe({f"{root}/{name}": bytes(size) for name in "ab"}, acl="public-read")
    proxy.spoil(faults.error(*refusal), when=sets_acl)
    append(fs, f"{root}/a")
    proxy.requests.clear()
    append(fs, f"{root}/b")
    assert (any(map(sets_acl, proxy.requests)), caplog.text.count("not wholly kept")) == (False, 1)
    assert (count(proxy, "acl"), fs.sizes(fs.ls(root))) == (refusal[0] != 400, [size + 1] * 2)


@only_moto
def test_a_write_that_is_refused_anyway_teaches_nothing(proxy, fs, bucket, root):
    fs.pipe(path := f"{root}/a", b"old", acl="public-read")
    before = grants(bucket, path)
    proxy.spoil(faults.error(403, "AccessDenied"), method="PUT")
    with pytest.raises(PermissionError):
        append(fs, path)
    proxy.reset()
    append(fs, path)
    assert grants(bucket, path) == before


@only_minio
def test_a_service_without_lists_is_not_asked(proxy, fs, direct, root):
    direct.pipe(path := f"{root}/a", b"old")
    append(fs, path)
    assert (count(proxy, "acl"), count(proxy, "ownershipControls")) == (0, 0)


@only_minio
@every_size
@pytest.mark.parametrize(("default_days", "is_hidden"), [(0, False), (1, False), (30, False), (2, True)])
def test_s3_keeps_a_hold_and_the_longer_retention(proxy, fs, bucket, size, default_days, is_hidden):
    if is_hidden:
        proxy.spoil(faults.error(403, "AccessDenied"), query="object-lock")
    client, name = bucket.client, f"{bucket.name}-{size}-{default_days}"
    client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = (
        {"Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": default_days}}} if default_days else {}
    )
    client.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled"} | rule
    )
    until = datetime.datetime.now(datetime.UTC).replace(microsecond=0) + datetime.timedelta(days=10)
    lock = {
        "ObjectLockMode": "GOVERNANCE",
        "ObjectLockRetainUntilDate": until,
        "ObjectLockLegalHoldStatus": "ON",
    }
    client.put_object(Bucket=name, Key="a", Body=bytes(size), **lock)
    append(fs, f"{name}/a")
    head = client.head_object(Bucket=name, Key="a")
    assert (head["ContentLength"], head["ObjectLockLegalHoldStatus"]) == (size + 1, "ON")
    assert (head["ObjectLockRetainUntilDate"] - until).days == pytest.approx(max(default_days - 10, 0), abs=1)


@only_moto
def test_a_refused_hold_does_not_cost_the_list(proxy, fs, bucket, root):
    fs.pipe(path := f"{root}/a", b"old", acl="public-read")
    before = grants(bucket, path)
    proxy.spoil(with_reply_headers({"x-amz-object-lock-legal-hold": "ON"}), method="HEAD")
    proxy.spoil(faults.error(403, "AccessDenied"), when=lambda r: "x-amz-object-lock-legal-hold" in r.headers)
    append(fs, path)
    assert (grants(bucket, path), fs.cat(path)) == (before, b"old!")


def restricted(bucket, fs, path, size):
    fs.pipe(path, bytes(size))
    restrict(bucket, path)


def restrict(bucket, path):
    (blob := bucket.bucket.blob(key_of(path))).acl.loaded = True
    blob.acl.save(FEW)


def acl_in_gcs(bucket, key):
    blob = bucket.bucket.blob(key)
    blob.reload(projection="full")
    return blob._properties["acl"]


@only_gcs
@every_size
@pytest.mark.parametrize("added", [1, 11 * MIB])
def test_gcs_keeps_the_list_and_hides_the_new_bytes_meanwhile(proxy, connect, bucket, root, size, added):
    def look(request, forward):
        hidden.extend(acl_in_gcs(bucket, key) for key in bucket.keys(key_of(root)) if key != key_of(path))
        return forward(request)

    fs, hidden = connect(acl="publicRead", part_size=5 * MIB), []
    restricted(bucket, fs, path := f"{root}/a", size)
    proxy.spoil(look, when=lambda request: request.path.endswith("/compose"))
    append(fs, path, bytes(added))
    assert (acl_in_gcs(bucket, key_of(path)), fs.size(path)) == (FEW, size + added)
    assert hidden in ([], [FEW[:1]])


@only("moto", "gcs", "gcs_resumable")
@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("added", [1, 11 * MIB])
def test_a_list_that_changes_once_an_append_is_being_sent_is_not_undone(
    connect, bucket, clock, root, added, is_changed
):
    def access():
        return grants(bucket, path) if bucket.protocol == "s3" else acl_in_gcs(bucket, key_of(path))

    fs = connect(part_size=5 * MIB)
    fs.pipe(path := f"{root}/a", b"old", acl={"s3": "public-read", "gs": "publicRead"}[bucket.protocol])
    refusal = pytest.raises(warmfs.ObjectChangedError, match="access list")
    with refusal if is_changed else contextlib.nullcontext(), fs.transaction:
        append(fs, path, bytes(added))
        if is_changed and bucket.protocol == "s3":
            bucket.client.put_object_acl(**place(bucket, path), ACL="private")
        elif is_changed:
            restrict(bucket, path)
        wanted = access()
        clock.sleep(2)
    assert (access(), fs.size(path)) == (wanted, 3 if is_changed else 3 + added)


@only_gcs
@every_size
@pytest.mark.parametrize(("status", "reason"), [(400, "invalid"), (412, "conditionNotMet")])
def test_gcs_makes_it_private_if_the_list_is_refused(proxy, fs, bucket, root, size, status, reason):
    body = json.dumps({"error": {"code": status, "errors": [{"reason": reason}]}}).encode()
    proxy.spoil(lambda *_: Response(status, body), when=lambda request: b"group-few" in request.body)
    for name in "ab":
        restricted(bucket, fs, path := f"{root}/{name}", size)
        append(fs, path)
        assert acl_in_gcs(bucket, key_of(path)) == FEW[:1]
    assert sum(b"group-few" in request.body for request in proxy.requests) == 1


@only("gcs_folders")
@every_size
def test_gcs_sends_no_list_under_uniform_access(proxy, fs, root, size):
    fs.pipe(path := f"{root}/a", bytes(size))
    append(fs, path)
    assert not any("Acl" in request.target or b'"acl"' in request.body for request in proxy.requests)


@only_gcs
@every_size
@pytest.mark.parametrize("year", [2001, 2999])
def test_gcs_keeps_a_retention_that_has_not_ended(proxy, fs, root, size, year):
    def retained(request, forward):
        retention = {"mode": "Unlocked", "retainUntilTime": f"{year}-01-01T00:00:00Z"}
        return Response(
            200, json.dumps(json.loads(forward(request).body) | {"retention": retention}).encode()
        )

    fs.pipe(path := f"{root}/a", bytes(size))
    proxy.spoil(retained, query="projection")
    append(fs, path)
    assert sum(b"retainUntilTime" in request.body for request in proxy.requests) == (year == 2999)


@only("azurite")
@every_size
@pytest.mark.parametrize("is_refused", [False, True])
def test_azure_keeps_a_hold(proxy, fs, bucket, root, size, is_refused):
    fs.pipe(path := f"{root}/a", bytes(size))
    proxy.spoil(with_reply_headers({"x-ms-legal-hold": "true"}), method="HEAD")
    if is_refused:
        proxy.spoil(bucket.error(403), when=lambda request: "x-ms-legal-hold" in request.headers)
    append(fs, path)
    assert ("x-ms-legal-hold" in last_write(proxy).headers, fs.size(path)) == (not is_refused, size + 1)
