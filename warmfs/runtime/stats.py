"""What a filesystem has done: `Stats` holds the running counts, and `fs.stats()` returns a `Statistics`.

A forked worker counts straight into memory that it shares with its parent, so a kill loses nothing. For
a filesystem that it makes itself, that memory is on the `board`, under the token of the options.
"""

import contextlib
import ctypes
import dataclasses
import math
import os
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmfs.options import size_text
from warmfs.runtime import forks
from warmfs.runtime.shared_rows import Table, board

Totals = Counter[str | int]  # The counts by name, and the replies by bucket.

_RECENT_REQUESTS = 1000
# Replies are counted by their latency, from 0.1 ms to two minutes: first the writes, and then the reads.
_SHORTEST_SECONDS, _BUCKETS_PER_DOUBLING, _BUCKETS = 2.0**-13, 4, 80

last_totals_go_to: list[Callable[["Stats"], None]] = []  # Called as a filesystem's counts are collected.
_shared: "weakref.WeakSet[Stats]" = weakref.WeakSet()
_shown: set[str] = set()  # The labels on the board that some filesystem here has included.


@dataclass(slots=True, kw_only=True)
class _Counts:
    requests: int = 0
    retries: int = 0
    hedges: int = 0
    bytes_served: int = 0
    bytes_fetched: int = 0
    bytes_uploaded: int = 0
    read_ahead_wasted: int = 0
    ram_hits: int = 0
    ram_misses: int = 0
    disk_hits: int = 0
    disk_misses: int = 0


@dataclass(slots=True, kw_only=True, repr=False)
class Statistics(_Counts):
    """The counts since the filesystem was made. They print as a table, and `to_dict()` returns a dict.

    | Field | Meaning |
    |---|---|
    | `transport` | `native` or `requests`, or `None` for a store that is not reached over HTTP |
    | `requests` | Attempts sent to the store |
    | `retries`, `hedges` | Attempts that repeated a failed request, or a slow read |
    | `latency_p50`, `latency_p90`, `latency_p99` | Seconds until a reply's headers, or `None` |
    | `bytes_served`, `bytes_fetched` | Bytes given to readers, and bytes downloaded |
    | `bytes_uploaded` | Bytes in finished writes |
    | `read_ahead_wasted` | Bytes fetched ahead of a reader that then closed or went elsewhere |
    | `ram_hits`, `ram_misses` | Blocks that reads found in RAM, or had to fetch |
    | `ram_bytes`, `ram_evictions` | The RAM cache's size and evictions, for all filesystems that share it |
    | `disk_hits`, `disk_misses` | Blocks that were read from the disk cache, or fetched through it |
    | `disk_bytes` | What the disk cache holds for all processes |
    | `disk_evictions` | Files that this process has evicted from the disk cache |

    The counts include forked processes, such as a `DataLoader`'s workers, but not spawned ones. They may
    have inherited the filesystem, or made their own with the same options. The latencies, the evictions and
    `ram_bytes` are this process's own. The latencies cover its last 1,000 HTTP reads, stats and listings. The
    first use of a fetched block counts as a miss, even if it was read ahead.
    """

    transport: str | None = None
    ram_evictions: int = 0
    ram_bytes: int = 0
    disk_evictions: int = 0
    disk_bytes: int = 0
    latency_p50: float | None = None
    latency_p90: float | None = None
    latency_p99: float | None = None

    def to_dict(self) -> dict[str, float | str | None]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        def tiers(label: str, name: str, show: Callable[[int], str] = "{:,}".format) -> tuple[str, ...]:
            return label, show(getattr(self, f"ram_{name}")), show(getattr(self, f"disk_{name}"))

        latencies = self.latency_p50, self.latency_p90, self.latency_p99
        rows = [
            ("cache", "RAM", "disk"),
            *(tiers(f"  {name}", name) for name in ("hits", "misses", "evictions")),
            tiers("  holds", "bytes", size_text),
            ("bytes", "served", "fetched", "uploaded"),
            ("", *map(size_text, (self.bytes_served, self.bytes_fetched, self.bytes_uploaded))),
            ("  read ahead in vain", "", size_text(self.read_ahead_wasted)),
            ("requests", "all", "retries", "hedges"),
            ("", f"{self.requests:,}", f"{self.retries:,}", f"{self.hedges:,}"),
            ("latency", "p50", "p90", "p99"),
            ("", *("-" if each is None else f"{each * 1000:,.1f} ms" for each in latencies)),
            ("transport", self.transport or "-"),
        ]
        return "\n".join(f"{label:<20}" + "".join(f"{cell:>12}" for cell in cells) for label, *cells in rows)


class Latencies:
    """The seconds that recent requests waited for their replies."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=_RECENT_REQUESTS)
        self._ordered: list[float] = []

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)
        self._ordered = []

    def __len__(self) -> int:
        return len(self._seconds)

    def percentiles(self, *ranks: int) -> list[float]:
        """The percentiles by nearest rank. There must be at least one latency."""
        # Without the GIL, only a copy can be gone through while other threads add.
        ordered = self._ordered = self._ordered or sorted(self._seconds.copy())
        return [ordered[(len(ordered) * rank - 1) // 100] for rank in ranks]


_NAMES = [each.name for each in dataclasses.fields(_Counts)]


@dataclass(slots=True, kw_only=True)
class Counts(_Counts):
    """What one process has counted."""

    replies: list[int] = field(default_factory=lambda: [0] * 2 * _BUCKETS)


class _SharedCounts(ctypes.Structure):
    """Stands in for `Counts` in a forked process."""

    _fields_ = (*((name, ctypes.c_int64) for name in _NAMES), ("replies", ctypes.c_int64 * (2 * _BUCKETS)))


class Stats:
    """The running counts. A fork replaces `counts`, so keep no reference to that."""

    def __init__(self, store: str = "") -> None:
        """Without the name of a `store`, they are never reported."""
        self.store = store
        self.transport: str | None = None  # "native" or "requests", if the store is reached over HTTP.
        self.counts = Counts()
        self.latencies = Latencies()
        self.is_inherited = False
        self.board_label = ""  # If it counts on the board.
        self._label = ""  # On the board, if workers may have made the same filesystem.
        self._excluded: Totals = Counter()  # What was under that label for an earlier filesystem.
        self._table: Table | None = None
        self._correction: Totals = Counter()  # What was inherited, less what was in the rows by then.
        self._at_fork: Totals = Counter()
        if store:
            _shared.add(self)
            forks.reset_in_children(self)

    def share(self, token: str) -> None:
        """Let ancestors see the counts. Filesystems with equal tokens, unless empty, count as one."""
        label = f"{token} {self.store}"
        if token:
            self._label = label
            self._excluded = self._of_equals() if label in _shown else Counter()
        if numbers := board.take(label, self):
            self._count_in(_SharedCounts.from_buffer(numbers), self.totals())
            self.board_label = label

    def note_reply(self, seconds: float, *, is_read: bool) -> None:
        if is_read:
            self.latencies.add(seconds)
        bucket = int(math.log2(seconds / _SHORTEST_SECONDS) * _BUCKETS_PER_DOUBLING) if seconds > 0 else 0
        self.counts.replies[is_read * _BUCKETS + max(min(bucket, _BUCKETS - 1), 0)] += 1

    def totals(self) -> Totals:
        """Of this process and of those forked from it, apart from what they have on the board."""
        totals = self._correction.copy()
        for row in [self.counts, *(self._table.rows_of_descendants() if self._table else ())]:
            totals.update(_totals_of(row))
        return totals

    def statistics(self) -> Statistics:
        totals = self.totals() + self._of_equals()
        taken = Statistics(transport=self.transport)
        for name in _NAMES:
            setattr(taken, name, totals[name])
        if self.latencies:
            taken.latency_p50, taken.latency_p90, taken.latency_p99 = self.latencies.percentiles(50, 90, 99)
        return taken

    def before_fork(self) -> None:
        with contextlib.suppress(OSError):
            self._table = self._table or Table(_SharedCounts)
        self._at_fork = self.totals() + self._of_equals()

    def after_fork(self) -> None:
        self.is_inherited, self._excluded = True, Counter()
        numbers = self.board_label and board.take(self.board_label, self)
        row = _SharedCounts.from_buffer(numbers) if numbers else self._table and self._table.own_row()
        self._count_in(row or Counts(), self._at_fork.copy())

    def _count_in(self, counts: Any, so_far: Totals) -> None:
        self.counts, self._correction = counts, Counter()
        so_far.subtract(self.totals())
        self._correction = so_far

    def _of_equals(self) -> Totals:
        """What workers have done with the same filesystem, if they made it themselves."""
        if not (self._label and (found := board.sums().get(self._label))):
            return Counter()
        _shown.add(self._label)
        return _named(found) - self._excluded

    def __del__(self) -> None:
        if last_totals_go_to and self.store and not self.is_inherited:  # At exit the list may be None.
            for report in last_totals_go_to:
                report(self)


def made_here() -> list[Stats]:
    return [each for each in _all() if not each.is_inherited]


def made_in_workers() -> dict[str, tuple[str, Totals]]:
    """The store and the totals, by label."""
    return {label: (label.partition(" ")[2], _named(sums)) for label, sums in board.sums().items()}


def meaning_of(bucket: int) -> tuple[bool, float]:
    """Whether it holds reads, and their typical seconds."""
    is_read, place = divmod(bucket, _BUCKETS)
    return bool(is_read), _SHORTEST_SECONDS * 2 ** ((place + 0.5) / _BUCKETS_PER_DOUBLING)


def _totals_of(counts: Counts) -> dict[str | int, int]:
    named: dict[str | int, int] = {name: getattr(counts, name) for name in _NAMES}
    return named | {bucket: count for bucket, count in enumerate(counts.replies[:]) if count}


def _named(by_position: Counter[int]) -> Totals:
    first = len(_NAMES)
    return Counter({_NAMES[at] if at < first else at - first: count for at, count in by_position.items()})


def _all() -> list[Stats]:
    """Other threads may be making filesystems, so the set is copied in one step."""
    return [each for ref in _shared.data.copy() if (each := ref())]  # type: ignore[attr-defined]


def _before_fork() -> None:
    with forks.postponed:
        for each in _all():
            each.before_fork()


os.register_at_fork(before=_before_fork)
