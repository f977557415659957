"""The user's `into` or `like`: what its objects hold, and whether it fits what was saved.

`stored` is a part of the manifest's parsed tree, and `own` is the part of the template in the same place.
"""

import enum
import functools
import numbers
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint.arrays import library_of
from warmfs.checkpoint.state import codecs
from warmfs.checkpoint.state.encoder import Path, Selection, path_text
from warmfs.checkpoint.state.standard import Codec
from warmfs.checkpoint.state.tree import (
    MAX_DEPTH,
    SCALARS,
    NamedItems,
    children_of,
    holds_arrays,
    is_bulk,
    is_container,
    is_namedtuple,
)


class Mode(enum.Enum):
    IN_PLACE = enum.auto()  # As for `into`.
    NEW = enum.auto()  # As for `like`.
    LOADING = enum.auto()  # New too, to be handed to an object such as an optimizer, whose state may grow.


class Place(NamedTuple):
    """Where a walk is, and what is to happen there."""

    path: Path
    selection: Selection
    mode: Mode
    is_replaceable: bool = True  # Whether what holds this place can be given another value for it.

    def inner(self, key: Any, *, is_replaceable: bool = True) -> "Place":
        return Place((*self.path, key), self.selection and self.selection[key], self.mode, is_replaceable)


class Template:
    """It serves one restore, since it remembers what it found in each object."""

    def __init__(
        self, tree: Any = None, is_in_place: bool = False, is_strict: bool = True, may_cast: bool = False
    ) -> None:
        self.tree = tree
        self.is_in_place = is_in_place
        self.is_strict = is_strict
        self.may_cast = may_cast
        self._contents: dict[int, tuple[Any, Any]] = {}  # By id. Holding the object keeps that its own.

    def name(self, path: Path) -> str:
        return path_text(path, "into" if self.is_in_place else "like")

    def content(self, own: Any, codec: Codec) -> Any:
        """A `state_dict` is asked for only once."""
        if id(own) not in self._contents:
            self._contents[id(own)] = own, codec.split(own)
        return self._contents[id(own)][1]

    def children(self, own: Any) -> Mapping[Any, Any] | None:
        """As `children_of`, but it also sees into objects."""
        for _ in range(MAX_DEPTH):
            if not (found := codecs.find(own)) or found[1].role == "value":
                return children_of(own) if found is None else None
            own = self.content(own, found[1])
        return None

    @functools.cached_property
    def classes(self) -> dict[str, type]:
        """By name. They serve where the template has no object to follow, as in a set or a longer list."""
        classes, seen, left = {}, {}, [self.tree]
        while left:
            if type(own := left.pop()) in SCALARS or id(own) in seen or is_bulk(own):
                continue
            seen[id(own)] = own
            if found := codecs.find(own):
                left.append(content := self.content(own, found[1]))
                if codecs.needs_only_its_class(own, found[1], content):
                    classes[found[0]] = type(own)
            elif is_container(own):
                left += [*own, *own.values()] if isinstance(own, dict) else own
        return classes

    def find_array(self, own: Any, path: Path) -> Path | None:
        """An object that loads its own state counts as one."""
        if len(path) > MAX_DEPTH:
            raise ValueError(f"{self.name(())} is nested more than {MAX_DEPTH} deep, or holds itself")
        if type(own) in SCALARS or is_bulk(own):
            return None
        if (found := codecs.find(own)) and not found[1].build:
            self.check_loadable(own, found[1], path)
            return path
        if library_of(own):
            return path
        paths = (self.find_array(child, (*path, key)) for key, child in (self.children(own) or {}).items())
        return next((each for each in paths if each is not None), None)

    def holds_arrays(self, own: Any, at: Place) -> bool:
        return self.find_array(own, at.path) is not None

    def aligned(self, stored: Any, own: Any, path: Path) -> Mapping[Any, Any]:
        """The children of `own` in their order, under the keys that they have in `stored`."""
        if is_namedtuple(own) and not isinstance(stored, dict):
            keys = list(children_of(stored) or ())
            if set(own._fields) != set(keys) and keys != list(range(len(own))):
                raise ValueError(f"{self.name(path)} has the fields {own._fields}, but {keys} were saved")
            return dict(zip(own._fields if isinstance(stored, NamedItems) else keys, own, strict=True))
        if isinstance(stored, NamedItems) and isinstance(own, tuple | list):
            return dict(zip([*stored.items, *range(len(stored.items), len(own))], own, strict=False))
        return dict(children_of(own) or {})

    def is_one_value(self, stored: Any, own: Any, at: Place) -> bool:
        """Whether `own` is a tuple of plain values, such as Adam's betas, whose length may have changed."""
        return at.selection is None and _is_plain_tuple(own) and not holds_arrays(stored)

    def takes_whole(self, stored: Any, own: Any, at: Place, role: str | None) -> bool:
        """Whether `own` takes whatever was saved: its keys are data, or it is empty, as a new log is."""
        if role in ("fields", "weights") or not isinstance(own, dict if isinstance(stored, dict) else list):
            return False
        if not own or at.selection is not None:
            return not own
        is_loading = at.mode is Mode.LOADING and role is None
        if isinstance(own, list):
            is_data = is_bulk(stored) or len(own) != len(children_of(stored) or ())
        elif role == "counts" or type(own) is Counter or (is_loading and own.keys() != stored.keys()):
            is_data = True
        else:  # Going through it key by key would have the same result.
            is_data = is_bulk(stored) and is_bulk(own, least=0)
            is_data = is_data and (list(own) == list(stored) or own.keys() <= stored.keys())  # Quicker first.
            return is_data and (bool(at.path) or len(own) == len(stored))
        return is_data and not self.holds_arrays(own, at) and (is_loading or not holds_arrays(stored))

    def takes_more(self, stored: Any, own: Any, at: Place, role: str | None) -> bool:
        """Whether `own` is a dict of settings, such as an optimizer's group, which may gain keys."""
        if role in ("fields", "weights") or not isinstance(own, dict) or not (at.path or role == "state"):
            return False
        if at.mode is Mode.LOADING:
            return not any(
                holds_arrays(each) for key, each in (children_of(stored) or {}).items() if key not in own
            )
        return not holds_arrays(stored)

    def check_keys(self, saved: Mapping[Any, Any], own: Mapping[Any, Any], at: Place, is_open: bool) -> None:
        """Raise unless all that is selected has a place, and every place gets something."""
        if not self.is_strict:
            return
        missing = [key for key in own if key not in saved and (at.selection is None or key in at.selection)]
        wanted = () if is_open else saved if at.selection is None else at.selection
        unexpected = [key for key in wanted if key not in own]
        for key in own if missing or unexpected else ():
            self.find_array(own[key], (*at.path, key))  # What cannot be filled has a better message.
        faults = [f"Nothing was saved for {self._names(at.path, missing)}"] if missing else []
        faults += (
            [f"There is no {self._names(at.path, unexpected)}, for what was saved"] if unexpected else []
        )
        if faults:
            advice = "Give the whole state's nesting and names, choose with only=, or pass strict=False"
            raise KeyError(". ".join([*faults, advice]))

    def check_known(self, own: Any, path: Path) -> None:
        """Refuse an unknown object. The arrays inside it would not be found, and would seem restored."""
        if not (_is_plain(own) or is_container(own) or library_of(own) or codecs.find(own)):
            advice = "give what it holds, or call register_type"
            raise TypeError(f"{self.name(path)} is of type {type(own).__qualname__}; {advice}")

    def check_loadable(self, own: Any, codec: Codec, path: Path) -> None:
        if not (codec.build or (codec.fill and self.is_in_place)):
            advice = "pass it as into=, or give its state_dict()" if codec.fill else "give its state_dict()"
            raise TypeError(f"{self.name(path)} is of type {type(own).__qualname__}; {advice}")

    def check_replaceable(self, at: Place) -> None:
        if at.mode is Mode.IN_PLACE and not at.is_replaceable:
            raise self.immutable(at.path, "it cannot be changed, nor be replaced where it is")

    def immutable(self, path: Path, cause: str) -> TypeError:
        return TypeError(f"Cannot fill {self.name(path)}: {cause}; pass like= and use the tree it returns")

    def _names(self, path: Path, keys: list[Any]) -> str:
        return self.name((*path, keys[0])) + (f" and {len(keys) - 1} more" if keys[1:] else "")


def _is_plain(own: Any) -> bool:
    return type(own) in SCALARS or isinstance(own, numbers.Number | np.generic)


def _is_plain_tuple(own: Any) -> bool:
    if type(own) is not tuple:
        return False
    return is_bulk(own) or all(_is_plain(item) or _is_plain_tuple(item) or _is_value(item) for item in own)


def _is_value(own: Any) -> bool:
    return bool((found := codecs.find(own)) and found[1].role == "value" and not found[1].fill)
