"""The manifest's tree of JSON nodes, parsed into containers, scalars and references to arrays."""

import dataclasses
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warmfs.checkpoint.errors import Malformed, brief, dimensions, expect, field

if TYPE_CHECKING:
    from warmfs.checkpoint.manifest import Tensor

MAX_DEPTH = 64
LIBRARIES = ("numpy", "torch", "jax")
MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}


# What stands in a parsed state. These are not tuples, which would be taken for the user's containers.


@dataclass(frozen=True)
class ArrayRef:
    tensor: "Tensor"
    library: str
    raw_dtype: str = ""  # A type that safetensors lacks. Each element is then stored as a row of bytes.
    is_parameter: bool = False
    requires_grad: bool = False
    is_weak: bool = False  # JAX's weak type, which yields to the type that it is combined with.
    key_kind: str = ""  # The generator of a JAX random key.

    @property
    def dtype(self) -> str:
        return self.raw_dtype or self.tensor.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[:-1] if self.raw_dtype else self.tensor.shape


_ARRAY_DEFAULTS: dict[str, Any] = {each.name: each.default for each in dataclasses.fields(ArrayRef)[2:]}


@dataclass(frozen=True)
class BytesRef:
    tensor: "Tensor"


@dataclass(frozen=True)
class ChunkedRef:
    """A tensor that ranks saved in chunks, each under the index of its first element."""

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
    def __init__(self, tensors: Mapping[str, "Tensor"]) -> None:
        self._tensors = tensors

    def parse(self, node: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Malformed(f"the state is nested more than {MAX_DEPTH} deep")
        if isinstance(node, list):
            return [self.parse(each, depth + 1) for each in node]
        if not isinstance(node, dict):
            return node
        try:
            match kind := next(iter(node), None):  # An object's first field says what it is.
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
        except ValueError:  # A text that is no number, say.
            pass
        raise Malformed(f"{brief(node)} is not a part of a state")

    def _items(self, pairs: list[Any], depth: int) -> dict[Any, Any]:
        items = {}
        for pair in pairs:
            if len(expect(pair, list, "an item")) != 2:
                raise Malformed(f"{brief(pair)} is not a key and a value")
            if type(key := self.parse(pair[0], depth + 1)) not in (str, int):
                raise Malformed(f"{brief(pair[0])} is not a key")
            items[key] = self.parse(pair[1], depth + 1)
        return items

    def _tensor(self, name: str) -> "Tensor":
        if name not in self._tensors:
            raise Malformed(f"no shard has the tensor {brief(name)}")
        return self._tensors[name]

    def _array(self, node: object) -> ArrayRef:
        given = _ARRAY_DEFAULTS | expect(node, dict, "an array")
        details = {name: field(given, name, type(value)) for name, value in _ARRAY_DEFAULTS.items()}
        found = ArrayRef(self._tensor(field(node, "array", str)), field(node, "library", str), **details)
        if found.library not in LIBRARIES:
            raise Malformed(f"{brief(found.library)} is not a library of arrays")
        if found.raw_dtype and (found.tensor.dtype.code != "U8" or not found.tensor.shape):
            raise Malformed(f"{brief(found.tensor.name)} should be rows of bytes")
        return found

    def _chunked(self, node: object) -> ChunkedRef:
        chunks = {dimensions(each, "offsets"): self._array(each) for each in field(node, "chunks", list)}
        whole = ChunkedRef(field(node, "dtype", str), dimensions(node, "shape"), chunks)
        for offsets, chunk in chunks.items():
            edges = zip(offsets, chunk.shape, whole.shape, strict=False)
            is_outside = any(length and start + length > size for start, length, size in edges)
            if is_outside or not len(offsets) == len(chunk.shape) == len(whole.shape):
                raise Malformed(f"{brief(chunk.tensor.name)} lies outside its tensor")
        if sum(math.prod(chunk.shape) for chunk in chunks.values()) != math.prod(whole.shape):
            raise Malformed(f"the chunks of a tensor of shape {list(whole.shape)} do not fill it")
        return whole
