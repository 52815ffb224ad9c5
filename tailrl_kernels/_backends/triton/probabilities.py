"""The kernels that read log-probabilities: a row's mean probability, and its outcomes' bins."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Bins, Layout, result_dtype
from .checks import probabilities as checks
from .runtime.batch import Batch, Rows, count_kept, find_groups, raise_flag
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.internals import constexpr_function
from .runtime.launch import BLOCK, Int64, cdiv, flat, kernel
from .runtime.numbers import is_good, power_of_two, row_sum, widen
from .runtime.pieces import combine
from .runtime.schedule import Schedule, for_each_tile
from .runtime.walk import Slots, find_slots, finishes, read, totals_length

__all__ = ["bin_masses", "mean_probability", "spread_bins"]

_BLOCK = tl.constexpr(BLOCK)


@constexpr_function
def _coefficient(power: int) -> float:
    """Returns a coefficient of the exponential's Taylor series."""
    return 1 / math.factorial(power)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Returns exp(x) as 2^k * exp(r), for x up to 1. The hardware's loses a digit far below 0."""
    IS_WIDE: tl.constexpr = x.dtype == tl.float64
    LEAST: tl.constexpr = -708.3 if IS_WIDE else -87.3  # Where the result becomes subnormal.
    DEGREE: tl.constexpr = 13 if IS_WIDE else 6
    # Adding this leaves k in the lowest bits.
    rounder = tl.full((), 1.5 * 2.0 ** (52 if IS_WIDE else 23), x.dtype)
    near = tl.maximum(x, LEAST)
    rounded = _fma(near, tl.full((), 1.4426950408889634, x.dtype), rounder)
    k = rounder - rounded
    r = _fma(k, tl.full((), 1.4286068203094173e-06, x.dtype), _fma(k, 0.693145751953125, near))
    series = tl.full(x.shape, _coefficient(DEGREE), x.dtype)
    for power in tl.static_range(DEGREE - 1, -1, -1):
        series = _fma(series, r, tl.full((), _coefficient(power), x.dtype))
    if IS_WIDE:
        scale = power_of_two(rounded.to(tl.int64, bitcast=True).to(tl.int32))
    else:
        scale = (rounded.to(tl.int32, bitcast=True) + 127 << 23).to(tl.float32, bitcast=True)
    return tl.where(x < LEAST, 0, series * scale)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Returns a * b + c, fused in float32."""
    return a * b + c if a.dtype == tl.float64 else tl.fma(a, b, c)


class MeanJob(NamedTuple):
    """What the kernel of `mean_probability` reads and writes."""

    log_probs: tl.tensor
    means: tl.tensor


@triton.jit
def _visit(
    batch: Batch, job: MeanJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes the mean probability of a tile of rows, or of a piece of a long one."""
    FLOAT: tl.constexpr = job.means.dtype.element_ty
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    n = tl.zeros_like(size)
    total = tl.zeros(size.shape, tl.float64)
    first = 0
    end = totals_length(batch, rows)
    while first < end:
        slots = find_slots(batch, start, size, first, WIDTH)
        # Not by the mask, so that both are loaded at once.
        x = widen(read(batch, job.log_probs, Slots(slots.at, slots.inside, slots.inside))).to(FLOAT)
        # x <= 0, but not as a packed comparison of bfloat16, which the simulator lacks.
        chances = tl.where((tl.abs(x) + x == 0) & is_good(x), _exp(x), float("nan"))
        total += row_sum(tl.where(slots.kept, chances, 0)).to(tl.float64)
        n += count_kept(batch, slots.kept, size - first)
        first += WIDTH
    n, total = (
        combine(batch, span=rows, row=0, value=n, HOW="sum"),
        combine(batch, span=rows, row=1, value=total, HOW="sum"),
    )
    raise_flag(batch.status, total != total)
    mean = tl.minimum(total.to(FLOAT) / tl.maximum(n, 1).to(FLOAT), 1)
    mean = tl.where(total == total, mean, float("nan"))
    tl.store(job.means + group, mean, finishes(batch, rows, live))


@kernel
def average_chances(
    batch: Batch, job: MeanJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """The kernel: visits this program's units."""
    for_each_tile(_visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS)


@on_own_device(checks.MEAN_PROBABILITY)
def mean_probability(
    device: Device, log_probs: Tensor, layout: Layout, validate: bool
) -> tuple[Tensor, bool]:
    """Computes each row's mean probability, over the tokens that the mask keeps."""
    schedule = Schedule(device, log_probs, layout, validate)
    means = log_probs.new_empty(log_probs.shape[:-1], dtype=result_dtype(log_probs))
    schedule.walk(average_chances, MeanJob(flat(log_probs), means), 2)
    return means, schedule.verdict()


class Outcomes(NamedTuple):
    """Rows of outcomes, and the edges of their bins. A program takes a block of a row."""

    log_probs: tl.tensor
    rewards: tl.tensor
    thresholds: tl.tensor
    width: Int64
    reward_stride: Int64  # From row to row: the width, or 0.
    bins: Int64


@triton.jit
def _read_block(given: Outcomes) -> tuple[tl.tensor, ...]:
    """Loads this program's block, and finds each outcome's bin by bisection.

    Returns the row, the positions, which of them exist, their log-probabilities, bins and goodness.
    """
    blocks = tl.cdiv(given.width, _BLOCK).to(tl.int32)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    at = row * given.width + column
    inside = column < given.width
    logs = widen(tl.load(given.log_probs + at, inside, 0))
    rewards = widen(tl.load(given.rewards + row * given.reward_stride + column, inside, 0))
    bins = tl.zeros((_BLOCK,), tl.int32)
    left = given.bins.to(tl.int32)
    while left > 1:
        is_reached = rewards.to(tl.float64) >= tl.load(given.thresholds + bins + (left // 2 - 1))
        bins += tl.where(is_reached, left // 2, 0)
        left -= left // 2
    return row, at, inside, logs, bins, is_good(logs) & is_good(rewards)


@kernel
def sum_bins(given: Outcomes, peaks: tl.tensor, sums: tl.tensor) -> None:
    """Writes each block's and bin's largest log-probability, and its probability over that one's.

    The bins are taken in turn, since atomic sums of floats would differ from run to run.
    """
    FLOAT: tl.constexpr = sums.dtype.element_ty
    _row, _at, inside, logs, bins, is_fine = _read_block(given)
    logs = logs.to(tl.float64) if tl.float64 == FLOAT or logs.dtype == tl.int64 else logs
    bins = tl.where(inside, bins, -1)
    first = tl.program_id(0).to(tl.int64) * given.bins
    own_peaks = tl.zeros_like(logs)
    chosen = 0
    while chosen < given.bins:
        peak = tl.max(tl.where(bins == chosen, logs, float("-inf")))
        own_peaks = tl.where(bins == chosen, peak, own_peaks)
        tl.store(peaks + first + chosen, peak)
        chosen += 1
    chances = tl.where(is_fine, _exp((logs - own_peaks).to(FLOAT)), float("nan"))
    chosen = 0
    while chosen < given.bins:
        tl.store(sums + first + chosen, tl.sum(tl.where(bins == chosen, chances, 0)))
        chosen += 1


def _outcomes(log_probs: Tensor, rewards: Tensor, bins: Bins) -> tuple[int, Outcomes]:
    """Returns the number of programs, and the kernels' first argument."""
    width = log_probs.shape[-1]
    is_shared = math.prod(rewards.shape[:-1]) == 1
    rewards = rewards.expand(*(rewards if is_shared else log_probs).shape[:-1], width)
    tensors = flat(log_probs), flat(rewards), bins.thresholds
    given = Outcomes(*tensors, width, 0 if is_shared else width, len(bins.thresholds) + 1)
    return log_probs.numel() // width * cdiv(width, BLOCK), given


@on_own_device(checks.BIN_MASSES)
def bin_masses(
    device: Device, log_probs: Tensor, rewards: Tensor, bins: Bins, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the log-probability of each row's bins."""
    programs, given = _outcomes(log_probs, rewards, bins)
    shape = *log_probs.shape[:-1], cdiv(given.width, BLOCK), given.bins
    peaks = log_probs.new_empty(shape, dtype=torch.float64)
    sums = log_probs.new_empty(shape, dtype=result_dtype(log_probs, rewards))
    sum_bins.launch(device, programs, given, peaks, sums)
    return peaks.add_(sums.double().log_()).logsumexp(-2), False


@kernel
def share_bins(given: Outcomes, masses: tl.tensor, grad: tl.tensor, results: tl.tensor) -> None:
    """Writes each outcome's share of its bin's probability, times that bin's incoming gradient."""
    FLOAT: tl.constexpr = results.dtype.element_ty
    row, at, inside, logs, bins, _is_fine = _read_block(given)
    bin_at = row * given.bins + bins
    shares = _exp((logs.to(tl.float64) - tl.load(masses + bin_at)).to(FLOAT))
    tl.store(results + at, shares * tl.load(grad + bin_at).to(FLOAT), inside)


@on_own_device(checks.SPREAD_BINS)
def spread_bins(
    device: Device,
    log_probs: Tensor,
    rewards: Tensor,
    bins: Bins,
    masses: Tensor,
    grad: Tensor,
    validate: bool,
) -> tuple[Tensor, bool]:
    """Computes the gradient of `bin_masses`."""
    results = log_probs.new_empty(log_probs.shape, dtype=result_dtype(log_probs, rewards))
    programs, given = _outcomes(log_probs, rewards, bins)
    share_bins.launch(device, programs, given, masses, grad, results)
    return results, False
