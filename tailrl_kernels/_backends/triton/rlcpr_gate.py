"""RLCPR's second pass over the batch: the gate and the penalty."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._core.limits import SMALL_BATCH
from .batch import Batch, Rows, find_groups, raise_flag
from .launch import Float64, fill, kernel
from .numbers import INT64_MAX, NO_KEY, from_key, is_good, minus, to_key, widen
from .rlcpr_survey import BAD_BASE, BAD_GATE, BAD_RANGE, EMPTY_RANGE
from .schedule import for_each_tile, has_bad_layout
from .thresholds import HIGH, LOW, VALUE, Quantile, select_in_registers
from .walk import find_slots, read, walk_length, write

SMALL_BLOCK = tl.constexpr(1024)  # A rollout for each thread.
_SMALL_BATCH = tl.constexpr(SMALL_BATCH)


class Gate(NamedTuple):
    """From `extremes` to `range_counters`, as in a Survey."""

    base: tl.tensor
    lengths: tl.tensor
    extremes: tl.tensor
    ranges: tl.tensor
    owners: tl.tensor
    length_counters: tl.tensor
    range_counters: tl.tensor
    given_length: tl.tensor
    given_range: tl.tensor
    strength: Float64
    rewards: tl.tensor
    gated: tl.tensor
    length_threshold: tl.tensor
    range_threshold: tl.tensor


class Penalty(NamedTuple):
    """Of each group."""

    is_bad: Any
    is_gated: Any
    shortest: Any
    slope: Any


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
def _decide(
    batch: Batch,
    gate: Gate,
    group: tl.tensor,
    live: tl.tensor,
    spoilt: tl.tensor,
    length_key: tl.tensor,
    range_key: tl.tensor,
) -> Penalty:
    """The keys are the length quantile's LOW and the range quantile's HIGH, unless it is given."""
    DTYPE: tl.constexpr = gate.lengths.dtype.element_ty
    low_key = tl.load(gate.extremes + group, live, 0)
    high_key = tl.load(gate.extremes + batch.groups + group, live, 0)
    spread = tl.load(gate.ranges + group, live, EMPTY_RANGE)
    low, high = from_key(low_key, DTYPE), from_key(high_key, DTYPE)
    if gate.given_length is None:
        is_long = low_key > length_key
    else:
        is_long = _exceeds(low, tl.load(gate.given_length))
    if gate.given_range is None:
        is_narrow = to_key(spread) < range_key
    else:
        is_narrow = spread.to(tl.float64) < tl.load(gate.given_range)
    bad = spoilt | (spread == BAD_RANGE)
    slope = tl.full((), gate.strength, tl.float64) / tl.maximum(minus(high, low), 1)
    return Penalty(bad | (high_key == BAD_BASE), is_long & is_narrow & (bad == 0), low, slope)


@triton.jit
def _reward(penalty: Penalty, base: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    lengths = widen(lengths) if lengths.dtype.is_floating() else lengths.to(tl.int64)
    loss = tl.where(penalty.is_gated, penalty.slope * minus(lengths, penalty.shortest), 0)
    return tl.where(penalty.is_bad, float("nan"), widen(base).to(tl.float64) - loss)


@triton.jit
def _announce(
    batch: Batch,
    gate: Gate,
    is_broken: tl.tensor,
    has_bad_range: tl.tensor,
    delta: tl.tensor,
    alpha: tl.tensor,
) -> tl.tensor:
    """Stores the thresholds, and returns whether the whole batch is spoilt, as a quantile is."""
    spoilt = is_broken
    if gate.given_length is None or gate.given_range is None:
        spoilt |= has_bad_range
    if gate.given_length is not None:
        delta = tl.load(gate.given_length).to(tl.float64)
        spoilt |= ~is_good(delta)
    if gate.given_range is not None:
        alpha = tl.load(gate.given_range)
        spoilt |= ~is_good(alpha)
    if tl.program_id(0) == 0:
        raise_flag(batch.status, spoilt)
        tl.store(gate.length_threshold, tl.where(spoilt, float("nan"), delta))
        tl.store(gate.range_threshold, tl.where(spoilt, float("nan"), alpha))
    return spoilt


@triton.jit
def _selected(counters: tl.tensor, ENTRY: tl.constexpr) -> tl.tensor:
    return tl.full((), 0, tl.int64) if counters is None else tl.load(counters + ENTRY)


@triton.jit
def _visit(
    batch: Batch,
    gate: Gate,
    spoilt: tl.tensor,
    rows: Rows,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Only gated groups read their lengths."""
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    length_key, range_key = (
        _selected(gate.length_counters, LOW),
        _selected(gate.range_counters, HIGH),
    )
    penalty = _decide(batch, gate, group, live, spoilt, length_key, range_key)
    first, end = 0, walk_length(batch, rows)
    while first < end:
        slots = find_slots(batch, start, size, first, WIDTH)
        base, lengths = (
            read(batch, gate.base, slots),
            read(batch, gate.lengths, slots, penalty.is_gated),
        )
        write(gate.rewards, slots, _reward(penalty, base, lengths))
        write(gate.gated, slots, penalty.is_gated.to(tl.uint8))
        first += WIDTH


@kernel
def penalize(batch: Batch, gate: Gate, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    delta = _selected(gate.length_counters, VALUE).to(tl.float64, bitcast=True)
    alpha = _selected(gate.range_counters, VALUE).to(tl.float64, bitcast=True)
    has_bad_range = tl.load(batch.counters + BAD_GATE) != 0
    spoilt = _announce(batch, gate, has_bad_layout(batch), has_bad_range, delta, alpha)
    if for_each_tile(_visit, batch, gate, spoilt, CLASSES, GROUPS):
        fill(gate.rewards, batch.rollouts, float("nan"))
        fill(gate.gated, batch.rollouts, 0)


@kernel
def penalize_small(batch: Batch, gate: Gate, length_q: Quantile, range_q: Quantile) -> None:
    """Every program finds both quantiles for itself, and then takes a block of rollouts."""
    is_broken, every = has_bad_layout(batch), tl.arange(0, _SMALL_BATCH)
    rollouts = tl.where(is_broken, 0, batch.rollouts)  # The survey has then written nothing.
    length_key, delta = tl.full((), 0, tl.int64), tl.full((), 0, tl.float64)
    range_key, alpha = length_key, delta
    if gate.given_length is None:
        kept = every < rollouts
        if batch.mask is not None:
            kept = tl.load(batch.mask + every, kept, 0) != 0
        keys = tl.where(kept, to_key(tl.load(gate.lengths + every, kept, 0)), NO_KEY)
        length_key, _, delta = select_in_registers(keys, length_q, gate.lengths.dtype.element_ty)
    ranges = tl.load(gate.ranges + every, every < tl.where(is_broken, 0, batch.groups), EMPTY_RANGE)
    has_bad_range = tl.max(ranges) == BAD_RANGE
    if gate.given_range is None:
        _, range_key, alpha = select_in_registers(to_key(ranges), range_q, ranges.dtype)
    spoilt = _announce(batch, gate, is_broken, has_bad_range, delta, alpha)

    at = tl.program_id(0) * SMALL_BLOCK + tl.arange(0, SMALL_BLOCK)
    group = tl.load(gate.owners + at, at < rollouts, 0) - 1
    kept, inside = group >= 0, at < batch.rollouts
    penalty = _decide(batch, gate, group, kept, spoilt, length_key, range_key)
    base, lengths = tl.load(gate.base + at, kept, 0), tl.load(gate.lengths + at, kept, 0)
    tl.store(
        gate.rewards + at, tl.where(kept | is_broken, _reward(penalty, base, lengths), 0), inside
    )
    tl.store(gate.gated + at, kept & penalty.is_gated, inside)
