"""Quantiles as the decimals that were typed: 0.7 is 7/10, not the float64 nearest to it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .types import Layout


@lru_cache(maxsize=256)
def as_typed(quantile: float) -> Fraction:
    """Returns the shortest decimal that reads as this float, exactly."""
    return Fraction(repr(quantile))


def counts_below(quantiles: Sequence[float], size: int) -> list[int]:
    """Returns, for each quantile, how many entropies must be smaller for a prompt to reach it."""
    return [math.ceil(as_typed(quantile) * size) for quantile in quantiles]


class Keys(NamedTuple):
    """Non-negative int64 that order like their values: an integer, or a float's float64 bits."""

    values: Tensor
    counts: Tensor | None = None  # How often each occurs; by default, once.


def length_keys(lengths: Tensor, mask: Tensor | None) -> Keys:
    """Returns the keys of the non-negative values that the mask keeps."""
    kept = lengths.reshape(-1) if mask is None else lengths[mask]
    return Keys(kept.double().abs().view(torch.int64) if kept.is_floating_point() else kept.long())


def gate_keys(
    posteriors: Tensor, lengths: Tensor, layout: Layout, dtype: torch.dtype
) -> tuple[Keys, Keys]:
    """Returns the keys whose quantiles are RLCPR's thresholds, for a batch without bad values.

    They are of the lengths, and of the non-empty groups' ranges once those are rounded to `dtype`.
    """
    offsets, ids, mask, _ = layout

    def highest(values: Tensor) -> Tensor:
        values = values if mask is None else values.where(mask, -math.inf)
        if ids is not None:
            numbers = ids.unique(return_inverse=True)[1]
            tops = torch.full_like(values, -math.inf)
            return tops.scatter_reduce_(0, numbers, values, "amax")
        if offsets is not None:
            return torch.segment_reduce(values, "max", offsets=offsets)
        return values.amax(-1)

    wide = posteriors.double()
    ranges = highest(wide) + highest(-wide) if wide.numel() else wide.reshape(-1)
    return length_keys(lengths, mask), length_keys(ranges.to(dtype), ranges >= 0)
