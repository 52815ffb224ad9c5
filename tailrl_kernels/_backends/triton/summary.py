"""The totals behind the diagnostics: one read of the advantages, and three numbers per group."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Layout, Summary
from .launch import flat, kernel, on_own_device
from .numbers import row_sum, widen
from .schedule import WIDEST, Batch, Rows, Schedule, count_kept, find_groups, for_each_tile
from .walk import find_slots, read, walk_length


@triton.jit
def _visit(
    batch: Batch, job: tl.tuple, rows: Rows, BOUND: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    advantages, norms = job
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    n, magnitude = tl.zeros_like(size), tl.zeros((GROUPS, 1), tl.float64)
    square, first, end = magnitude, tl.zeros((), tl.int64), walk_length(size, BOUND)
    while first < end:
        slots = find_slots(batch, start, size, first, BOUND)
        values = widen(read(advantages, slots)).to(tl.float64)
        magnitude, square = magnitude + row_sum(tl.abs(values)), square + row_sum(values * values)
        n += count_kept(batch, slots.kept, size - first)
        first += WIDEST
    tl.store(norms + group, n.to(tl.float64), live)
    tl.store(norms + batch.groups + group, magnitude, live)
    tl.store(norms + batch.groups + batch.groups + group, square, live)


@kernel
def measure_groups(
    batch: Batch,
    advantages: tl.tensor,
    norms: tl.tensor,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    for_each_tile(_visit, batch, (advantages, norms), CLASSES, GROUPS)


@on_own_device
def summarize(advantages: Tensor, layout: Layout) -> Summary:
    schedule = Schedule(advantages, layout)
    norms = advantages.new_zeros(3, schedule.batch.groups, dtype=torch.float64)
    schedule.launch(measure_groups, flat(advantages), norms)
    sizes, magnitudes, squares = norms
    total = squares.sum().masked_fill(schedule.status != 0, torch.nan)
    effective = (magnitudes.square() / squares).nansum()
    return Summary(sizes.sum(), sizes.count_nonzero(), squares.count_nonzero(), effective, total)
