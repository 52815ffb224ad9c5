"""RLCPR's two passes over the batch: each group's extremes, then the gate and the penalty."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import GateOptions, Layout, RLCPRResult, result_dtype
from . import thresholds
from .launch import Float64, fill, flat, kernel, on_own_device, striding_programs, uses_ptx
from .numbers import INT64_MAX, any_in_row, beyond, from_key, is_good, minus, to_key, widen
from .schedule import (
    LEDGER_SIZE,
    WIDEST,
    Batch,
    Rows,
    Schedule,
    find_groups,
    for_each_tile,
    has_bad_layout,
    report,
)
from .thresholds import HIGH, LARGEST, LOW, VALUE, Selections
from .walk import Slots, find_slots, read, walk_length, write

# Real ranges are in [0, 1].
EMPTY_RANGE = tl.constexpr(-1.0)
BAD_RANGE = tl.constexpr(2.0)
BAD_GATE = tl.constexpr(LEDGER_SIZE)  # In the ledger: whether a posterior or a length was bad.


class Survey(NamedTuple):
    """What the first pass finds for each group, and for the selections, if they are wanted."""

    lengths: tl.tensor
    shortest: tl.tensor  # Keys.
    longest: tl.tensor
    ranges: tl.tensor
    length_counters: tl.tensor
    range_counters: tl.tensor


class Gate(NamedTuple):
    base: tl.tensor
    given_length: tl.tensor
    given_range: tl.tensor
    strength: Float64
    rewards: tl.tensor
    gated: tl.tensor
    length_threshold: tl.tensor
    range_threshold: tl.tensor


@triton.jit
def _extend(
    low: tl.tensor, high: tl.tensor, values: tl.tensor, slots: Slots
) -> tuple[tl.tensor, tl.tensor]:
    """The extremes of widened values. A bad one makes the lowest negative."""
    values = tl.where(is_good(values), values, -1)
    lowest = tl.min(tl.where(slots.kept, values, beyond(values.dtype)), 1, keep_dims=True)
    highest = tl.max(tl.where(slots.kept, values, -1), 1, keep_dims=True)
    return tl.minimum(low, lowest), tl.maximum(high, highest)


@triton.jit
def _no_extremes(values: tl.tensor, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    zero = widen(tl.zeros((GROUPS, 1), values.dtype.element_ty))
    return zero + beyond(zero.dtype), zero - 1


@triton.jit
def _survey_tile(
    batch: Batch, job: tl.tuple, rows: Rows, BOUND: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    _survey_rows(batch, job[0], job[1], job[2], rows, BOUND, GROUPS)


@triton.jit
def _survey_rows(
    batch: Batch,
    survey: Survey,
    posteriors: tl.tensor,
    narrow: tl.tensor,
    rows: Rows,
    BOUND: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    low_p, high_p = _no_extremes(posteriors, GROUPS)
    low, high = _no_extremes(survey.lengths, GROUPS)
    first, end = tl.zeros((), tl.int64), walk_length(size, BOUND)
    while first < end:
        slots = find_slots(batch, start, size, first, BOUND)
        lengths = widen(read(survey.lengths, slots))
        low_p, high_p = _extend(low_p, high_p, widen(read(posteriors, slots)), slots)
        low, high = _extend(low, high, lengths, slots)
        if narrow is not None:  # Of no use, and never read, if a length is too long for it.
            write(narrow, slots, lengths.to(tl.int32) + 1)
        first += WIDEST

    bad = (low_p < 0) | (high_p > 1) | (low < 0)
    report(batch, bad, BAD_GATE)
    spread = tl.where(high_p < 0, EMPTY_RANGE, minus(high_p, low_p))
    tl.store(survey.ranges + group, tl.where(bad, BAD_RANGE, spread), live)
    longest = _length_key(high, survey.lengths)
    tl.store(survey.shortest + group, _length_key(low, survey.lengths), live)
    tl.store(survey.longest + group, longest, live)
    if survey.length_counters is not None:
        tl.atomic_max(survey.length_counters + LARGEST, tl.max(longest), sem="relaxed")


@triton.jit
def _length_key(widened: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    return to_key(widened if lengths.dtype.element_ty.is_floating() else widened.to(tl.int64))


@kernel
def survey_groups(
    batch: Batch,
    survey: Survey,
    posteriors: tl.tensor,
    narrow: tl.tensor,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    if survey.range_counters is not None:
        one = to_key(tl.full((), 1, survey.ranges.dtype.element_ty))
        tl.store(survey.range_counters + LARGEST, one, tl.program_id(0) == 0)
    for_each_tile(_survey_tile, batch, (survey, posteriors, narrow), CLASSES, GROUPS)


@triton.jit
def _exceeds(length: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """length > threshold, without rounding an integer on either side."""
    if length.dtype == threshold.dtype:
        return length > threshold
    elif length.dtype == tl.int64:
        whole = tl.floor(tl.minimum(tl.maximum(threshold, -1.0), 2.0**63))
        fits = whole < 2.0**63
        return length > tl.where(fits, tl.where(fits, whole, 0).to(tl.int64), INT64_MAX)
    else:
        whole = tl.minimum(tl.maximum(tl.ceil(length), 0.0), 2.0**63)
        fits = whole < 2.0**63
        return tl.where(fits, tl.where(fits, whole, 0).to(tl.int64) > threshold, True)


@triton.jit
def _penalize_tile(
    batch: Batch, job: tl.tuple, rows: Rows, BOUND: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    _penalize_rows(batch, job[0], job[1], job[2], rows, BOUND, GROUPS)


@triton.jit
def _penalize_rows(
    batch: Batch,
    survey: Survey,
    gate: Gate,
    spoilt: tl.tensor,
    rows: Rows,
    BOUND: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Only gated groups read their lengths."""
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    DTYPE: tl.constexpr = survey.lengths.dtype.element_ty
    low_key = tl.load(survey.shortest + group, live, 0)
    spread = tl.load(survey.ranges + group, live, EMPTY_RANGE)
    low, high = from_key(low_key, DTYPE), from_key(tl.load(survey.longest + group, live, 0), DTYPE)
    if gate.given_length is None:
        is_long = low_key > tl.load(survey.length_counters + LOW)
    else:
        is_long = _exceeds(low, tl.load(gate.given_length))
    if gate.given_range is None:
        is_narrow = to_key(spread) < tl.load(survey.range_counters + HIGH)
    else:
        is_narrow = spread.to(tl.float64) < tl.load(gate.given_range)
    bad = spoilt | (spread == BAD_RANGE)
    is_gated = is_long & is_narrow & (bad == 0)
    slope = tl.full((), gate.strength, tl.float64) / tl.maximum(minus(high, low), 1)

    first, end = tl.zeros((), tl.int64), walk_length(size, BOUND)
    slots = find_slots(batch, start, size, first, BOUND)
    base = widen(read(gate.base, slots))
    bad |= any_in_row(~is_good(base))
    if BOUND > WIDEST:
        while first + WIDEST < end:
            first += WIDEST
            later = read(gate.base, find_slots(batch, start, size, first, BOUND))
            bad |= any_in_row(~is_good(widen(later)))
    report(batch, bad & live)

    first = tl.zeros((), tl.int64)
    while first < end:
        if BOUND > WIDEST:
            slots = find_slots(batch, start, size, first, BOUND)
            base = widen(read(gate.base, slots))
        lengths = read(survey.lengths, slots, is_gated)
        excess = minus(widen(lengths) if DTYPE.is_floating() else lengths.to(tl.int64), low)
        reward = base.to(tl.float64) - tl.where(is_gated, slope * excess, 0)
        write(gate.rewards, slots, tl.where(bad, float("nan"), reward))
        write(gate.gated, slots, is_gated.to(tl.uint8))
        first += WIDEST


@triton.jit
def _threshold(given: tl.tensor, counters: tl.tensor) -> tl.tensor:
    if given is None:
        return tl.load(counters + VALUE).to(tl.float64, bitcast=True)
    else:
        return tl.load(given).to(tl.float64)


@kernel
def penalize(
    batch: Batch, survey: Survey, gate: Gate, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """One bad value spoils a quantile, and with it the whole batch."""
    delta = _threshold(gate.given_length, survey.length_counters)
    alpha = _threshold(gate.given_range, survey.range_counters)
    spoilt = has_bad_layout(batch)
    if gate.given_length is None or gate.given_range is None:
        spoilt |= tl.load(batch.ledger + BAD_GATE) != 0
    if gate.given_length is not None:
        spoilt |= ~is_good(delta)
    if gate.given_range is not None:
        spoilt |= ~is_good(alpha)
    if tl.program_id(0) == 0:
        report(batch, spoilt)
        tl.store(gate.length_threshold, tl.where(spoilt, float("nan"), delta))
        tl.store(gate.range_threshold, tl.where(spoilt, float("nan"), alpha))
    if has_bad_layout(batch):
        fill(gate.rewards, batch.rollouts, float("nan"))
        fill(gate.gated, batch.rollouts, 0)
    for_each_tile(_penalize_tile, batch, (survey, gate, spoilt), CLASSES, GROUPS)


@on_own_device
def rlcpr(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    layout: Layout,
    options: GateOptions,
) -> tuple[RLCPRResult, Tensor]:
    rewards = posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base_rewards))
    gated = torch.empty_like(rewards, dtype=torch.bool)
    delta, alpha = (rewards.new_empty((), dtype=torch.float64) for _ in range(2))
    posteriors, lengths = flat(posteriors), flat(lengths)

    # The selections' counters follow the ledger's, so that one launch clears them all.
    given = options.length_threshold, options.range_threshold
    digits = [
        thresholds.most_digits(values.dtype) if threshold is None else 0
        for values, threshold in zip((lengths, rewards), given, strict=True)
    ]
    sizes = [1, *(thresholds.counters_for(count) if count else 0 for count in digits)]
    schedule = Schedule(posteriors, layout, extra_counters=sum(sizes))
    batch = schedule.batch
    counters = [part if len(part) else None for part in batch.ledger[LEDGER_SIZE:].split(sizes)[1:]]

    shortest, longest = (rewards.new_empty(batch.groups, dtype=torch.int64) for _ in range(2))
    ranges = rewards.new_empty(batch.groups)
    if not schedule.is_dense:  # Empty groups are not listed.
        ranges.fill_(EMPTY_RANGE.value)
    narrow = None
    if digits[0] and lengths.dtype in (torch.int32, torch.int64):
        narrow = torch.empty_like(lengths, dtype=torch.uint16)
    survey = Survey(lengths, shortest, longest, ranges, *counters)
    schedule.launch(survey_groups, survey, posteriors, narrow)

    keys = Selections(
        lengths, narrow, batch.mask, batch.rollouts, counters[0], ranges, batch.groups, counters[1]
    )
    quantiles = [
        thresholds.split_quantile(q) for q in (options.length_quantile, options.range_quantile)
    ]
    programs = striding_programs(batch.rollouts, thresholds.KEYS_PER_PROGRAM)
    for step in range(max(digits) + 1 if any(digits) else 0):
        thresholds.select_step.launch(
            programs, keys, *quantiles, step, uses_ptx(), threads=thresholds.THREADS
        )

    base = posteriors if base_rewards is None else flat(base_rewards)
    gate = Gate(base, *given, options.strength, rewards, flat(gated), delta, alpha)
    schedule.launch(penalize, survey, gate)
    return RLCPRResult(rewards, gated, delta, alpha), schedule.status
