"""JAX's arrays cannot be written, so they are filled as NumPy's and then handed over."""

from typing import Any

import jax
import numpy as np

from warmfs.checkpoint.arrays import of_numpy
from warmfs.checkpoint.arrays.base import Described, Unsupported
from warmfs.checkpoint.format.tree import ArrayRef

allocate = of_numpy.allocate


def describe(array: Any) -> Described:
    if isinstance(array, jax.core.Tracer):
        raise Unsupported("a tracer; save outside of jit")
    if array.is_deleted():
        raise Unsupported("an array that was deleted or donated")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise Unsupported("spread over other processes; gather it first")
    details = {"key_kind": str(jax.random.key_impl(array))} if _is_key(array) else {}
    described = of_numpy.describe(np.asarray(jax.random.key_data(array) if details else array))
    return described._replace(identity=id(array), details=details)


def finish(filled: Any, reference: ArrayRef, like: Any = None) -> Any:
    """The array goes to the devices of `like`."""
    if jax.dtypes.canonicalize_dtype(filled.dtype) != filled.dtype:
        raise ValueError(f"JAX would round {reference.tensor.name!r}, of {filled.dtype}; set jax_enable_x64")
    array = jax.random.wrap_key_data(filled, impl=reference.key_kind) if reference.key_kind else filled
    return jax.device_put(array, like.sharding if like is not None and like.committed else None)


def stored_form(array: Any) -> tuple[str, tuple[int, ...]]:
    """The type and shape, without fetching the array from its device."""
    data = jax.random.key_data(array) if _is_key(array) else array
    return of_numpy.name_of_dtype(data.dtype), data.shape


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
