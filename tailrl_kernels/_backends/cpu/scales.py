"""Launches the kernels for the scales of a whole batch."""

import torch
from torch import Tensor, get_num_threads

from ..._core import squares
from . import extension
from .results import per_value

__all__ = ["inverse_scales", "rescale", "square_totals"]


def square_totals(values: Tensor, mask: Tensor | None, validate: bool) -> tuple[Tensor, bool]:
    """Adds up the squares of the values that the mask keeps, as one row of totals."""
    totals = values.new_zeros(1, squares.LENGTH, dtype=torch.int64)
    extension.kernels.square_totals(values, mask, totals, get_num_threads())
    return totals, False


def inverse_scales(totals: Tensor, limbs: int, validate: bool) -> tuple[Tensor, bool]:
    """Turns each row of totals into two factors, whose product is 1 / the root mean square."""
    scales = totals.new_empty(totals.shape[0], 2, dtype=torch.float64)
    extension.native.inverse_scales(totals, limbs, scales)
    return scales, False


def rescale(
    values: Tensor, mask: Tensor | None, scales: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Multiplies the values by both factors of a scale. Here alone, None stands for their own."""
    result = per_value(values)
    return result, extension.kernels.rescale(values, mask, scales, result, get_num_threads())
