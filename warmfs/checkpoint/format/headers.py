"""A safetensors file starts with the length of a JSON table of its tensors, then the table."""

import json
from collections.abc import Sequence

from warmfs.checkpoint.format.checks import Malformed, Unreadable, dimensions, field, parse_object, shown
from warmfs.checkpoint.format.dtypes import BY_CODE, Tensor

LENGTH_BYTES = 8
RESERVED_NAME = "__metadata__"
MOST_TABLE_BYTES = 100_000_000  # The safetensors library's own limit.


def build_header(tensors: Sequence[Tensor]) -> bytes:
    """Padded so that tensors in order of falling element size are all aligned."""
    table, start = {}, 0
    for tensor in tensors:
        end = start + tensor.size
        table[tensor.name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def header_size(beginning: bytes, file_size: int) -> int:
    length = int.from_bytes(beginning[:LENGTH_BYTES], "little")
    if length > MOST_TABLE_BYTES:
        raise Malformed(f"its header would be larger than the limit of {MOST_TABLE_BYTES:,} bytes")
    if LENGTH_BYTES + length > file_size:
        raise Malformed("it ends before its header does")
    return LENGTH_BYTES + length


class Table:
    """Anyone's header. A tensor of a type that we do not know is an error only when it is wanted."""

    def __init__(self, header: bytes, file_size: int | None) -> None:
        self._records = parse_object(header[LENGTH_BYTES:])
        self._records.pop(RESERVED_NAME, None)
        self._spans = {name: dimensions(record, "data_offsets") for name, record in self._records.items()}
        self._data_start, end = len(header), 0
        for name, span in sorted(self._spans.items(), key=lambda item: item[1]):
            if len(span) != 2 or span[0] != end or span[1] < end:
                raise Malformed(f"the bytes of {shown(name)} do not follow those of the tensor before")
            end = span[1]
        self.file_size = len(header) + end
        if file_size not in (None, self.file_size):
            raise Malformed(f"it has {file_size:,} bytes, and its header describes {self.file_size:,}")

    @property
    def names(self) -> list[str]:
        return list(self._records)

    def locate(self, name: str) -> tuple[int, Tensor]:
        """With the offset in the file."""
        if name not in self._records:
            raise Malformed(f"it has no tensor {shown(name)}")
        code, (start, end) = field(self._records[name], "dtype", str), self._spans[name]
        if code not in BY_CODE:
            raise Unreadable(f"{shown(name)} is of type {shown(code)}, which warmfs cannot read")
        tensor = Tensor(name, BY_CODE[code], dimensions(self._records[name], "shape"))
        if tensor.size != end - start:
            raise Malformed(f"the shape of {shown(name)} does not fit its {end - start:,} bytes")
        return self._data_start + start, tensor
