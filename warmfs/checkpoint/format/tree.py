"""The state's JSON, parsed into its own containers and scalars, with references where the arrays go."""

import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warmfs.checkpoint.format.checks import Malformed, dimensions, expect, field, shown
from warmfs.checkpoint.format.dtypes import BYTE, Tensor

MOST_DEPTH = 64
LIBRARIES = ("numpy", "torch", "jax")
MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}


@dataclass(frozen=True)
class ArrayRef:
    tensor: Tensor
    library: str
    raw_dtype: str = ""  # One that safetensors lacks. Each element is then a row of bytes.
    is_parameter: bool = False
    requires_grad: bool = False
    is_weak: bool = False  # JAX's: it takes the type of what it is combined with.
    key_kind: str = ""  # The generator of a JAX random key.

    @property
    def dtype(self) -> str:
        return self.raw_dtype or self.tensor.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[:-1] if self.raw_dtype else self.tensor.shape


@dataclass(frozen=True)
class BytesRef:
    tensor: Tensor


@dataclass(frozen=True)
class ChunkedRef:
    """A tensor that ranks saved in pieces, each under the index of its first element."""

    dtype: str
    shape: tuple[int, ...]
    chunks: dict[tuple[int, ...], ArrayRef]


@dataclass(frozen=True)
class NumpyScalar:
    dtype: str
    data: bytes


@dataclass(frozen=True)
class NamedItems:
    """A namedtuple, whose class is not stored."""

    items: dict[str, Any]


def float_node(value: float) -> Any:
    return value if math.isfinite(value) else {"float": repr(value)}


class TreeParser:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def parse(self, node: Any, depth: int = 0) -> Any:
        if depth > MOST_DEPTH:
            raise Malformed(f"the state is nested more than {MOST_DEPTH} deep")
        if isinstance(node, list):
            return [self.parse(each, depth + 1) for each in node]
        if not isinstance(node, dict):
            return node
        match kind := next(iter(node), None):
            case "tuple":
                return tuple(self.parse(field(node, kind, list), depth))
            case "namedtuple":
                return NamedItems(self._items(field(node, kind, list), depth))
            case "dict" | "ordered_dict" | "counter":
                mapping: Any = MAPPINGS[kind](self._items(field(node, kind, list), depth))
                if kind == "ordered_dict" and "metadata" in node:
                    mapping._metadata = self.parse(node["metadata"], depth + 1)
                return mapping
            case "array":
                return self._array(node)
            case "bytes":
                return BytesRef(self._tensor(field(node, kind, str)))
            case "chunks":
                return self._chunked(node)
        try:
            return _scalar(kind, node)
        except ValueError:
            raise Malformed(f"{shown(node)} is not a part of a state") from None

    def _items(self, pairs: list[Any], depth: int) -> dict[Any, Any]:
        items = {}
        for pair in pairs:
            if len(expect(pair, list, "an item")) != 2:
                raise Malformed(f"{shown(pair)} is not a key and a value")
            if type(key := self.parse(pair[0], depth + 1)) not in (str, int):
                raise Malformed(f"{shown(pair[0])} is not a key")
            items[key] = self.parse(pair[1], depth + 1)
        return items

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise Malformed(f"no shard has the tensor {shown(name)}")
        return self._tensors[name]

    def _array(self, node: object) -> ArrayRef:
        defaults = {
            "raw_dtype": "",
            "is_parameter": False,
            "requires_grad": False,
            "is_weak": False,
            "key_kind": "",
        }
        given = defaults | expect(node, dict, "an array")
        details: dict[str, Any] = {name: field(given, name, type(value)) for name, value in defaults.items()}
        found = ArrayRef(self._tensor(field(node, "array", str)), field(node, "library", str), **details)
        if found.library not in LIBRARIES:
            raise Malformed(f"{shown(found.library)} is not a library of arrays")
        if found.raw_dtype and (found.tensor.dtype != BYTE or not found.tensor.shape):
            raise Malformed(f"{shown(found.tensor.name)} should be rows of bytes")
        return found

    def _chunked(self, node: object) -> ChunkedRef:
        chunks = {dimensions(each, "offsets"): self._array(each) for each in field(node, "chunks", list)}
        whole = ChunkedRef(field(node, "dtype", str), dimensions(node, "shape"), chunks)
        for offsets, chunk in chunks.items():
            edges = zip(offsets, chunk.shape, whole.shape, strict=False)
            if not len(offsets) == len(chunk.shape) == len(whole.shape) or any(
                length and start + length > size for start, length, size in edges
            ):
                raise Malformed(f"{shown(chunk.tensor.name)} lies outside its tensor")
        if sum(math.prod(chunk.shape) for chunk in chunks.values()) != math.prod(whole.shape):
            raise Malformed(f"the chunks of a tensor of shape {list(whole.shape)} do not fill it")
        return whole


def _scalar(kind: str | None, node: dict[str, Any]) -> Any:
    match kind:
        case "int":
            return int(field(node, kind, str), 16)
        case "float":
            return float(field(node, kind, str))
        case "text":
            return bytes.fromhex(field(node, kind, str)).decode(errors="surrogatepass")
        case "complex":
            return complex(field(node, kind, str))
        case "numpy_scalar":
            return NumpyScalar(field(node, "dtype", str), bytes.fromhex(field(node, kind, str)))
    raise ValueError
