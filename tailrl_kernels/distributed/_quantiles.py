"""RLCPR's exact quantiles over all ranks, by radix selection. Only counts are exchanged."""

import inspect
import math
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.bad_values import rlcpr_domains
from .._core.quantiles import as_typed
from .._ops.rlcpr import rlcpr_rewards
from ._shards import Shards

_DIGIT_BITS = 16
_DEFAULTS = {name: p.default for name, p in inspect.signature(rlcpr_rewards).parameters.items()}


class Threshold(NamedTuple):
    value: float
    # An order statistic beside it. No value of the batch lies between, so it gives the same gates.
    compared: float


def _reduce(shards: Shards, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    values = values.to(shards.device)
    dist.all_reduce(values, operation, shards.group)
    return values


def _counted(keys: Tensor, shift: int, prefix: int | None) -> tuple[Tensor, Tensor]:
    """The keys that start with the digits found so far, and how often each next digit occurs."""
    if prefix is not None:
        keys = keys[keys >> shift + _DIGIT_BITS == prefix]
    return keys, (keys >> shift & 2**_DIGIT_BITS - 1).bincount(minlength=2**_DIGIT_BITS)


def _select(shards: Shards, keys: Tensor, largest: int, rank: int) -> int:
    """The key of a rank among those of all ranks."""
    prefix = 0
    for shift in reversed(range(0, max(largest.bit_length(), 1), _DIGIT_BITS)):
        is_first = shift + _DIGIT_BITS >= largest.bit_length()
        keys, counts = shards.together(partial(_counted, keys, shift, None if is_first else prefix))
        ends = _reduce(shards, counts).cumsum(0)
        digit = int((ends <= rank).sum())
        rank -= int(ends[digit - 1]) if digit else 0
        prefix = prefix << _DIGIT_BITS | digit
    return prefix


def _keys(values: Tensor, are_floats: bool) -> Tensor:
    """An integer itself, or a float's float64 bits."""
    return values.double().abs().view(torch.int64) if are_floats else values.long()


def _quantile(shards: Shards, keys: Tensor, q: float, are_floats: bool, above: bool) -> Threshold:
    count = int(_reduce(shards, keys.new_tensor(len(keys))))
    if count == 0:
        return Threshold(math.nan, 0)
    top = keys.max() if len(keys) else keys.new_zeros(())
    position, largest = (
        as_typed(float(q)) * (count - 1),
        int(_reduce(shards, top, dist.ReduceOp.MAX)),
    )
    sides = [_select(shards, keys, largest, f(position)) for f in (math.floor, math.ceil)]
    low, high = keys.new_tensor(sides).view(torch.float64).tolist() if are_floats else sides
    value = Fraction(low) + (Fraction(high) - Fraction(low)) * (position % 1)
    return Threshold(float(value), high if above else low)


def _ranges(shards: Shards, dtype: torch.dtype) -> Tensor:
    """Of the non-empty groups."""
    offsets, _, mask, _ = shards.layout
    posteriors = shards.arguments["posteriors"].double()
    if posteriors.numel() == 0:
        return posteriors.view(-1)

    def highest(values: Tensor) -> Tensor:
        values = values if mask is None else values.where(mask, -math.inf)
        return (
            values.amax(-1)
            if offsets is None
            else torch.segment_reduce(values, "max", offsets=offsets)
        )

    ranges = highest(posteriors) + highest(-posteriors)
    return ranges[ranges >= 0].to(dtype)


def global_thresholds(
    shards: Shards, names: list[str], dtype: torch.dtype
) -> dict[str, Threshold] | None:
    """None if a rank has a bad posterior or length. `dtype` is that of the result."""
    given, mask = _DEFAULTS | shards.arguments, shards.layout.mask
    lengths = given["lengths"]
    if not given["validate"]:
        domains = rlcpr_domains(given["posteriors"], lengths, None, None, None)[:2]
        is_bad = shards.together(
            lambda: torch.stack([d.violations(mask).any() for d in domains]).sum()
        )
        if _reduce(shards, is_bad + shards.own_result.length_threshold.isnan()) > 0:
            return None
    found = {}
    if "length_threshold" in names:
        are_floats = getattr(torch, shards.columns["lengths"][0]).is_floating_point
        keys = shards.together(
            lambda: _keys(lengths.reshape(-1) if mask is None else lengths[mask], are_floats)
        )
        found["length_threshold"] = _quantile(
            shards, keys, given["length_quantile"], are_floats, False
        )
    if "range_threshold" in names:
        keys = shards.together(lambda: _keys(_ranges(shards, dtype), True))
        found["range_threshold"] = _quantile(shards, keys, given["range_quantile"], True, True)
    return found
