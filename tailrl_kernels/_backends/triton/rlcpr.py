"""RLCPR's two passes over the batch: each group's extremes, then the gate and the penalty."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Layout, RLCPRResult, result_dtype
from .launch import BAD_VALUE, flat, kernel, on_own_device
from .numbers import INT64_MAX, NO_KEY, any_in_row, from_key, is_good, minus, report, to_key, widen
from .schedule import LOOP_DEPTH, Schedule, count_kept, find_groups, find_rollouts, launch_looping
from .select import key_bytes
from .thresholds import quantile
from .tiles import dealt_slots, load_by_thread, store_by_thread

BAD_RANGE = tl.constexpr(2.0)  # Real ranges are in [0, 1], and that of an empty group is -1.


@triton.jit
def _extend(
    low: tl.tensor, high: tl.tensor, keys: tl.tensor, kept: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.minimum(low, tl.min(tl.where(kept, keys, INT64_MAX), 1, keep_dims=True))
    return low, tl.maximum(high, tl.max(tl.where(kept, keys, NO_KEY), 1, keep_dims=True))


@kernel
def group_extremes(
    offsets: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.int64,
    dense_width: tl.int64,
    posteriors: tl.tensor,
    lengths: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    ranges: tl.tensor,
    survey: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`survey` gathers the kept rollouts, the non-empty groups, and the largest length's key."""
    group, start, size, live = find_groups(
        offsets, listed, listed_count, status, dense_groups, dense_width, GROUPS
    )
    end, lanes = tl.max(size), dealt_slots(WIDTH, LOOP_DEPTH)
    n = tl.zeros((GROUPS, 1), tl.int64)
    low_p, high_p, low_length, high_length = n + INT64_MAX, n + NO_KEY, n + INT64_MAX, n + NO_KEY
    first = tl.zeros((), tl.int64)
    while first < end:
        at, _, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        keys = to_key(load_by_thread(posteriors, at, kept, LOOP_DEPTH))
        low_p, high_p = _extend(low_p, high_p, keys, kept)
        keys = to_key(load_by_thread(lengths, at, kept, LOOP_DEPTH))
        low_length, high_length = _extend(low_length, high_length, keys, kept)
        n += count_kept(kept, mask, size - first)
        first += WIDTH

    DTYPE: tl.constexpr = posteriors.dtype.element_ty
    top = from_key(high_p, DTYPE)
    bad = (n > 0) & ((low_p < 0) | (low_length < 0) | (top > 1))
    report(status, bad, BAD_VALUE)
    spread = tl.where(bad, BAD_RANGE, minus(top, from_key(low_p, DTYPE), tl.float64))
    tl.store(shortest + group, low_length, live)
    tl.store(longest + group, high_length, live)
    tl.store(ranges + group, spread, n > 0)
    if end > 0:
        tl.atomic_add(survey, tl.sum(n), sem="relaxed")
        tl.atomic_add(survey + 1, tl.sum((n > 0).to(tl.int64)), sem="relaxed")
        tl.atomic_max(survey + 2, tl.max(high_length), sem="relaxed")


@triton.jit
def _exceeds(length: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """length > threshold, without rounding an integer length."""
    if length.dtype == tl.int64:
        whole = tl.floor(tl.minimum(tl.maximum(threshold, -1.0), 2.0**63))
        fits = whole < 2.0**63
        return length > tl.where(fits, tl.where(fits, whole, 0).to(tl.int64), INT64_MAX)
    else:
        return length > threshold


@kernel
def penalize(
    offsets: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.int64,
    dense_width: tl.int64,
    base: tl.tensor,
    lengths: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    ranges: tl.tensor,
    length_threshold: tl.tensor,
    length_keys: tl.tensor,
    range_threshold: tl.tensor,
    range_keys: tl.tensor,
    spoilt: tl.tensor,
    rewards: tl.tensor,
    gated: tl.tensor,
    strength: tl.float64,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A threshold comes with keys if it is a quantile. Only gated groups read their lengths."""
    group, start, size, live = find_groups(
        offsets, listed, listed_count, status, dense_groups, dense_width, GROUPS
    )
    end, lanes = tl.max(size), dealt_slots(WIDTH, LOOP_DEPTH)
    DTYPE: tl.constexpr = lengths.dtype.element_ty
    low_key, spread = tl.load(shortest + group, live, 0), tl.load(ranges + group, live, -1)
    low, high = from_key(low_key, DTYPE), from_key(tl.load(longest + group, live, 0), DTYPE)
    if length_keys is None:
        is_long = _exceeds(low, tl.load(length_threshold))
    else:
        is_long = low_key > tl.load(length_keys)
    if range_keys is None:
        is_narrow = spread.to(tl.float64) < tl.load(range_threshold)
    else:
        is_narrow = to_key(spread) < tl.load(range_keys + 1)
    bad = tl.where(tl.load(spoilt) != 0, BAD_RANGE, spread) == BAD_RANGE
    gate = is_long & is_narrow & (bad == 0)
    span = tl.maximum(minus(high, low, tl.float64), 1)

    first = tl.zeros((), tl.int64)
    while first < end:
        at, _, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        bad |= any_in_row(is_good(widen(load_by_thread(base, at, kept, LOOP_DEPTH))) == 0)
        first += WIDTH
    report(status, bad & live, BAD_VALUE)

    first = tl.zeros((), tl.int64)
    while first < end:
        at, inside, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        length = from_key(to_key(load_by_thread(lengths, at, kept & gate, LOOP_DEPTH)), DTYPE)
        penalty = tl.full((), strength, tl.float64) * (minus(length, low, tl.float64) / span)
        reward = widen(load_by_thread(base, at, kept, LOOP_DEPTH)).to(tl.float64)
        reward = tl.where(bad, float("nan"), reward - tl.where(gate, penalty, 0))
        store_by_thread(rewards, at, tl.where(kept, reward, 0), inside, LOOP_DEPTH)
        store_by_thread(gated, at, (kept & gate).to(tl.uint8), inside, LOOP_DEPTH)
        first += WIDTH


def _key_type(dtype: torch.dtype) -> tl.dtype:
    if dtype.is_floating_point:
        return tl.float64 if dtype is torch.float64 else tl.float32
    return tl.int64


@on_own_device
def rlcpr(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    length_threshold: Tensor | None,
    range_threshold: Tensor | None,
    layout: Layout,
    length_quantile: float,
    range_quantile: float,
    strength: float,
) -> tuple[RLCPRResult, Tensor]:
    schedule = Schedule(posteriors, layout)
    launches = schedule.launches()
    rewards = posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base_rewards))
    gated = torch.empty_like(rewards, dtype=torch.bool)
    posteriors, lengths = flat(posteriors), flat(lengths)
    shortest, longest = (rewards.new_empty(schedule.groups, dtype=torch.int64) for _ in range(2))
    ranges, survey = rewards.new_full((schedule.groups,), -1), shortest.new_zeros(3)
    for launch in launches:
        launch_looping(
            group_extremes, launch, posteriors, lengths, shortest, longest, ranges, survey
        )

    # One bad value spoils a quantile, and with it the whole batch.
    given = [t for t in (length_threshold, range_threshold) if t is not None]
    spoilt = schedule.status > (BAD_VALUE.value if len(given) == 2 else 0)
    for threshold in given:
        spoilt |= ~(threshold.abs() <= 1e300)
    length_keys = range_keys = None
    if length_threshold is None:
        keys = key_bytes(lengths.dtype), _key_type(lengths.dtype)
        length_threshold, length_keys = quantile(
            lengths, schedule.mask, survey[0], survey[2], *keys, length_quantile
        )
    if range_threshold is None:
        keys = key_bytes(ranges.dtype), _key_type(ranges.dtype)
        range_threshold, range_keys = quantile(ranges, None, survey[1], None, *keys, range_quantile)

    base = posteriors if base_rewards is None else flat(base_rewards)
    gate = length_threshold, length_keys, range_threshold, range_keys, flat(spoilt)
    arguments = base, lengths, shortest, longest, ranges, *gate, rewards, flat(gated), strength
    for launch in launches:
        launch_looping(penalize, launch, *arguments)
    schedule.finish(rewards, gated)
    thresholds = (t.masked_fill(spoilt, math.nan) for t in (length_threshold, range_threshold))
    return RLCPRResult(rewards, gated, *thresholds), schedule.status | spoilt
