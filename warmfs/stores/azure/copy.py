"""Copying a blob within Azure, by Copy Blob.

Copy Blob may go on after its reply, so it is polled. It empties its target at once, so it is used only to
make new blobs; other copies go through blocks.
"""

import errno
from collections.abc import Mapping
from urllib.parse import unquote

from warmfs.errors import logger, object_changed, os_error
from warmfs.runtime.background import clean_up
from warmfs.runtime.parallel import sleep_on
from warmfs.stores.azure.checksums import crc_as_metadata, stored_crc
from warmfs.stores.azure.dialect import AzureClient, blob_headers, head_entry, is_source_unreadable
from warmfs.stores.azure.options import WRITE_ID_HEADER
from warmfs.stores.azure.upload import metadata_of, tier_and_tags_of
from warmfs.stores.base import (
    Entry,
    IfVersion,
    WriteSpec,
    condition_failed,
)
from warmfs.stores.buckets import BucketStore
from warmfs.stores.rest.client import EMPTY, Request
from warmfs.stores.rest.errors import HttpError, as_os_errors, ignoring, sanitized
from warmfs.stores.rest.formats import to_etag
from warmfs.stores.write_ids import new_write_id
from warmfs.transport.transport import SLOW_OPERATION_SECONDS

_TICK_SECONDS = 0.25
_MAX_TICKS_PER_POLL = 20
_MAX_STANDSTILL_SECONDS = 3600  # The service itself would wait for two weeks.
_TAKEN = ("BlobAlreadyExists", "ConditionNotMet", "PendingCopyOperation", "TargetConditionNotMet")


async def copy_to_new(store: BucketStore, client: AzureClient, source: Entry, spec: WriteSpec) -> bool:
    """False if the copy must go through blocks, as over a blob that exists."""
    name, version_id = store.split_version(source.name)
    headers = await client.dialect.credentials.source_of_copy(name, version_id, is_fetched=False)
    if not headers or isinstance(spec.condition, IfVersion):
        return False
    headers |= {"x-ms-source-if-match": to_etag(source.version), "If-None-Match": "*"}
    request = Request("PUT", spec.name, {}, headers, EMPTY, silence=SLOW_OPERATION_SECONDS)
    with as_os_errors(spec.name, pinned=source.name):
        original = await blob_headers(client, name, version_id)
        headers |= await tier_and_tags_of(client, name, version_id, original)
        if spec.condition:  # A copy that is given any metadata takes none from its source.
            headers |= metadata_of(original) | {WRITE_ID_HEADER: new_write_id()}
            headers |= crc_as_metadata(stored_crc(original, source.size))
        try:
            progress = await _start_copy(client, request)
        except HttpError as error:
            if is_source_unreadable(error.reply):
                return False
            raise
    try:
        is_made = progress is not None and await _poll_copy(client, source, spec.name, progress)
    except BaseException:
        if copy_id := progress and progress.get("x-ms-copy-id"):
            await clean_up(_clear_copy(client, spec.name, copy_id))
        raise
    if spec.condition and not is_made:
        raise condition_failed(spec.condition, store.url(spec.name))
    return is_made


async def _start_copy(client: AzureClient, request: Request) -> Mapping[str, str] | None:
    """The headers that say how far the copy is, or None if another blob is in its way."""
    retries = client.retries("Copying", request.name)
    with ignoring(when=lambda error: error.code in _TAKEN):
        return (await retries.run(lambda: client.call_once(request))).headers
    with ignoring(404):
        if retries.failures and _is_made_by(request, found := await blob_headers(client, request.name)):
            return found  # The reply to an earlier attempt was lost.
    return None


def _is_made_by(request: Request, found: Mapping[str, str]) -> bool:
    if mark := request.headers.get(WRITE_ID_HEADER):
        return found.get(WRITE_ID_HEADER) == mark
    # A finished copy of that name may be of an older version. A pending one of an older version will fail.
    asked, copied = (each.get("x-ms-copy-source", "").partition("?")[0] for each in (request.headers, found))
    return unquote(asked) == unquote(copied) and found.get("x-ms-copy-status") == "pending"


async def _poll_copy(client: AzureClient, source: Entry, target: str, progress: Mapping[str, str]) -> bool:
    """False if another blob has taken the copy's place."""
    ticks, moved_at = 1, client.dialect.clock.now_seconds()
    while (status := progress.get("x-ms-copy-status", "success")) == "pending":
        if client.dialect.clock.now_seconds() - moved_at > _MAX_STANDSTILL_SECONDS:
            raise os_error(errno.ETIMEDOUT, f"az://{target}", "The copy has got no further for an hour")
        await sleep_on(client.dialect.clock, ticks * _TICK_SECONDS)
        ticks = min(2 * ticks, _MAX_TICKS_PER_POLL)
        with as_os_errors(target):
            before, progress = progress, await blob_headers(client, target)
        if progress.get("x-ms-copy-id") != before.get("x-ms-copy-id"):
            return False
        if progress.get("x-ms-copy-progress") != before.get("x-ms-copy-progress"):
            moved_at = client.dialect.clock.now_seconds()
    if status == "success":
        return True
    reason = progress.get("x-ms-copy-status-description", "")
    if reason.startswith("412"):
        raise object_changed(f"az://{source.name}")
    cause = sanitized(f"The copy ended as {status!r}. {reason}", client.dialect.credentials.secrets())
    raise os_error(errno.EIO, f"az://{target}", cause)


async def _clear_copy(client: AzureClient, target: str, copy_id: str) -> None:
    """An unfinished copy leaves an empty blob that looks whole."""
    abort = Request("PUT", target, {"comp": "copy", "copyid": copy_id}, {"x-ms-copy-action": "abort"}, EMPTY)
    try:
        with as_os_errors(target), ignoring(404, 412):
            with ignoring(409):  # It has ended already.
                await client.call(abort)
            left = await blob_headers(client, target)
            if left.get("x-ms-copy-id") == copy_id and left.get("x-ms-copy-status") != "success":
                etag = to_etag(head_entry(target, left).version)
                await client.call(Request("DELETE", target, headers={"If-Match": etag}))
    except OSError as error:
        logger.warning("What an unfinished copy left could not be removed: %s", error)
