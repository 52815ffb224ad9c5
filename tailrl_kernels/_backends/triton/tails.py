"""The share of each group above each threshold. A tile is read once for all the thresholds."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.bad_values import Domain
from ..._core.types import Layout, result_dtype
from .launch import flat, kernel, on_own_device
from .numbers import any_in_row, is_good, row_sum, widen
from .schedule import (
    BAD_LAYOUT,
    WIDEST,
    Batch,
    Rows,
    Schedule,
    count_kept,
    find_groups,
    for_each_tile,
    report,
)
from .walk import find_slots, read, walk_length


@triton.jit
def _is_above(values: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Exact for widened values, although float64 cannot hold every int64."""
    level = tl.broadcast_to(level, values.shape)  # The interpreter mistypes a scalar comparison.
    limit = tl.full((), 2.0**63, tl.float64)
    if values.dtype == tl.int64 and level.dtype != tl.int64:
        wide = level.to(tl.float64)
        whole = tl.where((wide >= -limit) & (wide < limit), wide, 0).to(tl.int64)
        floor = whole - (whole.to(tl.float64) > wide).to(tl.int64)
        return ((values > floor) | (wide < -limit)) & (wide < limit)
    elif values.dtype != tl.int64 and level.dtype == tl.int64:
        near = level.to(tl.float64)
        rounded_up = (near >= limit) | (tl.where(near < limit, near, 0).to(tl.int64) > level)
        return (values > near) | ((values == near) & rounded_up)
    else:
        return values > level


@triton.jit
def _visit(
    batch: Batch, job: tl.tuple, rows: Rows, BOUND: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    rewards, thresholds, shares, count = job
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    slots = find_slots(batch, start, size, tl.zeros((), tl.int64), BOUND)
    values, end = widen(read(rewards, slots)), walk_length(size, BOUND)
    n, bad = count_kept(batch, slots.kept, size), any_in_row(~is_good(values))
    if BOUND > WIDEST:  # The rest of a large group.
        first = tl.full((), WIDEST, tl.int64)
        while first < end:
            more = find_slots(batch, start, size, first, BOUND)
            n += count_kept(batch, more.kept, size - first)
            bad |= any_in_row(~is_good(widen(read(rewards, more))))
            first += WIDEST
    report(batch, bad)
    divisor = tl.where(bad, float("nan"), tl.maximum(n, 1).to(tl.float64))
    column = tl.zeros((), tl.int64)
    while column < count:
        level = widen(tl.load(thresholds + column))
        above = row_sum((_is_above(values, level) & slots.kept).to(tl.int32))
        if BOUND > WIDEST:
            first = tl.full((), WIDEST, tl.int64)
            while first < end:
                more = find_slots(batch, start, size, first, BOUND)
                flags = _is_above(widen(read(rewards, more)), level) & more.kept
                above += row_sum(flags.to(tl.int32))
                first += WIDEST
        tl.store(shares + group * count + column, above.to(tl.float64) / divisor, live)
        column += 1


@kernel
def count_tails(
    batch: Batch,
    rewards: tl.tensor,
    thresholds: tl.tensor,
    shares: tl.tensor,
    count: tl.int64,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    for_each_tile(_visit, batch, (rewards, thresholds, shares, count), CLASSES, GROUPS)


@on_own_device
def tail_probability(rewards: Tensor, layout: Layout, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    schedule, count = Schedule(rewards, layout, per_group=True), len(thresholds)
    shape = *layout.result_shape(rewards, schedule.batch.groups), count
    shares = rewards.new_empty(shape, dtype=result_dtype(rewards))
    schedule.launch(count_tails, flat(rewards), flat(thresholds), shares, count)
    bad_columns = Domain("thresholds", thresholds).violations()
    shares.masked_fill_(bad_columns | (schedule.batch.ledger[BAD_LAYOUT.value] != 0), torch.nan)
    return shares, schedule.status | bad_columns.any()
