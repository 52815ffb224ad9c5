"""Launches the kernels for advantages and measures."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._core.bad_values import Domain
from ..._core.limits import largest_value
from ..._core.types import (
    PLAIN_ROWS,
    Binomial,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    Summary,
    WeightTable,
    result_dtype,
)
from . import extension
from .arrays import Call, float32_rows, output

__all__ = ["best_of_k", "broadcast", "moments", "rank", "summarize", "tail_probability"]

_FEW_THRESHOLDS = 48  # Up to here, a comparison with each is quicker than a search among them.


def _per_rollout(
    kernel: Callable[..., Any], rewards: Tensor, grad: Tensor | None, layout: Layout, options: Any
) -> tuple[Tensor, bool]:
    """Runs a kernel that has a result for each rollout.

    Returns that, and whether anything was bad.
    """
    quick = float32_rows(rewards) if layout is PLAIN_ROWS and grad is None else None
    if quick:
        result, values, groups, out = quick
        return result, kernel(values, None, groups, options, out, get_num_threads())
    result = torch.empty_like(
        rewards, dtype=result_dtype(rewards), memory_format=torch.contiguous_format
    )
    call = Call()
    groups = call.groups_or_ids(rewards, layout)
    if groups is not None:
        inputs = call.array(rewards), call.array(grad), groups
        bad = kernel(*inputs, options, output(result), get_num_threads())
        if bad is not None:
            return result, bad
    return result.fill_(math.nan), True


@lru_cache(64, typed=True)
def _computed_weights(weights: Harmonic | Binomial, center: bool, scale: bool) -> Any:
    """Returns the kernel's options for TailRL or PKPO.

    They are cached, since passing keywords to C++ would take a tenth of a small call's time.
    """
    if isinstance(weights, Harmonic):
        return extension.native.RankOptions(floor=weights.floor, center=center, scale=scale)
    return extension.native.RankOptions(ks=[weights.k], center=center, scale=scale)


@lru_cache(64)
def _tabulated(table: tuple[int, int, int], center: bool, scale: bool) -> Any:
    """Returns the kernel's options for a table of weights, which is given by its addresses."""
    return extension.native.RankOptions(table=table, center=center, scale=scale)


def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Computes a rank estimator's advantages, or with `grad` their gradient."""
    weights, center, scale = options
    if isinstance(weights, WeightTable):
        values, starts = weights
        native_options = _tabulated(
            (values.data_ptr(), starts.data_ptr(), starts.numel()), center, scale
        )
    else:
        native_options = _computed_weights(weights, center, scale)
    return _per_rollout(extension.kernels.rank, rewards, grad, layout, options=native_options)


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Computes (reward - mean) / divisor, or with `grad` its gradient."""
    return _per_rollout(extension.kernels.moments, rewards, grad, layout, options)


def _per_group(
    kernel: Callable[..., bool], rewards: Tensor, layout: Layout, columns: int
) -> tuple[Tensor, bool]:
    """Runs ``kernel(rewards, groups, result, threads)``, which has `columns` results for each
    group.
    """
    call = Call()
    groups = call.groups(rewards, layout)
    count = len(call.offsets) - 1 if groups is None else groups[1]
    shape = *layout.result_shape(rewards, count), columns
    result = rewards.new_empty(shape, dtype=result_dtype(rewards))
    if groups is None:
        return result.fill_(math.nan), True
    bad = kernel(call.array(rewards), groups, output(result), get_num_threads())
    return call.by_id(result, layout), bad


def best_of_k(
    rewards: Tensor, layout: Layout, ks: Sequence[int], validate: bool
) -> tuple[Tensor, bool]:
    """Computes Best-of-k for each group and each k."""

    def kernel(values: Any, groups: Any, *rest: Any) -> bool:
        options = extension.native.RankOptions(ks=ks, best_of_k=True)
        return extension.kernels.rank(values, None, groups, options, *rest)

    return _per_group(kernel, rewards, layout, len(ks))


def tail_probability(
    rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the share of each group above each threshold."""
    floats = thresholds.is_floating_point()
    count = len(thresholds)
    levels = (thresholds.double() if floats else thresholds.long()).contiguous()
    order = None
    if count > _FEW_THRESHOLDS:  # A NaN among them would mislead the search for the others.
        levels = levels.nan_to_num(math.inf, math.inf, -math.inf)
        order = levels.argsort()

    def kernel(values: Any, groups: Any, *rest: Any) -> bool:
        given = levels.data_ptr(), floats, count, 0 if order is None else order.data_ptr()
        return extension.kernels.tails(values, groups, *given, *rest)

    shares, bad = _per_group(kernel, rewards, layout, count)
    bad_columns = Domain("thresholds", thresholds).violations()
    if bad_columns.any():
        return shares.masked_fill_(bad_columns, math.nan), True
    return shares, bad


def summarize(advantages: Tensor, layout: Layout, validate: bool) -> tuple[Summary, bool]:
    """Computes the totals behind `diagnostics`."""
    call = Call()
    groups = call.groups(advantages, layout)
    if groups is None:
        return Summary(0, groups=0, with_signal=0, effective=0.0, norm=math.nan), True
    total = Summary(*extension.kernels.summarize(call.array(advantages), groups, get_num_threads()))
    may_be_bad = not total.norm < largest_value(advantages.dtype)  # No value exceeds the norm.
    if may_be_bad and Domain("advantages", advantages).violations(layout.mask).any():
        return total._replace(norm=math.nan), True
    return total, False


def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Gives each token its row's advantage, times its weight in the mask."""
    result = advantages.new_empty(response_mask.shape, dtype=result_dtype(advantages))
    call = Call()
    inputs = call.array(advantages), call.array(response_mask)
    return result, result.numel() > 0 and extension.kernels.broadcast(
        *inputs, *result.shape, output(result), get_num_threads()
    )
