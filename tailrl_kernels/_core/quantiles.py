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
    return Fraction(repr(quantile))


def counts_below(quantiles: Sequence[float], size: int) -> list[int]:
    """For each quantile, how many entropies must be smaller for a prompt to reach it."""
    return [math.ceil(as_typed(quantile) * size) for quantile in quantiles]


class Keys(NamedTuple):
    """Non-negative int64 that order like their values: an integer, or a float's float64 bits."""

    values: Tensor
    counts: Tensor | None = None  # How often each occurs; by default, once.


def length_keys(lengths: Tensor, mask: Tensor | None) -> Keys:
    kept = lengths.reshape(-1) if mask is None else lengths[mask]
    return Keys(kept.double().abs().view(torch.int64) if kept.is_floating_point() else kept.long())


def gate_keys(
    posteriors: Tensor, lengths: Tensor, layout: Layout, dtype: torch.dtype
) -> tuple[Keys, Keys]:
    """Of a good batch's lengths, and of its non-empty groups' ranges once rounded to `dtype`."""
    offsets, ids, mask, _ = layout

    def highest(values: Tensor) -> Tensor:
        values = values if mask is None else values.where(mask, -math.inf)
        if ids is not None:
            numbers, tops = ids.unique(return_inverse=True)[1], torch.full_like(values, -math.inf)
            return tops.scatter_reduce_(0, numbers, values, "amax")
        if offsets is not None:
            return torch.segment_reduce(values, "max", offsets=offsets)
        return values.amax(-1)

    wide = posteriors.double()
    ranges = highest(wide) + highest(-wide) if wide.numel() else wide.reshape(-1)
    return length_keys(lengths, mask), length_keys(ranges.to(dtype), ranges >= 0)
