"""Launches the kernels for advantages and measures."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from ..._core.bad_values import Domain
from ..._core.limits import largest_value
from ..._core.types import Binomial, Harmonic, Layout, MomentOptions, RankOptions, Summary, is_dense
from . import extension
from .results import per_group, per_value, shaped

__all__ = ["best_of_k", "broadcast", "moments", "rank", "summarize", "tail_probability"]

_FEW_THRESHOLDS = 48  # Up to here, a comparison with each is quicker than a search among them.


def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Computes a rank estimator's advantages, or with `grad` their gradient."""
    weights, center, scale = options
    if type(weights) is Harmonic:
        kernel = extension.kernels.harmonic_rank
    elif type(weights) is Binomial:
        kernel = extension.kernels.binomial_rank
    else:
        kernel = extension.kernels.table_rank
    result = per_value(rewards)
    return result, kernel(rewards, grad, layout, *weights, center, scale, result, get_num_threads())


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Computes (reward - mean) / divisor, or with `grad` its gradient."""
    divisor, eps, correction = options
    result = per_value(rewards)
    return result, extension.kernels.moments(
        rewards, grad, layout, divisor, eps, correction, result, get_num_threads()
    )


def best_of_k(
    rewards: Tensor, layout: Layout, ks: Sequence[int], validate: bool
) -> tuple[Tensor, bool]:
    """Computes Best-of-k for each group and each k."""
    allocate = per_group(rewards, is_dense(layout), (len(ks),))
    return extension.kernels.best_of_k(rewards, layout, ks, allocate, get_num_threads())


def tail_probability(
    rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the share of each group above a threshold, or above each of a vector of them."""
    dtype = thresholds.dtype
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    levels = thresholds if dtype is exact else thresholds.to(exact)
    order = None
    if levels.numel() > _FEW_THRESHOLDS:  # A NaN among them would mislead the search for others.
        levels = levels.nan_to_num(math.inf, math.inf, -math.inf)
        order = levels.argsort()
    allocate = per_group(rewards, is_dense(layout), thresholds.shape)
    given = levels, dtype.is_floating_point, largest_value(dtype), order
    shares, bad = extension.kernels.tails(rewards, layout, *given, allocate, get_num_threads())
    if bad:
        shares.masked_fill_(Domain("thresholds", thresholds).violations(), math.nan)
    return shares, bad


def summarize(advantages: Tensor, layout: Layout, validate: bool) -> tuple[Summary, bool]:
    """Computes the totals behind `diagnostics`."""
    total = Summary(*extension.kernels.summarize(advantages, layout, get_num_threads()))
    if math.isnan(total.norm):
        return total, True
    may_be_bad = total.norm >= largest_value(advantages.dtype)  # No value exceeds the norm.
    if may_be_bad and Domain("advantages", advantages).violations(layout.mask).any():
        return total._replace(norm=math.nan), True
    return total, False


def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Gives each token its row's advantage, times its weight in the mask."""
    result = shaped(response_mask.shape, advantages)
    return result, extension.kernels.broadcast(advantages, response_mask, result, get_num_threads())
