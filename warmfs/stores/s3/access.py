"""The access list and the object lock that an append to S3 passes on, as headers of its write.

A HEAD shows the lock. The list takes a request of its own, unless the bucket is known to have no lists.
Neither changes the version, so neither can be remembered from an earlier write.
"""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from xml.etree.ElementTree import Element

from warmfs.errors import logger
from warmfs.options import MIB
from warmfs.stores.base import WriteSpec
from warmfs.stores.buckets import split_name
from warmfs.stores.rest.client import Request
from warmfs.stores.rest.errors import HttpError
from warmfs.stores.rest.formats import parse_xml, whole_seconds
from warmfs.stores.rest.refusals import combinations
from warmfs.stores.s3.dialect import S3Client
from warmfs.stores.s3.endpoints import BY_SERVER
from warmfs.transport.retries import Transient

R = TypeVar("R")

_CANNED, _GRANT = "x-amz-acl", "x-amz-grant-"
_ACL = (_CANNED, _GRANT)
_PRIVATE, _HANDED_OVER = {_CANNED: "private"}, {_CANNED: "bucket-owner-full-control"}
_ONLY_OWNER = "only the owner"  # It stands beside the headers of such a list, and is never sent.
_FITS_HEADER = re.compile(r'(?!.*[",])[ -~]+')
_PERMISSIONS = ("FULL_CONTROL", "READ", "READ_ACP", "WRITE_ACP")  # WRITE means nothing on an object.
_GRANTEES = {"ID": "id", "URI": "uri", "EmailAddress": "emailAddress"}
_EVERYONE = 'uri="http://acs.amazonaws.com/groups/global/AllUsers"'
_HOLD = "x-amz-object-lock-legal-hold"
_MODE, _UNTIL = "x-amz-object-lock-mode", "x-amz-object-lock-retain-until-date"
_DEFAULT = "Rule/DefaultRetention"
_DAYS = {"Days": 1, "Years": 365.25}
_ATTEMPTS = 3


def has_acls(client: S3Client, name: str) -> bool | None:
    """None until the bucket has been asked."""
    is_refused = client.refusals.has(name, "acl") or client.refusals.has(name, ("acl", name))
    if is_refused or not client.dialect.service.has_acls:
        return False
    return client.dialect.acls_in_force.get(split_name(name)[0])


async def acl_of(client: S3Client, name: str, server: str = "") -> dict[str, str]:
    """The headers that would set it, or none if there is none to be read."""
    dialect, bucket = client.dialect, split_name(name)[0]
    if has_acls(client, name) is None:
        is_in_force = BY_SERVER.get(server, dialect.service).has_acls
        if is_in_force and (rules := await _setting(client, bucket, "ownershipControls")) is not None:
            is_in_force = rules.findtext("Rule/ObjectOwnership") != "BucketOwnerEnforced"
        dialect.acls_in_force[bucket] = is_in_force
    if not has_acls(client, name):
        return {}
    wish: object = "acl"
    try:
        policy = await _subresource(client, name, "acl")
    except HttpError as error:
        if error.reply.code == "NoSuchKey" or error.reply.status == 500:  # It is so only for this object.
            return {}
        if error.reply.status == 403:  # The list itself may say who can read it.
            wish = "acl", name
    else:
        if policy is not None and policy.tag == "AccessControlPolicy":
            return _as_headers(policy, prefers_canned=not dialect.endpoint.is_amazon)
    logger.info("The access list of %r cannot be read, so appends do not keep it", f"s3://{name}")
    client.refusals.add(name, wish)
    return {}


def kept_acl(spec: WriteSpec) -> dict[str, set[str]] | None:
    """The grantees that an append passes on, whose order means nothing."""
    acl = {} if _acl_in(spec.attributes) else _acl_in(spec.base or {})
    return {name: set(grantees.split(", ")) for name, grantees in acl.items()} or None


async def write_with_access(
    client: S3Client,
    spec: WriteSpec,
    old: Mapping[str, str],
    headers: dict[str, str],
    write: Callable[[dict[str, str]], Awaitable[R]],
) -> R:
    """`old` is the HEAD of the object that is being appended to, with what `acl_of` gave."""
    is_private = (acl := _acl_in(old)) == _PRIVATE or _ONLY_OWNER in old
    # Only that header makes the bucket's owner the object's too.
    is_handed_over = is_private and _acl_in(headers) == _HANDED_OVER
    if is_handed_over or _acl_in(spec.attributes):
        acl = {}
    hold = {_HOLD: "ON"} if old.get(_HOLD) == "ON" else {}
    retention = await _retention(client, spec.name, old)

    async def attempt(kept: dict[str, str]) -> R:
        replaced = _acl_in(headers) if _acl_in(kept) else {}
        try:
            return await write(
                {name: value for name, value in headers.items() if name not in replaced} | kept
            )
        except OSError as error:
            if "AccessControlListNotSupported" in str(error.strerror):
                client.dialect.acls_in_force[split_name(spec.name)[0]] = False
            raise

    # The filesystem's own list may be wider than the one that is refused.
    may_widen = acl and acl != _PRIVATE and _acl_in(headers) not in ({}, _PRIVATE, _HANDED_OVER)
    choices = combinations([acl, _PRIVATE] if may_widen else [acl], [hold], [retention])
    warns = bool(hold or retention or not is_private)
    return await client.refusals.first_allowed(spec.name, choices, attempt, warns=warns)


def _acl_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.startswith(_ACL)}


def _as_headers(policy: Element, *, prefers_canned: bool) -> dict[str, str]:
    """Canned lists are served more widely, but they mean the writer where the old one named its owner."""
    owner = "FULL_CONTROL", f'id="{policy.findtext("Owner/ID", "")}"'
    grants = [
        (permission, f'{_GRANTEES[kind]}="{grantee}"')
        for grant in policy.iterfind("AccessControlList/Grant")
        if (permission := grant.findtext("Permission", "")) in _PERMISSIONS
        for kind in [kind for kind in _GRANTEES if grant.findtext(f"Grantee/{kind}")][:1]
        if _FITS_HEADER.fullmatch(grantee := grant.findtext(f"Grantee/{kind}", ""))
    ]
    if not grants:  # They may be in a form of the server's own.
        return {}
    others = set(grants) - {owner}
    if prefers_canned and others <= {("READ", _EVERYONE)}:
        return {_CANNED: "public-read"} if others else _PRIVATE
    return ({} if others else {_ONLY_OWNER: "true"}) | {
        _GRANT + name.lower().replace("_", "-"): ", ".join(grantees)
        for name in _PERMISSIONS
        if (grantees := [grantee for permission, grantee in grants if permission == name])
    }


async def _retention(client: S3Client, name: str, old: Mapping[str, str]) -> dict[str, str]:
    """It would override the bucket's default, so it is passed on only if it is known to outlast that."""
    if _MODE not in old:
        return {}
    rules = await _setting(client, split_name(name)[0], "object-lock")
    # MinIO applies no default to a write with a hold.
    loses_default = old.get(_HOLD) == "ON" and not client.dialect.endpoint.is_amazon
    if rules is not None or loses_default:
        rules = Element("") if rules is None else rules
        with contextlib.suppress(ValueError):
            days = sum(int(rules.findtext(f"{_DEFAULT}/{unit}") or 0) * _DAYS[unit] for unit in _DAYS)
            if (whole_seconds(old.get(_UNTIL)) or 0) > (default := time.time() + days * 86400):
                return {_MODE: old[_MODE], _UNTIL: old[_UNTIL]}
            if days and loses_default:
                until = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(default))
                return {_MODE: rules.findtext(f"{_DEFAULT}/Mode", ""), _UNTIL: until}
    return {}


async def _setting(client: S3Client, bucket: str, query: str) -> Element | None:
    """It is asked for once."""
    settings = client.dialect.bucket_settings
    if (bucket, query) not in settings:
        try:
            settings[bucket, query] = await _subresource(client, bucket, query)
        except HttpError:
            settings[bucket, query] = None
    return settings[bucket, query]


async def _subresource(client: S3Client, name: str, query: str) -> Element | None:
    """A server other than Amazon's may fail at each such request, which must not stop the append."""
    is_amazon = client.dialect.endpoint.is_amazon

    async def attempt() -> bytes:
        try:
            with await client.open_once(Request("GET", name, {query: ""}, is_optional=True)) as reply:
                length = reply.headers.get("content-length", "")
                is_object = length.isdecimal() and int(length) > MIB  # A server may ignore the query.
                return b"" if is_object else await reply.read_all()
        except Transient as failure:
            failure.attempts = failure.attempts or (None if is_amazon else _ATTEMPTS)
            raise

    try:
        return parse_xml(await client.retries("GET", name).run(attempt))
    except OSError as error:
        if is_amazon:
            raise
        logger.warning("An append goes on without the store's answer about %r: %s", query, error)
        return None
