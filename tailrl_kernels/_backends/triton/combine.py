"""Several reward functions: one pass for their groups' spreads, and one for their weighted sum.

A tile has a row for each group and each of up to four functions, which are neighbours in memory.
One program takes a whole group, however large.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import rounding
from ..._core.limits import LARGEST_FLOAT32
from ..._core.types import Combination, Layout, result_dtype
from .checks import scales as checks
from .runtime.batch import PIECES, TILES, Batch, Rows, find_groups, groups_per_tile
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.internals import constexpr_function
from .runtime.launch import Int64, fill, flat, kernel
from .runtime.listing import BAD_LAYOUT
from .runtime.numbers import beyond, is_good, row_sum, widen
from .runtime.schedule import TILE_BOUNDS, Classes, Schedule, for_each_tile
from .runtime.tiles import THREADS, load_by_thread, store_by_thread
from .runtime.walk import Slots, find_slots, read
from .scales import add_rows

__all__ = ["combine", "deviation_totals"]

_LARGEST_WEIGHT = tl.constexpr(LARGEST_FLOAT32)
_FLOAT32_NOISE = tl.constexpr(rounding.ROUNDING_FLOAT32)
_FLOAT64_NOISE = tl.constexpr(rounding.ROUNDING_FLOAT64)
_NOISE_CAP = tl.constexpr(rounding.ROUNDING_CAP)
_CAPPED_UP_TO = tl.constexpr(rounding.ROUNDING_CAPPED_UP_TO)
_LEFT_BY_CANCELLING = tl.constexpr(rounding.ROUNDING_LEFT_BY_CANCELLING)


@constexpr_function
def _at_once(width: int) -> int:
    """Returns how many functions a tile holds. More of a wide one would not fit the registers."""
    return 4 if width <= 256 else 1


_CLASSES = Classes(
    TILE_BOUNDS, lambda width: min(groups_per_tile(width), 2048 // _at_once(width) // width)
)


class FunctionJob(NamedTuple):
    """What both kernels read and write. Tensors that do not apply are None."""

    rewards: tl.tensor
    present: tl.tensor
    results: tl.tensor  # A norm for each function and group, or a reward for each rollout.
    scales: tl.tensor
    weights: tl.tensor
    sums: tl.tensor  # For groups that are not held in a tile, float64 in the shape of the results.
    functions: Int64
    center: Int64


class Spread(NamedTuple):
    """The statistics of one function in each group. Its mean is origin + shift."""

    origin: Any
    shift: Any
    width: Any  # The range, or 0 if it is only rounding, or NaN beside a bad value.
    noise: Any


@triton.jit
def _whole_groups(
    batch: Batch, rows: tl.tuple, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns what `find_groups` does, each row's first function, and how far a pass goes."""
    row = tl.arange(0, _at_once(WIDTH) * GROUPS)[:, None]
    group, start, size, live = find_groups(batch, rows, row // _at_once(WIDTH))
    if batch.UNIT == TILES:
        end = tl.full((), 1, tl.int32)
    elif batch.UNIT == PIECES:  # The first piece stands for its whole group.
        whole = batch.width
        if batch.offsets is not None:
            whole = tl.load(batch.offsets + rows.group + 1) - tl.load(batch.offsets + rows.group)
        end = tl.where(rows.piece == 0, whole, 0).to(tl.int32)
        size = tl.zeros_like(size) + end
        live &= size > 0
    else:
        end = rows.size
    return group, start, size, live, row % _at_once(WIDTH), end


@triton.jit
def _across(x: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Returns, in each row, the sum over the rows of its group."""
    by_group = tl.reshape(x, (GROUPS, x.shape[0] // GROUPS, x.shape[1]))
    return tl.reshape(tl.broadcast_to(tl.sum(by_group, 1, keep_dims=True), by_group.shape), x.shape)


@triton.jit
def _least_across(x: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Returns, in each row, the minimum over the rows of its group."""
    by_group = tl.reshape(x, (GROUPS, x.shape[0] // GROUPS, x.shape[1]))
    return tl.reshape(tl.broadcast_to(tl.min(by_group, 1, keep_dims=True), by_group.shape), x.shape)


@triton.jit
def _read(
    batch: Batch,
    job: FunctionJob,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    function: tl.tensor,
    WIDTH: tl.constexpr,
    held: tl.tuple = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns some slots' rewards and which are present: those that are `held`, or loaded.

    Spare rows repeat the last function.
    """
    if held is not None:
        return held
    else:
        at, inside, kept = find_slots(batch, start, size, first, WIDTH)
        of_function = Slots(
            at * job.functions + tl.minimum(function, job.functions - 1), inside, kept
        )
        has = kept if job.present is None else read(batch, job.present, of_function) != 0
        return widen(read(batch, job.rewards, of_function)), has


@triton.jit
def _measure(
    batch: Batch,
    job: FunctionJob,
    start: tl.tensor,
    size: tl.tensor,
    end: tl.tensor,
    function: tl.tensor,
    WIDTH: tl.constexpr,
    held: tl.tuple,
) -> Spread:
    """Finds the Spread of each row's function in its group."""
    far = beyond(widen(tl.full((), 0, job.rewards.dtype.element_ty)).dtype)

    # The extremes, the count and the sum.
    low = tl.full(size.shape, far, far.dtype)
    first = 0
    high = -low
    count = size if job.present is None else tl.zeros_like(size)
    total = tl.zeros(size.shape, tl.float64)
    while first < end:
        x, has = _read(batch, job, start, size, first, function, WIDTH, held)
        low = tl.minimum(low, tl.min(tl.where(has, x, far), 1, keep_dims=True))
        high = tl.maximum(high, tl.max(tl.where(has, x, -far), 1, keep_dims=True))
        total += row_sum((x if job.present is None else tl.where(has, x, 0)).to(tl.float64))
        if job.present is not None:
            count += row_sum(has.to(tl.int32))
        first += WIDTH
    low, high = tl.where(count > 0, low, 0), tl.where(count > 0, high, 0)
    is_fine = is_good(low) & is_good(high) & (total == total)
    origin = tl.zeros_like(total)
    if far.dtype == tl.float64:  # Only a sum of narrower values has digits to spare.
        origin, total, first = low, origin, 0
        while first < end:
            x, has = _read(batch, job, start, size, first, function, WIDTH, held)
            total += row_sum(tl.where(has, x - low, 0))
            first += WIDTH

    # The rule is in _core/rounding.py.
    largest = tl.maximum(tl.abs(low), tl.abs(high)).to(tl.float64)
    noise = largest * tl.full((), _FLOAT32_NOISE, tl.float64)
    if far.dtype == tl.float64:
        is_single = (low.to(tl.float32) == low) & (high.to(tl.float32) == high)
        noise = tl.where(is_single, noise, largest * tl.full((), _FLOAT64_NOISE, tl.float64))
    noise = tl.where(largest <= _CAPPED_UP_TO, tl.minimum(noise, _NOISE_CAP), noise)
    width = high.to(tl.float64) - low.to(tl.float64)
    width = tl.where(is_fine, tl.where(width > noise, width, 0), float("nan"))
    return Spread(origin, total * (1 / tl.maximum(count, 1).to(tl.float64)), width, noise)


@triton.jit
def _deviations(x: tl.tensor, has: tl.tensor, spread: Spread) -> tl.tensor:
    """Returns each reward less its group's mean, or 0 where it is missing."""
    moved = x - spread.origin if x.dtype == tl.float64 else x.to(tl.float64)
    return tl.where(has, moved - spread.shift, 0)


@triton.jit
def _write_norms(
    batch: Batch, job: FunctionJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Writes the norm of each function's deviations in each group: 0 if it is only rounding."""
    group, start, size, live, first_function, end = _whole_groups(batch, rows, WIDTH, GROUPS)
    done = 0
    while done < job.functions:
        function = done + first_function
        held = (
            _read(batch, job, start, size, first=0, function=function, WIDTH=WIDTH)
            if batch.UNIT == TILES
            else None
        )
        spread = _measure(batch, job, start, size, end, function, WIDTH, held)
        squares = tl.zeros(size.shape, tl.float64)
        first = 0
        unit = squares + 1
        if job.rewards.dtype.element_ty == tl.float64:  # Its squares could leave its range.
            unit = tl.maximum(spread.width, 2.0**-1000)
        while first < end:
            x, has = _read(batch, job, start, size, first, function, WIDTH, held)
            z = _deviations(x, has, spread) * (1 / unit)
            squares += row_sum(z * z)
            first += WIDTH
        norm = tl.where(spread.width > 0, unit * tl.sqrt(squares), spread.width)
        at = function * batch.groups + group
        tl.store(job.results + at, norm, live & (function < job.functions))
        done += _at_once(WIDTH)


@kernel
def find_norms(batch: Batch, job: FunctionJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The first kernel: visits this program's units for their norms."""
    for_each_tile(
        _write_norms, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS, IS_CROWDED=True
    )


@triton.jit
def _write_sums(
    batch: Batch, job: FunctionJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Writes each rollout's weighted sum."""
    _group, start, size, _live, first_function, end = _whole_groups(batch, rows, WIDTH, GROUPS)
    DEPTH: tl.constexpr = _at_once(WIDTH) * GROUPS * WIDTH // THREADS
    noise = tl.zeros(size.shape, tl.float64)
    done = 0
    mean = noise
    largest = noise
    sums = tl.zeros((_at_once(WIDTH) * GROUPS, WIDTH), tl.float64)
    narrowest = noise + float("inf")  # The least range of a function that varies.

    # Add up the scaled deviations, a few functions at a time.
    while done < job.functions:
        function = done + first_function
        is_real = done + first_function < job.functions
        unit = tl.load(job.scales + 2 * function, is_real, 0)
        gain = tl.load(job.scales + 2 * function + 1, is_real, 0)
        gain *= tl.load(job.weights + function, is_real, 0)
        held = (
            _read(batch, job, start, size, first=0, function=function, WIDTH=WIDTH)
            if batch.UNIT == TILES
            else None
        )
        spread = _measure(batch, job, start, size, end, function, WIDTH, held)
        mean += (spread.origin + spread.shift) * unit * gain
        unit = tl.where(spread.width > 0, unit, 0)
        noise += spread.noise * unit * tl.abs(gain)
        scaled_range = spread.width * unit * tl.abs(gain)
        narrowest = tl.where(scaled_range > 0, tl.minimum(narrowest, scaled_range), narrowest)
        largest = tl.zeros_like(largest)
        first = 0
        while first < end:
            x, has = _read(batch, job, start, size, first, function, WIDTH, held)
            terms = _deviations(x, has, spread) * unit * gain
            if batch.UNIT == TILES:
                sums += terms
            else:
                at, inside, _kept = find_slots(batch, start, size, first, WIDTH)
                terms = _across(
                    terms + load_by_thread(job.sums, at, inside & (first_function == 0), DEPTH),
                    GROUPS,
                )
                store_by_thread(
                    job.sums, at, values=terms, live=inside & (first_function == 0), DEPTH=DEPTH
                )
                largest = tl.maximum(largest, tl.max(tl.abs(terms), 1, keep_dims=True))
            first += WIDTH
        if batch.UNIT != TILES:
            tl.debug_barrier()
        done += _at_once(WIDTH)

    if batch.UNIT == TILES:
        sums = _across(sums, GROUPS)
        largest = tl.max(tl.abs(sums), 1, keep_dims=True)
    # Functions may cancel, and leave only their rounding.
    left_over = _least_across(narrowest, GROUPS) * _LEFT_BY_CANCELLING
    is_loud = largest > tl.minimum(_across(noise, GROUPS), left_over)

    # Add the means back, if that is asked for, and store.
    first = 0
    while first < end:
        at, inside, _kept = find_slots(batch, start, size, first, WIDTH)
        if batch.UNIT != TILES:
            sums = load_by_thread(job.sums, at, inside, DEPTH)
        results = tl.where(is_loud, sums, 0)
        if job.center == 0:
            found = inside.to(tl.int32)
            done = 0
            if job.present is not None:
                found = tl.zeros_like(found)
                while done < job.functions:
                    found |= _read(
                        batch, job, start, size, first, function=done + first_function, WIDTH=WIDTH
                    )[1].to(tl.int32)
                    done += _at_once(WIDTH)
                found = _across(found, GROUPS)
            results += tl.where(found > 0, _across(mean, GROUPS), 0)
        results = results.to(job.results.dtype.element_ty) + 0.0
        store_by_thread(
            job.results, at, values=results, live=inside & (first_function == 0), DEPTH=DEPTH
        )
        first += WIDTH


@kernel
def add_functions(
    batch: Batch, job: FunctionJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """The second kernel: visits this program's units, or makes all NaN for a bad scale or weight.

    Bad rewards and a bad layout have made the scales NaN.
    """
    is_bad = False
    first = 0
    while first < job.functions:
        at = first + tl.arange(0, 32)
        gains = tl.load(job.scales + 2 * at + 1, at < job.functions, 0)
        weights = tl.load(job.weights + at, at < job.functions, 0)
        is_fine = (gains == gains) & (tl.abs(weights) <= tl.full((), _LARGEST_WEIGHT, tl.float64))
        is_bad |= tl.min(is_fine.to(tl.int32)) == 0
        first += 32
    if is_bad:
        tl.store(batch.status, 1)
        fill(job.results, batch.rollouts, float("nan"))
    else:
        for_each_tile(
            _write_sums, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS, IS_CROWDED=True
        )


@on_own_device(checks.DEVIATION_TOTALS)
def deviation_totals(
    device: Device, rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Adds up each function's squared deviations from its groups' means, as a row of totals."""
    schedule = Schedule(device, rewards[..., 0], layout, validate, more_counters=0)
    functions = rewards.shape[-1]
    batch = schedule.batch
    room = rewards.new_empty if layout.is_dense and batch.rollouts else rewards.new_zeros
    norms = room(
        functions, batch.groups if batch.rollouts or not layout.is_dense else 0, dtype=torch.float64
    )
    if batch.rollouts or not layout.is_dense:
        job = FunctionJob(
            flat(rewards),
            present=flat(present),
            results=norms,
            scales=None,
            weights=None,
            sums=None,
            functions=functions,
            center=0,
        )
        schedule.walk(find_norms, job, classes=_CLASSES)
    totals = add_rows(device, norms, None, are_norms=True)
    totals[:, 0] = batch.rollouts if present is None else present.flatten(0, -2).sum(0)
    if not layout.is_dense:
        totals[:, 1] |= batch.counters[BAD_LAYOUT.value]
    schedule.confirm()
    return totals, False


@on_own_device(checks.COMBINE)
def combine(
    device: Device,
    rewards: Tensor,
    layout: Layout,
    present: Tensor | None,
    how: Combination,
    validate: bool,
) -> tuple[Tensor, bool]:
    """Computes the weighted sum of the scaled functions."""
    results = rewards.new_empty(rewards.shape[:-1], dtype=result_dtype(rewards))
    schedule = Schedule(device, results, layout, validate)
    sums = None
    if schedule.is_small or schedule.has_large():
        sums = torch.zeros_like(results, dtype=torch.float64)
    inputs = flat(rewards), flat(present), results, how.scales, how.weights, sums
    schedule.walk(
        add_functions, FunctionJob(*inputs, rewards.shape[-1], int(how.center)), classes=_CLASSES
    )
    return results, schedule.verdict()
