"""RLCPR's first pass over the batch: each group's extremes, and whether it has a bad value."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime.batch import TILES, Batch, Rows, find_groups, raise_flag
from ..runtime.launch import kernel
from ..runtime.listing import COUNTERS
from ..runtime.numbers import any_in_row, beyond, is_good, minus, to_key, widen
from ..runtime.pieces import combine
from ..runtime.schedule import for_each_tile
from ..runtime.walk import Slots, find_slots, finishes, read, totals_length, write
from .thresholds import LARGEST, NARROW_PER_WORD

# Real ranges are in [0, 1], and real keys are not negative.
EMPTY_RANGE = tl.constexpr(-1.0)
BAD_RANGE = tl.constexpr(2.0)  # A posterior or a length is bad.
BAD_BASE = tl.constexpr(-2)  # In place of the longest.
BAD_GATE = tl.constexpr(COUNTERS)  # A large batch's counter: whether any range is bad.
SHARED = 5  # Numbers per piece.


class GroupStats(NamedTuple):
    """The inputs, and what is found. Tensors that do not apply are None."""

    posteriors: tl.tensor
    lengths: tl.tensor
    base: tl.tensor
    extremes: tl.tensor  # Two rows of keys: each group's shortest, and its longest.
    ranges: tl.tensor
    owners: tl.tensor  # In a small batch, each rollout's group plus 1, or 0 if it is masked.
    narrow: tl.tensor  # For thresholds.py, as are these:
    length_counters: tl.tensor
    range_counters: tl.tensor


@triton.jit
def _extend(
    low: tl.tensor, high: tl.tensor, values: tl.tensor, slots: Slots
) -> tuple[tl.tensor, tl.tensor]:
    """Extends each group's extremes by some widened values. A bad one makes the lowest negative."""
    values = tl.where(is_good(values), values, -1)
    lowest = tl.min(tl.where(slots.kept, values, beyond(values.dtype)), 1, keep_dims=True)
    highest = tl.max(tl.where(slots.kept, values, -1), 1, keep_dims=True)
    return tl.minimum(low, lowest), tl.maximum(high, highest)


@triton.jit
def _no_extremes(values: tl.tensor, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the extremes of groups in which nothing has been seen yet."""
    zero = widen(tl.zeros((GROUPS, 1), values.dtype.element_ty))
    return zero + beyond(zero.dtype), zero - 1


@triton.jit
def length_key(widened: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """Returns the key of a widened length. `lengths` tells the type that it had."""
    return to_key(widened if lengths.dtype.element_ty.is_floating() else widened.to(tl.int64))


@triton.jit
def _visit(
    batch: Batch, stats: GroupStats, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Finds and stores the statistics of a tile of groups, or of a piece of a large one."""
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])

    # The extremes of the posteriors and of the lengths.
    low_p, high_p = _no_extremes(stats.posteriors, GROUPS)
    low, high = _no_extremes(stats.lengths, GROUPS)
    bad_base = tl.zeros_like(size)
    first = 0
    end = totals_length(batch, rows)
    while first < end:
        slots = find_slots(batch, start, size, first, WIDTH)
        lengths = widen(read(batch, stats.lengths, slots))
        low_p, high_p = _extend(low_p, high_p, widen(read(batch, stats.posteriors, slots)), slots)
        low, high = _extend(low, high, lengths, slots)
        if stats.base is not None:
            bad_base |= any_in_row(~is_good(widen(read(batch, stats.base, slots)))).to(tl.int32)
        if stats.narrow is not None:  # Of no use, and never read, if a length is too long for it.
            write(stats.narrow, slots, lengths.to(tl.int32) + 1)
        if stats.owners is not None:
            write(stats.owners, slots, group + 1)
        if batch.ids is not None:  # The numbers up to the next group's stand for no group.
            slot = first + 1 + tl.arange(0, WIDTH)[None, :]
            tl.store(stats.ranges + group + slot, EMPTY_RANGE, slot < size)
        first += WIDTH
    low_p, high_p = (
        combine(batch, span=rows, row=0, value=low_p, HOW="min"),
        combine(batch, span=rows, row=1, value=high_p, HOW="max"),
    )
    low, high = (
        combine(batch, span=rows, row=2, value=low, HOW="min"),
        combine(batch, span=rows, row=3, value=high, HOW="max"),
    )
    bad_base = combine(batch, span=rows, row=4, value=bad_base, HOW="max") != 0

    # Check them, and store what the second pass needs.
    bad = (low_p < 0) | (high_p > 1) | (low < 0)
    live = finishes(batch, rows, live)
    raise_flag(batch.status, bad | bad_base)
    if stats.owners is None:
        raise_flag(batch.counters + BAD_GATE, bad)
    spread = tl.where(high_p < 0, EMPTY_RANGE, minus(high_p, low_p))
    tl.store(stats.ranges + group, tl.where(bad, BAD_RANGE, spread), live)
    longest = length_key(high, stats.lengths)
    if stats.owners is not None or batch.UNIT != TILES:  # A tile will find them again.
        tl.store(stats.extremes + group, length_key(low, stats.lengths), live)
        tl.store(stats.extremes + batch.groups + group, tl.where(bad_base, BAD_BASE, longest), live)
    if stats.length_counters is not None:
        tl.atomic_max(stats.length_counters + LARGEST, tl.max(longest), sem="relaxed")


@kernel
def find_group_stats(
    batch: Batch, stats: GroupStats, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """The kernel: prepares the selections' inputs, and visits this program's units."""
    if stats.range_counters is not None:
        one = to_key(tl.full((), 1, stats.ranges.dtype.element_ty))
        tl.store(stats.range_counters + LARGEST, one, tl.program_id(0) == 0)
    if stats.narrow is not None:  # The rest of its last word holds no keys.
        spare = tl.arange(0, NARROW_PER_WORD)
        is_spare = spare < tl.where(tl.program_id(0) == 0, -batch.rollouts & NARROW_PER_WORD - 1, 0)
        tl.store(stats.narrow + batch.rollouts + spare, 0, is_spare)
    for_each_tile(_visit, batch, job=stats, held=None, CLASSES=CLASSES, GROUPS=GROUPS)
