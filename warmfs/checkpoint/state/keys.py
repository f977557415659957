"""The way to a value inside a state."""

from collections.abc import Mapping
from typing import Any

from warmfs.checkpoint.format.checks import shown
from warmfs.checkpoint.format.tree import NamedItems

Path = tuple[Any, ...]


def text_of(key: object) -> str:
    return hex(key) if isinstance(key, int) and key.bit_length() > 64 else str(key)


def place_of(path: Path, root: str = "state") -> str:
    """As the user would type it."""
    return root + "".join(f"[{text_of(key) if isinstance(key, int) else shown(key)}]" for key in path)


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
