"""REINFORCE, RLOO, GRPO and MaxRL, which are all (reward - mean) / divisor, in one kernel.

The passes find a group's extremes, its mean and its squares, and then write. Rewards are taken
relative to the group's lowest, which gives exact zeros for equal rewards and loses nothing to a
large offset.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Divisor, Layout, MomentOptions, result_dtype
from .launch import Float64, Int64, fill, flat, kernel, on_own_device
from .numbers import beyond, is_good, minus, row_sum, widen
from .schedule import (
    WIDEST,
    Batch,
    Rows,
    Schedule,
    count_kept,
    find_groups,
    for_each_tile,
    has_bad_layout,
    report,
)
from .walk import Slots, find_slots, read, walk_length, write

RLOO = tl.constexpr(Divisor.RLOO.value)
GRPO = tl.constexpr(Divisor.GRPO.value)
MAXRL = tl.constexpr(Divisor.MAXRL.value)


class MomentJob(NamedTuple):
    rewards: tl.tensor
    grad: tl.tensor
    results: tl.tensor
    estimator: Int64
    eps: Float64
    correction: Float64


@triton.jit
def _read(
    batch: Batch,
    job: MomentJob,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    BOUND: tl.constexpr,
    held: tl.tuple = None,
) -> Any:
    """Slots, their rewards and their incoming gradient; what is `held`, if that is the group."""
    if held is not None and BOUND <= WIDEST:
        return held
    else:
        slots = find_slots(batch, start, size, first, BOUND)
        incoming = 0 if job.grad is None else read(job.grad, slots).to(tl.float64)
        return slots, widen(read(job.rewards, slots)), incoming


@triton.jit
def _deviations(x: tl.tensor, slots: Slots, lowest: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """From lowest + shift. What is left out counts as the lowest."""
    return minus(tl.where(slots.kept, x, lowest), lowest) - shift


@triton.jit
def _visit(
    batch: Batch, job: MomentJob, rows: Rows, BOUND: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    _, start, size, _ = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    end, origin = walk_length(size, BOUND), tl.zeros((), tl.int64)
    held = _read(batch, job, start, size, origin, BOUND)
    far, zero = beyond(held[1].dtype), tl.zeros((GROUPS, 1), tl.float64)
    IS_WIDE: tl.constexpr = far.dtype == tl.float64

    # A bad reward counts as the lowest. float64 needs a unit, in which squares cannot overflow.
    count, lowest, highest = (
        tl.zeros_like(size),
        tl.full(size.shape, far, far.dtype),
        zero - beyond(tl.float64),
    )
    first = origin
    while first < end:
        slots, x, _incoming = _read(batch, job, start, size, first, BOUND, held)
        keys = tl.where(slots.kept, tl.where(is_good(x), x, -far), far)
        lowest = tl.minimum(lowest, tl.min(keys, 1, keep_dims=True))
        if IS_WIDE:
            highest = tl.maximum(highest, tl.max(tl.where(slots.kept, x, -far), 1, keep_dims=True))
        count += count_kept(batch, slots.kept, size - first)
        first += WIDEST
    bad = (count > 0) & (~is_good(lowest) | ((job.estimator == MAXRL) & (lowest < 0)))
    report(batch, bad)
    n = count.to(tl.float64)
    unit = tl.maximum(highest - lowest, 2.0**-1000) if IS_WIDE else zero + 1
    freedom = n - tl.full((), job.correction, tl.float64)
    rollouts, degrees = tl.maximum(n, 1), tl.where(freedom > 0, freedom, 1)
    per_both = 1 / (rollouts * degrees)  # Divisions are much of a small group's work.
    per_unit, per_rollout, per_degree = 1 / unit, per_both * degrees, per_both * rollouts

    shift, mean_grad, first = zero, zero, origin
    while first < end:
        slots, x, incoming = _read(batch, job, start, size, first, BOUND, held)
        shift += row_sum(_deviations(x, slots, lowest, zero))
        if job.grad is not None:
            mean_grad += row_sum(incoming)
        first += WIDEST
    shift, mean_grad = shift * per_rollout, mean_grad * per_rollout

    squares, pull, first = zero, zero, origin
    while first < (
        tl.where(job.estimator == GRPO, end, 0) if BOUND > WIDEST and job.grad is None else end
    ):
        slots, x, incoming = _read(batch, job, start, size, first, BOUND, held)
        z = tl.where(slots.kept, _deviations(x, slots, lowest, shift) * per_unit, 0)
        squares += row_sum(z * z)
        if job.grad is not None:
            pull += row_sum(z * (incoming - mean_grad))
        first += WIDEST

    spread = tl.sqrt(squares * per_degree)  # The std, in units.
    divisor = tl.where(freedom > 0, unit * spread + tl.full((), job.eps, tl.float64), 0)
    divisor = tl.where(job.estimator == GRPO, divisor, 1)
    divisor = tl.where(job.estimator == RLOO, (n - 1) * per_rollout, divisor)
    divisor = tl.where(job.estimator == MAXRL, lowest.to(tl.float64) + shift, divisor)
    divisor = tl.where((divisor > 0) & (count > 1), divisor, float("inf"))
    gain = tl.where(bad, float("nan"), unit / divisor)

    # The gradient has one term through the deviation and one through the divisor.
    flat_pull = tl.where(job.estimator == MAXRL, pull * gain * per_rollout, 0)
    has_slope = (job.estimator == GRPO) & (spread > 0) & (freedom > 0)
    slope = tl.where(has_slope, pull * gain / tl.where(has_slope, spread * freedom, 1), 0)
    first = origin
    while first < end:
        slots, x, incoming = _read(batch, job, start, size, first, BOUND, held)
        z = _deviations(x, slots, lowest, shift) * per_unit
        if job.grad is None:
            result = z * gain
        else:
            result = (incoming - mean_grad - flat_pull - z * slope) / divisor
            result = tl.where(bad, float("nan"), result)
        write(job.results, slots, result.to(job.results.dtype.element_ty) + 0.0)
        first += WIDEST


@kernel
def normalize(batch: Batch, job: MomentJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    if has_bad_layout(batch):
        fill(job.results, batch.rollouts, float("nan"))
    for_each_tile(_visit, batch, job, CLASSES, GROUPS)


@on_own_device
def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    schedule = Schedule(rewards, layout)
    results = rewards.new_empty(rewards.shape, dtype=result_dtype(rewards))
    divisor, eps, correction = options
    job = MomentJob(flat(rewards), flat(grad), results, divisor.value, eps, correction)
    schedule.launch(normalize, job)
    return results, schedule.status
