"""The totals behind the diagnostics: one read of the advantages, and a few numbers per group."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.sums import row_norms
from ..._core.types import Layout, Summary
from .checks import advantages as checks
from .runtime.batch import Batch, Rows, count_kept, find_groups, raise_flag
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.launch import flat, kernel
from .runtime.numbers import any_in_row, is_good, row_sum, widen
from .runtime.pieces import combine
from .runtime.schedule import Schedule, for_each_tile
from .runtime.walk import find_slots, finishes, read, totals_length

# Squares of float64 values can leave its range, so those are summed at three scales.
_SHIFT = tl.constexpr(2.0**600)
_LARGEST_SQUARES = 2.0**800


class SummaryJob(NamedTuple):
    """What the kernel reads and writes."""

    advantages: tl.tensor
    sums: tl.tensor  # A row for each group's N. Then, per scale, its magnitudes and its squares.


@triton.jit
def _visit(
    batch: Batch, job: SummaryJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Adds up the magnitudes and the squares of a tile of groups, or of a piece of a large one."""
    SCALES: tl.constexpr = 3 if job.advantages.dtype.element_ty == tl.float64 else 1
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    n = tl.zeros_like(size)
    sums = ()  # type: tuple[tl.tensor, ...]
    for _row in tl.static_range(2 * SCALES):
        sums += (tl.zeros((GROUPS, 1), tl.float64),)
    first = 0
    end = totals_length(batch, rows)
    while first < end:
        slots = find_slots(batch, start, size, first, WIDTH)
        values = widen(read(batch, job.advantages, slots))
        raise_flag(batch.status, any_in_row(~is_good(values)))
        values = tl.abs(values.to(tl.float64))
        scaled = (values, values * (1 / _SHIFT), values * _SHIFT)
        more = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(SCALES):
            more += (sums[2 * i] + row_sum(scaled[i]),)
            more += (sums[2 * i + 1] + row_sum(scaled[i] * scaled[i]),)
        sums = more
        n += count_kept(batch, slots.kept, size - first)
        first += WIDTH

    # Join a large group's pieces, and store.
    columns = (n.to(tl.float64),) + sums
    for row in tl.static_range(1 + 2 * SCALES):
        total = combine(batch, span=rows, row=row, value=columns[row], HOW="sum")
        at = row * batch.groups.to(tl.int64) + group
        tl.store(job.sums + at, total, finishes(batch, rows, live))


@kernel
def measure_groups(
    batch: Batch, job: SummaryJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """The kernel: visits this program's units."""
    for_each_tile(_visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS)


@on_own_device(checks.SUMMARY)
def summarize(
    device: Device, advantages: Tensor, layout: Layout, validate: bool
) -> tuple[Summary, bool]:
    """Computes the totals behind `diagnostics`, as scalars on the device."""
    schedule = Schedule(device, advantages, layout, validate, more_counters=0)
    is_wide = advantages.dtype is torch.float64
    sums = advantages.new_zeros(7 if is_wide else 3, schedule.batch.groups, dtype=torch.float64)
    schedule.walk(measure_groups, SummaryJob(flat(advantages), sums), len(sums))
    sizes, magnitudes, squares = sums[:3]
    if is_wide:
        is_huge = squares > _LARGEST_SQUARES
        is_tiny = squares < 1 / _LARGEST_SQUARES
        magnitudes, squares = sums[3:5].where(is_huge, sums[5:].where(is_tiny, sums[1:3]))
        unit = torch.ones_like(squares).masked_fill(is_huge, _SHIFT.value)
        norm = row_norms((squares.sqrt() * unit.masked_fill(is_tiny, 1 / _SHIFT.value))[None])[0]
    else:
        norm = squares.sum().sqrt()
    effective = (magnitudes.square() / squares).nansum()
    norm = norm.masked_fill(schedule.status != 0, torch.nan)
    total = Summary(
        sizes.sum(),
        groups=sizes.count_nonzero(),
        with_signal=squares.count_nonzero(),
        effective=effective,
        norm=norm,
    )
    return total, schedule.verdict()
