"""The part of each tensor that one rank of a tensor-parallel model wants, and the bytes that hold it."""

import fnmatch
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from warmfs.checkpoint.arrays import Index
from warmfs.checkpoint.errors import brief
from warmfs.checkpoint.manifest import Tensor

Rule = Mapping[str, Any] | Callable[[str, Index], Any] | None

_F6_GROUP_BYTES = 3  # Four elements.


class Box(NamedTuple):
    corner: Index
    shape: Index

    def spans(self, tensor: Tensor, max_gap: int) -> Iterator[tuple[int, int]]:
        """The ranges of the tensor's bytes that hold the box. Those at most `max_gap` apart are joined."""
        if 0 in self.shape:
            return
        strides = [math.prod(tensor.shape[axis + 1 :]) * tensor.dtype.size for axis in range(len(self.shape))]
        first = sum(map(operator.mul, self.corner, strides))
        length, outer = tensor.dtype.size, list(zip(self.shape, strides, strict=True))
        while outer and (outer[-1][0] == 1 or outer[-1][1] - length <= max_gap):
            count, stride = outer.pop()
            length += (count - 1) * stride
        for steps in itertools.product(*(range(0, count * stride, stride) for count, stride in outer)):
            yield first + sum(steps), first + sum(steps) + length


class Slicer:
    """The arguments `split`, `rank`, `world_size` and `slices` of `load_safetensors`."""

    def __init__(self, split: Rule, rank: Any, world_size: Any, slices: Rule) -> None:
        if not (split is None) == (rank is None) == (world_size is None):
            example = "split={'*.q_proj.weight': 0}, rank=1, world_size=4"
            raise ValueError(f"split, rank and world_size go together, as in {example}")
        self._split, self._slices = _Lookup("split", split), _Lookup("slices", slices)
        self.has_rules = bool(split or slices)
        self._rank, self._world_size = (0, 1) if split is None else map(operator.index, (rank, world_size))
        if not 0 <= self._rank < self._world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")

    def check_names(self, names: Collection[str]) -> None:
        """A mistyped pattern would give every rank the whole tensor."""
        self._split.check_names(names)
        self._slices.check_names(names)

    def box(self, tensor: Tensor) -> Box:
        edges = [range(size) for size in tensor.shape]
        if (index := self._slices.find(tensor)) is not None:
            edges = [edge[part] for edge, part in zip(edges, _parse_index(index, tensor), strict=True)]
        if (dimension := self._split.find(tensor)) is not None:
            axis = _parse_dimension(dimension, tensor)
            share = -(-len(edges[axis]) // self._world_size)
            edges[axis] = edges[axis][self._rank * share : (self._rank + 1) * share]
        is_cut = tensor.dtype.code.startswith("F6_") and len(edges[-1]) != tensor.shape[-1]
        if is_cut and (edges[-1].start % _F6_GROUP_BYTES or len(edges[-1]) % _F6_GROUP_BYTES):
            raise ValueError(f"The slice of {brief(tensor.name)} would cut through its 6-bit elements")
        return Box(tuple(edge.start for edge in edges), tuple(map(len, edges)))


class _Lookup:
    """A function, or a dict in which an exact name goes before the first pattern that matches."""

    def __init__(self, label: str, rule: Rule) -> None:
        self._label, self._function = label, rule if callable(rule) else None
        self._values = rule if isinstance(rule, Mapping) else {}
        is_known = rule is None or callable(rule) or isinstance(rule, Mapping)
        if not (is_known and all(isinstance(key, str) for key in self._values)):
            raise TypeError(f"{label} takes a dict by name or pattern, or a function of name and shape")
        self._patterns = {key: re.compile(fnmatch.translate(key)) for key in self._values if "*" in key}

    def check_names(self, names: Collection[str]) -> None:
        for key in self._values:
            if key not in names and not (
                key in self._patterns and any(map(self._patterns[key].match, names))
            ):
                advice = f"A pattern is matched against whole names, such as {brief(next(iter(names), ''))}"
                raise KeyError(f"No tensor matches {brief(key)} in {self._label}. {advice}")

    def find(self, tensor: Tensor) -> Any:
        if self._function:
            return self._function(tensor.name, tensor.shape)
        if tensor.name in self._values:
            return self._values[tensor.name]
        return next(
            (self._values[key] for key, each in self._patterns.items() if each.match(tensor.name)), None
        )


def _parse_dimension(dimension: Any, tensor: Tensor) -> int:
    count = len(tensor.shape)
    if isinstance(dimension, bool) or not hasattr(dimension, "__index__") or not -count <= dimension < count:
        raise ValueError(f"{_described(tensor)} has no dimension {brief(dimension)} to split; 0 means rows")
    return operator.index(dimension)


def _parse_index(index: Any, tensor: Tensor) -> list[slice]:
    """A slice for each dimension."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((place for place, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:at], parts[at + 1 :]
    spare = len(tensor.shape) - len(before) - len(after)
    if spare < 0 or not all(isinstance(part, slice) and part.step in (None, 1) for part in before + after):
        advice = "give a slice without a step for each of its first dimensions, as in numpy.s_[:, 0:64]"
        raise ValueError(f"{_described(tensor)} cannot be sliced by {brief(index)}; {advice}")
    return [*before, *[slice(None)] * spare, *after]


def _described(tensor: Tensor) -> str:
    return f"{brief(tensor.name)}, of shape {list(tensor.shape)},"
