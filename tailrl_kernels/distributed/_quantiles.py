"""RLCPR's exact quantiles over all ranks, by radix selection. Only counts are exchanged."""

import inspect
import math
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.quantiles import Keys, as_typed
from .._ops.rlcpr import rlcpr_rewards
from ._shards import Shards

_DIGIT_BITS = 16
_DEFAULTS = {name: p.default for name, p in inspect.signature(rlcpr_rewards).parameters.items()}


class Threshold(NamedTuple):
    """A quantile of the global batch."""

    value: float
    # An order statistic beside it. No value of the batch lies between, so it gives the same gates.
    compared: float


def _counted(keys: Keys, shift: int, prefix: int | None, digits: int) -> tuple[Keys, Tensor]:
    """Returns the keys that start with the digits found so far, and how often each next digit
    occurs.
    """
    values, counts = keys
    if prefix is not None:
        at = (values >> shift + _DIGIT_BITS == prefix).nonzero()[:, 0]
        values = values[at]
        counts = None if counts is None else counts[at]
    next_digits = values >> shift & 2**_DIGIT_BITS - 1
    totals = (
        next_digits.bincount(minlength=digits)
        if counts is None
        else next_digits.new_zeros(digits).index_add_(0, next_digits, counts)
    )
    return Keys(values, counts), totals


def _select(shards: Shards, keys: Keys, largest: int, rank: int) -> tuple[int, int]:
    """Returns the key at a position in all ranks' sorted keys, and how many later ones equal it."""
    prefix = 0
    first = max(largest.bit_length() - 1, 0) // _DIGIT_BITS * _DIGIT_BITS
    for shift in range(first, -1, -_DIGIT_BITS):
        known = (None, (largest >> shift) + 1) if shift == first else (prefix, 2**_DIGIT_BITS)
        keys, counts = shards.together(partial(_counted, keys, shift, *known))
        ends = shards.reduce(counts).cumsum(0)
        digit = int(torch.searchsorted(ends, rank, right=True))
        later = int(ends[digit]) - rank - 1
        rank -= int(ends[digit - 1]) if digit else 0
        prefix = prefix << _DIGIT_BITS | digit
    return prefix, later


def _next_key(keys: Keys, key: int, largest: int) -> Tensor:
    """Returns this rank's least key above `key`, or `largest` if it has none."""
    values, counts = keys
    is_above = values > key if counts is None else (values > key) & (counts > 0)
    return values.where(is_above, largest).min() if len(values) else values.new_tensor(largest)


def _quantile(shards: Shards, keys: Keys, q: float, are_floats: bool, above: bool) -> Threshold:
    """Returns a quantile of all ranks' keys.

    `above` chooses the side of it that is compared with.
    """
    values, counts = keys
    count = int(shards.reduce(values.new_tensor(len(values)) if counts is None else counts.sum()))
    if count == 0:
        return Threshold(math.nan, 0)
    top = values.max() if len(values) else values.new_zeros(())
    position = as_typed(float(q)) * (count - 1)
    largest = int(shards.reduce(top, dist.ReduceOp.MAX))
    key, later = _select(shards, keys, largest, math.floor(position))
    sides = [key, key]
    if position % 1 and not later:
        local = shards.together(lambda: _next_key(keys, key, largest))
        sides[1] = int(shards.reduce(local, dist.ReduceOp.MIN))
    low, high = values.new_tensor(sides).view(torch.float64).tolist() if are_floats else sides
    value = Fraction(low) + (Fraction(high) - Fraction(low)) * (position % 1)
    return Threshold(float(value), high if above else low)


def global_thresholds(
    shards: Shards, arguments: dict[str, Any], names: list[str], dtype: torch.dtype
) -> dict[str, Threshold]:
    """Returns the named thresholds of the global batch.

    The arguments must be good, and their groups whole. `dtype` is that of the result.
    """
    given = _DEFAULTS | arguments
    posteriors, lengths = (check.values(name, given[name]) for name in ("posteriors", "lengths"))
    layout = check.layout(posteriors, given["offsets"], given["group_ids"], given["mask"], None)
    gate_keys = on_backend(cpu.gate_keys, posteriors)
    by_length, by_range = shards.together(lambda: gate_keys(posteriors, lengths, layout, dtype))
    are_floats = getattr(torch, shards.columns["lengths"][0]).is_floating_point
    jobs = {
        "length_threshold": (by_length, given["length_quantile"], are_floats, False),
        "range_threshold": (by_range, given["range_quantile"], True, True),
    }
    return {name: _quantile(shards, *jobs[name]) for name in names}
