"""The files of a snapshot, in order of name, packed into one `bytes`.

Python objects for a million files would take several hundred bytes each, and a forked worker would copy them
all by counting references. docs/snapshot-format.md describes the layout, which is also what is saved.
"""

import bisect
import io
import marshal
import operator
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from os.path import commonprefix

from warmfs.client import Entry

Row = tuple[bytes, int, int, bytes]  # The name, the size, flags and the version.

MAX_BYTES = 2**32 - 1  # Offsets have 32 bits.

_GROUP = 16  # A name leaves out the start that it shares with the first of its group.
_MAX_SHARED = 255
_OFFSETS = struct.Struct("<II")
_FIELDS = struct.Struct("<qHBB")  # The size, the version's length, flags, and the length of the shared start.
_IS_HEX, _IS_STREAMED, _LACKS_RANGES = 1, 2, 4


class Table:
    """`data` holds an offset for each file and one for the end, and then the files' records."""

    def __init__(self, prefix: str, count: int, data: bytes) -> None:
        self.prefix = prefix  # Of every name in the store.
        self.data = data
        self._count = count
        self._records = 4 * (count + 1)

    def __len__(self) -> int:
        return self._count

    def name(self, number: int) -> str:
        return _decode(self._row(number)[0])

    def entry(self, number: int) -> Entry:
        name, size, flags, version = self._row(number)
        text = version.hex() if flags & _IS_HEX else _decode(version)
        entry = Entry(self.prefix + _decode(name), size, text)
        if flags > _IS_HEX:
            return entry._replace(
                is_streamed=bool(flags & _IS_STREAMED), has_ranges=not flags & _LACKS_RANGES
            )
        return entry

    def size(self, number: int) -> int:
        start = self._records + _OFFSETS.unpack_from(self.data, 4 * number)[0]
        return int(_FIELDS.unpack_from(self.data, start)[0])

    def first_from(self, name: str) -> int:
        """The number of the first file whose name is not below this one."""
        return bisect.bisect_left(range(self._count), name, key=self.name)

    def is_sound(self) -> bool:
        """Whether every record lies inside the data, and has room for its fields."""
        if not 0 < self._records <= len(self.data):
            return False
        offsets = little_endian(array("I", self.data[: self._records]))
        shortest = min(map(operator.sub, offsets[1:], offsets), default=0)
        return shortest >= _FIELDS.size and offsets[-1] == len(self.data) - self._records

    def _row(self, number: int) -> Row:
        data, records = self.data, self._records
        start, end = _OFFSETS.unpack_from(data, 4 * number)
        size, length, flags, shared = _FIELDS.unpack_from(data, records + start)
        start += records + _FIELDS.size
        name = data[start + length : records + end]
        if shared and number % _GROUP:
            head = records + _OFFSETS.unpack_from(data, 4 * (number - number % _GROUP))[0]
            head += _FIELDS.size + _FIELDS.unpack_from(data, head)[1]
            name = data[head : head + shared] + name
        return name, size, flags, data[start : start + length]


class TableBuilder:
    """Takes a listing's pages in any order, and keeps each packed until all have come."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._pages: list[tuple[bytes, bytes]] = []  # The first name, and the rows.
        self._empty: list[str] = []

    def add(self, files: Iterable[Entry]) -> None:
        if rows := sorted(_row_of(file, file.name[len(self._prefix) :]) for file in files):
            self._pages.append((rows[0][0], marshal.dumps(rows)))
            self._empty += (_decode(name) for name, size, _, _ in rows if not size)

    def finish(self) -> Table:
        """An empty object with the name of a directory only marks it, and is left out."""
        table = self._pack(self._in_order())
        after = ((name, table.first_from(name + "/")) for name in self._empty)
        marks = {
            _encode(name) for name, at in after if at < len(table) and table.name(at).startswith(name + "/")
        }
        return self._pack(row for row in self._in_order() if row[0] not in marks) if marks else table

    def _in_order(self) -> Iterator[Row]:
        """Pages seldom overlap, so few are unpacked at a time."""
        rows: list[Row] = []
        for first, page in sorted(self._pages):
            done = bisect.bisect_left(rows, (first,))
            yield from rows[:done]
            rows = sorted(rows[done:] + marshal.loads(page))
        yield from rows

    def _pack(self, rows: Iterable[Row]) -> Table:
        offsets, records = array("I", [0]), io.BytesIO()
        head, previous = b"", None
        for name, size, flags, version in rows:
            if name == previous:
                continue
            if len(offsets) % _GROUP == 1:
                head, shared = name, 0
            else:
                shared = min(len(commonprefix((head, name))), _MAX_SHARED)  # noqa: RUF071
            records.write(_FIELDS.pack(size, len(version), flags, shared) + version + name[shared:])
            if (end := records.tell()) + 4 * len(offsets) >= MAX_BYTES:
                raise ValueError("A snapshot's list of files can take 4 GiB at most; take several snapshots")
            offsets.append(end)
            previous = name
        return Table(self._prefix, len(offsets) - 1, b"".join([little_endian(offsets), records.getbuffer()]))


def little_endian(numbers: "array[int]") -> "array[int]":
    """Converts in place, to or from the stored order."""
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def _row_of(file: Entry, name: str) -> Row:
    flags = _IS_STREAMED * file.is_streamed | _LACKS_RANGES * (not file.has_ranges)
    try:
        if (packed := bytes.fromhex(file.version)).hex() == file.version:
            return _encode(name), file.size, flags | _IS_HEX, packed
    except ValueError:
        pass
    return _encode(name), file.size, flags, _encode(file.version)


def _encode(text: str) -> bytes:
    """A local name that is not UTF-8 holds surrogates. This keeps them, and the order of the text."""
    return text.encode("utf-8", "surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
