"""Writing to Azure: puts, uploads and appends. Every body carries an MD5 that the server checks.

`BlobUpload` is the usual upload, and stages its parts as blocks through a `BlockUpload`. A file that was made
through the Data Lake endpoint takes no blocks: only one Put Blob or a rename replaces it, and either does so
whole. `AppendUpload` adds to an append blob, which is what adlfs makes in mode `a`.
"""

import base64
import contextlib
import dataclasses
import errno
import os
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from urllib3 import HTTPHeaderDict

from warmfs.errors import Translating, logger, object_changed, os_error
from warmfs.options import MIB
from warmfs.runtime import forks
from warmfs.runtime.buffers import allocate
from warmfs.runtime.hashing import crc_of
from warmfs.runtime.parallel import SingleFlight, gather
from warmfs.stores.azure.access import Handover
from warmfs.stores.azure.checksums import CRC, CRC_HEADER, copied_block, crc_as_metadata
from warmfs.stores.azure.credentials import version_query
from warmfs.stores.azure.dialect import AzureClient, blob_headers, is_source_unreadable, malformed
from warmfs.stores.azure.options import METADATA, SCOPE, SETTINGS, TAGS, TIER, WRITE_ID_HEADER
from warmfs.stores.base import (
    Entry,
    IfVersion,
    Store,
    Upload,
    WriteSpec,
    check_condition,
    temp_name,
)
from warmfs.stores.buckets import BucketStore, guessed_type
from warmfs.stores.checksums import Piece, join_pieces
from warmfs.stores.rest.client import EMPTY, Answer, Request
from warmfs.stores.rest.errors import ErrorReply, HttpError, as_os_errors, ignoring
from warmfs.stores.rest.formats import build_xml, content_md5, join_tags, tags_as_header, to_etag, to_version
from warmfs.stores.rest.upload import commit
from warmfs.stores.uploads import SequentialUpload, download_part, relay_part
from warmfs.stores.write_ids import holds_write, id_of, write_id_for
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

MAX_HELD_BYTES = 128 * MIB  # By all of one store's uploads to files that take no blocks.
HOLD = "x-ms-legal-hold"

_ID_BYTES = 32  # As adlfs has them, so that its leftovers are no obstacle.
_OWN_ID = re.compile(r"[A-Za-z0-9+/]{43}=")  # So many bytes, in base64.
_SHORTEST_ID_BYTES = 6  # Any shorter, and two random ones could be equal.

_MADE_BY_DATA_LAKE = "BlobOperationNotSupported"
_PARTS_AT_ONCE = 8

_MIN_REUSED_BYTES = 8 * MIB  # A smaller blob most likely came by Put Blob, and has no blocks.
_SPARE_BLOCKS, _MAX_REUSED_BLOCKS = 1000, 25_000  # Past these, an append has the blocks joined by copying.

_MAX_APPENDED_BYTES = 4 * MIB  # Of one Append Block. Two would not appear as one.

_KEPT = {setting.replace("_", "-") for setting in SETTINGS}
_ONLINE_TIERS = ("Hot", "Cool", "Cold")


async def put_blob(
    client: AzureClient, spec: WriteSpec, kept: Mapping[str, str], *pieces: memoryview
) -> None:
    headers = _description(client, spec, kept) | {
        "x-ms-blob-type": "BlockBlob",
        "Content-MD5": await content_md5(*pieces),
    }
    await _commit(client, spec, Request("PUT", spec.name, {}, headers, pieces))


async def reusable_blocks(client: AzureClient, blob: Entry) -> list[str]:
    """The ids of all its blocks, if an append can list them again and so need not have them copied."""
    if blob.size < _MIN_REUSED_BYTES:
        return []
    request = Request("GET", blob.name, {"comp": "blocklist"}, expects=("BlockList",))
    with ignoring(400, 403, 409, 501):
        blocks = (await client.call(request)).document.findall("CommittedBlocks/Block")
        ids, sizes = ([block.findtext(field, "") for block in blocks] for field in ("Name", "Size"))
        is_whole = all(map(str.isdecimal, sizes)) and sum(map(int, sizes)) == blob.size
        is_few = len(ids) <= min(_SPARE_BLOCKS + blob.size // _MIN_REUSED_BYTES, _MAX_REUSED_BLOCKS)
        if is_whole and is_few and all(_OWN_ID.fullmatch(each) for each in ids):
            return ids
    return []


class Reused(NamedTuple):
    """Committed blocks that stand in for all the copied parts."""

    ids: Sequence[str]
    content: Piece


class _Block(NamedTuple):
    id: str
    content: Piece


class BlocksRefused(Exception):
    """The blob that is there takes no blocks."""

    def __init__(self, reply: ErrorReply) -> None:
        super().__init__(reply)
        self.reply = reply


class MemoryBudget:
    """The memory in which one store's uploads may hold their parts."""

    def __init__(self) -> None:
        self._lock = forks.Lock()  # Guards the map.
        self._taken = weakref.WeakKeyDictionary[object, int]()  # By upload.

    def take(self, upload: object, size: int) -> bool:
        with self._lock:
            if sum(self._taken.values()) + size > MAX_HELD_BYTES:
                return False
            self._taken[upload] = self._taken.get(upload, 0) + size
            return True

    def release(self, upload: object) -> None:
        with self._lock:
            self._taken.pop(upload, None)


class BlobUpload(Upload):
    """Blocks go to the blob itself until it refuses one.

    Parts are then held for one Put Blob, which needs no more permissions. Those that the budget has no room
    for go to a hidden blob, which the rest join at the end, and which is renamed onto the target.
    """

    def __init__(
        self,
        store: BucketStore,
        client: AzureClient,
        budget: MemoryBudget,
        spec: WriteSpec,
        kept: Mapping[str, str],
        reused: Reused | None = None,
    ) -> None:
        self._store = store
        self._client = client
        self._budget = budget
        self._spec = spec
        self._kept = kept
        self._in_place = BlockUpload(store, client, spec, kept, reused)
        self._rejection: ErrorReply | None = None
        self._held: dict[int, tuple[int, memoryview]] = {}  # With their offsets, by number.
        self._hidden_name = temp_name(spec.name, spec.tag)
        self._hidden: BlockUpload | None = None
        self._handover, self._beginning = Handover(client, spec.name, self._hidden_name), SingleFlight()
        self._write_id = _make_write_id(spec)

    async def put_part(
        self, number: int, offset: int, *pieces: memoryview, crc32c: int | None = None
    ) -> None:
        if not self._rejection:
            try:
                return await self._in_place.put_part(number, offset, *pieces)
            except BlocksRefused as error:
                self._rejection = error.reply
        if number in self._held or self._budget.take(self, sum(map(len, pieces))):  # A part may be resent.
            self._held[number] = offset, memoryview(b"".join(pieces))
            return None
        with self._as_target():
            return await (await self._overflow()).put_part(number, offset, *pieces)

    async def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        if not self._rejection:
            try:
                return await self._in_place.copy_part(number, offset, source, size)
            except BlocksRefused as error:
                self._rejection = error.reply
        if self._budget.take(self, size):
            part = await download_part(self._store, self._spec, source, offset, allocate(size))
            self._held[number] = offset, part
            return None
        with self._as_target():
            return await (await self._overflow()).copy_part(number, offset, source, size)

    async def complete(self) -> None:
        if self._in_place.has_blocks:
            if self._rejection:
                cause = "Another writer made the file anew, so nothing was written; try again"
                raise object_changed(self._store.url(self._spec.name), cause)
            await self._in_place.complete()
        elif hidden := self._hidden:
            with self._as_target():
                await gather(lambda n: hidden.put_part(n, *self._held[n]), list(self._held), _PARTS_AT_ONCE)
                await hidden.complete()
                await self._handover.finish()
            await self._rename()
        else:
            parts = [part for _, (_, part) in sorted(self._held.items())]
            await put_blob(self._client, self._spec, self._kept, *parts or [EMPTY])
        self._release()

    async def abort(self) -> None:
        """Azure has no abort. Staged blocks are invisible, and go with the next commit or after a week."""
        self._release()
        if self._hidden:
            with as_os_errors(self._hidden_name), ignoring(404):
                await self._client.call(Request("DELETE", self._hidden_name))

    async def _overflow(self) -> "BlockUpload":
        assert self._rejection is not None
        if self._rejection.code != _MADE_BY_DATA_LAKE:  # Only such an account can rename.
            raise self._rejection.to_error(self._spec.name)
        if not self._hidden:
            attributes = {**self._in_place.description, WRITE_ID_HEADER: self._write_id}
            spec = WriteSpec(self._hidden_name, on_relayed=self._spec.on_relayed)
            self._hidden = BlockUpload(self._store, self._client, spec, attributes)
        while not self._handover.has_begun:
            await self._beginning.lead(self._handover.begin)
        return self._hidden

    async def _rename(self) -> None:
        client, spec = self._client, self._spec
        headers = {"x-ms-rename-source": client.dialect.credentials.source_of_rename(self._hidden_name)}
        request = Request("PUT", spec.name, {"mode": "legacy"}, headers, EMPTY)
        await _commit(client, spec, request, "Renaming", self._write_id)

    def _release(self) -> None:
        self._held = {}
        self._budget.release(self)

    def _as_target(self) -> Translating:
        """Users know the target's name, not the hidden one."""

        def translate(error: OSError | BlocksRefused) -> OSError:
            if isinstance(error, BlocksRefused):
                return error.reply.to_error(self._spec.name)
            if error.filename != self._store.url(self._hidden_name):
                return error
            cause = f"{error.strerror}. A large file that Data Lake made is replaced by way of one beside it"
            return type(error)(error.errno, cause, self._store.url(self._spec.name))

        return Translating((OSError, BlocksRefused), translate)


class BlockUpload:
    """Parts staged as blocks. All writers of a name stage theirs in one place, so the ids are random."""

    def __init__(
        self,
        store: BucketStore,
        client: AzureClient,
        spec: WriteSpec,
        kept: Mapping[str, str],
        reused: Reused | None = None,
    ) -> None:
        self._store = store
        self._client = client
        self._spec = spec
        self._name = spec.name
        self._reused = reused
        self._id_bytes = _ID_BYTES
        self._blocks: dict[int, list[_Block]] = {}  # By part.
        self._scope = {SCOPE: kept[SCOPE]} if SCOPE in kept else {}
        self.description = _description(client, spec, kept)

    @property
    def has_blocks(self) -> bool:
        return bool(self._reused) or any(self._blocks.values())

    async def put_part(
        self, number: int, offset: int, *pieces: memoryview, crc32c: int | None = None
    ) -> None:
        with as_os_errors(self._name):
            self._blocks[number] = [await self._stage_bytes(*pieces)] if any(pieces) else []

    async def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        if self._reused:
            return

        async def name_source() -> dict[str, str]:
            return await self._client.dialect.credentials.source_of_copy(
                *self._store.split_version(source.name), is_fetched=True
            )

        async def request() -> Request:
            headers = self._scope | await name_source()
            headers["x-ms-source-range"] = f"bytes={offset}-{offset + size - 1}"
            headers["x-ms-source-if-match"] = to_etag(source.version)
            return Request("PUT", self._name, {}, headers, EMPTY, silence=SLOW_OPERATION_SECONDS)

        with as_os_errors(self._name, pinned=source.name):
            with ignoring(when=is_source_unreadable):
                if await self._client.retries("Signing in", self._name).run(name_source):
                    block_id, answer = await self._stage(request)
                    self._blocks[number] = [_Block(block_id, copied_block(answer.headers, size))]
                    return
            self._blocks[number] = blocks = []

            async def stage(piece: memoryview) -> None:
                blocks.append(await self._stage_bytes(piece))

            await relay_part(self._store, self._spec, source, offset, offset + size, stage)

    async def complete(self) -> None:
        old = self._reused or Reused((), Piece(0, 0))
        new = [block for number in sorted(self._blocks) for block in self._blocks[number]]
        ids = [("Committed", each) for each in old.ids] + [("Latest", block.id) for block in new]
        body = build_xml("BlockList", ids)
        headers = self.description | {
            "Content-MD5": await content_md5(body),
            "Content-Type": "application/xml",
            **crc_as_metadata(join_pieces(CRC, [old.content, *(block.content for block in new)])),
        }
        query = {"comp": "blocklist"}
        request = Request("PUT", self._name, query, headers, body, silence=SLOW_OPERATION_SECONDS)
        try:
            await _commit(self._client, self._spec, request)
        except OSError as error:
            if error.errno == errno.ESTALE and self._spec.condition:  # A rival's commit took our blocks.
                check_condition(self._spec.condition, await self._current(), error.filename)
            raise

    async def _stage_bytes(self, *pieces: memoryview) -> _Block:
        content = Piece(sum(map(len, pieces)), await crc_of(CRC, *pieces))
        headers = self._scope | {"Content-MD5": await content_md5(*pieces)}

        async def request() -> Request:
            return Request("PUT", self._name, headers=headers, body=pieces)

        return _Block((await self._stage(request))[0], content)

    async def _stage(self, request: Callable[[], Awaitable[Request]]) -> tuple[str, Answer]:
        """Gives the block's id. The request is made anew for each attempt, since it may hold a token."""

        async def send(id_bytes: int) -> tuple[str, Answer]:
            query = {"comp": "block", "blockid": base64.b64encode(os.urandom(id_bytes)).decode()}

            async def attempt() -> Answer:
                return await self._client.call_once(dataclasses.replace(await request(), query=query))

            return query["blockid"], await self._client.retries("PUT", self._name).run(attempt)

        tried = self._id_bytes
        try:
            return await send(tried)
        except HttpError as error:
            if error.reply.status == 409 and error.reply.code != "CannotVerifyCopySource":
                raise BlocksRefused(error.reply) from None
            if error.reply.code != "InvalidBlobOrBlock" or await self._adopt_id_length() == tried:
                raise
        return await send(self._id_bytes)

    async def _adopt_id_length(self) -> int:
        """A blob's ids must be of one length, those that another tool left behind included."""
        query = {"comp": "blocklist", "blocklisttype": "all"}
        blocks = (await self._client.call(Request("GET", self._name, query, expects=("BlockList",)))).document
        if other := blocks.findtext("UncommittedBlocks/Block/Name") or blocks.findtext("*/Block/Name"):
            try:
                length = len(base64.b64decode(other))
            except ValueError:
                raise malformed(self._name, "block ids in base64") from None
            if length < _SHORTEST_ID_BYTES:
                cause = "Another tool's blocks are in the way; write the blob empty first, which clears them"
                raise os_error(errno.EBUSY, f"az://{self._name}", cause)
            self._id_bytes = length
        return self._id_bytes

    async def _current(self) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            return await self._store.stat(self._name)
        return None


class AppendUpload(SequentialUpload):
    """Gathers the new bytes, and adds them to an append blob in one request."""

    def __init__(self, store: Store, client: AzureClient, spec: WriteSpec, base: Entry) -> None:
        super().__init__(store, spec)
        self._store = store
        self._client = client
        self._base = base
        self._added = bytearray()

    async def copy_part(self, number: int, offset: int, source: Entry, size: int) -> None:
        await self.put_part(number, offset, memoryview(b""))  # Those bytes are in place.

    async def complete(self) -> None:
        name, added = self._spec.name, memoryview(self._added)
        if not added:  # The service refuses an empty block.
            return
        headers = {"If-Match": to_etag(self._base.version), "Content-MD5": await content_md5(added)}
        request = Request("PUT", name, {"comp": "appendblock"}, headers, added)
        await commit(
            self._spec,
            self._client.retries("PUT", name),
            lambda: self._client.call_once(request),
            self._has_landed,
        )

    async def abort(self) -> None:
        self._added = bytearray()

    async def _append(self, data: memoryview) -> None:
        if len(self._added) + len(data) > _MAX_APPENDED_BYTES:
            cause = "An append blob takes 4 MiB at a time; add less, or copy its bytes to a new blob first"
            raise os_error(errno.EFBIG, self._store.url(self._spec.name), cause)
        self._added += data

    async def _has_landed(self) -> bool:
        start, found = self._base.size, bytearray(len(self._added))
        with contextlib.closing(
            await self._store.read(self._spec.name, start, start + len(found))
        ) as download:
            if download.entry.size < start + len(found):
                return False
            await download.read_into(start, memoryview(found))
        return found == self._added


def _description(client: AzureClient, spec: WriteSpec, kept: Mapping[str, str]) -> dict[str, str]:
    headers = HTTPHeaderDict(guessed_type(spec.name, "x-ms-blob-content-type"))
    for layer in (client.dialect.options.headers, kept, spec.attributes):
        headers.update(layer)
    return dict(headers)


def _make_write_id(spec: WriteSpec) -> str:
    return write_id_for(spec, spec.base and spec.base.get(WRITE_ID_HEADER))


async def _commit(
    client: AzureClient, spec: WriteSpec, request: Request, action: str = "PUT", write_id: str = ""
) -> None:
    """Send `request` under the write's condition. `write_id` is given if the blob carries one already.

    Without a condition, sending it again does no harm: a block list finds the blocks that it committed.
    """
    if spec.condition:
        request.headers = headers = dict(request.headers)
        if isinstance(spec.condition, IfVersion):
            headers["If-Match"] = to_etag(spec.condition.version)
        else:
            headers["If-None-Match"] = "*"
        if not write_id:
            headers[WRITE_ID_HEADER] = write_id = _make_write_id(spec)

    async def has_landed() -> bool | None:
        if not write_id:
            return False
        head = await blob_headers(client, spec.name)
        return holds_write(id_of(head.get(WRITE_ID_HEADER), to_version(head.get("etag"))), write_id)

    async def send(hold: Mapping[str, str]) -> None:
        sent = dataclasses.replace(request, headers={**others, **hold})
        await commit(spec, client.retries(action, spec.name), lambda: client.call_once(sent), has_landed)

    others = dict(request.headers)
    holds = [{HOLD: others.pop(HOLD)}, {}] if HOLD in others else [{}]
    await client.refusals.first_allowed(spec.name, holds, send)


def settings_of(source: Mapping[str, str]) -> dict[str, str]:
    """`source` is the headers that describe a blob, here and below."""
    return {f"x-ms-blob-{name.lower()}": text for name, text in source.items() if name.lower() in _KEPT}


def metadata_of(source: Mapping[str, str]) -> dict[str, str]:
    """Without what warmfs has added."""
    found = {name: text for name, text in source.items() if name.lower().startswith(METADATA)}
    return {name: text for name, text in found.items() if name.lower() not in (WRITE_ID_HEADER, CRC_HEADER)}


async def tier_and_tags_of(
    client: AzureClient, name: str, version_id: str, source: Mapping[str, str], *, is_append: bool = False
) -> dict[str, str]:
    """Not even Copy Blob keeps these. The filesystem's options outrank them, or add to an append's tags."""
    kept = {header: text for header, text in client.dialect.options.headers.items() if header in (TIER, TAGS)}
    if source.get(TIER) in _ONLINE_TIERS and source.get("x-ms-access-tier-inferred") != "true":
        kept.setdefault(TIER, source[TIER])
    if (TAGS in kept and not is_append) or source.get("x-ms-tag-count", "0") == "0":
        return kept
    request = Request("GET", name, {"comp": "tags"} | version_query(version_id), expects=("Tags",))
    with ignoring(403):
        tags = tags_as_header((await client.call(request)).document)
        return kept | {TAGS: join_tags(tags, kept.get(TAGS, ""))}
    logger.warning("The tags of %r are not kept, since they may not be read", f"az://{name}")
    return kept
