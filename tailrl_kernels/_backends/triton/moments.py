"""REINFORCE, RLOO, GRPO and MaxRL, which are all (reward - mean) / divisor, in one kernel.

The passes find a group's extremes, its mean and its squares, and then write. Rewards are taken
relative to the group's lowest, which gives exact zeros for equal rewards and loses nothing to a
large offset.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Divisor, Layout, MomentOptions, result_dtype
from .checks import advantages as checks
from .runtime import pieces
from .runtime.batch import PIECES, TILES, Batch, Rows, Span, count_kept, find_groups, raise_flag
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.launch import Float64, Int64, fill, flat, kernel
from .runtime.numbers import beyond, is_good, minus, row_sum, widen
from .runtime.schedule import Schedule, for_each_tile
from .runtime.walk import Slots, find_slots, read, totals_length, walk_length, write

RLOO = tl.constexpr(Divisor.RLOO.value)
GRPO = tl.constexpr(Divisor.GRPO.value)
MAXRL = tl.constexpr(Divisor.MAXRL.value)


class MomentJob(NamedTuple):
    """What the kernel reads and writes. With `grad`, the results are the gradient."""

    rewards: tl.tensor
    grad: tl.tensor
    results: tl.tensor
    estimator: Int64
    eps: Float64
    correction: Float64


class Moments(NamedTuple):
    """The statistics of each group of a tile. A bad reward counts as the lowest."""

    count: Any
    lowest: Any
    unit: Any  # For float64, in which squares could overflow, the range. Otherwise 1.
    shift: Any  # From the lowest to the mean.
    squares: Any  # Of the deviations, in units.
    mean_grad: Any
    pull: Any  # The sum of each deviation, in units, times its centred incoming gradient.


@triton.jit
def _read(
    batch: Batch,
    job: MomentJob,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    held: tl.tuple = None,
) -> tuple[tl.tensor, ...]:
    """Returns some slots' fields, rewards and incoming gradient: `held`, or else loaded."""
    if held is not None:
        return held
    else:
        slots = find_slots(batch, start, size, first, WIDTH)
        x = widen(read(batch, job.rewards, slots))
        incoming = x if job.grad is None else read(batch, job.grad, slots).to(tl.float64)
        return slots.at, slots.inside, slots.kept, x, incoming


@triton.jit
def _deviations(x: tl.tensor, kept: tl.tensor, lowest: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Returns each reward less (lowest + shift). What is left out counts as the lowest."""
    return minus(tl.where(kept, x, lowest), lowest) - shift


@triton.jit
def _measure(
    batch: Batch,
    job: MomentJob,
    start: tl.tensor,
    size: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    held: tl.tuple,
) -> Moments:
    """Finds each group's Moments, in three passes."""
    far = beyond(widen(tl.full((), 0, job.rewards.dtype.element_ty)).dtype)
    zero = tl.full(size.shape, 0, tl.float64)

    # The size and the extremes.
    count = tl.zeros_like(size)
    lowest = tl.full(size.shape, far, far.dtype)
    highest = zero - beyond(tl.float64)
    first = 0
    while first < end:
        _at, _inside, kept, x, incoming = _read(batch, job, start, size, first, WIDTH, held)
        keys = tl.where(kept, tl.where(is_good(x), x, -far), far)
        lowest = tl.minimum(lowest, tl.min(keys, 1, keep_dims=True))
        if far.dtype == tl.float64:
            highest = tl.maximum(highest, tl.max(tl.where(kept, x, -far), 1, keep_dims=True))
        count += count_kept(batch, kept, size - first)
        first += WIDTH
    unit = tl.maximum(highest - lowest, 2.0**-1000) if far.dtype == tl.float64 else zero + 1

    # The means.
    shift = zero
    mean_grad = zero
    first = 0
    while first < end:
        _at, _inside, kept, x, incoming = _read(batch, job, start, size, first, WIDTH, held)
        shift += row_sum(_deviations(x, kept, lowest, zero))
        if job.grad is not None:
            mean_grad += row_sum(incoming)
        first += WIDTH
    per_rollout = _shares(job, count)[0]
    shift, mean_grad = shift * per_rollout, mean_grad * per_rollout

    # The squares, which going forward only GRPO needs.
    squares = zero
    pull = zero
    first = 0
    if batch.UNIT != TILES and job.grad is None:
        end = tl.where(job.estimator == GRPO, end, 0)
    while first < end:
        _at, _inside, kept, x, incoming = _read(batch, job, start, size, first, WIDTH, held)
        z = tl.where(kept, _deviations(x, kept, lowest, shift) * (1 / unit), 0)
        squares += row_sum(z * z)
        if job.grad is not None:
            pull += row_sum(z * (incoming - mean_grad))
        first += WIDTH
    return Moments(count, lowest, unit, shift, squares, mean_grad, pull)


@triton.jit
def _shares(job: MomentJob, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns 1 / N, 1 / freedom and the degrees of freedom, by one division. Those are slow."""
    n = count.to(tl.float64)
    freedom = n - tl.full((), job.correction, tl.float64)
    rollouts = tl.maximum(n, 1)
    degrees = tl.where(freedom > 0, freedom, 1)
    per_both = 1 / (rollouts * degrees)
    return per_both * degrees, per_both * rollouts, freedom


@triton.jit
def _merge(batch: Batch, span: Span, none: Moments) -> Moments:
    """Joins the Moments that a group's pieces have shared. `none` is that of no rollouts.

    A piece adds its own squares, and those of its mean's deviation (Chan et al., 1979).
    """
    counts = pieces.gather(batch, span, 0, none.count)
    lows = pieces.gather(batch, span, 1, none.lowest)
    count = row_sum(counts)
    lowest = tl.min(lows, 1, keep_dims=True)
    sizes = counts.to(tl.float64)
    rises = tl.where(counts > 0, minus(lows, lowest), 0)
    weights = sizes * (1 / tl.maximum(count, 1).to(tl.float64))
    means = rises + pieces.gather(batch, span, 3, none.shift)
    shift = row_sum(weights * means)
    unit = none.unit
    scales = none.unit
    if lowest.dtype == tl.float64:
        units = pieces.gather(batch, span, 2, none.unit)
        unit = tl.max(rises + units, 1, keep_dims=True)
        scales = units * (1 / unit)
    z = (means - shift) * (1 / unit)
    squares = pieces.gather(batch, span, 4, none.squares) * scales * scales + sizes * z * z
    mean_grads = pieces.gather(batch, span, 5, none.mean_grad)
    mean_grad = row_sum(weights * mean_grads)
    pulls = pieces.gather(batch, span, 6, none.pull) * scales + sizes * z * (mean_grads - mean_grad)
    return Moments(
        count,
        lowest,
        unit,
        shift,
        squares=row_sum(squares),
        mean_grad=mean_grad,
        pull=row_sum(pulls),
    )


@triton.jit
def _is_bad(job: MomentJob, count: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    """Flags the groups with a bad reward. For MaxRL, a negative one is bad."""
    return (count > 0) & (~is_good(lowest) | ((job.estimator == MAXRL) & (lowest < 0)))


@triton.jit
def _finish(
    batch: Batch,
    job: MomentJob,
    moments: Moments,
    start: tl.tensor,
    size: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    held: tl.tuple,
) -> None:
    """Writes the results, given each group's Moments."""
    count, lowest, unit, shift, squares, mean_grad, pull = moments
    bad = _is_bad(job, count, lowest)
    raise_flag(batch.status, bad)

    # The estimator's divisor. Where there is none it is infinite, which gives zeros.
    per_rollout, per_degree, freedom = _shares(job, count)
    spread = tl.sqrt(squares * per_degree)  # The std, in units.
    divisor = tl.where(freedom > 0, unit * spread + tl.full((), job.eps, tl.float64), 0)
    divisor = tl.where(job.estimator == GRPO, divisor, 1)
    divisor = tl.where(job.estimator == RLOO, (count.to(tl.float64) - 1) * per_rollout, divisor)
    divisor = tl.where(job.estimator == MAXRL, lowest.to(tl.float64) + shift, divisor)
    divisor = tl.where((divisor > 0) & (count > 1), divisor, float("inf"))
    gain = tl.where(bad, float("nan"), unit / divisor)

    # The gradient has one term through the deviation and one through the divisor.
    flat_pull = tl.where(job.estimator == MAXRL, pull * gain * per_rollout, 0)
    has_slope = (job.estimator == GRPO) & (spread > 0) & (freedom > 0)
    slope = tl.where(has_slope, pull * gain / tl.where(has_slope, spread * freedom, 1), 0)
    first = 0
    while first < end:
        at, inside, kept, x, incoming = _read(batch, job, start, size, first, WIDTH, held)
        z = _deviations(x, kept, lowest, shift) * (1 / unit)
        if job.grad is None:
            result = z * gain
        else:
            result = (incoming - mean_grad - flat_pull - z * slope) / divisor
            result = tl.where(bad, float("nan"), result)
        write(job.results, Slots(at, inside, kept), result.to(job.results.dtype.element_ty) + 0.0)
        first += WIDTH


@triton.jit
def _visit_in_float32(
    batch: Batch, job: MomentJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes a tile's advantages in float32.

    Its sums are short, and its largest deviation is at least half the range, so that is accurate
    enough. The unit is a power of two, and keeps squares in range.
    """
    _group, start, size, _live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])

    # Load and check the rewards.
    slots = find_slots(batch, start, size, first=0, WIDTH=WIDTH)
    far = beyond(tl.float32)
    x = widen(read(batch, job.rewards, slots))
    count = count_kept(batch, slots.kept, size)
    lowest = tl.min(tl.where(slots.kept, tl.where(is_good(x), x, -far), far), 1, keep_dims=True)
    bad = _is_bad(job, count, lowest)
    raise_flag(batch.status, bad)

    # Their deviations, in units.
    rises = tl.where(slots.kept, x - lowest, 0)
    total = row_sum(rises)
    n = tl.maximum(count, 1).to(tl.float32)
    exponent = tl.maximum(total.to(tl.int32, bitcast=True) & 255 << 23, 1 << 23)
    unit = exponent.to(tl.float32, bitcast=True)
    per_unit = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    shift = total * per_unit / n
    z = tl.where(slots.kept, tl.fma(rises, per_unit, -shift), 0)

    # The estimator's factor.
    if job.estimator == GRPO:
        freedom = (count.to(tl.float64) - tl.full((), job.correction, tl.float64)).to(tl.float32)
        variance = row_sum(z * z) / freedom
        eps = (tl.full((), job.eps, tl.float64) * per_unit.to(tl.float64)).to(tl.float32)
        gain = tl.where(freedom > 0, 1 / (variance * tl.rsqrt(variance) + eps), 0)
    elif job.estimator == MAXRL:
        gain = 1 / (lowest * per_unit + shift)
    else:
        gain = unit * tl.where(job.estimator == RLOO, n / (n - 1), 1)
    gain = tl.where(bad, float("nan"), tl.where(total > 0, gain, 0))
    write(job.results, slots, tl.fma(z, gain, 0.0))


@triton.jit
def _visit(
    batch: Batch, job: MomentJob, _: None, rows: tl.tuple, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes a unit's results in float64.

    In its first launch, a piece only shares its Moments.
    """
    _group, start, size, _live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    held = _read(batch, job, start, size, first=0, WIDTH=WIDTH) if batch.UNIT == TILES else None
    moments = _measure(
        batch, job, start, size, end=totals_length(batch, rows), WIDTH=WIDTH, held=held
    )
    if batch.UNIT == PIECES and batch.is_last == 0:
        for row in tl.static_range(len(moments)):
            pieces.share(batch, rows, row, moments[row])
    else:
        if batch.UNIT == PIECES and rows.pieces > 1:
            moments = _merge(batch, rows, moments)
        _finish(
            batch, job, moments, start, size, end=walk_length(batch, rows), WIDTH=WIDTH, held=held
        )


@kernel
def normalize(batch: Batch, job: MomentJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel: visits this program's units. A bad layout makes all results NaN."""
    WIDENED: tl.constexpr = widen(tl.full((), 0, job.rewards.dtype.element_ty)).dtype
    if batch.UNIT == TILES and job.grad is None and tl.float32 == WIDENED:
        is_broken = for_each_tile(
            _visit_in_float32, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS
        )
    else:
        is_broken = for_each_tile(_visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS)
    if is_broken:
        fill(job.results, batch.rollouts, float("nan"))


@on_own_device(checks.MOMENTS)
def moments(
    device: Device,
    rewards: Tensor,
    layout: Layout,
    options: MomentOptions,
    grad: Tensor | None,
    validate: bool,
) -> tuple[Tensor, bool]:
    """Computes (reward - mean) / divisor, or with `grad` its gradient."""
    schedule = Schedule(device, rewards, layout, validate)
    rewards = flat(rewards)
    results = torch.empty_like(rewards, dtype=result_dtype(rewards))
    divisor, eps, correction = options
    job = MomentJob(
        rewards,
        grad=flat(grad),
        results=results,
        estimator=int(divisor),
        eps=eps,
        correction=correction,
    )
    schedule.walk(normalize, job, len(Moments._fields))
    schedule.poison(results)
    return results, schedule.verdict()
