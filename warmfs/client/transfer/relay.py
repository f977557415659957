"""Copying one object through this process, in bounded memory, with its headers and metadata."""

import errno
import re
from typing import NamedTuple

from warmfs.client.read.checker import Checker
from warmfs.client.read.lookup import look_up
from warmfs.client.read.ranges import Policy, read_bytes, read_ranges
from warmfs.client.read.streams import Stream
from warmfs.client.read.versions import ObjectVersion
from warmfs.client.session import Session
from warmfs.client.transfer.commits import check_pinned
from warmfs.client.transfer.download import LOCAL_FILES, SMALL_BYTES, download_version
from warmfs.client.transfer.plan import Progress
from warmfs.client.write.direct import put_object
from warmfs.client.write.multipart import MultipartUploader
from warmfs.errors import is_refusal, logger, object_changed
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.parallel import briefly
from warmfs.stores.base import (
    Entry,
    WriteSpec,
)
from warmfs.stores.buckets import BucketStore
from warmfs.stores.labels import Labels
from warmfs.stores.local.files import read_file

# Proxies drop a header with an underscore, which spoils the signature.
_REFUSED_METADATA = re.compile("InvalidMetadata|MetadataTooLarge|SignatureDoesNotMatch|were not signed")


class Relay(NamedTuple):
    source: Session
    target: Session

    async def copy(self, source: Entry, pinned: str | None, spec: WriteSpec, progress: Progress) -> Entry:
        """Returns the version that was read."""
        if self.target.store.endpoint == LOCAL_FILES.endpoint:
            try:
                return await download_version(self.source, source.name, spec, progress, pinned, durable=True)
            finally:
                self.target.forget(spec.name)
        if self.source.store.endpoint == LOCAL_FILES.endpoint and 0 <= source.size <= SMALL_BYTES:
            entry, data = await briefly(read_file, source.name, SMALL_BYTES)
            check_pinned(LOCAL_FILES, pinned, entry)
            if data is not None:
                progress.start(len(data))
                progress.advance(len(data))
                await put_object(self.target, spec, data)
                return entry
        labels = await self._labels_of(source.name)
        try:
            return await self._stream(source.name, pinned, spec, labels, progress)
        except OSError as error:
            if not (labels and labels.metadata and _REFUSED_METADATA.search(str(error.strerror))):
                raise
        copied = await self._stream(source.name, pinned, spec, labels._replace(metadata={}), progress)
        logger.warning("The store has refused the source's metadata for %r", self.target.store.url(spec.name))
        return copied

    async def _labels_of(self, name: str) -> Labels | None:
        """Without its `Content-Encoding`, the copy would read as other content."""
        origin = self.source.store
        if not (isinstance(origin, BucketStore) and isinstance(self.target.store, BucketStore)):
            return None
        try:
            return await origin.labels(name)
        except OSError as error:  # A gateway may serve nothing but downloads.
            if is_refusal(error) or error.errno in (errno.EINVAL, errno.ENOTSUP):
                return None
            raise

    async def _stream(
        self, name: str, pinned: str | None, spec: WriteSpec, labels: Labels | None, progress: Progress
    ) -> Entry:
        first = slice(0, self.target.first_part_size)
        with await look_up(self.source, name, first) as found:
            source, checker = found.source, None
            check_pinned(self.source.store, pinned, source.entry)
            if isinstance(source, ObjectVersion) and source.entry.size > first.stop:
                checker = Checker(source, reads_all=True)
            (head,) = await read_bytes(source, [first], Policy(checker=checker), found)
        if labels and isinstance(self.target.store, BucketStore):
            if labels.version not in ("", source.entry.version):
                self.source.tree.forget(name)
                raise object_changed(self.source.store.url(name))
            spec = spec._replace(attributes=self.target.store.attributes_from(labels, spec.name))
        size = source.size
        progress.start(size)
        if len(head) == size:
            progress.advance(size)
            await put_object(self.target, spec, shared_view(head))
            return source.entry
        async with MultipartUploader(self.target, spec, size) as parts:
            if len(head) == parts.next_size:  # A huge object needs larger parts than was assumed.
                progress.advance(len(head))
                parts.send(shared_view(head))
            if isinstance(source, Stream):
                await _send_in_order(source, parts, progress)
            else:
                await _send_in_parallel(source, parts, checker, progress)
            await parts.complete()
        self.target.stats.counts.bytes_uploaded += parts.offset
        return source.entry._replace(size=parts.offset)


async def _send_in_parallel(
    source: ObjectVersion, parts: MultipartUploader, checker: Checker | None, progress: Progress
) -> None:
    async def fill(offset: int, view: memoryview) -> None:
        policy = Policy(streak=offset, checker=checker, waits_its_turn=True)
        await read_ranges(source, [(offset, offset + len(view))], [view], policy)
        progress.advance(len(view))

    while (left := source.entry.size - parts.offset) > 0:
        buffer = parts.next_buffer()
        await parts.send_buffer(buffer, buffer[:left], fill=fill)


async def _send_in_order(source: Stream, parts: MultipartUploader, progress: Progress) -> None:
    while source.size is None or parts.offset < source.size:
        buffer, filled = parts.next_buffer(), 0
        while (room := len(buffer) - filled) and (
            data := await source.read_some(parts.offset + filled, room)
        ):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            progress.advance(len(data))
        if filled:
            await parts.send_buffer(buffer, buffer[:filled])
