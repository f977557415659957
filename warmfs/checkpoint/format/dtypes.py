"""The element types of safetensors, and the names that NumPy and PyTorch share for them."""

import math
from typing import NamedTuple


class Dtype(NamedTuple):
    code: str
    name: str
    size: int


_ALL = [
    Dtype("BOOL", "bool", 1),
    *(Dtype(f"U{bits}", f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)),
    *(Dtype(f"I{bits}", f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)),
    *(Dtype(f"F{bits}", f"float{bits}", bits // 8) for bits in (16, 32, 64)),
    Dtype("BF16", "bfloat16", 2),
    Dtype("C64", "complex64", 8),
    Dtype("F8_E4M3", "float8_e4m3fn", 1),
    Dtype("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    Dtype("F8_E5M2", "float8_e5m2", 1),
    Dtype("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    Dtype("F8_E8M0", "float8_e8m0fnu", 1),
]
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BYTE = BY_CODE["U8"]


class Tensor(NamedTuple):
    """One entry of a safetensors file."""

    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    checksums: tuple[str, ...] = ()  # One for each block of its bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.size
