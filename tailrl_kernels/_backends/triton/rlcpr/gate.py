"""RLCPR's second pass over the batch: the gate and the penalty."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._core.limits import SMALL_BATCH
from ..runtime.batch import TILES, Batch, Rows, find_groups, raise_flag
from ..runtime.launch import Float64, fill, kernel
from ..runtime.numbers import (
    INT64_MAX,
    NO_KEY,
    any_in_row,
    beyond,
    from_key,
    is_good,
    minus,
    to_key,
    widen,
)
from ..runtime.schedule import for_each_tile, has_bad_layout
from ..runtime.walk import Slots, find_slots, read, write
from .group_stats import BAD_BASE, BAD_GATE, BAD_RANGE, EMPTY_RANGE, length_key
from .thresholds import HIGH, LARGEST, LARGEST_NARROW, LOW, VALUE, Quantile, select_in_registers

SMALL_BLOCK = tl.constexpr(1024)  # A rollout for each thread.
_SMALL_BATCH = tl.constexpr(SMALL_BATCH)


class Gate(NamedTuple):
    """What the second pass reads and writes.

    From `extremes` to `range_counters`, as in GroupStats.
    """

    base: tl.tensor
    lengths: tl.tensor
    extremes: tl.tensor
    ranges: tl.tensor
    owners: tl.tensor
    narrow: tl.tensor
    length_counters: tl.tensor
    range_counters: tl.tensor
    given_length: tl.tensor
    given_range: tl.tensor
    strength: Float64
    rewards: tl.tensor
    gated: tl.tensor
    length_threshold: tl.tensor
    range_threshold: tl.tensor
    HAS_OWN_BASE: tl.constexpr  # Otherwise `base` is the posteriors, which the range vouches for.


class Penalty(NamedTuple):
    """What is decided for each group."""

    is_bad: Any
    is_gated: Any
    shortest: Any
    slope: Any


@triton.jit
def _exceeds(length: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Returns length > threshold, without rounding an integer on either side."""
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
def _extremes(batch: Batch, gate: Gate, group: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Loads the keys of each group's shortest and longest length, which the first pass stored."""
    low = tl.load(gate.extremes + group, live, 0)
    return low, tl.load(gate.extremes + batch.groups + group, live, 0)


@triton.jit
def _decide(
    batch: Batch,
    gate: Gate,
    group: tl.tensor,
    live: tl.tensor,
    is_all_bad: tl.tensor,
    extremes: tl.tuple,
    keys: tl.tuple,
) -> Penalty:
    """Decides whether each group is penalised, and by how much for each token.

    The keys are the length quantile's LOW and the range quantile's HIGH, unless it is given.
    """
    DTYPE: tl.constexpr = gate.lengths.dtype.element_ty
    low_key, high_key = extremes
    spread = tl.load(gate.ranges + group, live, EMPTY_RANGE)
    low, high = from_key(low_key, DTYPE), from_key(high_key, DTYPE)
    if gate.given_length is None:
        is_long = low_key > keys[0]
    else:
        is_long = _exceeds(low, tl.load(gate.given_length))
    if gate.given_range is None:
        is_narrow = to_key(spread) < keys[1]
    else:
        is_narrow = spread.to(tl.float64) < tl.load(gate.given_range)
    bad = is_all_bad | (spread == BAD_RANGE)
    slope = tl.full((), gate.strength, tl.float64) / tl.maximum(minus(high, low), 1)
    return Penalty(bad | (high_key == BAD_BASE), is_long & is_narrow & (bad == 0), low, slope)


@triton.jit
def _excess(lengths: tl.tensor, shortest: tl.tensor) -> tl.tensor:
    """Returns each length less its group's shortest, in float64."""
    return minus(widen(lengths) if lengths.dtype.is_floating() else lengths.to(tl.int64), shortest)


@triton.jit
def _reward(penalty: Penalty, base: tl.tensor, excess: tl.tensor) -> tl.tensor:
    """Returns the base reward less any penalty, or NaN in a bad group."""
    loss = tl.where(penalty.is_gated, penalty.slope * excess, 0)
    return tl.where(penalty.is_bad, float("nan"), widen(base).to(tl.float64) - loss)


@triton.jit
def _is_all_bad(gate: Gate, is_broken: tl.tensor, has_bad_range: tl.tensor) -> tl.tensor:
    """Whether the whole batch gets NaN: for a bad layout or threshold, or a bad value in a
    quantile.
    """
    is_all_bad = is_broken
    if gate.given_length is None or gate.given_range is None:
        is_all_bad |= has_bad_range
    if gate.given_length is not None:
        is_all_bad |= ~is_good(tl.load(gate.given_length).to(tl.float64))
    if gate.given_range is not None:
        is_all_bad |= ~is_good(tl.load(gate.given_range))
    return is_all_bad


@triton.jit
def _announce(
    batch: Batch, gate: Gate, is_all_bad: tl.tensor, delta: tl.tensor, alpha: tl.tensor
) -> None:
    """Stores the thresholds."""
    if gate.given_length is not None:
        delta = tl.load(gate.given_length).to(tl.float64)
    if gate.given_range is not None:
        alpha = tl.load(gate.given_range)
    raise_flag(batch.status, is_all_bad)
    tl.store(gate.length_threshold, tl.where(is_all_bad, float("nan"), delta))
    tl.store(gate.range_threshold, tl.where(is_all_bad, float("nan"), alpha))


@triton.jit
def _selected(counters: tl.tensor, ENTRY: tl.constexpr) -> tl.tensor:
    """Loads an entry of a selection's counters, or returns 0 if there was no selection."""
    return tl.full((), 0, tl.int64) if counters is None else tl.load(counters + ENTRY)


@triton.jit
def _write(gate: Gate, slots: Slots, penalty: Penalty, base: tl.tensor, excess: tl.tensor) -> None:
    """Stores the rewards of some slots, and whether they were penalised."""
    write(gate.rewards, slots, _reward(penalty, base, excess))
    write(gate.gated, slots, penalty.is_gated.to(tl.uint8))


@triton.jit
def _visit_tile(
    batch: Batch,
    gate: Gate,
    is_all_bad: tl.tensor,
    rows: Rows,
    source: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Penalises a tile of groups, whose lengths are read from `source`.

    It finds its groups' extremes again, so that all that it reads comes in one trip.
    """
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    slots = find_slots(batch, start, size, first=0, WIDTH=WIDTH)
    base = read(batch, gate.base, slots)
    lengths = read(batch, source, slots)
    if lengths.dtype == tl.uint16:
        lengths = lengths.to(tl.int32) - 1
        far = tl.full((), LARGEST_NARROW, tl.int32)
    else:
        lengths, far = widen(lengths), beyond(widen(lengths).dtype)

    # Each group's extremes.
    low = tl.min(tl.where(slots.kept, lengths, far), 1, keep_dims=True)
    longest = length_key(tl.max(lengths, 1, keep_dims=True), gate.lengths)
    if gate.HAS_OWN_BASE:
        longest = tl.where(any_in_row(~is_good(widen(base))), BAD_BASE, longest)

    # Compare them with the thresholds, and write.
    keys = _selected(gate.length_counters, LOW), _selected(gate.range_counters, HIGH)
    extremes = length_key(low, gate.lengths), longest
    penalty = _decide(batch, gate, group, live, is_all_bad, extremes, keys)
    excess = (lengths - low).to(tl.float64) if lengths.dtype == tl.int32 else minus(lengths, low)
    _write(gate, slots, penalty, base, excess)


@triton.jit
def _visit(
    batch: Batch,
    gate: Gate,
    is_all_bad: tl.tensor,
    rows: tl.tuple,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Penalises a tile of groups, or a piece of a large one."""
    if batch.UNIT == TILES:
        if gate.narrow is not None and _selected(gate.length_counters, LARGEST) <= LARGEST_NARROW:
            _visit_tile(
                batch, gate, is_all_bad, rows, source=gate.narrow, WIDTH=WIDTH, GROUPS=GROUPS
            )
        else:
            _visit_tile(
                batch, gate, is_all_bad, rows, source=gate.lengths, WIDTH=WIDTH, GROUPS=GROUPS
            )
    else:  # A piece reads its lengths only if its group is gated.
        group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
        keys = _selected(gate.length_counters, LOW), _selected(gate.range_counters, HIGH)
        extremes = _extremes(batch, gate, group, live)
        penalty = _decide(batch, gate, group, live, is_all_bad, extremes, keys)
        first = 0
        while first < rows.size:
            slots = find_slots(batch, start, size, first, WIDTH)
            excess = _excess(read(batch, gate.lengths, slots, penalty.is_gated), penalty.shortest)
            _write(gate, slots, penalty, base=read(batch, gate.base, slots), excess=excess)
            first += WIDTH


@kernel
def penalize(batch: Batch, gate: Gate, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel for a large batch, whose quantiles have been selected already."""
    is_all_bad = _is_all_bad(gate, has_bad_layout(batch), tl.load(batch.counters + BAD_GATE) != 0)
    if for_each_tile(_visit, batch, job=gate, held=is_all_bad, CLASSES=CLASSES, GROUPS=GROUPS):
        fill(gate.rewards, batch.rollouts, float("nan"))
        fill(gate.gated, batch.rollouts, 0)
    if tl.program_id(0) == 0:  # Last, since no load could pass these stores.
        delta = _selected(gate.length_counters, VALUE).to(tl.float64, bitcast=True)
        alpha = _selected(gate.range_counters, VALUE).to(tl.float64, bitcast=True)
        _announce(batch, gate, is_all_bad, delta, alpha)


@kernel
def penalize_small(batch: Batch, gate: Gate, length_q: Quantile, range_q: Quantile) -> None:
    """The kernel for a small batch.

    Each program finds both quantiles, and takes a block of rollouts.
    """
    is_broken = has_bad_layout(batch)
    every = tl.arange(0, _SMALL_BATCH)
    rollouts = tl.where(is_broken, 0, batch.rollouts)  # The first pass has then written nothing.

    # The thresholds: delta for lengths, and alpha for ranges.
    delta_key, delta = tl.full((), 0, tl.int64), tl.full((), 0, tl.float64)
    alpha_key = delta_key
    alpha = delta
    if gate.given_length is None:
        kept = every < rollouts
        if batch.mask is not None:
            kept = tl.load(batch.mask + every, kept, 0) != 0
        keys = tl.where(kept, to_key(tl.load(gate.lengths + every, kept, 0)), NO_KEY)
        delta_key, _, delta = select_in_registers(keys, length_q, gate.lengths.dtype.element_ty)
    ranges = tl.load(gate.ranges + every, every < tl.where(is_broken, 0, batch.groups), EMPTY_RANGE)
    has_bad_range = tl.max(ranges) == BAD_RANGE
    if gate.given_range is None:
        _, alpha_key, alpha = select_in_registers(to_key(ranges), range_q, ranges.dtype)
    is_all_bad = _is_all_bad(gate, is_broken, has_bad_range)
    if tl.program_id(0) == 0:
        _announce(batch, gate, is_all_bad, delta, alpha)

    # This program's rollouts, each with its group's penalty.
    at = tl.program_id(0) * SMALL_BLOCK + tl.arange(0, SMALL_BLOCK)
    group = tl.load(gate.owners + at, at < rollouts, 0) - 1
    kept = group >= 0
    inside = at < batch.rollouts
    extremes = _extremes(batch, gate, group, kept)
    penalty = _decide(
        batch,
        gate,
        group,
        live=kept,
        is_all_bad=is_all_bad,
        extremes=extremes,
        keys=(delta_key, alpha_key),
    )
    base, lengths = tl.load(gate.base + at, kept, 0), tl.load(gate.lengths + at, kept, 0)
    rewards = _reward(penalty, base, _excess(lengths, penalty.shortest))
    tl.store(gate.rewards + at, tl.where(kept | is_broken, rewards, 0), inside)
    tl.store(gate.gated + at, kept & penalty.is_gated, inside)
