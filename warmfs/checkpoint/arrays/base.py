"""What each library's module provides."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from warmfs.checkpoint.arrays.bodies import Body
from warmfs.checkpoint.format.tree import ArrayRef


class Unsupported(Exception):
    """Says what a value is, such as "a sparse tensor". Whoever knows its key adds that."""


class Described(NamedTuple):
    dtype: str
    element_size: int
    shape: tuple[int, ...]
    body: Body
    identity: Hashable  # Equal for tied arrays.
    is_writable: bool = True
    details: Mapping[str, Any] = MappingProxyType({})  # Fields of `ArrayRef`.


class Allocated(NamedTuple):
    array: Any  # It may be another library's.
    body: Body


class Library(Protocol):
    def describe(self, array: Any) -> Described: ...

    def allocate(self, dtype: str, shape: tuple[int, ...]) -> Allocated: ...

    def finish(self, filled: Any, reference: ArrayRef) -> Any:
        """What the user gets for an array that was allocated."""
