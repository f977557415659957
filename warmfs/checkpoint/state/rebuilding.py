"""Puts a state together again. All that is wrong with `into` is found before any of it is changed."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from warmfs.checkpoint.arrays import name_of_library, of_numpy
from warmfs.checkpoint.format.tree import MOST_DEPTH, ArrayRef, BytesRef, ChunkedRef, NamedItems, NumpyScalar
from warmfs.checkpoint.state.destinations import Destinations, Later
from warmfs.checkpoint.state.keys import Path, children_of, is_namedtuple, place_of
from warmfs.checkpoint.state.selecting import Selection


def prepare(
    stored: Any, selection: Selection, own: Any, destinations: Destinations, path: Path = ()
) -> Later:
    """`own` is the same place in `into`, or None."""
    own_children = children_of(own)
    if isinstance(stored, ArrayRef | ChunkedRef) and not own_children:
        return destinations.for_array(stored, own, path)
    children = children_of(stored)
    if children is None or own_children is None:
        _refuse_arrays(own, path)
    if isinstance(stored, BytesRef):
        return destinations.for_bytes(stored)
    if isinstance(stored, ArrayRef | ChunkedRef):
        return destinations.for_array(stored, None, path)
    if children is None:
        value = of_numpy.to_scalar(stored) if isinstance(stored, NumpyScalar) else stored
        return lambda: value
    own_children = _aligned(stored, own, path) if own_children is not None else {}
    for key in own_children if selection is None else ():
        if key not in children:
            _refuse_arrays(own_children[key], (*path, key))
    parts = {
        key: prepare(child, selection and selection[key], own_children.get(key), destinations, (*path, key))
        for key, child in children.items()
        if selection is None or key in selection
    }
    metadata = prepare(getattr(stored, "_metadata", None), None, None, destinations)

    def finish() -> Any:
        values = {key: part() for key, part in parts.items()}
        _update(own, own_children, values)
        built = _container(stored, values, own, own_children)
        if hasattr(stored, "_metadata"):
            built._metadata = metadata()
        return built

    return finish


def _aligned(stored: Any, own: Any, path: Path) -> Mapping[Any, Any]:
    """The children of `own`, under the keys that they have in `stored`."""
    keys = list(children_of(stored) or ())
    if is_namedtuple(own) and isinstance(stored, NamedItems | tuple | list):
        if set(own._fields) != set(keys) and keys != list(range(len(own))):
            raise ValueError(f"{place_of(path, 'into')} has the fields {own._fields}, but {keys} were saved")
        return dict(zip(own._fields if isinstance(stored, NamedItems) else keys, own, strict=True))
    if isinstance(stored, NamedItems) and isinstance(own, tuple | list):
        return dict(zip([*keys, *range(len(keys), len(own))], own, strict=False))
    return children_of(own) or {}


def _container(stored: Any, values: dict[Any, Any], own: Any, own_children: Mapping[Any, Any]) -> Any:
    if isinstance(stored, dict):
        return type(stored)(values)
    # An item that was not asked for keeps its place, as what `into` has there or as None.
    if is_namedtuple(own):
        return own._make(values.get(key, child) for key, child in own_children.items())
    items = [values.get(key, own_children.get(key)) for key in children_of(stored) or ()]
    return items if isinstance(stored, list) else tuple(items)


def _update(own: Any, own_children: Mapping[Any, Any], values: Mapping[Any, Any]) -> None:
    """So that a counter in `into` is not left behind its arrays. Containers have updated themselves."""
    for position, (key, value) in enumerate(values.items()):
        child = own_children.get(key)
        if key in own_children and (child is value or _is_updated(child, value)):
            continue
        if isinstance(own, MutableMapping):
            own[key] = value
        elif isinstance(own, list):
            index = key if isinstance(key, int) else position
            own.extend([None] * (index + 1 - len(own)))
            own[index] = value


def _is_updated(child: Any, value: Any) -> bool:
    if isinstance(child, MutableMapping):
        return isinstance(value, dict)
    return isinstance(child, list) and isinstance(value, list | tuple) and len(child) == len(value)


def _refuse_arrays(own: Any, path: Path) -> None:
    """One that nothing fills would pass for restored."""
    if name_of_library(own):
        raise KeyError(f"No array was saved for {place_of(path, 'into')}; leave it out, or choose with only=")
    if len(path) > MOST_DEPTH:
        raise ValueError(f"into is nested more than {MOST_DEPTH} deep, or holds itself")
    for key, child in (children_of(own) or {}).items():
        _refuse_arrays(child, (*path, key))
