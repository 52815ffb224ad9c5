"""Launches the kernels for the scales of a whole batch."""

import math

import torch
from torch import Tensor, get_num_threads

from ..._core import squares
from ..._core.types import result_dtype
from . import extension
from .arrays import Call, output

__all__ = ["inverse_scales", "rescale", "square_totals"]


def square_totals(values: Tensor, mask: Tensor | None, validate: bool) -> tuple[Tensor, bool]:
    """Adds up the squares of the values that the mask keeps, as one row of totals."""
    totals = values.new_zeros(1, squares.LENGTH, dtype=torch.int64)
    call = Call()
    size = values.numel()
    if size:
        inputs = call.array(values), call.array(mask), size
        extension.kernels.square_totals(*inputs, totals.data_ptr(), get_num_threads())
    return totals, False


def inverse_scales(totals: Tensor, limbs: int, validate: bool) -> tuple[Tensor, bool]:
    """Turns each row of totals into two factors, whose product is 1 / the root mean square."""
    factors = [squares.inverse_scale(row, limbs) for row in totals.tolist()]
    return totals.new_tensor(factors, dtype=torch.float64), False


def rescale(
    values: Tensor, mask: Tensor | None, scales: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Multiplies the values by both factors of their scale."""
    result = values.new_empty(values.shape, dtype=result_dtype(values))
    call = Call()
    ((unit, gain),) = scales.tolist()
    size = values.numel()
    if size:
        inputs = call.array(values), call.array(mask), size
        extension.kernels.multiply(*inputs, unit, gain, output(result), get_num_threads())
    return result, math.isnan(gain)
