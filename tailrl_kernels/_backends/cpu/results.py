"""Allocates the results that the kernels write.

Shapes go by keyword: PyTorch takes half as long again to parse one that goes by position.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, contiguous_format, empty_like, float32, float64, from_numpy


def per_value(values: Tensor) -> Tensor:
    """Returns an empty, contiguous result with an entry for each value."""
    if values.dtype is float32 and values.is_contiguous():
        return empty_like(values)
    dtype = float64 if values.dtype is float64 else float32
    return empty_like(values, dtype=dtype, memory_format=contiguous_format)


def shaped(shape: Any, values: Tensor) -> Tensor:
    """Returns an empty result of this shape, in the type that goes with the values."""
    return values.new_empty(size=shape, dtype=float64 if values.dtype is float64 else float32)


def per_group(values: Tensor, is_dense: bool, columns: Any) -> Callable[[int], Tensor]:
    """Returns what allocates `columns` for each group, once the kernels have counted the groups."""
    if is_dense:
        return lambda groups: shaped((*values.shape[:-1], *columns), values)
    return lambda groups: shaped((groups, *columns), values)


def scalar(number: float) -> Tensor:
    """Returns a float64 scalar. This is quicker than any of PyTorch's own ways."""
    return from_numpy(np.array(number))
