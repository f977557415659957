"""One object on its way to the store. It appears whole, or never.

`put` writes bytes that are all at hand, and `ObjectUpload` takes them as a stream. Either sends an object of
one part with `put_object`, in one request, and a larger one through a `MultipartUploader`.
"""

import contextlib
import errno
import mimetypes
from dataclasses import dataclass
from typing import Self

from warmfs.client.session import Session
from warmfs.client.write import append
from warmfs.client.write.direct import put_object, stat_or_none
from warmfs.client.write.multipart import MultipartUploader
from warmfs.client.write.transactions import Pending, Transaction
from warmfs.client.write.verifier import CopyVerifier
from warmfs.errors import MAY_HAVE_LANDED, describe, is_refusal, logger, object_changed, os_error
from warmfs.options import KIB, MIB
from warmfs.runtime.buffers import allocate
from warmfs.runtime.interpreter import shared_view
from warmfs.runtime.loop import run
from warmfs.runtime.parallel import both
from warmfs.stores.base import Attributes, Entry, IfAbsent, IfVersion, WriteSpec, check_condition
from warmfs.stores.buckets import BucketStore

# `bytes` of these sizes are sent uncopied. Holding on to more, for the sake of its last part, wastes memory.
_BORROWED_SIZES = range(256 * KIB, 16 * MIB + 1)
_MAX_REMEMBERED_BATCH = 16  # The files of a larger one are seldom appended to, and would slow it.
_MAX_SHORT_BUFFER = MIB  # A first buffer grows up to this size, and then to that of a part.
_MAX_DESCRIPTION_SECONDS = 1
_NOTHING = memoryview(b"")


class ObjectUpload:
    """Gathers writes in a part's buffer, and sends each part once it is full. For one task at a time.

    Any failure aborts the upload, is logged, and fails every later call. As a context, it treats the
    caller's failures the same way. `base` is the object that it appends to.
    """

    def __init__(
        self,
        session: Session,
        spec: WriteSpec,
        total: int | None = None,
        base: Entry | None = None,
        *,
        is_seekable: bool = False,
    ) -> None:
        self._session = session
        self._spec = spec
        self._base = base
        self._described_at = session.options.clock.now_seconds() if base else 0
        self._verifier = CopyVerifier(session, base) if base else None
        if self._verifier:
            spec = spec._replace(on_relayed=self._verifier.add)
        self._versions: list[str] = []
        self._end: memoryview | None = None  # What an append would lack, where parts must be equal.
        if session.store.limits.equal_parts:
            spec = _telling(spec, self._versions)
        self._parts = MultipartUploader(session, spec, total, base)
        self.name = spec.name
        self.url = self._parts.url
        self.remote_filesystem = session.store.remote_filesystem
        self.size = self._base_size = base.size if base else 0
        self._copies: list[int] = []  # The sizes of the base's parts. They wait until a part follows them.
        self._before: memoryview | None = (
            None if base else _NOTHING
        )  # All that precedes the buffer, for a put.
        self._part_size = self._parts.next_size
        self._buffer: memoryview | None = None
        self._filled = 0
        self._borrowed: dict[int, memoryview] = {}  # By offset: bytes that stand in for some of the buffer.
        self._first: _FirstPart | None = None
        self._is_seekable = is_seekable
        self._failure: str | None = None
        self._has_ended = False
        self._is_unseen = False  # It is an append, and the store has not said whether there is an object.

    @classmethod
    async def open(cls, session: Session, name: str, mode: str, attributes: Attributes) -> Self:
        """Raises now what `open` would on a local file. `mode` is w, x or a."""
        store, existing, described, is_unseen = session.store, None, None, False
        if mode != "w":
            try:
                if mode == "a" and isinstance(store, BucketStore):
                    existing, described = await store.describe_for_append(
                        name, append.last_version(session, name)
                    )
                else:
                    existing = await store.stat(name)
            except FileNotFoundError:
                pass
            except PermissionError as error:  # For one who may only write, the write's condition decides.
                is_unseen = mode == "a"
                if not is_refusal(error) or (is_unseen and not _can_append_unseen(session)):
                    raise
        is_directory = existing.is_directory if existing else await _is_directory(session, name)
        if is_directory or (existing and mode == "x"):
            raise os_error(errno.EEXIST if mode == "x" else errno.EISDIR, session.store.url(name))
        await session.store.check_writable(name)
        if existing:
            spec = WriteSpec(name, IfVersion(existing.version), attributes, base=described)
            return cls(session, spec, base=existing)
        condition = None if mode == "w" else IfAbsent()
        upload = cls(session, WriteSpec(name, condition, attributes), is_seekable=True)
        upload._is_unseen = is_unseen
        return upload

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def try_write(self, data: memoryview) -> bool:
        """The fast path, for bytes that fit into the part that is being filled."""
        end = self._filled + len(data)
        if self._buffer is None or end > len(self._buffer) or _can_borrow(data):
            return False
        self._buffer[self._filled : end] = data
        self._filled = end
        self.size += len(data)
        return True

    async def write(self, data: memoryview) -> None:
        """Copies `data`, unless it is large and cannot change."""
        is_borrowed = _can_borrow(data)
        async with self:
            self._parts.raise_if_failed()
            while data:
                room = await self._room(len(data))
                count = min(len(room), len(data))
                if is_borrowed:
                    self._borrowed[self._filled] = data[:count]
                else:
                    room[:count] = data[:count]
                self._filled += count
                self.size += count
                data = data[count:]

    async def write_at(self, position: int, data: memoryview) -> None:
        """Overwrite from `position` on. Only the first part and the one being filled can change."""
        async with self:
            first, over = self._first, data[: self.size - position]
            if first and position < len(first.buffer):
                if not first.is_changed:
                    await self._parts.drain()  # It may still be on its way.
                    _copy_in(first.borrowed, first.buffer)
                    first.is_changed = True
                count = min(len(over), len(first.buffer) - position)
                first.buffer[position : position + count] = over[:count]
                position, over, data = position + count, over[count:], data[count:]
            if over:
                self._unsent_from(position)[: len(over)] = over
            await self.write(data[len(over) :])

    async def shrink(self, size: int) -> None:
        async with self:
            if size < self.size:
                self._filled -= len(self._unsent_from(size))
                self.size = size

    def send_all(self, data: memoryview) -> None:
        """Send the whole content from the caller's memory, which must not change before `finish`."""
        self.size = len(data)
        if len(data) <= self._parts.next_size:
            self._buffer, self._filled = data, len(data)
            return
        while self._parts.offset < len(data):
            self._parts.send(part := data[self._parts.offset :][: self._parts.next_size])
            self._end = part if self._session.store.limits.equal_parts else None

    async def join(self, transaction: Transaction) -> None:
        """A condition that the transaction itself will break would fail once half of it was committed."""
        async with self:
            if transaction.note_write(self.name, self._is_void) and self._spec.condition:
                cause = "This transaction has written it already; write all of it through one open file"
                raise os_error(errno.EBUSY if self._base else errno.EEXIST, self.url, cause)

    async def finish(self, transaction: Transaction | None) -> None:
        """Commit now, or send everything and leave the decision to the transaction."""
        if transaction is None:
            await self.commit()
        else:
            await self.join(transaction)
            await self.stage()
            self._end = None
            transaction.add(Pending(lambda: run(self.commit()), lambda: run(self.discard())))

    async def stage(self) -> None:
        """Send everything without making it visible, so that no memory is held until `commit`."""
        async with self:
            if self._buffer is not None and self._filled:
                await self._send_copies(is_last=True)
                self._parts.send(*self._take_pieces())
            if self._first and self._first.is_changed:
                self._parts.resend_first(self._first.buffer)
            self._buffer, self._filled, self._first = None, 0, None
            await self._parts.drain()

    async def commit(self) -> None:
        async with self:
            try:
                await self._commit()
            except FileExistsError:
                if self._is_unseen:  # This raises if the object may not be read, which is then the cause.
                    await stat_or_none(self._session, self.name)
                raise
            self._has_ended, self._buffer, self._before, self._end = True, None, None, None

    def replace_nothing_if_empty(self) -> None:
        if not self.size and self._spec.condition is None:
            self._spec = self._spec._replace(condition=IfAbsent())

    async def discard(self, reason: str = "its transaction was rolled back") -> None:
        if not self._has_ended:
            self._has_ended, self._failure = True, reason
            self._buffer, self._borrowed, self._first, self._before = None, {}, None, None
            log_discard(self.url, reason)
            await self._parts.abort()

    async def __aenter__(self) -> Self:
        if self._failure:
            outcome = "The write has failed" if MAY_HAVE_LANDED in self._failure else "Nothing was written"
            raise os_error(errno.EIO, self.url, f"{outcome}: {self._failure}")
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            await self.discard(describe(error))

    async def _room(self, wanted: int) -> memoryview:
        """The free end of the buffer. A full part is sent first."""
        if self._buffer is None:
            await self._begin(wanted)
        assert self._buffer is not None
        if self._filled == self._part_size:
            await self._send_copies()
            if self._is_seekable and not self._parts.count:
                self._first = _FirstPart(self._buffer, self._borrowed)
                self._parts.send(*self._take_pieces(), is_kept=True)
            else:
                await self._parts.send_buffer(self._buffer, *self._take_pieces())
            self._buffer, self._filled, self._part_size = self._parts.next_buffer(), 0, self._parts.next_size
        elif len(self._buffer) < min(self._filled + wanted, self._part_size):
            self._buffer = self._larger_buffer(self._filled + wanted)
        return self._buffer[self._filled :]

    async def _begin(self, wanted: int) -> None:
        """An append's buffer starts with the old bytes that make no part for the store to copy."""
        session, base = self._session, self._base
        if not base:
            self._buffer = self._larger_buffer(wanted)
            return
        self._copies = append.copied_parts(session.store.limits, base.size, self._part_size)
        left, end = max(base.size - sum(self._copies), 0), append.recall(session, base)
        self._buffer, self._filled = self._larger_buffer(left + wanted), left
        if left and end and len(end) == left:
            self._borrowed[0] = end
        elif left:
            await append.download_end(session, base, self._buffer[:left])
        if end is not None and len(end) == base.size:
            self._before = _NOTHING if left else end
        elif left == base.size > 0 and self._spec.base is not None:  # Which lets a put keep the metadata.
            self._before = _NOTHING

    def _larger_buffer(self, needed: int) -> memoryview:
        """Many files may be open and stay small, so none reserves a whole part before it has grown."""
        size = min(4 * needed, _MAX_SHORT_BUFFER) if 2 * needed <= _MAX_SHORT_BUFFER else self._part_size
        old, new, position = self._buffer or _NOTHING, allocate(min(size, self._part_size)), 0
        for offset, borrowed in [*self._borrowed.items(), (self._filled, _NOTHING)]:
            new[position:offset] = old[position:offset]
            position = offset + len(borrowed)
        return new

    async def _describe_again(self) -> bool:
        """Tags and the like change without the version, so no condition guards them while a file is open.

        Returns whether a put would keep them.
        """
        store, now = self._session.store, self._session.options.clock.now_seconds
        if not (self._base and isinstance(store, BucketStore)):
            return True
        if now() - self._described_at > _MAX_DESCRIPTION_SECONDS:
            current = described = None
            with contextlib.suppress(FileNotFoundError):
                current, described = await store.describe_for_append(self.name, self._base.version)
            check_condition(self._spec.condition, current, self.url)
            self._spec, self._described_at = self._spec._replace(base=described), now()
        return self._spec.base is not None

    async def _check_access(self) -> None:
        """The upload has had its access list since it started, and would undo a later share or revocation."""
        store = self._session.store
        if isinstance(store, BucketStore) and (sent := store.kept_access(self._parts.spec)):
            await self._describe_again()
            if store.kept_access(self._spec) not in (None, sent):
                raise object_changed(self.url, "Its access list was changed during the append; append again")

    async def _send_copies(self, *, is_last: bool = False) -> None:
        if self._base and not self._parts.count:
            await self._describe_again()
            self._before = None
            self._parts.spec = self._parts.spec._replace(base=self._spec.base, has_one_new_part=is_last)
            while self._copies:
                self._parts.send_copy(self._base, self._copies.pop(0))

    def _unsent_from(self, position: int) -> memoryview:
        if position < max(self._parts.offset, self._base_size) or self._buffer is None:
            cause = (
                f"Byte {position:,} has been sent and cannot be changed; raise part_size, "
                "or write a local file and put it"
            )
            raise os_error(errno.ESPIPE, self.url, cause)
        _copy_in(self._borrowed, self._buffer)
        return self._buffer[position - self._parts.offset - sum(self._copies) : self._filled]

    def _take_pieces(self) -> list[memoryview]:
        buffer, pieces, position = self._buffer or _NOTHING, [], 0
        for offset, borrowed in self._borrowed.items():
            pieces += [buffer[position:offset], borrowed]
            position = offset + len(borrowed)
        self._borrowed = {}
        return list(filter(None, [*pieces, buffer[position : self._filled]]))

    def _is_void(self) -> bool:
        """Whether a commit would change nothing."""
        return self._has_ended or self._appends_nothing()

    def _appends_nothing(self) -> bool:
        return self._base is not None and self.size == self._base_size

    async def _commit(self) -> None:
        if self._appends_nothing():
            await self._parts.abort()
        elif (
            not self._parts.count
            and self._before is not None
            and self.size <= self._part_size
            and (not self._base or await self._describe_again())
        ):
            await self._put(self._before)
        else:
            await self._complete()

    async def _put(self, before: memoryview) -> None:
        is_own = not (before or self._borrowed)
        pieces = [*filter(None, [before]), *self._take_pieces()]
        data = pieces[0] if len(pieces) == 1 else shared_view(b"".join(pieces))
        await _put_and_remember(self._session, self._spec, data, len(self._buffer or b"") if is_own else 0)

    async def _complete(self) -> None:
        session, store = self._session, self._session.store
        if store.limits.equal_parts and self._buffer and self._filled < self._part_size:
            _copy_in(self._borrowed, self._buffer)
            self._end = self._buffer[: self._filled]
        try:
            await self.stage()
            if self._verifier:
                await self._verifier.check()
            await self._check_access()
            if self._base and not (isinstance(store, BucketStore) and store.keeps_conditions()):
                # Some stores ignore the condition on completing an upload, so look now.
                check_condition(self._spec.condition, await stat_or_none(session, self.name), self.url)
            await self._parts.complete()
        finally:
            session.forget(self.name)
        session.stats.counts.bytes_uploaded += self.size - self._base_size
        if self._end and self._versions:
            append.remember(session, self.name, self._versions[0], self._end, is_appended=bool(self._base))


@dataclass
class _FirstPart:
    """Kept once it has been sent, since many formats go back to complete their header."""

    buffer: memoryview
    borrowed: dict[int, memoryview]
    is_changed: bool = False


async def put(
    session: Session, spec: WriteSpec, data: memoryview, transaction: Transaction | None, batch: int = 1
) -> None:
    """Write an object of any size, as one of a `batch` of so many."""
    if transaction is None and len(data) <= session.first_part_size:
        try:
            await (_put_and_remember if batch <= _MAX_REMEMBERED_BATCH else put_object)(session, spec, data)
        except BaseException as error:
            log_discard(session.store.url(spec.name), describe(error))
            raise
    else:
        async with ObjectUpload(session, spec, len(data)) as upload:
            upload.send_all(data)
            await upload.finish(transaction)


async def _put_and_remember(session: Session, spec: WriteSpec, data: memoryview, held: int = 0) -> None:
    versions: list[str] = []
    await put_object(session, _telling(spec, versions), data)
    if versions:
        is_appended = isinstance(spec.condition, IfVersion)
        append.remember(session, spec.name, versions[0], data, held=held, is_appended=is_appended)


def _telling(spec: WriteSpec, versions: list[str]) -> WriteSpec:
    """A write that adds its version to the list, unless someone else has asked for it."""
    return spec if spec.on_written else spec._replace(on_written=versions.append)


def log_discard(url: str, reason: str, outcome: str = "Nothing was written to") -> None:
    if MAY_HAVE_LANDED in reason:
        logger.warning("A write to %r has an unknown outcome: %s", url, reason)
    else:
        logger.warning(f"{outcome} %r: %s", url, reason)


def _can_append_unseen(session: Session) -> bool:
    """Whether a refused object may be missing, and the write's condition is sure to spare it if it is not."""
    store = session.store
    return isinstance(store, BucketStore) and store.may_refuse_missing() and store.keeps_conditions()


async def _is_directory(session: Session, name: str) -> bool:
    """A bucket's first write reads the system's table of content types. That is done during this request."""
    if mimetypes.inited or not isinstance(session.store, BucketStore):
        return await session.fresh_tree.is_directory(name)

    async def load_types() -> None:
        mimetypes.guess_type("")

    return (await both(lambda: session.fresh_tree.is_directory(name), load_types))[0]


def _can_borrow(data: memoryview) -> bool:
    return len(data) in _BORROWED_SIZES and type(data.obj) is bytes and len(data.obj) == len(data)


def _copy_in(borrowed: dict[int, memoryview], buffer: memoryview) -> None:
    while borrowed:
        offset, data = borrowed.popitem()
        buffer[offset : offset + len(data)] = data
