"""REINFORCE, RLOO, GRPO and MaxRL, which are all (reward - mean) / divisor, in one kernel.

A program walks its groups for their extremes, means and squares, and then to write; all but the
first walk read from cache. Rewards are taken relative to the group's lowest, which gives exact
zeros for equal rewards and loses nothing to a large offset.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._core import types as _types
from ..._core.types import Layout, result_dtype
from .launch import BAD_VALUE, flat, kernel, on_own_device
from .numbers import any_in_row, is_good, minus, report, widen
from .schedule import LOOP_DEPTH, Schedule, count_kept, find_groups, find_rollouts, launch_looping
from .tiles import dealt_slots, load_by_thread, store_by_thread

RLOO = tl.constexpr(_types.RLOO)
GRPO = tl.constexpr(_types.GRPO)
MAXRL = tl.constexpr(_types.MAXRL)


@triton.jit
def _row_sum(values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(kept, values, 0), 1, keep_dims=True)


@kernel
def normalize(
    offsets: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.int64,
    dense_width: tl.int64,
    rewards: tl.tensor,
    grad: tl.tensor,
    results: tl.tensor,
    estimator: tl.int64,
    eps: tl.float64,
    correction: tl.float64,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start, size = find_groups(
        offsets, listed, listed_count, status, dense_groups, dense_width, GROUPS
    )[1:3]
    end, lanes = tl.max(size), dealt_slots(WIDTH, LOOP_DEPTH)
    zero = tl.zeros((GROUPS, 1), tl.float64)

    # The extremes give the anchor, and a unit in which float64 squares cannot overflow.
    n, bad = zero, zero != 0
    lowest = widen(tl.zeros((GROUPS, 1), rewards.dtype.element_ty))
    highest = lowest
    first = tl.zeros((), tl.int64)
    while first < end:
        at, _, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        x = widen(load_by_thread(rewards, at, kept, LOOP_DEPTH))
        bad |= any_in_row((is_good(x) == 0) | ((estimator == MAXRL) & (x < 0)))
        low = tl.min(tl.where(kept, x, tl.max(x, 1, keep_dims=True)), 1, keep_dims=True)
        high = tl.max(tl.where(kept, x, low), 1, keep_dims=True)
        found = count_kept(kept, mask, size - first)
        lowest = tl.where((found > 0) & ((n == 0) | (low < lowest)), low, lowest)
        highest = tl.where((found > 0) & ((n == 0) | (high > highest)), high, highest)
        n += found
        first += WIDTH
    report(status, bad, BAD_VALUE)
    unit = tl.maximum(minus(highest, lowest, tl.float64), 2.0**-1000)
    per_unit, per_rollout = 1 / unit, 1 / tl.maximum(n, 1)

    shift, mean_grad = zero, zero
    first = tl.zeros((), tl.int64)
    while first < end:
        at, _, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        x = widen(load_by_thread(rewards, at, kept, LOOP_DEPTH))
        shift += _row_sum(minus(x, lowest, tl.float64), kept)
        if grad is not None:
            mean_grad += _row_sum(load_by_thread(grad, at, kept, LOOP_DEPTH).to(tl.float64), kept)
        first += WIDTH
    shift, mean_grad = shift * per_rollout, mean_grad * per_rollout

    squares, pull = zero, zero
    first = tl.zeros((), tl.int64)
    while first < tl.where((estimator == GRPO) | (grad is not None), end, 0):
        at, _, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        x = widen(load_by_thread(rewards, at, kept, LOOP_DEPTH))
        z = (minus(x, lowest, tl.float64) - shift) * per_unit
        squares += _row_sum(z * z, kept)
        if grad is not None:
            centred = load_by_thread(grad, at, kept, LOOP_DEPTH).to(tl.float64) - mean_grad
            pull += _row_sum(z * centred, kept)
        first += WIDTH

    freedom = n - tl.full((), correction, tl.float64)
    spread = tl.sqrt(squares / tl.where(freedom > 0, freedom, 1))  # The std, in units.
    divisor = tl.where(freedom > 0, unit * spread + tl.full((), eps, tl.float64), 0)
    divisor = tl.where(estimator == GRPO, divisor, 1)
    divisor = tl.where(estimator == RLOO, (n - 1) * per_rollout, divisor)
    divisor = tl.where(estimator == MAXRL, lowest.to(tl.float64) + shift, divisor)
    divisor = tl.where((divisor > 0) & (n > 1), divisor, float("inf"))
    gain = tl.where(bad, float("nan"), unit / divisor)

    # The gradient has one term through the deviation and one through the divisor.
    flat_pull = tl.where(estimator == MAXRL, pull * gain * per_rollout, 0)
    has_slope = (estimator == GRPO) & (spread > 0) & (freedom > 0)
    slope = tl.where(has_slope, pull * gain / tl.where(has_slope, spread * freedom, 1), 0)
    first = tl.zeros((), tl.int64)
    while first < end:
        at, inside, kept = find_rollouts(order, mask, start, size, first + lanes, LOOP_DEPTH)
        x = widen(load_by_thread(rewards, at, kept, LOOP_DEPTH))
        z = (minus(x, lowest, tl.float64) - shift) * per_unit
        if grad is None:
            result = z * gain
        else:
            centred = load_by_thread(grad, at, kept, LOOP_DEPTH).to(tl.float64) - mean_grad
            result = tl.where(bad, float("nan"), (centred - flat_pull - z * slope) / divisor)
        store_by_thread(results, at, tl.where(kept, result + 0.0, 0), inside, LOOP_DEPTH)
        first += WIDTH


@on_own_device
def moments(
    rewards: Tensor, grad: Tensor | None, layout: Layout, *options: float
) -> tuple[Tensor, Tensor]:
    schedule = Schedule(rewards, layout)
    result = rewards.new_empty(rewards.shape, dtype=result_dtype(rewards))
    arguments = flat(rewards), flat(grad), result, *options
    for launch in schedule.launches():
        launch_looping(normalize, launch, *arguments)
    schedule.finish(result)
    return result, schedule.status
