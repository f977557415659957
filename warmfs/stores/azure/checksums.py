"""The checksum of a whole blob: its stored MD5, or the CRC that warmfs keeps in its metadata.

The service works out neither for a blob of blocks. The CRC is of the service's own kind, since that is what
it tells of a block that it copies.
"""

import contextlib
import functools
import re
from collections.abc import Mapping

from warmfs.options import MIB
from warmfs.runtime.hashing import md5_of
from warmfs.runtime.parallel import gather
from warmfs.stores.azure.credentials import version_query
from warmfs.stores.azure.dialect import AzureClient
from warmfs.stores.azure.options import METADATA
from warmfs.stores.base import Entry
from warmfs.stores.checksums import DIGEST_BYTES, Checksum, ChecksumCache, Piece, from_base64, tally_for
from warmfs.stores.rest.client import Request
from warmfs.stores.rest.download import range_header
from warmfs.stores.rest.errors import as_os_errors
from warmfs.stores.rest.formats import to_etag
from warmfs.transport.transport import Reply

CRC = "crc64nvme"
CRC_HEADER = f"{METADATA}warmfs_crc64"

_STORED_CRC = re.compile("([1-9][0-9]*):([0-9a-f]{16})")  # The size comes first.
_MAX_RANGE_BYTES = 4 * MIB  # Of which the service takes an MD5 as it sends it.
_RANGES_AT_ONCE = 8
_RANGE_ATTEMPTS = 3


def stored_crc(headers: Mapping[str, str], size: int) -> Piece:
    """One for another size is left over from earlier content."""
    match = _STORED_CRC.fullmatch(headers.get(CRC_HEADER, ""))
    return Piece(size, int(match[2], 16) if match and match[1] == str(size) else None)


def crc_as_metadata(whole: Piece) -> dict[str, str]:
    return {CRC_HEADER: f"{whole.size}:{whole.crc:016x}"} if whole.size and whole.crc is not None else {}


def copied_block(reply: Mapping[str, str], size: int) -> Piece:
    stated = from_base64(CRC, reply.get("x-ms-content-crc64"))
    return Piece(size, int.from_bytes(stated.digest, "little") if stated else None)


class _DamagedRange(Exception):
    """A range arrives damaged time and again."""


class StoredChecksums:
    """A blob's stored MD5 or CRC is whatever a client last said, and may be stale.

    When a download does not match it, the true one is worked out from ranges that are each checked.
    """

    def __init__(self, client: AzureClient) -> None:
        self._client = client
        self._recomputed = ChecksumCache()

    def of(self, reply: Reply, name: str, version_id: str, entry: Entry) -> Checksum | None:
        # The checksum of a blob that can be changed in place is never kept up to date.
        if reply.headers.get("x-ms-blob-type") != "BlockBlob":
            return None
        stored = reply.headers.get("x-ms-blob-content-md5")
        if "content-range" not in reply.headers:
            stored = stored or reply.headers.get("content-md5")
        if not (checksum := from_base64("md5", stored)):
            if (value := stored_crc(reply.headers, entry.size).crc) is None:
                return None
            checksum = Checksum(CRC, value.to_bytes(DIGEST_BYTES[CRC]))
        recompute = functools.partial(self._recompute, name, version_id, entry, checksum)
        return checksum._replace(recompute=recompute)

    async def _recompute(self, name: str, version_id: str, entry: Entry, stored: Checksum) -> bytes | None:
        with contextlib.suppress(KeyError):
            if known := self._recomputed.recall(name, entry.version):
                return known.digest
        with contextlib.suppress(_DamagedRange), as_os_errors(entry.name, pinned=entry.name):
            digest = await self._download_digest(name, version_id, entry, stored)
            self._recomputed.note(name, entry.version, stored._replace(digest=digest))
            return digest
        return None

    async def _download_digest(self, name: str, version_id: str, entry: Entry, stored: Checksum) -> bytes:
        # To a range that is the whole blob, Azurite answers with the stored MD5.
        step = min(_MAX_RANGE_BYTES, max(entry.size // 2, 1))

        async def fetch(start: int) -> memoryview:
            headers = {
                "x-ms-range": range_header(start, end := min(start + step, entry.size)),
                "x-ms-range-get-content-md5": "true",
                "If-Match": to_etag(entry.version),
            }
            return await self._fetch(Request("GET", name, version_query(version_id), headers), end - start)

        tally, starts = tally_for(stored), range(0, entry.size, step)
        for first in range(0, len(starts), _RANGES_AT_ONCE):
            some = starts[first : first + _RANGES_AT_ONCE]
            for start, data in zip(some, await gather(fetch, some, _RANGES_AT_ONCE), strict=True):
                await tally.add(start, data)
        return tally.digest()

    async def _fetch(self, request: Request, size: int) -> memoryview:
        """If the server gives no MD5 of the range, the bytes are at least a second download."""

        async def attempt() -> tuple[Checksum | None, memoryview]:
            reply = await self._client.open_once(request)
            return from_base64("md5", reply.headers.get("content-md5")), memoryview(await reply.read_all())

        for _ in range(_RANGE_ATTEMPTS):
            stated, data = await self._client.retries("GET", request.name).run(attempt)
            if len(data) == size and (not stated or stated.digest == await md5_of(data)):
                return data
        raise _DamagedRange
