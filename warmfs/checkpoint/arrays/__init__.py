"""NumPy's, PyTorch's and JAX's arrays behind one interface. A library is imported only when it is met."""

import functools
import importlib
import sys
from typing import cast

from warmfs.checkpoint.arrays.base import Library

_CLASSES = [("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("jax", "ShapeDtypeStruct")]


@functools.cache
def library_named(name: str) -> Library:
    return cast(Library, importlib.import_module(f"{__name__}.of_{name}"))


def name_of_library(value: object) -> str | None:
    """None if `value` is no array, and stands for none."""
    for name, class_name in _CLASSES:
        if isinstance(value, getattr(sys.modules.get(name), class_name, ())):
            return name
    return None
