"""The share of each group above each threshold. A tile is read once for all the thresholds."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.bad_values import Domain
from ..._core.types import Layout, result_dtype
from .checks import advantages as checks
from .runtime.batch import TILES, Batch, Rows, count_kept, find_groups, raise_flag
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.launch import Int64, flat, kernel
from .runtime.listing import BAD_LAYOUT
from .runtime.numbers import any_in_row, is_good, row_sum, widen
from .runtime.pieces import combine
from .runtime.schedule import Schedule, for_each_tile
from .runtime.walk import find_slots, finishes, read, totals_length

__all__ = ["tail_probability"]


class TailJob(NamedTuple):
    """What the kernel reads and writes. `shares` has `columns` entries for each group."""

    rewards: tl.tensor
    thresholds: tl.tensor
    shares: tl.tensor
    columns: Int64


@triton.jit
def _is_above(values: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Returns values > level, exactly, although float64 cannot hold every int64."""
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
    batch: Batch, job: TailJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes the shares of a tile of groups, or of a piece of a large one."""
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])

    # Count and check each group's rewards.
    first = 0
    end = totals_length(batch, rows)
    n, bad = tl.zeros_like(size), tl.zeros_like(size)
    if batch.UNIT == TILES:
        slots = find_slots(batch, start, size, first, WIDTH)
        values = widen(read(batch, job.rewards, slots))
    while first < end:
        if batch.UNIT != TILES:
            slots = find_slots(batch, start, size, first, WIDTH)
            values = widen(read(batch, job.rewards, slots))
        n += count_kept(batch, slots.kept, size - first)
        bad |= any_in_row(~is_good(values)).to(tl.int32)
        first += WIDTH
    n, bad = (
        combine(batch, span=rows, row=0, value=n, HOW="sum"),
        combine(batch, span=rows, row=1, value=bad, HOW="max"),
    )
    raise_flag(batch.status, bad)
    divisor = tl.where(bad != 0, float("nan"), tl.maximum(n, 1).to(tl.float64))

    # Count those above each threshold.
    column = tl.zeros((), tl.int64)
    while column < job.columns:
        level = widen(tl.load(job.thresholds + column))
        above = tl.zeros_like(size)
        first = 0
        while first < end:
            if batch.UNIT != TILES:
                slots = find_slots(batch, start, size, first, WIDTH)
                values = widen(read(batch, job.rewards, slots))
            above += row_sum((_is_above(values, level) & slots.kept).to(tl.int32))
            first += WIDTH
        share = (
            combine(batch, span=rows, row=2 + column, value=above, HOW="sum").to(tl.float64)
            / divisor
        )
        at = group.to(tl.int64) * job.columns + column
        tl.store(job.shares + at, share, finishes(batch, rows, live))
        column += 1


@kernel
def count_tails(batch: Batch, job: TailJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel: visits this program's units."""
    for_each_tile(_visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS)


@on_own_device(checks.TAIL_PROBABILITY)
def tail_probability(
    device: Device, rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the share of each group above a threshold, or above each of a vector of them."""
    schedule = Schedule(device, rewards, layout, validate, per_group=True, more_counters=0)
    count = thresholds.numel()
    shape = *layout.result_shape(rewards, schedule.batch.groups), *thresholds.shape
    shares = rewards.new_empty(shape, dtype=result_dtype(rewards))
    schedule.walk(count_tails, TailJob(flat(rewards), flat(thresholds), shares, count), 2 + count)
    bad_columns = Domain("thresholds", thresholds).violations()
    shares.masked_fill_(bad_columns | (schedule.batch.counters[BAD_LAYOUT.value] != 0), torch.nan)
    if validate:
        schedule.status |= bad_columns.any()
    return shares, schedule.verdict()
