"""Launches RLCPR's kernels, and turns thresholds into their keys and back, exactly.

The kernels compare keys: non-negative int64 that order like their values. An integer is its own
key, and a float's key is its float64 bits.
"""

import math
import struct
from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads

from ..._core.limits import LARGEST_FLOAT64, LARGEST_INT64
from ..._core.quantiles import NO_KEY, Keys, as_decimal, interpolate, length_keys
from ..._core.types import GateOptions, Layout, RLCPRResult
from . import extension
from .results import per_value, scalar

__all__ = ["gate_keys", "rlcpr"]


def _key(value: float) -> int:
    """Returns the key of a non-negative float."""
    return struct.unpack("q", struct.pack("d", abs(value)))[0]


def _longest_key_within(threshold: float, floats: bool) -> int:
    """Returns the largest key whose length does not exceed the threshold."""
    if threshold < 0:
        return NO_KEY
    if floats:  # An integer threshold may round up.
        return _key(threshold) - (float(threshold) > threshold)
    return min(math.floor(threshold), LARGEST_INT64)


def _poisoned(rewards: Tensor, gated: Tensor, mask: Tensor | None) -> tuple[RLCPRResult, bool]:
    """Returns the result for a batch that is bad as a whole: NaN, and no group penalised."""
    rewards.fill_(math.nan)
    if mask is not None:
        rewards.masked_fill_(~mask, 0)
    return RLCPRResult(rewards, gated.zero_(), scalar(math.nan), scalar(math.nan)), True


def gate_keys(
    posteriors: Tensor, lengths: Tensor, layout: Layout, dtype: torch.dtype
) -> tuple[Keys, Keys] | None:
    """Returns the keys of the lengths and of the groups' ranges, or None for a bad batch."""
    short = extension.native.short_lengths
    counts = None
    if lengths.numel() > short and not lengths.is_floating_point():
        counts = lengths.new_zeros(short, dtype=torch.int64)

    def allocate(groups: int) -> Tensor:
        return lengths.new_empty(groups, dtype=torch.int64)

    inputs = posteriors, lengths, layout, counts, dtype is torch.float64
    ranges, longest, bad = extension.kernels.gate_keys(*inputs, allocate, get_num_threads())
    if bad:
        return None
    by_range = Keys(ranges[ranges != NO_KEY])
    if counts is None or longest >= short:
        return length_keys(lengths, layout.mask), by_range
    return Keys(torch.arange(longest + 1, device="cpu"), counts[: longest + 1]), by_range


def rlcpr(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    layout: Layout,
    options: GateOptions,
    validate: bool,
) -> tuple[RLCPRResult, bool]:
    """Computes RLCPR's rewards."""
    length_quantile, range_quantile, strength, length_threshold, range_threshold = options
    is_base_wide = base_rewards is not None and base_rewards.dtype is torch.float64
    rewards = per_value(base_rewards if is_base_wide else posteriors)  # type: ignore[arg-type]
    gated = empty_like(rewards, dtype=torch.bool)
    floats = lengths.dtype.is_floating_point

    # The thresholds are delta for lengths, and alpha for ranges. Each is given, or is a quantile.
    delta = 0.0 if length_threshold is None else length_threshold.item()
    alpha = 0.0 if range_threshold is None else range_threshold.item()
    if not (abs(delta) <= LARGEST_FLOAT64 and abs(alpha) <= LARGEST_FLOAT64):
        return _poisoned(rewards, gated, layout.mask)
    by_length: Any = as_decimal(length_quantile)
    by_range: Any = as_decimal(range_quantile)
    if length_threshold is not None:
        by_length = _longest_key_within(delta, floats)
    if range_threshold is not None:
        by_range = _key(max(alpha, 0.0))

    inputs = posteriors, lengths, base_rewards, layout, by_length, by_range, strength
    outcome = extension.kernels.apply_gate(*inputs, rewards, gated, get_num_threads())
    if outcome is None:
        return _poisoned(rewards, gated, None)
    is_written, bad, around_length, around_range = outcome
    if not is_written:
        return _poisoned(rewards, gated, layout.mask)
    if length_threshold is None:
        delta = interpolate(length_quantile, around_length, floats)
    if range_threshold is None:
        alpha = interpolate(range_quantile, around_range, are_floats=True)
    return RLCPRResult(rewards, gated, scalar(float(delta)), scalar(alpha)), bad
