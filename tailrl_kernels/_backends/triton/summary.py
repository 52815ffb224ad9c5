"""The totals behind the diagnostics: one read of the advantages, and three numbers per group."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Layout, Summary
from .batch import Batch, Rows, count_kept, find_groups
from .devices import Device, on_own_device
from .launch import flat, kernel
from .numbers import row_sum, widen
from .pieces import combine
from .schedule import Schedule, for_each_tile
from .walk import find_slots, finishes, read, survey_length


class SummaryJob(NamedTuple):
    advantages: tl.tensor
    norms: tl.tensor  # Three rows: each group's N, and its sums of magnitudes and of squares.


@triton.jit
def _visit(
    batch: Batch, job: SummaryJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    n, magnitude = tl.zeros_like(size), tl.zeros((GROUPS, 1), tl.float64)
    square, first, end = magnitude, 0, survey_length(batch, rows)
    while first < end:
        slots = find_slots(batch, start, size, first, WIDTH)
        values = widen(read(batch, job.advantages, slots)).to(tl.float64)
        magnitude, square = magnitude + row_sum(tl.abs(values)), square + row_sum(values * values)
        n += count_kept(batch, slots.kept, size - first)
        first += WIDTH
    norms = n.to(tl.float64), magnitude, square
    for row in tl.static_range(3):
        total = combine(batch, rows, row, norms[row], "sum")
        at = row * batch.groups.to(tl.int64) + group
        tl.store(job.norms + at, total, finishes(batch, rows, live))


@kernel
def measure_groups(
    batch: Batch, job: SummaryJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    for_each_tile(_visit, batch, job, None, CLASSES, GROUPS)


@on_own_device
def summarize(device: Device, advantages: Tensor, layout: Layout) -> Summary:
    schedule = Schedule(device, advantages, layout)
    norms = advantages.new_zeros(3, schedule.batch.groups, dtype=torch.float64)
    schedule.walk(measure_groups, SummaryJob(flat(advantages), norms), len(norms))
    sizes, magnitudes, squares = norms
    total = squares.sum().masked_fill(schedule.status != 0, torch.nan)
    effective = (magnitudes.square() / squares).nansum()
    return Summary(sizes.sum(), sizes.count_nonzero(), squares.count_nonzero(), effective, total)
