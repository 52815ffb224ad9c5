"""Launches RLCPR's kernels, and does the exact arithmetic between them in Python's integers.

The kernels compare keys: non-negative int64 that order like their values. An integer is its own
key, and a float's key is its float64 bits.
"""

import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.limits import LARGEST_FLOAT64, LARGEST_INT64
from ..._core.quantiles import Keys, as_typed, counts_below, length_keys
from ..._core.types import GateOptions, Layout, RLCPRResult, result_dtype
from . import extension
from .arrays import Call, output

__all__ = ["entropy_bins", "entropy_cdf", "gate_keys", "retention", "rlcpr"]

_NO_KEY = -1
_NO_OUTPUT = (0, 0, False)


def _key(value: float) -> int:
    """Returns the key of a non-negative float."""
    return struct.unpack("q", struct.pack("d", abs(value)))[0]


def _value(key: int, floats: bool) -> Fraction:
    """Returns the exact value behind a key."""
    return Fraction(struct.unpack("d", struct.pack("q", key))[0] if floats else key)


def _quantile(
    source: tuple[Any, ...] | Tensor, count: int, quantile: float, floats: bool
) -> tuple[int, int, float]:
    """Returns the keys on either side of a quantile, and its value. No key lies between them.

    The source is what `select` reads, or else how often each key occurs.
    """
    if count == 0:
        return 0, 0, math.nan
    position = as_typed(quantile) * (count - 1)
    ranks = [math.floor(position), math.ceil(position)]
    if isinstance(source, Tensor):
        below, above = source.numpy().cumsum().searchsorted(ranks, "right").tolist()
    else:
        below, above = extension.kernels.select(*source, ranks, torch.get_num_threads())
    low, high = _value(below, floats), _value(above, floats)
    return below, above, float(low + (high - low) * (position - ranks[0]))


def _longest_key_within(threshold: float, floats: bool) -> int:
    """Returns the largest key whose length does not exceed the threshold."""
    if threshold < 0:
        return _NO_KEY
    if floats:  # An integer threshold may round up.
        return _key(threshold) - (float(threshold) > threshold)
    return min(math.floor(threshold), LARGEST_INT64)


def _poisoned(rewards: Tensor, gated: Tensor, mask: Tensor | None) -> tuple[RLCPRResult, bool]:
    """Returns the result for a batch that is bad as a whole: NaN, and no group penalised."""
    rewards.fill_(math.nan)
    if mask is not None:
        rewards.masked_fill_(~mask, 0)
    nan = rewards.new_full((), math.nan, dtype=torch.float64)
    return RLCPRResult(rewards, gated.zero_(), nan, nan.clone()), True


class _GroupStats(NamedTuple):
    """What the first pass finds."""

    extremes: Tensor  # Keys, [3, groups]: the shortest length, the longest, and the range.
    kept: int
    longest: int
    is_bad: bool
    counts: Tensor | None  # Of each length, if they were counted.


def _group_stats(
    call: Call, posteriors: Tensor, lengths: Tensor, groups: Any, is_wide: bool
) -> _GroupStats:
    """Runs the first pass, which finds each group's extremes and may count the lengths."""
    extremes = posteriors.new_empty((3, groups[1]), dtype=torch.int64)
    short = extension.native.short_lengths
    counts = None
    if lengths.numel() > short and not lengths.is_floating_point():
        counts = extremes.new_zeros(short)
    arrays = call.array(posteriors), call.array(lengths)
    addresses = extremes.data_ptr(), 0 if counts is None else counts.data_ptr()
    kept, longest, is_bad = extension.kernels.group_extremes(
        *arrays, groups, *addresses, is_wide, torch.get_num_threads()
    )
    counts = None if counts is None or longest >= short else counts[: longest + 1]
    return _GroupStats(extremes, kept, longest, is_bad, counts)


def gate_keys(
    posteriors: Tensor, lengths: Tensor, layout: Layout, dtype: torch.dtype
) -> tuple[Keys, Keys]:
    """Returns the keys of the lengths and of the groups' ranges, for `distributed`."""
    call = Call()
    found = _group_stats(
        call,
        posteriors,
        lengths,
        groups=call.groups(posteriors, layout),
        is_wide=dtype is torch.float64,
    )
    ranges = Keys(found.extremes[2][found.extremes[2] != _NO_KEY])
    if found.counts is None:
        return length_keys(lengths, layout.mask), ranges
    return Keys(torch.arange(len(found.counts), device="cpu"), found.counts), ranges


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
    kernels = extension.kernels
    threads = torch.get_num_threads()
    call = Call()
    rewards = posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base_rewards))
    gated = torch.empty_like(rewards, dtype=torch.bool)
    groups = call.groups(posteriors, layout)
    if groups is None:
        return _poisoned(rewards, gated, None)

    # First pass: each group's shortest and longest length, and the range of its posteriors.
    posterior_array, length_array = call.array(posteriors), call.array(lengths)
    extremes, kept, longest, bad, counts = _group_stats(
        call, posteriors, lengths, groups, is_wide=output(rewards)[2]
    )
    given = [t.item() for t in (length_threshold, range_threshold) if t is not None]
    if (bad and len(given) < 2) or not all(abs(t) <= LARGEST_FLOAT64 for t in given):
        return _poisoned(rewards, gated, layout.mask)

    # The thresholds: delta for lengths, and alpha for ranges.
    floats = lengths.is_floating_point()
    if length_threshold is None:
        source = length_array, groups[-1], lengths.numel(), longest
        length_key, _, delta = _quantile(
            source if counts is None else counts, kept, length_quantile, floats
        )
    else:
        delta = given[0]
        length_key = _longest_key_within(delta, floats)
    if range_threshold is None:
        ranges = extremes[2]
        source = call.array(ranges), None, len(ranges), _key(1.0)
        filled = kernels.key_stats(source[0], len(ranges), threads)[0]
        _, range_key, alpha = _quantile(source, filled, range_quantile, floats=True)
    else:
        alpha = given[-1]
        range_key = _key(max(alpha, 0.0))

    # Second pass: the penalty.
    base = posterior_array if base_rewards is None else call.array(base_rewards)
    inputs = base, length_array, groups, extremes.data_ptr()
    bad |= kernels.penalize(
        *inputs, length_key, range_key, strength, output(rewards), gated.data_ptr(), threads
    )
    thresholds = (rewards.new_full((), t, dtype=torch.float64) for t in (delta, alpha))
    return RLCPRResult(rewards, gated, *thresholds), bad


def _find_edges(
    call: Call, entropies: Tensor, quantiles: Sequence[float]
) -> tuple[Any, int, list[int]] | None:
    """Returns the opening arguments of the bin kernel, or None if an entropy is bad.

    At least c entropies are below h exactly when h is above the c-th smallest.
    """
    array = call.array(entropies)
    size = len(entropies)
    threads = torch.get_num_threads()
    _, largest, bad = extension.kernels.key_stats(array, size, threads)
    if bad:
        return None
    ranks = [count - 1 for count in counts_below(quantiles, size) if count > 0]
    keys = extension.kernels.select(array, None, size, largest, ranks, threads) if ranks else []
    return array, size, [_NO_KEY] * (len(quantiles) - len(ranks)) + keys


def entropy_cdf(entropies: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Computes the share of the entropies that are below each."""
    result = entropies.new_empty(entropies.shape, dtype=result_dtype(entropies))
    call = Call()
    return result, len(result) > 0 and extension.kernels.cdf(
        call.array(entropies), len(result), output(result), torch.get_num_threads()
    )


def entropy_bins(
    entropies: Tensor, quantiles: Sequence[float], validate: bool
) -> tuple[Tensor, bool]:
    """Computes each prompt's bin."""
    bins = entropies.new_empty(entropies.shape, dtype=torch.int64)
    call = Call()
    edges = _find_edges(call, entropies, quantiles)
    if edges is None:
        return bins.fill_(-1), True
    extension.kernels.bin(*edges, bins.data_ptr(), 0, 0, _NO_OUTPUT, torch.get_num_threads())
    return bins, False


def retention(
    entropies: Tensor, quantiles: Sequence[float], filter_rates: Sequence[float], validate: bool
) -> tuple[Tensor, bool]:
    """Computes each prompt's probability: one pass counts the bins, and a second writes."""
    result = entropies.new_empty(entropies.shape, dtype=result_dtype(entropies))
    call = Call()
    edges = _find_edges(call, entropies, quantiles)
    if edges is None:
        return result.fill_(math.nan), True
    threads = torch.get_num_threads()
    counts = entropies.new_zeros(len(filter_rates), dtype=torch.int64)
    extension.kernels.bin(*edges, 0, counts.data_ptr(), 0, _NO_OUTPUT, threads)
    weights = 1 - entropies.new_tensor(filter_rates, dtype=torch.float64)
    total = math.fsum((weights * counts).tolist())
    if total == 0:
        return result.fill_(math.nan), len(result) > 0
    table = weights / total
    extension.kernels.bin(*edges, 0, 0, table.data_ptr(), output(result), threads)
    return result, False
