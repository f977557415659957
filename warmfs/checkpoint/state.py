"""Walking a user's state: nested dicts, lists and tuples of arrays and plain values.

For a save, `Encoder` splits the state into the manifest's tree and a list of tensors. For a restore, `select`
finds what `only` names, and `Template` checks that `into` or `like` fits what was saved. There, `stored` is
a part of the manifest's parsed tree, and `own` is the part of the user's state in the same place.
"""

import bisect
import difflib
import itertools
import numbers
import re
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint import manifest
from warmfs.checkpoint.arrays import (
    ArrayInfo,
    Body,
    FlatBody,
    TensorData,
    Unsupported,
    adapter_for,
    library_of,
)
from warmfs.checkpoint.arrays import numpy as numpy_adapter
from warmfs.checkpoint.errors import MAX_DIMENSIONS, brief
from warmfs.checkpoint.manifest import Dtype, Tensor
from warmfs.checkpoint.tree import MAPPINGS, MAX_DEPTH, ArrayRef, ChunkedRef, NamedItems, float_node
from warmfs.runtime.interpreter import shared_view

Path = tuple[Any, ...]  # The keys that lead to a value.
Selection = dict[Any, "Selection"] | None  # By key, what is wanted under it. None stands for everything.

_KINDS = {cls: kind for kind, cls in MAPPINGS.items()}
_EXACT_IN_JSON = 2**53
_SURROGATES = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SEPARATOR = re.compile("[./]")
_PLAIN_VALUES = (type(None), numbers.Number, np.generic, str, bytes)


class Encoder:
    """It takes only exact types, since a subclass would not come back as it was."""

    def __init__(self) -> None:
        self.tensors: list[TensorData] = []
        self._names = {manifest.METADATA_KEY}
        self._by_identity: dict[Hashable, str] = {}

    def encode(self, value: Any, path: Path = ()) -> Any:
        """The value's JSON. Its arrays join `tensors`."""
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"{path_text(path[:8])}... is nested more than {MAX_DEPTH} deep, or holds itself"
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
            body = FlatBody(shared_view(value))
            return {"bytes": self._add_tensor(path, manifest.BYTE, (body.size,), body)}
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
            raise TypeError(f"Cannot save {path_text(path)}: it is {reason}") from None

    def _pairs(self, items: Iterable[tuple[Any, Any]], path: Path) -> list[list[Any]]:
        pairs = []
        for key, value in items:
            inner = (*path, key)
            if type(key) not in (str, int):
                cause = f"its key is a {type(key).__name__}, not a str or an int"
                raise TypeError(f"Cannot save {path_text(inner)}: {cause}")
            pairs.append([self.encode(key, inner), self.encode(value, inner)])
        return pairs

    def _array_or_scalar(self, value: Any, path: Path) -> dict[str, Any]:
        if isinstance(value, np.generic):
            return {"numpy_scalar": value.tobytes().hex(), "dtype": numpy_adapter.dtype_name(value.dtype)}
        if not (library := library_of(value)):
            raise Unsupported(f"of type {type(value).__qualname__}; {_advice(value)}")
        array = adapter_for(library).describe(value)
        if not array.chunks:
            return self._array(array, library, path)
        chunks = [
            self._array(chunk, library, (*path, "@" + ",".join(map(str, offsets)))) | {"offsets": offsets}
            for offsets, chunk in array.chunks.items()
        ]
        return {"chunks": chunks, "dtype": array.dtype, "shape": array.shape}

    def _array(self, array: ArrayInfo, library: str, path: Path) -> dict[str, Any]:
        dtype = manifest.DTYPES_BY_NAME.get(array.dtype)
        if (identity := (library, array.identity)) not in self._by_identity:
            shape = array.shape if dtype else (*array.shape, array.element_size)
            if len(shape) > MAX_DIMENSIONS:
                raise Unsupported("of too many dimensions")
            self._by_identity[identity] = self._add_tensor(path, dtype or manifest.BYTE, shape, array.body)
        node = {"array": self._by_identity[identity], "library": library}
        details = {"raw_dtype": "" if dtype else array.dtype, **array.details}
        return node | {name: value for name, value in details.items() if value}

    def _add_tensor(self, path: Path, dtype: Dtype, shape: tuple[int, ...], body: Body) -> str:
        """A flat `state_dict` keeps its own names, for those who open a shard."""
        plain = ".".join(map(key_text, path)).encode(errors="backslashreplace").decode() or "state"
        numbered = (f"{plain}#{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([plain], numbered) if each not in self._names)
        self._names.add(name)
        self.tensors.append(TensorData(Tensor(name, dtype, shape), body))
        return name


def _advice(value: object) -> str:
    for base in (str, int, float, dict, list, tuple):
        if isinstance(value, base):
            return f"only a plain {base.__name__} would come back as it was, so convert it"
    if hasattr(value, "state_dict"):
        return "save its state_dict()"
    return "a state is dicts, lists and tuples of arrays, numbers, strings, bytes and None"


class Template(NamedTuple):
    """The state that was given as `into`, which is filled in place, or as `like`."""

    tree: Any = None
    is_in_place: bool = False
    is_strict: bool = True

    def place(self, path: Path) -> str:
        return path_text(path, "into" if self.is_in_place else "like")

    def check(self, stored: Any, selection: Selection) -> None:
        """Raise unless all that is selected has a place, and every place gets something."""
        if self.tree is not None:
            self._check(stored, selection, self.tree, (), is_replaceable=False)

    def aligned(self, stored: Any, own: Any, path: Path) -> Mapping[Any, Any]:
        """The children of `own` in their order, under the keys that they have in `stored`."""
        keys = list(children_of(stored) or ())
        if is_namedtuple(own) and isinstance(stored, NamedItems | tuple | list):
            if set(own._fields) != set(keys) and keys != list(range(len(own))):
                raise ValueError(f"{self.place(path)} has the fields {own._fields}, but {keys} were saved")
            return dict(zip(own._fields if isinstance(stored, NamedItems) else keys, own, strict=True))
        if isinstance(stored, NamedItems) and isinstance(own, tuple | list):
            return dict(zip([*keys, *range(len(keys), len(own))], own, strict=False))
        return dict(children_of(own) or {})

    def _check(
        self, stored: Any, selection: Selection, own: Any, path: Path, *, is_replaceable: bool
    ) -> None:
        if children_of(stored) is not None or is_array(stored) or hasattr(own, "state_dict"):
            self._check_known(own, path)
        if is_paired(stored, own):
            if not takes_whole(stored, selection, own):
                self._check_children(stored, selection, own, path)
        elif is_array(stored) and library_of(own):
            if self.is_in_place and library_of(own) == "jax":
                raise self._immutable(path, "JAX's arrays cannot be changed")
        else:
            if (found := self._find_array(own, path)) is not None:
                raise KeyError(f"No array was saved for {self.place(found)}")
            is_empty = (stored is None and own is None) or (children_of(stored) == children_of(own) == {})
            if self.is_in_place and not (is_replaceable or is_empty):
                raise self._immutable(path, "it cannot be changed, nor be replaced where it is")

    def _check_children(self, stored: Any, selection: Selection, own: Any, path: Path) -> None:
        children, own_children = children_of(stored) or {}, self.aligned(stored, own, path)
        wanted = children if selection is None else selection
        is_mutable = isinstance(own, MutableMapping | list)
        for key in (key for key in wanted if key in own_children and key in children):
            inner = selection and selection[key]
            self._check(children[key], inner, own_children[key], (*path, key), is_replaceable=is_mutable)
        if not self.is_strict:
            return
        expected = [key for key in own_children if selection is None or key in selection]
        missing = [key for key in expected if key not in children]
        unexpected = [key for key in wanted if key not in own_children and not takes_more(stored, own, path)]
        for key in missing:
            self._find_array(own_children[key], (*path, key))  # A module there has a better message.
        faults = [f"Nothing was saved for {self._places(path, missing)}"] if missing else []
        faults += [f"There is no {self._places(path, unexpected)}, for what was saved"] if unexpected else []
        if faults:
            advice = "Give the whole state's nesting and names, choose with only=, or pass strict=False"
            raise KeyError(". ".join([*faults, advice]))

    def _check_known(self, own: Any, path: Path) -> None:
        """Refuse an unknown object. The arrays inside it would not be found, and would seem restored."""
        if not isinstance(own, _PLAIN_VALUES) and children_of(own) is None and not library_of(own):
            advice = "its state_dict()" if hasattr(own, "state_dict") else "dicts, lists and tuples of arrays"
            raise TypeError(f"{self.place(path)} is of type {type(own).__qualname__}; give {advice}")

    def _find_array(self, own: Any, path: Path) -> Path | None:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{self.place(())} is nested more than {MAX_DEPTH} deep, or holds itself")
        if hasattr(own, "state_dict"):
            self._check_known(own, path)
        if library_of(own):
            return path
        found = (self._find_array(child, (*path, key)) for key, child in (children_of(own) or {}).items())
        return next(filter(None, found), None)

    def _places(self, path: Path, keys: list[Any]) -> str:
        return self.place((*path, keys[0])) + (f" and {len(keys) - 1} more" if keys[1:] else "")

    def _immutable(self, path: Path, cause: str) -> TypeError:
        return TypeError(f"Cannot fill {self.place(path)}: {cause}; pass like= and use the tree it returns")


def is_array(stored: Any) -> bool:
    return isinstance(stored, ArrayRef | ChunkedRef)


def is_paired(stored: Any, own: Any) -> bool:
    """Whether both are containers. A tuple of plain values, such as Adam's betas, counts as one value."""
    if children_of(stored) is None or children_of(own) is None:
        return False
    return not _is_plain_tuple(own) or _holds_arrays(stored)


def takes_whole(stored: Any, selection: Selection, own: Any) -> bool:
    """Whether `own` takes whatever was saved: its keys are data, or it is empty, as a new optimizer's is."""
    if not isinstance(own, MutableMapping if isinstance(stored, dict) else list):
        return False
    is_data = len(own) != len(children_of(stored) or ()) if isinstance(own, list) else type(own) is Counter
    return not own or (selection is None and is_data and not _holds_arrays(stored) and not _holds_arrays(own))


def takes_more(stored: Any, own: Any, path: Path) -> bool:
    """Whether `own` is a dict of settings, such as an optimizer's group, which gains keys during a run."""
    return bool(path) and isinstance(own, MutableMapping) and not _holds_arrays(stored)


def _is_plain_tuple(own: Any) -> bool:
    return type(own) is tuple and all(
        isinstance(item, _PLAIN_VALUES) or _is_plain_tuple(item) for item in own
    )


def _holds_arrays(tree: Any, depth: int = 0) -> bool:
    if is_array(tree) or library_of(tree) or depth > MAX_DEPTH:
        return True
    return any(_holds_arrays(each, depth + 1) for each in (children_of(tree) or {}).values())


def parse_only(only: object) -> list[Any] | None:
    if only is None:
        return None
    if isinstance(only, Mapping):
        raise TypeError("only takes a list of keys, not a dict; was into= meant?")
    wanted = list(only) if isinstance(only, Iterable) and not isinstance(only, str | bytes) else [only]
    for each in wanted:
        if not all(isinstance(key, str | int) for key in (each if isinstance(each, tuple) else [each])):
            raise TypeError(f"only takes keys, such as ['model', 'optimizer/state'], not {brief(each)}")
    return wanted


def select(state: Any, only: list[Any] | None, subject: str, own: Any = None) -> Selection:
    """What `only` matches in `own` is selected too, so that it is reported if it was not saved."""
    if only is None:
        return None
    finder = _Finder()
    paths: set[Path] = set()
    for wanted in only:
        found = _exact(state, wanted) if isinstance(wanted, tuple) else finder.find(state, key_text(wanted))
        if not found:
            raise KeyError(f"{subject} has no key {brief(wanted)}. {finder.advice(state, str(wanted))}")
        paths.update(found, [] if isinstance(wanted, tuple) else finder.find(own, key_text(wanted)))
    return _merged(paths)


def _exact(value: Any, path: Path) -> list[Path]:
    for key in path:
        if key not in (children := children_of(value) or {}):
            return []
        value = children[key]
    return [path]


def _merged(paths: Iterable[Path]) -> Selection:
    groups: dict[Any, list[Path]] = {}
    for path in paths:
        if not path:
            return None
        groups.setdefault(path[0], []).append(path[1:])
    return {key: _merged(rests) for key, rests in groups.items()}


class _Finder:
    """Finds the paths that a text names. A key may itself hold separators, as in a `state_dict`."""

    def __init__(self) -> None:
        self._indexes: dict[int, Mapping[str, tuple[Any, Any]]] = {}
        self._sorted: dict[int, list[str]] = {}

    def find(self, value: Any, text: str) -> list[Path]:
        index = self._index(value)
        if text in index:
            return [(index[text][0],)]
        for separator in _SEPARATOR.finditer(text):
            if (head := text[: separator.start()]) in index:
                key, child = index[head]
                rest = text[separator.end() :]
                if found := self.find(child, rest) if rest else [()]:
                    return [(key, *path) for path in found]
        if id(value) not in self._sorted:
            self._sorted[id(value)] = sorted(index)
        names, stem = self._sorted[id(value)], text.rstrip("./")
        first, last = (bisect.bisect_left(names, stem + edge) for edge in ".0")  # "/" lies between the two.
        return [(index[name][0],) for name in names[first:last]]

    def advice(self, value: Any, text: str) -> str:
        head, _, rest = text.replace("/", ".").partition(".")
        index = self._index(value)
        if head in index and self._index(index[head][1]):
            return self.advice(index[head][1], rest)
        near = difflib.get_close_matches(text, index, n=3) or list(index)
        return f"The keys there include {brief(near)}"

    def _index(self, value: Any) -> Mapping[str, tuple[Any, Any]]:
        if id(value) not in self._indexes:
            children = children_of(value) or {}
            self._indexes[id(value)] = {key_text(key): (key, child) for key, child in children.items()}
        return self._indexes[id(value)]


def key_text(key: object) -> str:
    """Python refuses to print an integer of thousands of decimal digits."""
    return hex(key) if isinstance(key, int) and key.bit_length() > 64 else str(key)


def path_text(path: Path, root: str = "state") -> str:
    """As the user would type it."""
    return root + "".join(f"[{key_text(key) if isinstance(key, int) else brief(key)}]" for key in path)


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """None if the value is no container."""
    if isinstance(value, NamedItems):
        return value.items
    if is_namedtuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None
