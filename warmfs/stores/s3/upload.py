"""Writing to S3: puts, copies and multipart uploads.

Every body carries a checksum that the server checks. A condition is sent as a header where the service
honours it, and is otherwise checked just before the write.
"""

import dataclasses
import errno
from collections.abc import Awaitable, Callable, Mapping

from warmfs.errors import logger, object_changed
from warmfs.options import MIB
from warmfs.runtime.buffers import allocate
from warmfs.runtime.hashing import crc_of
from warmfs.runtime.parallel import SingleFlight
from warmfs.runtime.slots import Slots, Ticket
from warmfs.stores.base import Entry, IfVersion, Upload, WriteSpec
from warmfs.stores.buckets import BucketStore, guessed_type, split_name
from warmfs.stores.checksums import Piece, from_base64, join_pieces
from warmfs.stores.labels import CONTENT_HEADERS
from warmfs.stores.rest.client import EMPTY, Answer, Request
from warmfs.stores.rest.errors import HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import (
    content_md5,
    encode_crc32c,
    join_tags,
    parse_xml,
    tags_as_header,
    to_version,
)
from warmfs.stores.rest.upload import XmlMultipart, commit
from warmfs.stores.rest.urls import with_query
from warmfs.stores.s3.access import acl_of, write_with_access
from warmfs.stores.s3.dialect import (
    CRC32C,
    NAMESPACE,
    CopyRequest,
    S3Client,
    S3Dialect,
    S3ErrorReply,
    object_headers,
    version_query,
)
from warmfs.stores.s3.endpoints import copy_source, is_moto
from warmfs.stores.s3.landing import WRITE_ID_HEADER, has_landed, make_write_id
from warmfs.stores.s3.options import ENCRYPTION
from warmfs.stores.uploads import download_part
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

_ALGORITHM, _TYPE, _WHOLE = "x-amz-checksum-algorithm", "x-amz-checksum-type", "FULL_OBJECT"
_TAGS, _TAG_COUNT = "x-amz-tagging", "x-amz-tagging-count"
_DESCRIPTIVE = (*CONTENT_HEADERS, "expires", "x-amz-meta-")

_WHY_IT_READS = (
    "this service may replace an object whatever a write's condition says, so warmfs has to look first; "
    "grant the right to read"
)
_NO_SUCH_VERSION = "0" * 32
_RELAYED_BYTES = 256 * MIB  # Of the parts that a server cannot copy, no more are in this process at once.
_relays = Slots(_RELAYED_BYTES)
_turns = SingleFlight()  # Makes a check and the write after it one step, within this process.


async def put_object(
    store: BucketStore, client: S3Client, spec: WriteSpec, data: memoryview, *, probes: bool
) -> None:
    """If it `probes` whether the server honours `If-Match`, the caller has just checked the condition."""
    kept = {}
    if spec.base is not None:
        with as_os_errors(spec.name, pinned=spec.name):
            kept = await _kept_headers(client, spec, (spec.name, ""), spec.base)
    headers = await _put_headers(client.dialect, spec, data, kept)
    write_id = make_write_id(spec) if spec.condition else ""
    if spec.condition:
        headers[WRITE_ID_HEADER] = write_id

    async def is_there() -> bool | None:
        if not write_id:
            return False
        return await has_landed(
            store, client, spec, write_id, [Piece(len(data), await crc_of("crc32c", data))]
        )

    async def put(headers: dict[str, str]) -> None:
        request = Request("PUT", spec.name, headers=headers, body=data)
        await _commit(client, spec, request, is_there, probes=probes)

    await (put(headers) if spec.base is None else write_with_access(client, spec, spec.base, headers, put))


async def put_marker(client: S3Client, directory: str) -> None:
    name = directory + "/"
    headers = await _put_headers(client.dialect, WriteSpec(name), EMPTY, {})
    try:
        await client.call(Request("PUT", name, {}, headers, EMPTY))
    except HttpError as error:
        if error.reply.status == 409:  # From a server that has directories of its own, or none.
            raise error.reply.error(name, errno.ENOTSUP) from None
        raise error.reply.to_error(name) from None


async def copy_object(store: BucketStore, client: S3Client, source: Entry, target: str) -> None:
    # Encryption, class and access are the filesystem's to set; what describes the content is the source's.
    defaults = client.dialect.options.headers
    headers = {name: value for name, value in defaults.items() if not name.startswith(_DESCRIPTIVE)}
    if _TAGS in headers:
        headers["x-amz-tagging-directive"] = "REPLACE"
    with as_os_errors(target, pinned=source.name):
        await client.call(_copy_request(store, client.dialect, source, target, {}, headers))


class MultipartUpload(Upload):
    def __init__(self, store: BucketStore, client: S3Client, spec: WriteSpec) -> None:
        self._store = store
        self._client = client
        self._dialect = client.dialect
        self._spec = spec
        self._name = spec.name
        self._write_id = make_write_id(spec)
        self._multipart = XmlMultipart(client, spec.name)
        self._parts: dict[int, Piece] = {}
        self._may_copy_parts = self._checks_crc32c = self._checks_whole = False

    async def start(self, like: Entry | None) -> None:
        client, spec, kept, old = self._client, self._spec, {}, None
        if like:
            is_sent_again = like.name == spec.name and like.size < self._store.limits.min_part_size
            self._may_copy_parts = self._dialect.service.copies_parts and not is_sent_again
            place = self._store.split_version(like.name)
            with as_os_errors(like.name, pinned=like.name):
                old = spec.base or await object_headers(client, *place)
                if to_version(old.get("etag")) != like.version:
                    raise object_changed(f"s3://{like.name}")
                kept = await _kept_headers(client, spec, place, old)
        headers = _object_headers(self._dialect, spec, kept) | {WRITE_ID_HEADER: self._write_id}
        if like and old and like.name == spec.name:
            acl = {} if spec.base else await acl_of(client, spec.name, old.get("server", ""))
            return await write_with_access(client, spec, {**old, **acl}, headers, self._create)
        return await self._create(headers)

    async def put_part(
        self, number: int, offset: int, *pieces: memoryview, crc32c: int | None = None
    ) -> None:
        if crc32c is None and (self._checks_crc32c or self._dialect.service.drops_metadata):
            crc32c = await crc_of("crc32c", *pieces)
        if self._checks_crc32c and crc32c is not None:
            headers = {CRC32C: encode_crc32c(crc32c)}
        else:
            headers = await _checksum_header(*pieces, crc32c=False)
        headers |= self._dialect.customer_key
        request = Request("PUT", self._name, self._multipart.part_query(number), headers, pieces)
        with as_os_errors(self._name):
            answer = await self._client.call(request)
        self._add_part(number, answer.headers.get("etag", ""), Piece(sum(map(len, pieces)), crc32c))

    async def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        dialect = self._dialect
        if dialect.service.copies_parts and (dialect.service.sums_copied_parts or not self._checks_crc32c):
            headers, query = dict(dialect.customer_key), self._multipart.part_query(number)
            if size < source.size:  # Amazon takes no range of a source under 5 MB, and that is one part.
                headers["x-amz-copy-source-range"] = f"bytes={offset}-{offset + size - 1}"
            request = _copy_request(self._store, dialect, source, self._name, query, headers)
            with as_os_errors(self._name, pinned=source.name), ignoring(when=lambda e: e.is_unsupported):
                result = (await self._client.call(request)).document
                if stated := from_base64("crc32c", result.findtext("ChecksumCRC32C")):
                    part = Piece(size, int.from_bytes(stated.digest))
                elif self._checks_crc32c:  # The completion has to list one.
                    dialect.learn(sums_copied_parts=False)
                    return await self._relay_part(number, offset, source, size)
                else:
                    part = Piece(size, None)
                return self._add_part(number, result.findtext("ETag", ""), part)
            dialect.learn(copies_parts=False)
        return await self._relay_part(number, offset, source, size)

    async def complete(self) -> None:
        store, client, spec = self._store, self._client, self._spec
        headers, parts = dict(self._dialect.customer_key), [part for _, part in sorted(self._parts.items())]
        if self._checks_whole and (whole := join_pieces("crc32c", parts).crc) is not None:
            headers |= {_TYPE: _WHOLE, CRC32C: encode_crc32c(whole)}
        request = self._multipart.completion(headers, NAMESPACE)
        await _commit(client, spec, request, lambda: has_landed(store, client, spec, self._write_id, parts))

    async def abort(self) -> None:
        await self._multipart.abort()

    async def _create(self, headers: Mapping[str, str]) -> None:
        """Asks for the best checksum first. A checksum of the parts' checksums needs equal parts."""
        dialect, service = self._dialect, self._dialect.service
        wishes: list[dict[str, str]] = []
        if service.has_part_checksums and (service.sums_copied_parts or not self._may_copy_parts):
            # A server may confirm this and then state a wrong one, which would make the object unreadable.
            if service.joins_part_checksums and (service.has_true_checksums or dialect.is_known_server):
                wishes.append({_ALGORITHM: "CRC32C", _TYPE: _WHOLE})
            wishes.append({_ALGORITHM: "CRC32C"})
        with as_os_errors(self._name):
            for wish in wishes:
                with ignoring(400, 501):
                    answered = await self._multipart.create({**headers, **wish})
                    break
            else:
                wish, answered = {}, await self._multipart.create(headers)
        if wishes and _TYPE in wishes[0] and _TYPE not in wish:
            dialect.learn(joins_part_checksums=False)
        # A store that does not confirm something may ignore it.
        self._checks_crc32c = answered.get(_ALGORITHM, "").upper() == "CRC32C"
        self._checks_whole = self._checks_crc32c and wish.get(_TYPE) == answered.get(_TYPE) == _WHOLE

    def _add_part(self, number: int, etag: str, part: Piece) -> None:
        self._parts[number] = part
        if self._checks_crc32c and part.crc is not None:
            self._multipart.add_part(number, etag, ("ChecksumCRC32C", encode_crc32c(part.crc)))
        else:
            self._multipart.add_part(number, etag)

    async def _relay_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        ticket = Ticket(size)
        try:
            await _relays.acquire(ticket)
            part = await download_part(self._store, self._spec, source, offset, allocate(size))
            await self.put_part(number, offset, part)
        finally:
            _relays.release(ticket)


async def _kept_headers(
    client: S3Client, spec: WriteSpec, source: tuple[str, str], head: Mapping[str, str]
) -> dict[str, str]:
    """What a copy or an append takes over from `source`, a name and a version's id."""
    dialect, is_append = client.dialect, source == (spec.name, "")
    asked = {**dialect.options.headers, **spec.attributes}
    kept = descriptive(head) | (_kept_by_append(dialect, head, asked) if is_append else {})
    is_replaced = _TAGS in (spec.attributes if is_append else asked)
    if not is_replaced and (tags := await _tags_of(client, *source, head)):
        kept[_TAGS] = join_tags(tags, asked.get(_TAGS, ""))
    return kept


async def _commit(
    client: S3Client,
    spec: WriteSpec,
    request: Request,
    is_there: Callable[[], Awaitable[bool | None]],
    *,
    probes: bool = False,
) -> None:
    """`request` is a PUT or the completion of an upload, and has no condition yet."""
    write_if = _probe_and_write if probes else _write_if
    retries = client.retries(request.method, spec.name)
    # MinIO ignores If-Match if the object is gone, and by a retry the writer's own look is old.
    looks_again = isinstance(spec.condition, IfVersion) and not client.dialect.service.keeps_conditions

    async def attempt() -> Answer | None:
        if looks_again and retries.failures:
            with ignoring(400, 403):
                await _check(client, spec)
        return await (write_if(client, spec, request) if spec.condition else client.call_once(request))

    await commit(spec, retries, attempt, is_there)


async def _probe_and_write(client: S3Client, spec: WriteSpec, request: Request) -> Answer | None:
    """First under a condition that cannot hold. If the server refuses that, later appends need no check."""
    dialect, is_refused = client.dialect, False
    unmet = dialect.etag(_NO_SUCH_VERSION)
    try:
        probe = dataclasses.replace(_with_header(request, "If-Match", unmet), remedies=("quotes",))
        answer = await client.call_once(probe)
    except HttpError as error:
        is_refused = error.reply.status == 412
    else:
        dialect.honours_if_match = False
        return answer
    written = await _write_if(client, spec, request)
    if unmet == dialect.etag(_NO_SUCH_VERSION):  # Or else it was the quotes that were refused.
        dialect.honours_if_match = is_refused
    return written


async def _write_if(client: S3Client, spec: WriteSpec, request: Request) -> Answer | None:
    """One attempt at a write under its condition, as safely as the service allows."""
    dialect, header, value = client.dialect, "If-None-Match", "*"
    if isinstance(spec.condition, IfVersion):
        header, value = "If-Match", dialect.etag(spec.condition.version)
    kind = request.method, header
    if kind in dialect.service.refused_conditions:
        return await _check_and_write(client, spec, request)
    # Many ignore it on a completion. An append has checked already.
    if kind == ("POST", "If-None-Match") and not dialect.service.keeps_conditions:
        with ignoring(400, 403):  # The credentials may allow only writing.
            await _check(client, spec)
    with ignoring(when=lambda error: error.is_unsupported and not dialect.service.keeps_conditions):
        return await client.call_once(_with_header(request, header, value))
    answer = await _check_and_write(client, spec, request)  # It fails too if something else was at fault.
    dialect.learn(refused_conditions=dialect.service.refused_conditions | {kind})
    logger.info("The store refuses %s on a %s, so warmfs looks just before it writes", header, request.method)
    return answer


async def _check_and_write(client: S3Client, spec: WriteSpec, request: Request) -> Answer | None:
    answer = None
    if (own := client.dialect.service.create_only_header) and not isinstance(spec.condition, IfVersion):
        request = _with_header(request, own, "true")  # A bucket that keeps versions ignores it.

    async def write() -> None:
        nonlocal answer
        try:
            await _check(client, spec)
        except HttpError as error:
            if error.reply.code == "AccessDenied":
                raise error.reply.error(spec.name, advice=_WHY_IT_READS) from None
            raise
        answer = await client.call_once(request)

    while not await _turns.lead(write, spec.name):
        pass
    return answer


async def _check(client: S3Client, spec: WriteSpec) -> None:
    """Raises what the store would, had it checked the condition."""
    current = None
    with ignoring(404):
        current = to_version((await object_headers(client, spec.name)).get("etag"))
    if current != (spec.condition.version if isinstance(spec.condition, IfVersion) else None):
        raise HttpError(S3ErrorReply(412))


def _with_header(request: Request, name: str, value: str) -> Request:
    return dataclasses.replace(request, headers={**request.headers, name: value})


async def _put_headers(
    dialect: S3Dialect, spec: WriteSpec, data: memoryview, kept: Mapping[str, str]
) -> dict[str, str]:
    headers = _object_headers(dialect, spec, kept)
    headers |= await _checksum_header(data, crc32c=bool(dialect.checks_crc32c))
    if dialect.checks_crc32c is None and dialect.is_known_server:  # Its reply will tell.
        headers |= await _checksum_header(data, crc32c=True)
    return headers


def _object_headers(dialect: S3Dialect, spec: WriteSpec, kept: Mapping[str, str]) -> dict[str, str]:
    guessed = guessed_type(spec.name, "content-type")
    headers = {**guessed, **dialect.options.headers, **kept, **spec.attributes}
    if _TAGS in headers:
        dialect.has_sent_tags = True
    if dialect.service.inflates_gzip and "content-encoding" in headers:
        headers.setdefault("cache-control", "no-transform")
    return headers


async def _checksum_header(*pieces: memoryview, crc32c: bool) -> dict[str, str]:
    """CRC32C is ten times as fast, but only MD5 is sure to be checked by a store that we know nothing of."""
    if crc32c:
        return {CRC32C: encode_crc32c(await crc_of("crc32c", *pieces))}
    return {"Content-MD5": await content_md5(*pieces)}


def _copy_request(
    store: BucketStore,
    dialect: S3Dialect,
    source: Entry,
    target: str,
    query: Mapping[str, str],
    headers: Mapping[str, str],
) -> Request:
    name, version_id = place = store.split_version(source.name)
    sent = {"x-amz-copy-source": with_query(copy_source(name), version_query(version_id)), **headers}
    sent |= {n.replace("x-amz-", "x-amz-copy-source-"): value for n, value in dialect.customer_key.items()}
    if "uploadId" not in query or dialect.service.pins_copied_parts:
        sent["x-amz-copy-source-if-match"] = dialect.etag(source.version)
    expects = ("CopyObjectResult", "CopyPartResult")
    return CopyRequest("PUT", target, query, sent, EMPTY, expects, SLOW_OPERATION_SECONDS, source=place)


def descriptive(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that describe the content, which a copy takes from its source."""
    return {
        name.lower(): _as_written(value)
        for name, value in headers.items()
        if name.lower().startswith(_DESCRIPTIVE)
    }


def _as_written(value: str) -> str:
    """A header arrives as Latin-1, and other clients write UTF-8."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value


def _kept_by_append(dialect: S3Dialect, old: Mapping[str, str], asked: Mapping[str, str]) -> dict[str, str]:
    """Under the bucket's default key, or under none, more people might read the object."""
    names = ["x-amz-storage-class", "x-amz-website-redirect-location"]
    is_own_key = old.get(ENCRYPTION, "").startswith("aws:kms") or not dialect.service.always_encrypts
    if is_own_key and not any(name.startswith(ENCRYPTION) for name in asked):
        names += [ENCRYPTION, f"{ENCRYPTION}-aws-kms-key-id", f"{ENCRYPTION}-bucket-key-enabled"]
    return {name: _as_written(old[name]) for name in names if name in old and name not in asked}


def _may_have_tags(dialect: S3Dialect, bucket: str, head: Mapping[str, str]) -> bool:
    """A reply without a count means none only from a server that is known to count them."""
    if count := head.get(_TAG_COUNT):
        if count != "0":
            dialect.buckets_counting_tags.add(bucket)  # NooBaa counts them only in some.
        return count != "0"
    if dialect.service.counts_tags or bucket in dialect.buckets_counting_tags:
        return False
    # Old releases of these do not count them, and should at least keep our own. Many borrow Amazon's name.
    return dialect.has_sent_tags or not (head.get("server") == "MinIO" or is_moto(head))


async def _tags_of(client: S3Client, name: str, version_id: str, head: Mapping[str, str]) -> str:
    """In the form of the header that sets them. They are lost if they may not be read."""
    if not (client.dialect.service.has_tags and _may_have_tags(client.dialect, split_name(name)[0], head)):
        return ""
    request = Request("GET", name, {"tagging": "", **version_query(version_id)})

    async def attempt() -> bytes:
        with await client.open_once(request) as reply:
            is_object = reply.headers.get("etag") == head.get("etag") and _TAG_COUNT not in head
            return b"" if is_object else await reply.read_all()  # A server may ignore the query.

    document = None
    with ignoring(400, 403, 404, 405, 501):
        document = parse_xml(await client.retries("GET", name).run(attempt))
    if document is None and _TAG_COUNT in head:
        logger.warning("The tags of %r are not kept, since they may not be read", f"s3://{name}")
    return "" if document is None else tags_as_header(document)
