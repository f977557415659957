"""A Parquet file's footer: where its column chunks lie, and which of them a filter could skip.

No request is made here.
"""

import io
import itertools
import struct
from collections import defaultdict
from typing import Any, NamedTuple

from warmfs.options import KIB

MAGIC = b"PAR1"
TRAILER_BYTES = 8  # The footer's length, and the magic.
_MIN_CUT_BYTES = 4 * KIB
# The numbers of fields in parquet.thrift.
_SCHEMA, _ROW_GROUPS, _COLUMNS, _META_DATA = 2, 4, 1, 3
_TYPE, _PATH, _COMPRESSED_SIZE, _DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET, _STATISTICS = 1, 3, 7, 9, 11, 12
_NAME, _OLD_MAX, _OLD_MIN, _MAX, _MIN = 4, 1, 2, 5, 6
_NUMBERS = {1: "<i", 2: "<q", 4: "<f", 5: "<d"}  # By physical type. The others compare as bytes.
# The types of Thrift's compact protocol, in which the footer is written.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_MAX_DEPTH = 16
_MAX_INTEGER_BITS = 70


class Chunk(NamedTuple):
    start: int
    end: int
    group: int
    column: int


class Layout(NamedTuple):
    chunks: list[Chunk]  # In the file's order.
    cuts: list[int]  # The offsets between chunks. Tiny neighbours have none between them.
    clustered: set[int]  # The columns by whose statistics a filter could tell row groups apart.
    schema: int  # Equal for files with the same columns.
    paths: list[list[str]]  # By column: the names of its parents, and its own.
    footer_start: int


def read_layout(footer: bytes, data_end: int) -> Layout:
    """It has no chunks if the footer makes no sense."""
    chunks, bounds = [], defaultdict[int, list[Any]](list)
    try:
        fields = read_thrift(footer, _ROW_GROUPS)
        for group, row_group in enumerate(fields[_ROW_GROUPS]):
            for column, described in enumerate(row_group[_COLUMNS]):
                meta = described[_META_DATA]
                start = min(meta[_DATA_PAGE_OFFSET], meta.get(_DICTIONARY_PAGE_OFFSET) or data_end)
                if 0 <= start < (end := start + meta[_COMPRESSED_SIZE]) <= data_end:
                    chunks.append(Chunk(start, end, group, column))
                    bounds[column] += _bounds(meta)
        clustered = {column for column, each in bounds.items() if each and max(each[::2]) > min(each[1::2])}
        schema = hash(tuple(element[_NAME] for element in fields[_SCHEMA]))
        columns = fields[_ROW_GROUPS][0][_COLUMNS]
        paths = [[name.decode() for name in each[_META_DATA][_PATH]] for each in columns]
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        return Layout([], [], set(), 0, [], data_end)
    chunks.sort()
    return Layout(chunks, _cuts(chunks, data_end), clustered, schema, paths, data_end)


def _bounds(meta: dict[int, Any]) -> list[Any]:
    """A chunk's least and greatest value, if they are stated."""
    stated = meta.get(_STATISTICS, {})
    bounds = [stated.get(_MIN, stated.get(_OLD_MIN)), stated.get(_MAX, stated.get(_OLD_MAX))]
    if None in bounds:
        return []
    form = _NUMBERS.get(meta[_TYPE])
    return [struct.unpack(form, each)[0] for each in bounds] if form else bounds


def _cuts(chunks: list[Chunk], data_end: int) -> list[int]:
    """A chunk keeps the few bytes that follow it, and the first the magic before it."""
    edges, cuts = [], [0]
    for chunk, following in zip(chunks, [*(each.start for each in chunks[1:]), data_end], strict=False):
        edges += [chunk.start, chunk.end] if following - chunk.end >= _MIN_CUT_BYTES else [chunk.start]
    for edge, following in itertools.pairwise([*edges, data_end]):
        if edge > max(cuts[-1], len(MAGIC)) and max(edge - cuts[-1], following - edge) >= _MIN_CUT_BYTES:
            cuts.append(edge)
    return cuts


def read_thrift(data: bytes, last_field: int) -> dict[int, Any]:
    """A struct's integers, strings, lists and structs by field number, up to `last_field`.

    Raises `ValueError` or `IndexError` for data that is no such struct.
    """
    stream = io.BytesIO(data)
    read = stream.read

    def unsigned() -> int:
        if (value := read(1)[0]) < 128:
            return value
        value &= 127
        for shift in range(7, _MAX_INTEGER_BITS, 7):
            value |= ((byte := read(1)[0]) & 127) << shift
            if byte < 128:
                return value
        raise ValueError("An integer is too long")

    def signed() -> int:
        zigzag = unsigned()
        return zigzag >> 1 ^ -(zigzag & 1)

    def value(kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return signed()
        if depth > _MAX_DEPTH or not _TRUE <= kind <= _STRUCT or kind == _MAP:
            raise ValueError("No Parquet footer holds this")
        if kind == _STRUCT:
            return record(depth + 1, None)
        if kind in (_LIST, _SET):
            head = read(1)[0]
            count = unsigned() if head >> 4 == 15 else head >> 4
            if count > len(data) - stream.tell():
                raise ValueError("A list is longer than the data")
            return [value(head & 15, depth + 1) for _ in range(count)]
        return read(min(unsigned(), len(data)) if kind == _BINARY else 8 if kind == _DOUBLE else 1)

    def record(depth: int, last: int | None) -> dict[int, Any]:
        fields, number = {}, 0
        while number != last and (head := read(1)[0]):
            number = number + (head >> 4) if head >> 4 else signed()
            if head & 15 > _FALSE:  # A boolean field's value is in its head.
                fields[number] = value(head & 15, depth)
        return fields

    return record(0, last_field)
