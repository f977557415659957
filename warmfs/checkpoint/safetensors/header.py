"""The header of a safetensors file: the length of a JSON table of its tensors, and then the table.

The table counts elements, also where several share a byte. Here such a tensor is described as the bytes that
it is packed into, with a shorter last dimension, as PyTorch describes `float4_e2m1fn_x2`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warmfs.checkpoint import errors
from warmfs.checkpoint.errors import Incompatible, Malformed, brief
from warmfs.checkpoint.manifest import (
    DTYPES_BY_CODE,
    DTYPES_BY_NAME,
    LENGTH_BYTES,
    METADATA_KEY,
    Dtype,
    Tensor,
)
from warmfs.options import MIB

MAX_HEADER_BYTES = 32 * MIB
MAX_TENSORS = 250_000  # In one file.
FLOAT4 = Dtype("F4", "float4_e2m1fn_x2", 1)
WRITABLE = DTYPES_BY_NAME | {FLOAT4.name: FLOAT4}

_MAX_FILE_BYTES = 2**40
_MAX_WIDE_BYTES = 16 * MIB  # One wide character quadruples the memory of a text.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_PACKED = {code: Dtype(code, "uint8", 1) for code in _PACKED_BITS}
_CASTABLE = ("float16", "bfloat16", "float32", "float64")
_SPELLINGS = {"half": "float16", "float": "float32", "double": "float64"}
# What a table of that many tensors needs. Parsing makes an object of each, which takes up to 100 bytes.
_MOST_MARKS = {b"[{": 3 * MAX_TENSORS + 2, b":": 4 * MAX_TENSORS + 1000, b",": 8 * MAX_TENSORS}


class Stored(NamedTuple):
    start: int  # In the file.
    tensor: Tensor


class Header:
    """A tensor of a type that we do not know is an error only when it is wanted."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        records = parse_document(data[LENGTH_BYTES:])
        records.pop(METADATA_KEY, None)
        if len(records) > MAX_TENSORS:
            raise Malformed(f"it has more than the limit of {MAX_TENSORS:,} tensors")
        spans = {name: _offsets(record) for name, record in records.items()}
        end = 0
        for name, span in sorted(spans.items(), key=lambda item: item[1]):
            if len(span) != 2 or span[0] != end or span[1] < end:
                raise Malformed(f"the bytes of {brief(name)} do not follow those of the tensor before")
            end = span[1]
        if end > _MAX_FILE_BYTES:
            raise Malformed(f"its header describes {end:,} bytes, and the limit is 1 TiB")
        self.file_size = len(data) + end
        self.tensors = {
            name: Stored(len(data) + start, _tensor(name, records.pop(name), stop - start))
            for name, (start, stop) in spans.items()
        }

    def locate(self, name: str) -> Stored:
        if name not in self.tensors:
            raise Malformed(f"it has no tensor {brief(name)}, which the index puts there")
        if not (dtype := self.tensors[name].tensor.dtype).name:
            raise Incompatible(f"{brief(name)} is of type {brief(dtype.code)}, which warmfs cannot read")
        return self.tensors[name]


def header_size(start: bytes) -> int:
    """From the first bytes of a file."""
    if len(start) < LENGTH_BYTES:
        raise Malformed("it ends before its header does")
    if start.startswith(b"version https://git-lfs"):
        raise Malformed("it is a pointer of Git LFS, and not the file; run git lfs pull")
    if (length := int.from_bytes(start[:LENGTH_BYTES], "little")) > MAX_HEADER_BYTES:
        limit = f"the limit of {MAX_HEADER_BYTES // MIB} MiB"
        raise Malformed(f"its header would be larger than {limit}, or it is another kind of file")
    return LENGTH_BYTES + length


def parse_document(data: bytes) -> dict[str, Any]:
    """A header's table or an index."""
    if len(data) > _MAX_WIDE_BYTES and not data.isascii():
        raise Malformed(f"it is larger than the limit of {_MAX_WIDE_BYTES // MIB} MiB for what is not ASCII")
    for marks, most in _MOST_MARKS.items():
        if sum(map(data.count, marks)) > most:
            raise Malformed("it has more tensors or values than the limit")
    return errors.parse_object(data)


def build_header(tensors: Sequence[Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """It is padded, so that tensors in order of falling element size are all aligned."""
    table: dict[str, Any] = {METADATA_KEY: metadata} if metadata else {}
    start = 0
    for tensor in tensors:
        shape = (*tensor.shape[:-1], 2 * tensor.shape[-1]) if tensor.dtype == FLOAT4 else tensor.shape
        end = start + tensor.size
        table[tensor.name] = {"dtype": tensor.dtype.code, "shape": shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def parse_cast(dtype: Any) -> Dtype | None:
    """The `dtype` that a user gives: a name, or a type of any library."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    known = DTYPES_BY_CODE.get(name.upper().replace("FP", "F"))
    if (name := known.name if known else _SPELLINGS.get(name, name)) not in _CASTABLE:
        raise ValueError(f"Bad value for dtype: expected one of {', '.join(_CASTABLE)}, not {brief(dtype)}")
    return DTYPES_BY_NAME[name]


def cast_type(stored: Dtype, cast: Dtype | None) -> Dtype:
    """Integers, masks and quantized weights keep their types."""
    return cast if cast and stored.name in _CASTABLE else stored


def _offsets(record: object) -> tuple[int, ...]:
    """Any third one is an error, and any more need not be looked at."""
    return tuple(
        errors.count(each, "'data_offsets'") for each in errors.field(record, "data_offsets", list)[:3]
    )


def _tensor(name: str, record: object, size: int) -> Tensor:
    code, shape = errors.field(record, "dtype", str), errors.dimensions(record, "shape")
    if not (dtype := DTYPES_BY_CODE.get(code) or _PACKED.get(code)):
        return Tensor(name, Dtype(code, "", 1), (size,))
    bits = _PACKED_BITS.get(code, 8 * dtype.size)
    if math.prod(shape) * bits != 8 * size:
        raise Malformed(f"the shape of {brief(name)} does not fit its {size:,} bytes")
    if code in _PACKED:  # Rows that end inside a byte cannot be told apart.
        shape = (size,) if shape[-1] * bits % 8 else (*shape[:-1], shape[-1] * bits // 8)
    return Tensor(name, dtype, shape)
