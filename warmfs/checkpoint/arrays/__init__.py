"""NumPy's, PyTorch's and JAX's arrays behind one interface. A library is imported only when it is met."""

import importlib
import sys
from typing import cast

from warmfs.checkpoint.arrays.base import Library

# By library: the class of its arrays.
_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array"}


def library_named(name: str) -> Library:
    return cast(Library, importlib.import_module(f"{__name__}.of_{name}"))


def name_of_library(value: object) -> str | None:
    """None if `value` is no array."""
    for name, class_name in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(name), class_name, ())):
            return name
    return None
