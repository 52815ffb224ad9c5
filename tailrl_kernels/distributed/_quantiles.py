"""RLCPR's exact quantiles over all ranks, by radix selection. Only counts are exchanged."""

import inspect
import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.quantiles import Keys, as_typed, interpolate
from .._core.types import Layout, result_dtype
from .._ops.rlcpr import rlcpr_rewards
from ._shards import Shards

_DIGIT_BITS = 16
_DIGITS = 2**_DIGIT_BITS
_SIGNATURE = inspect.signature(rlcpr_rewards)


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
    next_digits = values >> shift & _DIGITS - 1
    totals = (
        next_digits.bincount(minlength=digits)
        if counts is None
        else next_digits.new_zeros(digits).index_add_(0, next_digits, counts)
    )
    return Keys(values, counts), totals


def _select(shards: Shards, keys: Keys, largest: int, q: float) -> tuple[int, int, int]:
    """Returns the count of all ranks' keys, the key at or below a quantile, and how many later ones
    equal it.
    """
    count = rank = prefix = later = 0
    first = max(largest.bit_length() - 1, 0) // _DIGIT_BITS * _DIGIT_BITS

    def count_digits(shift: int, known: int | None, digits: int) -> Tensor:
        nonlocal keys
        keys, counts = _counted(keys, shift, known, digits)
        return counts

    for shift in range(first, -1, -_DIGIT_BITS):
        known, digits = (None, (largest >> shift) + 1) if shift == first else (prefix, _DIGITS)
        ends = shards.add_up(partial(count_digits, shift, known, digits), digits).cumsum(0)
        if shift == first:
            count = int(ends[-1])
            rank = math.floor(as_typed(q) * (count - 1))
        if not count:
            break
        digit = int(torch.searchsorted(ends, rank, right=True))
        later = int(ends[digit]) - rank - 1
        rank -= int(ends[digit - 1]) if digit else 0
        prefix = prefix << _DIGIT_BITS | digit
    return count, prefix, later


def _next_key(keys: Keys, key: int, largest: int) -> Tensor:
    """Returns this rank's least key above `key`, or `largest` if it has none."""
    values, counts = keys
    is_above = values > key if counts is None else (values > key) & (counts > 0)
    return values.where(is_above, largest).min() if len(values) else values.new_tensor(largest)


def _quantile(
    shards: Shards, keys: Keys, q: float, floats: torch.dtype | None, above: bool
) -> Threshold:
    """Returns a quantile of all ranks' keys, which are the bits of `floats`, or else integers.

    `above` chooses the side of it that is compared with.
    """
    values = keys.values
    top = values.max() if len(values) else values.new_zeros(())
    largest = int(shards.reduce(top, dist.ReduceOp.MAX))
    count, key, later = _select(shards, keys, largest, q)
    if count == 0:
        return Threshold(math.nan, 0)
    sides = [key, key]
    if as_typed(q) * (count - 1) % 1 and not later:
        local = shards.together(lambda: _next_key(keys, key, largest))
        sides[1] = int(shards.reduce(local, dist.ReduceOp.MIN))
    if floats is None:
        return Threshold(interpolate(q, (count, sides[0], sides[1]), False), sides[above])
    bits = torch.int64 if floats is torch.float64 else torch.int32
    exact = torch.tensor(sides, dtype=bits, device="cpu").view(floats).double()
    below, higher = exact.view(torch.int64).tolist()
    return Threshold(interpolate(q, (count, below, higher), True), exact[int(above)].item())


class GateKeys(NamedTuple):
    """What one rank adds to RLCPR's thresholds, with its own arguments for them."""

    lengths: Keys
    ranges: Keys  # The bits of `range_type`, since fewer bits need fewer collectives.
    range_type: torch.dtype
    length_quantile: float
    range_quantile: float


def keys_of(arguments: dict[str, Any]) -> GateKeys | None:
    """Returns a rank's keys, or None if its layout, a posterior or a length is bad.

    The groups must be whole.
    """
    bound = _SIGNATURE.bind(**arguments)
    bound.apply_defaults()
    given = bound.arguments
    posteriors = check.values("posteriors", given["posteriors"]).detach()
    lengths = check.values_like("lengths", given["lengths"], posteriors).detach()
    base = given["base_rewards"]
    base = None if base is None else check.values_like("base_rewards", base, posteriors)
    dtype = result_dtype(posteriors, base)
    layout = check.layout(posteriors, *(given[name] for name in Layout._fields))
    length_q, range_q = (
        check.number(name, given[name], high=1.0) for name in ("length_quantile", "range_quantile")
    )
    found = on_backend(cpu.gate_keys, posteriors)(posteriors, lengths, layout, dtype)
    if found is None:
        return None
    by_length, by_range = found
    if dtype is torch.float32:
        by_range = Keys(by_range.values.view(torch.float64).float().view(torch.int32).long())
    return GateKeys(by_length, by_range, dtype, length_q, range_q)


def global_thresholds(shards: Shards, keys: GateKeys, names: list[str]) -> dict[str, Threshold]:
    """Returns the named thresholds of the global batch."""
    are_floats = getattr(torch, shards.columns["lengths"][0]).is_floating_point
    length_type = torch.float64 if are_floats else None
    jobs = {
        "length_threshold": (keys.lengths, keys.length_quantile, length_type, False),
        "range_threshold": (keys.ranges, keys.range_quantile, keys.range_type, True),
    }
    return {name: _quantile(shards, *jobs[name]) for name in names}
