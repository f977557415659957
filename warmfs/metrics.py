"""Exports the statistics of all filesystems through OpenTelemetry's API. It needs the `metrics` extra.

Nothing here runs during a request. The instruments read the counts when a reader of metrics collects them.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator

from warmfs.errors import needing_extra
from warmfs.runtime import forks, stats
from warmfs.runtime.stats import Stats, Totals

with needing_extra("warmfs.metrics", "metrics"):
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

__all__ = ["enable"]

_MAX_SAMPLES = 20_000  # For each collection, since a histogram takes its values one by one.
_BOUNDS = [2.0**power for power in range(-10, 7)]  # Each is also an edge of the buckets in `stats`.
_TIERS = ("ram", "disk")

# Each instrument's unit and description, and the counts that it shows, with their attributes.
_COUNTERS: dict[str, tuple[str, str, dict[str, dict[str, str]]]] = {
    "requests": ("{request}", "Attempts sent to the store", {"requests": {}}),
    "retries": ("{request}", "Attempts that repeated a failed request", {"retries": {}}),
    "hedges": ("{request}", "Attempts that repeated a slow read", {"hedges": {}}),
    "bytes": (
        "By",
        "Bytes given to readers, downloaded and uploaded",
        {f"bytes_{way}": {"direction": way} for way in ("served", "fetched", "uploaded")},
    ),
    "cache.lookups": (
        "{block}",
        "Blocks that reads have looked for in a cache",
        {f"{tier}_hits": {"tier": tier, "result": "hit"} for tier in _TIERS}
        | {f"{tier}_misses": {"tier": tier, "result": "miss"} for tier in _TIERS},
    ),
}

_exporters: dict[int, "_Exporter"] = {}  # By the id of their provider.


def enable(meter_provider: MeterProvider | None = None) -> None:
    """Report the statistics of every filesystem, dataset and checkpoint manager to OpenTelemetry.

    | Instrument | Kind | Attributes besides `store` |
    |---|---|---|
    | `warmfs.requests`, `warmfs.retries`, `warmfs.hedges` | Counter | |
    | `warmfs.bytes` | Counter | `direction`: `served`, `fetched` or `uploaded` |
    | `warmfs.cache.lookups` | Counter | `tier`: `ram` or `disk`; `result`: `hit` or `miss` |
    | `warmfs.cache.hit_ratio` | Gauge, since the start | `tier` |
    | `warmfs.request.duration` | Histogram of seconds until the reply | `operation`: `read` or `write` |

    The counts are those of `fs.stats()`, and include those of forked workers, for up to 32 sets of options
    that are first used there. A process that was started in any other way has to call this itself. Durations
    are rounded by up to a tenth, and beyond 20,000 requests between two collections the histogram gets a
    proportional sample.

    Args:
        meter_provider: The default is OpenTelemetry's global one. A second call for it does nothing.
    """
    with forks.postponed:
        if id(meter_provider) not in _exporters:
            _exporters[id(meter_provider)] = _Exporter(meter_provider)


class _Exporter:
    def __init__(self, provider: MeterProvider | None) -> None:
        self._provider = provider  # Keeps its id from being reused.
        self.after_fork()
        self._is_inherited = False
        forks.reset_in_children(self)
        stats.last_totals_go_to.append(self._retire)
        meter = get_meter("warmfs", meter_provider=provider)
        for name, (unit, description, counts) in _COUNTERS.items():
            observe = functools.partial(self._observe, counts)
            meter.create_observable_counter(f"warmfs.{name}", [observe], unit, description)
        meter.create_observable_gauge("warmfs.cache.hit_ratio", [self._observe_hits], "1", "Hits per lookup")
        self._durations = meter.create_histogram(
            "warmfs.request.duration",
            "s",
            "Time until the reply",
            explicit_bucket_boundaries_advisory=_BOUNDS,
        )

    def after_fork(self) -> None:
        """The parent reports what it has counted, and all that it can see of this process."""
        self._is_inherited = True
        self._totals: defaultdict[str, Totals] = defaultdict(Counter)  # By store. They never fall.
        self._recorded: defaultdict[str, Totals] = defaultdict(Counter)
        self._seen: dict[int | str, Totals] = {}  # By the id of each `Stats`, or by its label.

    def _observe(self, counts: dict[str, dict[str, str]], _: CallbackOptions) -> Iterator[Observation]:
        for store, totals in self._collect():
            for name, attributes in counts.items():
                yield Observation(totals[name], {"store": store, **attributes})

    def _observe_hits(self, _: CallbackOptions) -> Iterator[Observation]:
        for store, totals in self._collect():
            self._record_durations(store, totals)  # A histogram has no callback of its own.
            for tier in _TIERS:
                if lookups := totals[f"{tier}_hits"] + totals[f"{tier}_misses"]:
                    yield Observation(totals[f"{tier}_hits"] / lookups, {"store": store, "tier": tier})

    def _collect(self) -> list[tuple[str, Totals]]:
        for each in stats.made_here():
            self._add_own(each)
        for label, (store, totals) in () if self._is_inherited else stats.made_in_workers().items():
            self._add(label, store, totals)
        return [(store, totals.copy()) for store, totals in self._totals.copy().items()]

    def _add_own(self, counted: Stats) -> None:
        if not (self._is_inherited and counted.board_label):
            self._add(id(counted), counted.store, counted.totals())

    def _add(self, source: int | str, store: str, now: Totals) -> None:
        before, self._seen[source] = self._seen.get(source, Counter()), now
        self._totals[store].update(now - before)

    def _retire(self, counted: Stats) -> None:
        self._add_own(counted)
        self._seen.pop(id(counted), None)

    def _record_durations(self, store: str, totals: Totals) -> None:
        fresh, self._recorded[store] = totals - self._recorded[store], totals
        replies = {key: count for key, count in fresh.items() if isinstance(key, int)}
        share = min(_MAX_SAMPLES / max(sum(replies.values()), 1), 1)
        for bucket, count in replies.items():
            is_read, seconds = stats.meaning_of(bucket)
            for _ in range(max(round(count * share), 1)):
                self._durations.record(seconds, {"store": store, "operation": "read" if is_read else "write"})
