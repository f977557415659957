"""The native engine, which an install may lack. Its contract is `warmfs.transport.interface`.

In a forked child, what was inherited does nothing: an exchange is "broken", and a port has no tokens.
"""

from collections.abc import Mapping, Sequence
from typing import final

from typing_extensions import Buffer

from warmfs.runtime.buffers import Target
from warmfs.transport.interface import FailureKind, RouteSettings, Waker

@final
class Port:
    """The completion queue of one event loop, and the only waker that the engine accepts."""

    def wake(self, token: int) -> None: ...
    def wait(self, seconds: float) -> list[int]:
        """Take the tokens that are waiting. Only if there are none does it release the GIL, and wait."""

    def fileno(self) -> int:
        """A descriptor that is readable while tokens are waiting."""

@final
class Exchange:
    @property
    def status(self) -> int: ...
    @property
    def failure(self) -> tuple[FailureKind, str, int] | None: ...
    @property
    def moved(self) -> int: ...
    @property
    def unsent(self) -> int: ...
    @property
    def is_reused(self) -> bool: ...
    @property
    def landed(self) -> int: ...
    @property
    def crc(self) -> int: ...
    @property
    def has_ended(self) -> bool: ...
    def headers(self) -> dict[str, str]: ...
    def spellings(self) -> list[str]: ...
    def poll(self, waker: Waker, token: int, landed: int) -> bool: ...
    def take(self) -> bytes | None: ...
    def receive(
        self, start: int, end: int, targets: Sequence[Target], algorithm: str | None, crc: int
    ) -> None: ...
    def close(self) -> None: ...

@final
class Route:
    def __new__(cls, settings: RouteSettings) -> Route: ...
    def set_addresses(self, addresses: Sequence[str]) -> None: ...
    def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Sequence[memoryview]
    ) -> Exchange: ...
    def drop_idle(self) -> None: ...

@final
class Digest:
    """The crc32c, crc32, crc64nvme or md5 of `pieces`, taken on the engine's threads."""

    def __new__(cls, algorithm: str, pieces: Sequence[Buffer]) -> Digest: ...
    def poll(self, port: Waker, token: int) -> bool:
        """Whether it is done, and holds no buffer. If not, `port.wake(token)` follows when it is."""

    @property
    def value(self) -> bytes:
        """Big-endian for a CRC. Raises `RuntimeError` unless it has run to its end in this process."""

    def close(self) -> None:
        """Returns once no buffer can be touched."""

@final
class Memory:
    """A private, anonymous mapping, which is made and unmade without giving up the GIL."""

    def __new__(cls, size: int, huge_pages: bool) -> Memory: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class PagesAhead:
    """`read_pages`, begun on the engine's threads. In a forked child it is a miss."""

    def __new__(
        cls,
        files: Sequence[tuple[str, str | None]],
        identity: bytes,
        start: int,
        size: int,
        terms: tuple[int, float, int],
    ) -> PagesAhead: ...
    def is_hit(self) -> bool:
        """Whether it has ended well."""

    def run(self) -> None:
        """Make the read on this thread, unless it has begun."""

    def result(self) -> tuple[bytes, bytes] | None: ...

def read_pages(
    files: Sequence[tuple[str, str | None]],
    identity: bytes,
    start: int,
    size: int,
    terms: tuple[int, float, int],
) -> tuple[bytes, bytes] | None:
    """Whole pages of the disk cache and their checksums, from the first of the files that has them sound.

    Each file ends in a trailer, and comes with the file of its bytes if that is another. `terms` are the
    owner that it must have, the second since which it must have been fetched, and the nanosecond of this use.
    """

def read_short(path: bytes, identity: bytes, terms: tuple[int, float, int]) -> bytes | None:
    """Like `read_pages`, for all of a file that holds one page from the start of its object."""

def sync_files(paths: Sequence[str]) -> list[int]:
    """Calls `fsync` on each, side by side. Returns the numbers of their errors, or 0."""

def crc(algorithm: str, data: Buffer, before: int = 0) -> int:
    """Holds the GIL, so it is for up to a few MiB."""

def join_crcs(algorithm: str, first: int, second: int, second_size: int) -> int: ...
