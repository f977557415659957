"""Which chunks of a Parquet file a call into `pyarrow.parquet` is after.

A file is told nothing of this, and a read of some row groups looks like a read of all until it stops. But the
call's arguments say it, and the call waits in its thread meanwhile. A plan only decides what is fetched
ahead, so a wrong one costs time and never changes a result.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Mapping, Sized
from types import FrameType
from typing import Any, NamedTuple

from warmfs.client.read.parquet import MAGIC, TRAILER_BYTES, Layout
from warmfs.client.read.versions import ObjectVersion
from warmfs.runtime.interpreter import IS_FREE_THREADED, frames_of_other_threads

_MODULE = "pyarrow.parquet.core"
_READS_A_DATASET = "ParquetDataset.read"  # `read_table` and pandas call it.
_CALLS = _READS_A_DATASET, "ParquetFile.read", "ParquetFile.read_row_group", "ParquetFile.read_row_groups"


class Plan(NamedTuple):
    groups: frozenset[int]
    columns: frozenset[int]  # Without those that only a filter needs.


def find_plan(version: ObjectVersion, layout: Layout, group: int) -> Plan | None:
    """What the calls that could be reading this row group agree on."""
    calls, plans = _calls() if _MODULE in sys.modules else [], []
    if not calls or not (footer := version.peek(layout.footer_start, version.size)):
        return None
    for frame in calls:
        with contextlib.suppress(Exception):  # It reads another file, or this pyarrow is built otherwise.
            plans.append(_plan_of(frame, version.entry.name, layout, footer))
    if not (fitting := [plan for plan in plans if plan and group in plan.groups]):
        return None
    return Plan(*(frozenset.intersection(*each) for each in zip(*fitting, strict=True)))


def _calls() -> list[FrameType]:
    """This thread's, or else those that are waiting for pyarrow's threads."""
    frame: FrameType | None = sys._getframe()
    while frame and not _is_call(frame):
        frame = frame.f_back
    if frame or IS_FREE_THREADED:  # Without the GIL, another thread's variables cannot be read safely.
        return [frame] if frame else []
    return [each for each in frames_of_other_threads().values() if _is_call(each)]


def _is_call(frame: FrameType) -> bool:
    return frame.f_code.co_qualname in _CALLS and frame.f_globals.get("__name__") == _MODULE


def _plan_of(call: FrameType, name: str, layout: Layout, footer: bytes) -> Plan | None:
    given = call.f_locals
    reader, names = given["self"], given["columns"]
    groups: Iterable[int] = range(layout.chunks[-1].group + 1)
    if call.f_code.co_qualname == _READS_A_DATASET:
        if isinstance(names, Mapping) or not _columns_of(layout, reader.schema.names):
            return None  # A mapping's expressions do not show their columns.
        names = reader.schema.names if names is None else names
        if reader._filter_expression is not None:
            groups = _passing(reader, name, footer)
    elif reader.metadata.serialized_size != len(footer) - TRAILER_BYTES:
        return None
    else:
        groups = [given["i"]] if "i" in given else given.get("row_groups", groups)
    if not isinstance(groups, Sized) or not isinstance(names, Sized | None):  # An iterator is the call's own.
        return None
    columns = frozenset(range(len(layout.paths))) if names is None else _columns_of(layout, names)
    return Plan(frozenset(map(int, groups)), columns)


def _columns_of(layout: Layout, names: Any) -> frozenset[int]:
    """A name stands for all the columns that are nested in it."""
    chosen = set(names)
    lineages = (itertools.accumulate(path, "{}.{}".format) for path in layout.paths)
    return frozenset(index for index, lineage in enumerate(lineages) if not chosen.isdisjoint(lineage))


def _passing(reader: Any, name: str, footer: bytes) -> list[int]:
    """The row groups that pyarrow cannot rule out by their statistics, or by the keys in the file's name."""
    pyarrow, dataset = sys.modules["pyarrow"], sys.modules["pyarrow.dataset"]
    file, folders = pyarrow.py_buffer(MAGIC + footer), reader.partitioning
    keys = folders.parse(name) if isinstance(folders, dataset.HivePartitioning) else None
    fragment = dataset.ParquetFileFormat().make_fragment(file, partition_expression=keys)
    return [group.id for group in fragment.subset(reader._filter_expression, reader.schema).row_groups]
