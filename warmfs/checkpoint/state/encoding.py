"""Takes a state apart, or refuses it. Only exact types are taken, since only those come back as they were."""

import itertools
import re
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint.arrays import library_named, name_of_library, of_numpy
from warmfs.checkpoint.arrays.base import Unsupported
from warmfs.checkpoint.arrays.bodies import Body, Flat
from warmfs.checkpoint.format.checks import MOST_DIMENSIONS
from warmfs.checkpoint.format.dtypes import BY_NAME, BYTE, Dtype, Tensor
from warmfs.checkpoint.format.headers import RESERVED_NAME
from warmfs.checkpoint.format.tree import MAPPINGS, MOST_DEPTH, float_node
from warmfs.checkpoint.state.keys import Path, children_of, is_namedtuple, place_of, text_of

_KINDS = {cls: kind for kind, cls in MAPPINGS.items()}
_EXACT_IN_JSON = 2**53
_SURROGATES = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_TAKEN = "dicts, lists and tuples of arrays, numbers, strings, bytes and None"


class Held(NamedTuple):
    """A tensor to be stored, and where its bytes are now."""

    tensor: Tensor
    body: Body


class Encoder:
    def __init__(self) -> None:
        self.held: list[Held] = []
        self._names = {RESERVED_NAME}
        self._by_identity: dict[Hashable, str] = {}

    def encode(self, value: Any, path: Path = ()) -> Any:
        """The value's JSON. Its arrays join `held`."""
        if len(path) > MOST_DEPTH:
            raise ValueError(
                f"{place_of(path[:8])}... is nested more than {MOST_DEPTH} deep, or holds itself"
            )
        kind = type(value)
        if kind is str and not value.isascii() and _SURROGATES.search(value):  # JSON would join the two.
            return {"text": value.encode(errors="surrogatepass").hex()}
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= _EXACT_IN_JSON else {"int": hex(value)}
        if kind is float:
            return float_node(value)
        if kind is complex:
            return {"complex": repr(value)}
        if kind is bytes:
            return {"bytes": self._hold(path, BYTE, (len(value),), Flat(memoryview(value)))}
        if kind in (list, tuple):
            nodes = [self.encode(each, (*path, index)) for index, each in enumerate(value)]
            return nodes if kind is list else {"tuple": nodes}
        if kind in _KINDS:
            node = {_KINDS[kind]: self._pairs(value.items(), path)}
            if kind is OrderedDict and hasattr(value, "_metadata"):
                node["metadata"] = self.encode(value._metadata, (*path, "_metadata"))
            return node
        if is_namedtuple(value):
            return {"namedtuple": self._pairs((children_of(value) or {}).items(), path)}
        try:
            return self._array_or_scalar(value, path)
        except Unsupported as reason:
            raise TypeError(f"Cannot save {place_of(path)}: it is {reason}") from None

    def _pairs(self, items: Iterable[tuple[Any, Any]], path: Path) -> list[list[Any]]:
        pairs = []
        for key, value in items:
            inner = (*path, key)
            if type(key) not in (str, int):
                cause = f"its key is a {type(key).__name__}, not a str or an int"
                raise TypeError(f"Cannot save {place_of(inner)}: {cause}")
            pairs.append([self.encode(key, inner), self.encode(value, inner)])
        return pairs

    def _array_or_scalar(self, value: Any, path: Path) -> dict[str, Any]:
        if isinstance(value, np.generic):
            return {"numpy_scalar": value.tobytes().hex(), "dtype": of_numpy.name_of_dtype(value.dtype)}
        if not (library := name_of_library(value)):
            raise Unsupported(f"of type {type(value).__qualname__}; {_advice(value)}")
        array = library_named(library).describe(value)
        dtype = BY_NAME.get(array.dtype)
        if (identity := (library, array.identity)) not in self._by_identity:
            shape = array.shape if dtype else (*array.shape, array.element_size)
            if len(shape) > MOST_DIMENSIONS:
                raise Unsupported("of too many dimensions")
            self._by_identity[identity] = self._hold(path, dtype or BYTE, shape, array.body)
        raw = {} if dtype else {"raw_dtype": array.dtype}
        return {"array": self._by_identity[identity], "library": library, **raw, **array.details}

    def _hold(self, path: Path, dtype: Dtype, shape: tuple[int, ...], body: Body) -> str:
        """A flat `state_dict` keeps its own names, for those who open a shard."""
        plain = ".".join(map(text_of, path)).encode(errors="backslashreplace").decode() or "state"
        numbered = (f"{plain}#{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([plain], numbered) if each not in self._names)
        self._names.add(name)
        self.held.append(Held(Tensor(name, dtype, shape), body))
        return name


def _advice(value: object) -> str:
    for base in (str, int, float, dict, list, tuple):
        if isinstance(value, base):
            return f"only a plain {base.__name__} would come back as it was, so convert it"
    return "save its state_dict()" if hasattr(value, "state_dict") else f"a state is {_TAKEN}"
