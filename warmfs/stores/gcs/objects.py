"""Whole objects in the JSON API: their metadata, and putting, copying and deleting them."""

import contextlib
import dataclasses
import errno
import json
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from warmfs.errors import os_error
from warmfs.runtime.hashing import crc_of
from warmfs.stores.base import Condition, Entry, IfAbsent, IfVersion, WriteSpec
from warmfs.stores.buckets import guessed_type, split_name
from warmfs.stores.gcs.dialect import (
    GcsClient,
    GcsDialect,
    Resource,
    bucket_path,
    json_request,
    object_path,
    require_object,
)
from warmfs.stores.labels import CONTENT_HEADERS
from warmfs.stores.rest.batches import Call, Errors, delete_all, send_batch
from warmfs.stores.rest.client import Request
from warmfs.stores.rest.errors import HttpError, as_os_errors
from warmfs.stores.rest.formats import encode_crc32c, whole_seconds
from warmfs.stores.rest.refusals import combinations
from warmfs.stores.rest.upload import commit
from warmfs.stores.rest.urls import with_query
from warmfs.stores.write_ids import WRITE_ID, holds_write, id_of, write_id_for
from warmfs.transport.retries import Retries, Transient
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

MAX_NAME_BYTES = 1024
MAX_PER_BATCH = 100

_QUERY_FIELDS = ("kmsKeyName", "predefinedAcl")
_PRIVATE = {"predefinedAcl": "private"}

_HEADERS = {  # The XML API's names.
    "cacheControl": "Cache-Control",
    "contentDisposition": "Content-Disposition",
    "contentEncoding": "Content-Encoding",
    "contentLanguage": "Content-Language",
    "contentType": "Content-Type",
    "customTime": "x-goog-custom-time",
}
CONTENT_FIELDS = {name.lower(): field for field, name in _HEADERS.items() if name.lower() in CONTENT_HEADERS}
_KEPT_FIELDS = (*_HEADERS, "metadata")
_HEADER_NAME = re.compile(r"[a-z0-9_.-]+")  # The service does not keep a header's capitals.
_HEADER_VALUE = re.compile(r"[!-~]+( [!-~]+)*")


class Description(NamedTuple):
    """A new object's metadata. The resource goes in a request's body, and its key and ACL in the query."""

    resource: Resource
    protection: dict[str, str]
    acl: Resource | None = None  # This and the next are fields that an append keeps if the store allows.
    retention: Resource | None = None

    @classmethod
    def of(cls, client: GcsClient, spec: WriteSpec, like: Resource | None = None) -> "Description":
        kept = {name: value for name, value in (like or {}).items() if name in _KEPT_FIELDS}
        if "metadata" in kept:
            kept["metadata"] = user_metadata(kept)
        if like and "kmsKeyName" in like:
            kept["kmsKeyName"] = like["kmsKeyName"].partition("/cryptoKeyVersions/")[0]
        fields = _plain_resource(spec.name) | {
            **guessed_type(spec.name, "contentType"),
            **client.dialect.options.attributes,
            **kept,
            **spec.attributes,
        }
        if spec.condition:
            write_id = write_id_for(spec, _write_id(dict(spec.base or {})))
            fields["metadata"] = fields.get("metadata", {}) | {WRITE_ID: write_id}
        protection = {name: fields.pop(name) for name in _QUERY_FIELDS if name in fields}
        return cls(fields, protection)

    def keeping_access(self, spec: WriteSpec, base: Resource) -> "Description":
        """A hold forbids any append, so there is none to keep."""
        acl = {"acl": listed} if (listed := kept_acl(spec, base)) else None
        retention = None
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if (whole_seconds(base["retention"]["retainUntilTime"]) or 0) > time.time():
                retention = {"retention": base["retention"]}
        return self._replace(acl=acl, retention=retention)

    async def send(
        self, client: GcsClient, name: str, write: Callable[["Description"], Awaitable[object]]
    ) -> None:
        """If the old list is refused, the object is private, since the bucket's default may be wider."""

        def attempt(kept: Resource) -> Awaitable[object]:
            fields, protection = self.resource | kept, dict(self.protection)
            if "acl" in kept:
                protection.pop("predefinedAcl", None)
            elif "predefinedAcl" in kept:
                protection["predefinedAcl"] = fields.pop("predefinedAcl")
            return write(Description(fields, protection))

        if not (self.acl or self.retention):
            await write(self)
            return
        acls = [self.acl, _PRIVATE] if self.acl and self.acl is not _PRIVATE else [self.acl or {}]
        await client.refusals.first_allowed(name, combinations(acls, [self.retention or {}]), attempt)

    @property
    def fits_headers(self) -> bool:
        """Whether `headers` says it all, unchanged."""
        names = self.resource.get("metadata", {})
        values = self.headers().values()
        return all(map(_HEADER_NAME.fullmatch, names)) and all(map(_HEADER_VALUE.fullmatch, values))

    def headers(self) -> dict[str, str]:
        fields, protection = self.resource, self.protection
        headers = {header: fields[name] for name, header in _HEADERS.items() if name in fields}
        headers |= {f"x-goog-meta-{name}": str(text) for name, text in fields.get("metadata", {}).items()}
        if "kmsKeyName" in protection:
            headers["x-goog-encryption-kms-key-name"] = protection["kmsKeyName"]
        if self.acl:
            headers["x-goog-acl"] = "private"
        elif "predefinedAcl" in protection:
            headers["x-goog-acl"] = re.sub("(?=[A-Z])", "-", protection["predefinedAcl"]).lower()
        return headers

    def bare(self, name: str) -> "Description":
        """An object with the same key and ACL, and no other metadata. An append's is private."""
        return Description(_plain_resource(name), self.protection, self.acl and _PRIVATE)

    def replacing(self, base: Resource) -> "Description":
        """With what composing would keep by itself. Only Google may set its own contexts."""
        kept: Resource = {"storageClass": base["storageClass"]} if "storageClass" in base else {}
        contexts = base.get("contexts", {}).get("custom", {}).items()
        if own := {
            key: {"value": each.get("value")} for key, each in contexts if not key.startswith("google:")
        }:
            kept["contexts"] = {"custom": own}
        return self._replace(resource=self.resource | kept)

    def with_checksum(self, checksum: int) -> Resource:
        return self.resource | {"crc32c": encode_crc32c(checksum)}


def user_metadata(resource: Resource) -> dict[str, str]:
    """Google's testbench notes checksums there, and would hold other bytes to them."""
    return {
        name: text
        for name, text in resource.get("metadata", {}).items()
        if not name.startswith("x_emulator_")
    }


def _plain_resource(name: str) -> Resource:
    return {"name": split_name(name)[1], "contentType": "application/octet-stream"}


def to_entry(name: str, resource: Resource) -> Entry:
    if "generation" not in resource:
        raise os_error(errno.EIO, f"gs://{name}", "The reply has no generation; is the endpoint a GCS API?")
    return Entry(
        name,
        int(resource.get("size", 0)),
        str(resource["generation"]),
        whole_seconds(resource.get("updated")),
    )


def kept_acl(spec: WriteSpec, base: Mapping[str, Any]) -> list[dict[str, str]]:
    """The entries that an append passes on."""
    with contextlib.suppress(KeyError, TypeError):
        if "predefinedAcl" not in spec.attributes:
            return [{"entity": each["entity"], "role": each["role"]} for each in base["acl"]]
    return []


def describe_request(name: str, generation: str = "", *, with_acl: bool = False) -> Request:
    """The list is left out, with no error, for one who may not read it and in a bucket that has none."""
    query = ({"generation": generation} if generation else {}) | ({"projection": "full"} if with_acl else {})
    return json_request("GET", name, object_path(name), query)


async def describe(client: GcsClient, name: str, generation: str = "", *, with_acl: bool = False) -> Resource:
    return (await client.call(describe_request(name, generation, with_acl=with_acl))).resource


def hashes_in(headers: Mapping[str, str]) -> dict[str, str]:
    """A reply's checksums of a whole object, by algorithm."""
    return dict(each.strip().partition("=")[::2] for each in headers.get("x-goog-hash", "").split(","))


def condition_query(condition: Condition) -> dict[str, str]:
    if isinstance(condition, IfVersion):
        return {"ifGenerationMatch": condition.version}
    return {"ifGenerationMatch": "0"} if isinstance(condition, IfAbsent) else {}


def upload_request(name: str, resource: Resource, query: Mapping[str, str], *pieces: memoryview) -> Request:
    boundary = uuid.uuid4().hex
    head = (
        f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{json.dumps(resource)}\r\n"
        f"--{boundary}\r\nContent-Type: {resource['contentType']}\r\n\r\n"
    )
    return json_request(
        "POST",
        name,
        f"/upload{bucket_path(name)}/o",
        {"uploadType": "multipart", **query},
        headers={"Content-Type": f"multipart/related; boundary={boundary}"},
        body=[memoryview(head.encode()), *pieces, memoryview(f"\r\n--{boundary}--".encode())],
    )


async def put_object(client: GcsClient, spec: WriteSpec, data: memoryview) -> None:
    base, checksum = dict(spec.base or {}), await crc_of("crc32c", data)
    description = Description.of(client, spec, base).replacing(base).keeping_access(spec, base)
    await insert(client, spec, description, checksum, data)


async def insert(
    client: GcsClient, spec: WriteSpec, description: Description, checksum: int, *pieces: memoryview
) -> None:
    async def write(allowed: Description) -> None:
        resource, query = (
            allowed.with_checksum(checksum),
            allowed.protection | condition_query(spec.condition),
        )
        await commit_object(client, spec, upload_request(spec.name, resource, query, *pieces), resource)

    await description.send(client, spec.name, write)


async def commit_object(client: GcsClient, spec: WriteSpec, request: Request, expected: Resource) -> None:
    """Send the request that makes an object which is to have the checksum and metadata in `expected`."""
    made: Resource = {}

    async def attempt() -> None:
        made.update(require_object((await client.call_once(request)).resource))

    async def has_landed() -> bool | None:
        found = await describe(client, spec.name)
        if _write_id(found) != _write_id(expected):
            return holds_write(id_of(_write_id(found), found.get("generation")), _write_id(expected))
        made.update(found)
        return made.get("crc32c") == expected["crc32c"] and "generation" in made

    await commit(spec, client.retries(request.method, spec.name), attempt, has_landed)
    check_stored(spec.name, made, expected["crc32c"])
    if spec.on_written and "generation" in made:
        spec.on_written(str(made["generation"]))


def check_stored(name: str, made: Resource, checksum: str) -> None:
    if made.get("crc32c", checksum) != checksum:
        raise os_error(
            errno.EIO, f"gs://{name}", "The server stored other bytes than were sent; write it again"
        )


def _write_id(resource: Resource) -> object:
    return resource.get("metadata", {}).get(WRITE_ID)


async def rewrite(client: GcsClient, source: Entry, plain_name: str, spec: WriteSpec) -> None:
    """Copy an object. Between locations or classes that takes several calls, and it appears with the last."""
    defaults = client.dialect.options.attributes
    query = {"sourceGeneration": source.version} | condition_query(spec.condition)
    query |= {f"destination{n[0].upper()}{n[1:]}": defaults[n] for n in _QUERY_FIELDS if n in defaults}
    document: Resource = {}  # An empty one keeps the source's metadata.
    if spec.condition:
        with as_os_errors(source.name, pinned=source.name):
            original = await describe(client, plain_name, source.version)
        document = Description.of(client, spec, original).resource
    path = f"{object_path(plain_name)}/rewriteTo{object_path(spec.name).removeprefix('/storage/v1')}"
    request = json_request("POST", spec.name, path, query, document, silence=SLOW_OPERATION_SECONDS)

    async def has_landed() -> bool | None:
        found = await describe(client, spec.name)
        return bool(document) and holds_write(_write_id(found), _write_id(document))

    retries = client.retries("Copying", spec.name)
    await commit(spec, retries, _Rewrite(client, request, retries).finish, has_landed, source=source.name)


class _Rewrite:
    """What the attempts at one copy share."""

    def __init__(self, client: GcsClient, request: Request, retries: Retries) -> None:
        self._client = client
        self._first = self._next = request
        self._retries = retries
        self._copied = 0  # Since the last start.
        self._furthest = 0  # In any start, so that starting over for ever is no progress.

    async def finish(self) -> None:
        while not (progress := await self._call()).get("done"):
            if "rewriteToken" not in progress:
                raise GcsDialect.malformed("neither ends the copy nor continues it")
            query = {**self._first.query, "rewriteToken": progress["rewriteToken"]}
            self._next = dataclasses.replace(self._first, query=query)
            copied = int(progress.get("totalBytesRewritten", 0))
            if copied <= self._copied:
                raise Transient("the copy gets no further")
            self._copied = copied
            if copied > self._furthest:
                self._furthest = copied
                self._retries.note_progress()

    async def _call(self) -> Resource:
        try:
            return (await self._client.call_once(self._next)).resource
        except HttpError as error:
            if error.reply.status != 410:
                raise
            self._next, self._copied = self._first, 0  # The token is void, and only a new start helps.
            raise Transient(str(error.reply), attempts=3) from None


async def delete_objects(client: GcsClient, files: Sequence[Entry], *, for_good: bool = False) -> None:
    """Delete objects of one bucket. An entry's version is a condition.

    With `for_good` it is the generation to delete, which a bucket with versioning would otherwise keep.
    """
    bucket, field = split_name(files[0].name)[0], "generation" if for_good else "ifGenerationMatch"

    async def to_call(request: Request) -> Call:
        query = {**request.query, **await client.dialect.billing(bucket)}
        return Call("DELETE", with_query(request.path, query))

    async def attempt(some: Sequence[Entry]) -> Errors:
        requests = [
            json_request(
                "DELETE", file.name, object_path(file.name), {field: file.version} if file.version else {}
            )
            for file in some
        ]
        return await send_batch(client, Request("POST", bucket, path="/batch/storage/v1"), requests, to_call)

    await delete_all(client, files, attempt)
