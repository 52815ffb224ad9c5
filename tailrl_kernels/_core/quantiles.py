"""Quantiles as the decimals that were typed: 0.7 is 7/10, not the float64 nearest to it."""

import math
import struct
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .bad_values import layout_fault, rlcpr_domains
from .types import Layout

NO_KEY = -1  # Below every key, as kNoKey in csrc/arguments.h.
_TWO_KEYS, _TWO_FLOATS = struct.Struct("2q"), struct.Struct("2d")


@lru_cache(maxsize=256)
def as_decimal(quantile: float) -> tuple[int, int]:
    """Returns the digits and the places of the shortest decimal that reads as this float."""
    typed = Decimal(repr(quantile))
    places = -int(typed.as_tuple().exponent)
    return int(Fraction(typed) * 10**places), places


def as_typed(quantile: float) -> Fraction:
    """Returns that decimal as an exact fraction."""
    return Fraction(repr(quantile))


def counts_below(quantiles: Sequence[float], size: int) -> list[int]:
    """Returns, for each quantile, how many entropies must be smaller for a prompt to reach it."""
    return [-(-digits * size // 10**places) for digits, places in map(as_decimal, quantiles)]


def interpolate(quantile: float, neighbours: tuple[int, int, int], are_floats: bool) -> float:
    """Returns a quantile, given the count of values and the keys on either side. It rounds once."""
    count, below, above = neighbours
    if not count:
        return math.nan
    digits, places = as_decimal(quantile)
    whole = 10**places
    share = digits * (count - 1) % whole
    if not are_floats:
        return (below * (whole - share) + above * share) / whole
    low, high = _TWO_FLOATS.unpack(_TWO_KEYS.pack(below, above))
    (a, b), (c, d) = low.as_integer_ratio(), high.as_integer_ratio()
    return (a * d * (whole - share) + c * b * share) / (b * d * whole)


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
) -> tuple[Keys, Keys] | None:
    """Returns the keys whose quantiles are RLCPR's thresholds, or None for a bad batch.

    They are of the lengths, and of the non-empty groups' ranges once those are rounded to `dtype`.
    """
    offsets, ids, mask, _ = layout
    domains = rlcpr_domains(posteriors, lengths, None, None, None)[:2]
    if layout_fault(layout, posteriors.numel()) or any(x.violations(mask).any() for x in domains):
        return None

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
