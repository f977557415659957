"""Puts a state together again. All that is wrong with `into` is found before any of it is changed."""

import numbers
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint.arrays import name_of_library, of_numpy
from warmfs.checkpoint.format.tree import MOST_DEPTH, ArrayRef, BytesRef, ChunkedRef, NamedItems, NumpyScalar
from warmfs.checkpoint.state.destinations import Destinations, Later
from warmfs.checkpoint.state.keys import Path, children_of, is_namedtuple, place_of
from warmfs.checkpoint.state.selecting import Selection

_PLACEHOLDERS = (type(None), numbers.Number, np.generic, str, bytes)


class _Rebuilt(NamedTuple):
    result: Any  # What was selected, in the saved types.
    own: Any  # What `into` should now hold in this place, with all that was not selected.


def prepare(stored: Any, selection: Selection, into: Any, destinations: Destinations) -> Later:
    finish = _prepare(stored, selection, into, destinations, ())
    if selection and destinations.has_new_arrays and not destinations.has_own_arrays:
        _refuse_unsaved(stored, into, ())  # The two are probably nested or named differently.
    return lambda: finish().result


def _prepare(
    stored: Any, selection: Selection, own: Any, destinations: Destinations, path: Path
) -> Callable[[], _Rebuilt]:
    """`own` is the same place in `into`, or None."""
    children, is_array = children_of(stored), isinstance(stored, ArrayRef | ChunkedRef)
    if children is not None or is_array:
        _refuse_unknown(own, path)
    if children is not None and children_of(own) is not None:
        return _prepare_container(stored, selection, own, destinations, path)
    if not (is_array and name_of_library(own)):
        _refuse_arrays(own, path)
    if children is not None:
        return _prepare_container(stored, selection, None, destinations, path)
    if is_array:
        later = destinations.for_array(stored, own, path)
    elif isinstance(stored, BytesRef):
        later = destinations.for_bytes(stored)
    else:
        scalar = of_numpy.to_scalar(stored) if isinstance(stored, NumpyScalar) else stored
        return lambda: _Rebuilt(scalar, scalar)
    return lambda: _Rebuilt(value := later(), value)


def _prepare_container(
    stored: Any, selection: Selection, own: Any, destinations: Destinations, path: Path
) -> Callable[[], _Rebuilt]:
    children, own_children = children_of(stored) or {}, _aligned(stored, own, path)
    for key in own_children if selection is None else ():
        if key not in children:
            _refuse_arrays(own_children[key], (*path, key))
    parts = {
        key: _prepare(child, selection and selection[key], own_children.get(key), destinations, (*path, key))
        for key, child in children.items()
        if selection is None or key in selection
    }
    metadata = (
        _prepare(stored._metadata, None, None, destinations, ()) if hasattr(stored, "_metadata") else None
    )

    def finish() -> _Rebuilt:
        rebuilt = {key: part() for key, part in parts.items()}
        result = _container(stored, {key: each.result for key, each in rebuilt.items()}, own, own_children)
        if metadata:
            result._metadata = metadata().result
        if own is None:
            return _Rebuilt(result, result)
        updates = {key: each.own for key, each in rebuilt.items()}
        return _Rebuilt(result, _updated(stored, updates, own, own_children, is_whole=selection is None))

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
    return dict(children_of(own) or {})


def _container(stored: Any, values: dict[Any, Any], own: Any, own_children: Mapping[Any, Any]) -> Any:
    if isinstance(stored, dict):
        return type(stored)(values)
    # An item that was not asked for keeps its place, as what `into` has there or as None.
    if is_namedtuple(own):
        return own._make(values.get(key, child) for key, child in own_children.items())
    items = [values.get(key, own_children.get(key)) for key in children_of(stored) or ()]
    return items if isinstance(stored, list) else tuple(items)


def _updated(
    stored: Any, updates: dict[Any, Any], own: Any, own_children: Mapping[Any, Any], *, is_whole: bool
) -> Any:
    """In place if it can be, so that a counter in `into` is not left behind its arrays."""
    if isinstance(own, MutableMapping):
        if is_whole and isinstance(
            own, Counter
        ):  # Its keys are data, where a dict's extra ones are settings.
            own.clear()
        for key, value in updates.items():
            own[key] = value
        return own
    if isinstance(stored, dict):
        return type(stored)({**own_children, **updates})
    items = _container(stored, updates, own, own_children)
    if is_namedtuple(own) or not isinstance(own, list | tuple):
        return items
    merged = [*items, *([] if is_whole else own[len(items) :])]
    if isinstance(own, tuple):
        return type(items)(merged)
    own[:] = merged
    return own


def _refuse_unknown(own: Any, path: Path) -> None:
    """Its arrays could not be found, and would pass for restored."""
    if not isinstance(own, _PLACEHOLDERS) and children_of(own) is None and not name_of_library(own):
        advice = (
            "give its state_dict()"
            if hasattr(own, "state_dict")
            else "give dicts, lists and tuples of arrays"
        )
        raise TypeError(
            f"Cannot fill {place_of(path, 'into')}: it is of type {type(own).__qualname__}; {advice}"
        )


def _refuse_unsaved(stored: Any, own: Any, path: Path) -> None:
    if (children := children_of(stored)) is not None and children_of(own) is not None:
        for key, child in _aligned(stored, own, path).items():
            _refuse_unsaved(children.get(key), child, (*path, key))
    elif not isinstance(stored, ArrayRef | ChunkedRef):
        _refuse_arrays(own, path, "into takes the whole state's nesting and names, with only= too")


def _refuse_arrays(own: Any, path: Path, advice: str = "leave it out, or choose with only=") -> None:
    """One that nothing fills would pass for restored."""
    if name_of_library(own):
        raise KeyError(f"No array was saved for {place_of(path, 'into')}; {advice}")
    if hasattr(own, "state_dict"):
        _refuse_unknown(own, path)
    if len(path) > MOST_DEPTH:
        raise ValueError(f"into is nested more than {MOST_DEPTH} deep, or holds itself")
    for key, child in (children_of(own) or {}).items():
        _refuse_arrays(child, (*path, key), advice)
