"""Copy Blob, which may go on after its reply. It empties its target at once, so it only makes new blobs."""

import errno
import time
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from warmfs.cancellation import Scope, raise_if_cancelled
from warmfs.errors import logger, object_changed, os_error
from warmfs.stores.azure.client import EMPTY, Client, Request, head
from warmfs.stores.base import Entry
from warmfs.stores.buckets import BucketStore
from warmfs.stores.http.headers import to_etag, to_seconds
from warmfs.stores.http.refusals import Refused, as_os_errors, ignoring, one_line
from warmfs.stores.http.transport import SLOW_OPERATION_SECONDS

_TICK_SECONDS = 0.25
_MOST_TICKS_PER_POLL = 20
_TAKEN = ("BlobAlreadyExists", "ConditionNotMet", "PendingCopyOperation", "TargetConditionNotMet")


def copy_to_new(store: BucketStore, client: Client, source: Entry, target: str) -> bool:
    """False if the target exists."""
    name, version_id = store.split_version(source.name)
    pinned = {"x-ms-source-if-match": to_etag(source.version), "If-None-Match": "*"}
    own = {n: v for n, v in client.options.headers.items() if n in ("x-ms-access-tier", "x-ms-tags")}
    headers = client.identity.source_of_copy(name, version_id, is_fetched=False) | pinned | own
    request = Request("PUT", target, {}, headers, EMPTY, SLOW_OPERATION_SECONDS)
    retries, asked_at = client.retries("Copying", target), time.time()
    with as_os_errors(target, pinned=source.name):
        try:
            progress = retries.run(lambda: client.call_once(request))
        except Refused as refused:
            if refused.refusal.code not in _TAKEN:
                raise
            # After a lost reply, the blob that is in the way may be ours.
            progress = client.call(head(target)) if retries.failures else {}
            if not _is_made_by(request, progress, asked_at):
                return False
    try:
        _await(client, source, target, progress)
    except BaseException:
        Scope().run(lambda: _clear(client, target, progress.get("x-ms-copy-id", "")))
        raise
    return True


def _is_made_by(request: Request, headers: Mapping[str, str], asked_at: float) -> bool:
    asked, found = (unquote(urlsplit(h.get("x-ms-copy-source", "")).path) for h in (request.headers, headers))
    # An older copy of the same name may be of another version.
    return asked == found and (to_seconds(headers.get("Last-Modified")) or 0) >= int(asked_at)


def _await(client: Client, source: Entry, target: str, progress: Mapping[str, str]) -> None:
    ticks = 1
    while (status := progress.get("x-ms-copy-status", "success")) == "pending":
        for _ in range(ticks):
            raise_if_cancelled()
            client.clock.sleep(_TICK_SECONDS)
        ticks = min(2 * ticks, _MOST_TICKS_PER_POLL)
        with as_os_errors(target):
            progress = client.call(head(target))
    if status != "success":
        reason = one_line(progress.get("x-ms-copy-status-description", ""))
        if reason.startswith("412"):
            raise object_changed(f"az://{source.name}")
        raise os_error(
            errno.EIO, f"az://{target}", f"The copy ended as {one_line(status)!r}. {reason}".strip()
        )


def _clear(client: Client, target: str, copy_id: str) -> None:
    """An unfinished copy leaves an empty blob that looks whole."""
    abort = Request("PUT", target, {"comp": "copy", "copyid": copy_id}, {"x-ms-copy-action": "abort"}, EMPTY)
    try:
        with as_os_errors(target), ignoring(404, 412):
            with ignoring(409):  # It has ended already.
                client.call(abort)
            left = client.call(head(target))
            if left.get("x-ms-copy-id") == copy_id and left.get("x-ms-copy-status") != "success":
                client.call(Request("DELETE", target, headers={"If-Match": left["ETag"]}))
    except OSError as error:
        logger.warning("What an unfinished copy left could not be removed: %s", error)
