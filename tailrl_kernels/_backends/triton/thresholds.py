"""RLCPR's thresholds, from counts that only the device knows.

A threshold is a float64 to report and a key to compare with. No key of the batch lies between the
two order statistics around a quantile, so comparing with one of them decides the gate exactly.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..._core.quantiles import as_typed
from .launch import kernel
from .numbers import from_key, minus
from .select import select


@kernel
def place_quantile(
    count: tl.tensor,
    ranks: tl.tensor,
    share: tl.tensor,
    numerator: tl.int64,
    denominator: tl.int64,
    excess: tl.float64,
) -> None:
    """Splits (numerator / denominator + excess) * (count - 1) into ranks and a share, exactly.

    float64 finds the whole part to within 1. The remainder is then small, so it is right although
    the products wrap round.
    """
    last, divisor = tl.maximum(tl.load(count) - 1, 0), denominator.to(tl.int64)
    whole = (numerator.to(tl.float64) / divisor.to(tl.float64) * last.to(tl.float64)).to(tl.int64)
    remainder = numerator * last - whole * divisor
    drift = tl.full((), excess, tl.float64) * last.to(tl.float64)
    step = (remainder >= divisor).to(tl.int64) - (remainder < 0).to(tl.int64)
    whole, remainder = whole + step, remainder - step * divisor
    just_short = (remainder == 0) & (drift < 0)
    whole, remainder = whole - just_short.to(tl.int64), tl.where(just_short, divisor, remainder)
    tl.store(ranks, whole)
    tl.store(ranks + 1, whole + ((remainder > 0) | (drift > 0)).to(tl.int64))
    tl.store(share, remainder.to(tl.float64) / divisor.to(tl.float64) + drift)


@kernel
def interpolate(
    count: tl.tensor, keys: tl.tensor, share: tl.tensor, value: tl.tensor, DTYPE: tl.constexpr
) -> None:
    low, high = from_key(tl.load(keys), DTYPE), from_key(tl.load(keys + 1), DTYPE)
    between = low.to(tl.float64) + tl.load(share) * minus(high, low, tl.float64)
    tl.store(value, tl.where(tl.load(count) > 0, between, float("nan")))


def quantile(
    values: Tensor,
    mask: Tensor | None,
    count: Tensor,
    largest: Tensor | None,
    key_bytes: int,
    key_type: tl.dtype,
    q: float,
) -> tuple[Tensor, Tensor]:
    """The quantile of `count` keys as a float64, and the keys on either side of it."""
    # No fraction with a smaller denominator lies strictly between q and its best approximation.
    near = as_typed(q).limit_denominator(2**60)
    ranks = count.new_empty(2)
    share, value = (count.new_empty((), dtype=torch.float64) for _ in range(2))
    fraction = near.numerator, near.denominator, float(as_typed(q) - near)
    place_quantile[(1,)](count, ranks, share, *fraction, num_warps=1)
    keys, _ = select(values, mask, ranks, largest, key_bytes)
    interpolate[(1,)](count, keys, share, value, key_type, num_warps=1)
    return value, keys
