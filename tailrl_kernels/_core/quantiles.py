"""Quantiles as the decimals that were typed: 0.7 is 7/10, not the float64 nearest to it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache


@lru_cache(maxsize=256)
def as_typed(quantile: float) -> Fraction:
    return Fraction(repr(quantile))


def counts_below(quantiles: Sequence[float], size: int) -> list[int]:
    """For each quantile, how many entropies must be smaller for a prompt to reach it."""
    return [math.ceil(as_typed(quantile) * size) for quantile in quantiles]
