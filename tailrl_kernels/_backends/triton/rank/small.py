"""Rank estimators, their gradients and Best-of-k for a small flat batch, in one launch.

A program has a group of any size. It sorts it in scratch memory, falling, and scans it in float64,
a step of places at a time. Everything is a loop with one place per thread, so that there is little
to compile: a first call stalls a training run, and a later one has little work to do.
"""

import triton
import triton.language as tl

from ..runtime.batch import Batch, Span, raise_flag
from ..runtime.launch import fill, kernel
from ..runtime.numbers import is_good, minus, widen
from ..runtime.schedule import for_each_tile
from .network import is_above, to_keys, to_slots
from .weights import (
    ADVANTAGES,
    BEST_OF_K,
    BINOMIAL,
    GRADIENTS,
    RankJob,
    binomial_steps,
    first_term,
    from_fixed,
    is_bad_size,
    rank_weights,
    surviving_share,
    to_fixed,
    within,
)

SCRATCH = 3  # After the order: keys, tags and terms.


@triton.jit
def _sort(keys: tl.tensor, tags: tl.tensor, size: tl.tensor, STEP: tl.constexpr) -> None:
    """Sorts a group's keys and tags in memory, falling.

    All pairs of this bitonic network fall, so those that reach past the end can be left out.

    A merge's first stage pairs the places of two runs from the outside in.
    """
    run = 1
    distance = 1
    while run < size:
        first = 0
        while first + (first & -distance) < size:
            pair = first + tl.arange(0, STEP)
            high = pair + (pair & -distance)
            low = high ^ tl.where(distance == run, 2 * run - 1, distance)
            live = low < size
            key, tag = tl.load(keys + high, live), tl.load(tags + high, live)
            other, other_tag = tl.load(keys + low, live), tl.load(tags + low, live)
            swap = live & is_above(other, tag=other_tag, other=key, other_tag=tag, STABLE=True)
            tl.store(keys + high, other, swap)
            tl.store(tags + high, other_tag, swap)
            tl.store(keys + low, key, swap)
            tl.store(tags + low, tag, swap)
            first += STEP
        tl.debug_barrier()
        run = tl.where(distance == 1, 2 * run, run)
        distance = tl.where(distance == 1, run, distance // 2)


@triton.jit
def _weights(
    job: RankJob, place: tl.tensor, n: tl.tensor, k: tl.tensor, before: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a step's weights.

    A binomial one goes on from `before`, which is returned for the next.
    """
    weights = rank_weights(job, place, n, k, DEPTH=1)
    if job.WEIGHTS == BINOMIAL:
        weights *= before
        before = tl.min(weights)
    return weights, before


@triton.jit
def _visit(
    batch: Batch, job: RankJob, _: None, span: Span, STEP: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes one group's results."""
    KEY: tl.constexpr = widen(tl.full((), 0, job.rewards.dtype.element_ty)).dtype
    lane = tl.arange(0, STEP)[None, :]
    size = span.size
    rollouts = batch.rollouts.to(tl.int32)
    keys = (batch.scratch + rollouts + span.start).to(tl.pointer_type(KEY))
    tags = (batch.scratch + 2 * rollouts + span.start).to(tl.pointer_type(tl.int32))
    terms = (batch.scratch + 3 * rollouts + span.start).to(tl.pointer_type(tl.float64))
    zero = tl.full((1, STEP), 0, tl.float64)

    # Copy the group into scratch memory.
    # A tag is a position, which ascends with the slot, or else -1 - position.
    n = size if batch.mask is None else 0
    incoming = zero
    first = 0
    while first < size:
        slot = first + lane
        at = span.start + slot
        if batch.order is not None:
            at = tl.load(batch.order + at, slot < size, 0).to(tl.int32)
        kept = slot < size
        if batch.mask is not None:
            kept = tl.load(batch.mask + at, kept, 0) != 0
            n += tl.sum(kept.to(tl.int32))
        tl.store(keys + slot, to_keys(tl.load(job.rewards + at, kept, 0), kept), slot < size)
        tl.store(tags + slot, tl.where(kept, at, -1 - at), slot < size)
        if job.PASS == GRADIENTS:
            incoming += tl.load(job.grad + at, kept, 0).to(tl.float64)
        first += STEP
    tl.debug_barrier()

    # Sort it, and check it by its size and its highest key.
    _sort(keys, tags, size, STEP)
    highest = tl.load(keys, n > 0, 0)
    lowest = tl.load(keys + n - 1, n > 0, 0)
    bad = is_bad_size(job, n) | ~is_good(highest)
    raise_flag(batch.status, bad)
    one = tl.full((), 1, tl.float64)
    first = 0

    if job.PASS == BEST_OF_K:
        # A weighted mean of the sorted rewards, for each k.
        column = 0
        while column < job.k_count:
            total = zero
            before = one
            first = 0
            while first < n:
                place = first + lane
                weights, before = _weights(job, place, n, k=tl.load(job.ks + column), before=before)
                total += weights * tl.load(keys + place, place < n, 0).to(tl.float64)
                first += STEP
            best = tl.where(bad, float("nan"), within(tl.sum(total), lowest, highest))
            tl.store(job.results + span.group * job.k_count + column, best)
            column += 1
    else:
        before = one
        factor = tl.where(job.scale != 0, n, 1).to(tl.float64)
        if job.PASS == ADVANTAGES:
            # The term at a place is that of the gap below it. The lowest place's is `first_term`.
            magnitude = zero
            means = zero
            while first < n:
                place = first + lane
                weights, before = _weights(job, place, n, job.k, before)
                key = tl.load(keys + place, place < n, 0)
                is_gap = place + 1 < n
                gap = minus(key, tl.load(keys + place + 1, is_gap, 0))
                term = weights * tl.where(is_gap, gap, key.to(tl.float64))
                tl.store(terms + place, term, place < n)
                term = tl.where(is_gap, term, 0)
                magnitude += tl.abs(term)
                means += term * surviving_share(place, n)
                first += STEP
            tl.debug_barrier()
            unit = tl.sum(magnitude)
            passed = tl.full((), 0, tl.int64)
            base = first_term(job, tl.load(terms + n - 1, n > 0, 0), tl.sum(means))
        else:
            tl.static_assert(job.PASS == GRADIENTS)
            passed = one * 0
            mean = tl.where(job.center != 0, tl.sum(incoming) / tl.maximum(n, 1).to(tl.float64), 0)

        # Scan, upwards for advantages and downwards for gradients, and store by tag.
        first = 0
        while first < size:
            place = size - 1 - first - lane if job.PASS == ADVANTAGES else first + lane
            inside = first + lane < size
            at = to_slots(tl.load(tags + place, inside, 0))
            if job.PASS == ADVANTAGES:
                steps = to_fixed(tl.load(terms + place, inside & (place + 1 < n), 0), unit)
                result = base + from_fixed(passed + tl.cumsum(steps, 1), unit)
            else:  # As in tile.py: c * S at each place, less the same at the place above.
                steps = tl.load(job.grad + at, place < n, 0).to(tl.float64) - mean
                above, before = _weights(job, place=place - 1, n=n, k=job.k, before=before)
                if job.WEIGHTS == BINOMIAL:  # The two nearly cancel, so they share their rounding.
                    weights = above * binomial_steps(place, n, job.k)
                else:
                    weights = rank_weights(job, place, n, job.k, DEPTH=1)
                sums = passed + tl.cumsum(steps, 1)
                result = weights * sums - above * tl.where(place > 0, sums - steps, 0)
            result = tl.where(place < n, tl.where(bad, float("nan"), result * factor), 0)
            tl.store(job.results + at, result, inside)
            passed = passed + tl.sum(steps)
            first = first + STEP


@kernel
def rank_in_memory(batch: Batch, job: RankJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel: visits this program's groups. A bad layout makes all results NaN."""
    if for_each_tile(_visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS):
        fill(job.results, job.result_size, float("nan"))
