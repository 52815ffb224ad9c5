"""Launches the kernels for several reward functions."""

import math
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._core import squares
from ..._core.limits import LARGEST_FLOAT32
from ..._core.types import Combination, Layout, result_dtype
from . import extension
from .arrays import Call, output

__all__ = ["combine", "deviation_totals"]


def _in_order(
    call: Call, rewards: Tensor, layout: Layout, present: Tensor | None
) -> tuple[Any, Any] | None:
    """Returns the kernels' first two arguments, or None for a bad layout.

    They take no scattered groups, so rewards by id are gathered first.
    """
    groups = call.groups(rewards[..., 0], layout)
    if groups is None:
        return None
    if call.order is not None:
        rewards = rewards.index_select(0, call.order)
        present = present if present is None else present.index_select(0, call.order)
    flat = (None if x is None else x.contiguous() for x in (rewards, present))
    return (*map(call.held_array, flat), rewards.shape[-1]), (*groups[:4], 0, None)


def deviation_totals(
    rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Adds up each function's squared deviations from its groups' means, as a row of totals."""
    totals = rewards.new_zeros(rewards.shape[-1], squares.LENGTH, dtype=torch.int64)
    call = Call()
    inputs = _in_order(call, rewards, layout, present)
    if inputs is None:
        totals[:, 1] = 1
    elif rewards.numel():
        extension.kernels.deviation_totals(*inputs, totals.data_ptr(), get_num_threads())
    return totals, False


def combine(
    rewards: Tensor, layout: Layout, present: Tensor | None, how: Combination, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the weighted sum of the scaled functions."""
    result = rewards.new_empty(rewards.shape[:-1], dtype=result_dtype(rewards))
    call = Call()
    (units, gains) = how.scales.T.tolist()
    weights = how.weights.tolist()
    is_bad = any(map(math.isnan, gains)) or not all(abs(w) <= LARGEST_FLOAT32 for w in weights)
    inputs = None if is_bad else _in_order(call, rewards, layout, present)
    if inputs is None:
        return result.fill_(math.nan), True
    spare = [0.0] * (-len(units) % 4)
    factors = units + spare, [g * w for g, w in zip(gains, weights, strict=True)] + spare
    if result.numel():
        extension.kernels.combine(*inputs, *factors, how.center, output(result), get_num_threads())
    if call.order is not None:
        result = torch.empty_like(result).scatter_(0, call.order, result)
    return result, False
