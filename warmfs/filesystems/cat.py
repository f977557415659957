"""Whole objects and ranges as `bytes`. Everything that one call takes from an object is of one version."""

import bisect
import operator
from collections import defaultdict
from collections.abc import Sequence

from warmfs.filesystems.backend import Backend
from warmfs.filesystems.lookups import Lookups
from warmfs.filesystems.restarts import restarting
from warmfs.filesystems.streams import Stream


def to_span(start: int | None, end: int | None) -> slice:
    """Plain integers, whatever was given: NumPy's would overflow in the arithmetic that follows."""
    return slice(*(None if edge is None else operator.index(edge) for edge in (start, end)))


def cat_file(lookups: Lookups, name: str, span: slice) -> bytes:
    return restarting(lambda: lookups.read(name, span)[1])


def cat_many(
    backend: Backend,
    lookups: Lookups,
    names: Sequence[str],
    spans: Sequence[slice],
    *,
    max_gap: int = 0,
    return_errors: bool,
) -> list[bytes | Exception]:
    indexes_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indexes_by_name[name].append(index)
    results: dict[int, bytes | Exception] = {}

    def cat_one(name: str) -> None:
        indexes = indexes_by_name[name]
        try:
            found = restarting(
                lambda: _cat_spans(lookups, name, [spans[index] for index in indexes], max_gap)
            )
            results.update(zip(indexes, found, strict=True))
        except Exception as error:
            if not return_errors:
                raise
            results.update(dict.fromkeys(indexes, error))

    backend.workers.map(cat_one, list(indexes_by_name))
    return [results[index] for index in range(len(names))]


def _cat_spans(lookups: Lookups, name: str, spans: list[slice], max_gap: int) -> list[bytes]:
    if len(spans) == 1:
        return [lookups.read(name, spans[0])[1]]
    # The request that learns the version fetches the first group of ranges, if they need no size.
    absolute = [
        (s.start or 0, s.stop) for s in spans if (s.start or 0) >= 0 and s.stop is not None and s.stop >= 0
    ]
    first = next(iter(_merge(absolute, max_gap)), (0, 0))
    source, first_data = lookups.read(name, slice(*first))
    if isinstance(source, Stream):
        in_order = sorted(
            range(len(spans)), key=lambda index: ((spans[index].start or 0) < 0, spans[index].start or 0)
        )
        found = {index: source.read_span(spans[index]) for index in in_order}
        return [found[index] for index in range(len(spans))]
    first = first[0], first[0] + len(first_data)
    ranges = [span.indices(source.entry.size)[:2] for span in spans]
    groups = _merge(
        [(start, end) for start, end in ranges if not first[0] <= start <= end <= first[1]], max_gap
    )
    fetched = source.backend.workers.map(lambda group: source.read(*group), groups)
    starts = [start for start, _ in groups]

    def cut(start: int, end: int) -> bytes:
        if end <= start:
            return b""
        if first[0] <= start and end <= first[1]:
            return first_data[start - first[0] : end - first[0]]
        index = bisect.bisect_right(starts, start) - 1
        return fetched[index][start - starts[index] : end - starts[index]]

    return [cut(start, end) for start, end in ranges]


def _merge(ranges: list[tuple[int, int]], max_gap: int) -> list[tuple[int, int]]:
    groups: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if end <= start:
            continue
        if groups and start <= groups[-1][1] + max_gap:
            groups[-1] = groups[-1][0], max(groups[-1][1], end)
        else:
            groups.append((start, end))
    return groups
