"""Launches RLCPR: the groups' statistics, the quantiles of a large batch, and the gate."""

import math

import torch
import triton.language as tl
from torch import Tensor

from ...._core.types import GateOptions, Layout, RLCPRResult, result_dtype
from ..checks import rlcpr as checks
from ..runtime import small
from ..runtime.calls import on_own_device
from ..runtime.devices import Device
from ..runtime.launch import cdiv, flat, striding_programs
from ..runtime.listing import COUNTERS
from ..runtime.schedule import Schedule
from . import thresholds
from .gate import SMALL_BLOCK, Gate, penalize, penalize_small
from .group_stats import EMPTY_RANGE, SHARED, GroupStats, find_group_stats
from .thresholds import Quantile, Selections, split_quantile

_SMALL_BLOCK = SMALL_BLOCK.value
_HAS_BASE = tl.constexpr(False), tl.constexpr(True)


def _is_small(values: Tensor, layout: Layout) -> bool:
    """Whether one program can find the batch's quantiles. A dense batch can be small too."""
    rollouts = values.numel()
    if layout.offsets is not None:
        return small.fits(rollouts, layout.offsets.numel() - 1)
    return small.fits(rollouts, rollouts or math.prod(values.shape[:-1]))


def _select(
    schedule: Schedule, stats: GroupStats, steps: int, quantiles: tuple[Quantile, ...]
) -> None:
    """Launches the radix selection of both quantiles: `steps` passes, and one to finish."""
    device, batch = schedule.device, schedule.batch
    keys = Selections(
        stats.lengths,
        narrow_lengths=stats.narrow,
        mask=batch.mask,
        rollouts=batch.rollouts,
        length_counters=stats.length_counters,
        ranges=stats.ranges,
        groups=batch.groups,
        range_counters=stats.range_counters,
    )
    # As few programs as keep their bins cheap, unless that would leave multiprocessors idle.
    spread_out = min(striding_programs(batch.rollouts), 2 * device.multiprocessors)
    programs = max(striding_programs(batch.rollouts, thresholds.KEYS_PER_PROGRAM), spread_out)
    resources = {"threads": thresholds.THREADS.value, "registers": thresholds.REGISTERS}
    for step in range(steps):
        thresholds.select_step.launch(
            device, programs, keys, *quantiles, step, device.uses_ptx, **resources
        )
    thresholds.finish_selections.launch(
        device, min(steps, 1), keys, *quantiles, threads=thresholds.THREADS.value
    )


@on_own_device(checks.REWARDS)
def rlcpr(
    device: Device,
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    layout: Layout,
    options: GateOptions,
    validate: bool,
) -> tuple[RLCPRResult, bool]:
    """Computes RLCPR's rewards."""
    length_q, range_q, strength, given_length, given_range = options
    posteriors, lengths, base = flat(posteriors), flat(lengths), flat(base_rewards)
    rewards = torch.empty_like(posteriors, dtype=result_dtype(posteriors, base))
    gated = torch.empty_like(rewards, dtype=torch.bool)
    delta = rewards.new_empty(size=(), dtype=torch.float64)
    alpha = torch.empty_like(delta)
    quantiles = split_quantile(length_q), split_quantile(range_q)

    # Scratch: a small batch notes each rollout's group, and a large one counts digits.
    owners = narrow = length_counters = range_counters = None
    is_small = _is_small(posteriors, layout)
    if is_small:
        schedule = Schedule(device, posteriors, layout, validate)
        owners = torch.empty_like(rewards, dtype=torch.int32)
    else:  # The selections' counters follow the schedule's, so that one launch clears them all.
        digits = [
            thresholds.most_digits(values.dtype) if threshold is None else 0
            for values, threshold in ((lengths, given_length), (rewards, given_range))
        ]
        sizes = [1, *(thresholds.counters_for(count) if count else 0 for count in digits)]
        schedule = Schedule(device, posteriors, layout, validate, more_counters=sum(sizes))
        parts = schedule.batch.counters[COUNTERS:].split(sizes)[1:]
        length_counters, range_counters = (part if len(part) else None for part in parts)
        if digits[0] and lengths.dtype in (torch.int32, torch.int64):
            words = cdiv(lengths.numel(), thresholds.NARROW_PER_WORD.value)
            narrow = lengths.new_empty(words, dtype=torch.int64).view(torch.uint16)
    batch = schedule.batch
    extremes = batch.status.new_empty(2 * batch.groups)
    ranges = rewards.new_empty(batch.groups)
    if batch.lists is not None:  # Empty groups are not listed.
        ranges.fill_(EMPTY_RANGE.value)

    # First pass: each group's extremes.
    counters = length_counters, range_counters
    stats = GroupStats(posteriors, lengths, base, extremes, ranges, owners, narrow, *counters)
    schedule.walk(find_group_stats, stats, SHARED)

    # The quantiles, and the second pass: the penalty.
    inputs = (
        posteriors if base is None else base,
        lengths,
        extremes,
        ranges,
        owners,
        narrow,
        *counters,
    )
    results = rewards, gated, delta, alpha
    gate = Gate(*inputs, given_length, given_range, strength, *results, _HAS_BASE[base is not None])
    if is_small:
        programs = cdiv(batch.rollouts, _SMALL_BLOCK) or 1
        # A multiprocessor has 65,536 registers, and float64 keys need more than 64 a thread.
        has_doubles = torch.float64 in (rewards.dtype, lengths.dtype)
        threads = _SMALL_BLOCK // 2 if has_doubles else _SMALL_BLOCK
        penalize_small.launch(
            device, programs, batch, gate, *quantiles, threads=threads, registers=65536 // threads
        )
        schedule.poison(*results)
    else:
        _select(schedule, stats, max(digits), quantiles)
        schedule.walk(penalize, gate)
    return RLCPRResult(*results), schedule.verdict()
