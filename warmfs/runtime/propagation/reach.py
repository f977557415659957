"""The objects that some running code can be seen to use, which tells whether it can check on a feeder."""

import gc
import sys
from collections.abc import Iterable
from types import FrameType, FunctionType

_CONTAINERS = list, tuple, set, dict
_IS_HEAP_TYPE = 1 << 9
_MAX_DEPTH = 3
_MAX_OBJECTS = 1024  # That are looked into, at one depth.
_MAX_CONTAINER_BYTES = 4096  # A larger one holds data, and no threads.


def used_by(stack: list[FrameType], also_named: Iterable[str]) -> list[object]:
    """Its variables, the globals and attributes that it or its methods name, and their items."""
    names = frozenset([*also_named, *(name for frame in stack for name in frame.f_code.co_names)])
    found = [each for frame in stack for each in frame.f_locals.values()]
    found += [frame.f_globals.get(name) for frame in stack for name in frame.f_code.co_names]
    level = [(each, names) for each in found if each is not None]
    for _ in range(_MAX_DEPTH):
        level = [(each, _with_methods(type(each), named)) for each, named in level[:_MAX_OBJECTS]]
        level = [(part, named) for each, named in level for part in _parts_of(each, named)]
        found += [part for part, _ in level]
    return found


def _with_methods(kind: type, names: frozenset[str]) -> frozenset[str]:
    """With the names in the methods and properties that they lead to."""
    if not kind.__flags__ & _IS_HEAP_TYPE:  # It is compiled, like most data.
        return names
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    found = list(names.intersection(members))
    for name in found:
        method = members.pop(name, None)
        method = method.fget if type(method) is property else method
        if type(method) is FunctionType:
            found += method.__code__.co_names
    return names.union(found)


def _parts_of(value: object, names: frozenset[str]) -> list[object]:
    """Of an object with slots, all attributes count."""
    if type(value) in _CONTAINERS:
        return gc.get_referents(value) if sys.getsizeof(value) <= _MAX_CONTAINER_BYTES else []
    try:
        attributes = object.__getattribute__(value, "__dict__")
        return [attributes[name] for name in names.intersection(attributes)]
    except Exception:  # A proxy's `__dict__` may raise anything.
        return gc.get_referents(value) if hasattr(type(value), "__slots__") else []
