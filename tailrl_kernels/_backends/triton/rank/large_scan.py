"""Scans the groups that large_sort.py has sorted, a run of WIDEST places per program at a time.

The first kernel scans within each run and leaves a summary of it. In the second, each run adds up
the summaries of its group, so no program waits for another, and writes its results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime.batch import WIDEST, Batch, find_positions, raise_flag
from ..runtime.launch import Int64, kernel
from ..runtime.listing import SortedRun, count_runs, find_run
from ..runtime.numbers import is_good, minus, row_sum
from ..runtime.tiles import load_by_thread, store_by_thread, value_at
from .large_sort import Sorted, find_sorted
from .network import to_slots
from .weights import (
    ADVANTAGES,
    BEST_OF_K,
    BINOMIAL,
    GRADIENTS,
    RankJob,
    binomial_steps,
    binomial_weight,
    first_term,
    from_fixed,
    is_bad_size,
    rank_weights,
    suffix_sums,
    surviving_share,
    to_fixed,
    within,
)

# The rows of the summaries. Best-of-k has a row for each k instead.
TOTAL = tl.constexpr(0)  # Of the terms, or of the incoming gradient.
MAGNITUDE = tl.constexpr(1)
MEAN = tl.constexpr(2)
LOWEST_TERM = tl.constexpr(3)
SUMMARY_ROWS = 4


class Scanned(NamedTuple):
    """The float64 scratch of the scan."""

    partial: tl.tensor  # For each place, the scan within its run.
    summaries: tl.tensor
    room: Int64  # For runs, in a row of the summaries.


@triton.jit
def _places(first: tl.tensor) -> tl.tensor:
    """Returns the places of a run that starts at `first`, as one row."""
    return first + tl.arange(0, WIDEST)[None, :]


@triton.jit
def _load(values: tl.tensor, place: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Loads a run's values, with 0 where not `live`."""
    return load_by_thread(values, place, live, 1)


@triton.jit
def _weights(job: RankJob, first: tl.tensor, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Returns the rank weights of the run that starts at place `first`."""
    weights = rank_weights(job, place=_places(first), n=n, k=k, DEPTH=1)
    if job.WEIGHTS == BINOMIAL:
        weights *= binomial_weight(first - 1, n, k.to(tl.int64), WIDEST)
    return weights


@kernel
def summarize_runs(batch: Batch, job: RankJob, scratch: Sorted, scan: Scanned) -> None:
    """Scans within each run, and stores the run's summary."""
    number = tl.program_id(0).to(tl.int64)
    runs = count_runs(batch)
    while number < runs:
        run = find_run(batch, number)
        keys, tags, n = find_sorted(batch, scratch, run)
        place = _places(run.first)
        summary = scan.summaries + number
        if job.PASS == BEST_OF_K:
            # The run's part of the weighted mean, for each k.
            rewards = _load(keys, place, place < n).to(tl.float64)
            column = tl.zeros((), tl.int64)
            while column < job.k_count:
                weights = _weights(job, run.first, n, tl.load(job.ks + column))
                tl.store(summary + column * scan.room, tl.sum(weights * rewards))
                column += 1
        else:
            if job.PASS == ADVANTAGES:
                # Each gap's term, and their sums from each place down to the run's end.
                values = _load(keys, place, place < n)
                lower = _load(keys, place + 1, place + 1 < n)
                weights = _weights(job, run.first, n, job.k)
                terms = tl.where(place + 1 < n, minus(values, lower), 0) * weights
                magnitude = row_sum(tl.abs(terms))
                partial = suffix_sums(terms, magnitude, 1)
                total = tl.sum(value_at(partial, 0))
                lowest_term = tl.where(place + 1 == n, weights * values.to(tl.float64), 0)
                tl.store(summary + MAGNITUDE * scan.room, tl.sum(magnitude))
                tl.store(summary + MEAN * scan.room, tl.sum(terms * surviving_share(place, n)))
                tl.store(summary + LOWEST_TERM * scan.room, tl.sum(lowest_term))
            else:
                # The incoming gradient in sorted order, and its sums from the run's top.
                tl.static_assert(job.PASS == GRADIENTS)
                at = find_positions(
                    batch, run.start, slot=_load(tags, place, place < n), inside=place < n, DEPTH=1
                )
                partial = tl.cumsum(_load(job.grad, at, place < n).to(tl.float64), 1)
                total = tl.sum(value_at(partial, WIDEST - 1))
            tl.store(summary + TOTAL * scan.room, total)
            store_by_thread(
                scan.partial + run.start, at=place, values=partial, live=place < n, DEPTH=1
            )
        number += tl.num_programs(0)


@triton.jit
def _add_up(
    scan: Scanned, row: tl.tensor, first: tl.tensor, end: tl.tensor, magnitude: tl.tensor = None
) -> tl.tensor:
    """Adds up a row of summaries over some runs; in fixed point if there is a magnitude."""
    total = tl.zeros((128,), tl.float64 if magnitude is None else tl.int64)
    while first < end:
        at = first + tl.arange(0, 128)
        values = tl.load(scan.summaries + row * scan.room + at, at < end, 0)
        total += values if magnitude is None else to_fixed(values, magnitude)
        first += 128
    return tl.sum(total)


@triton.jit
def _advantages(
    job: RankJob, scan: Scanned, run: SortedRun, number: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Returns a run's advantages: its own sums, plus the totals of the runs below it.

    A run's total is its top place's partial sum, so a tie across two runs gets the same bits.
    """
    first = run.first_run
    end = run.first_run + tl.cdiv(run.size, WIDEST)
    place = _places(run.first)
    magnitude = _add_up(scan, MAGNITUDE, first, end)
    partial = _load(scan.partial + run.start, place, place < n)
    steps = _add_up(scan, row=TOTAL, first=number + 1, end=end, magnitude=magnitude) + to_fixed(
        partial, magnitude
    )
    lowest_run = first + tl.maximum(n - 1, 0) // WIDEST
    lowest_term = tl.load(scan.summaries + LOWEST_TERM * scan.room + lowest_run)
    mean = _add_up(scan, MEAN, first, end)
    return first_term(job, lowest_term, mean) + from_fixed(steps, magnitude)


@triton.jit
def _gradients(
    job: RankJob, scan: Scanned, run: SortedRun, number: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Returns a run's gradients. As in tile.py, each is c * S less the same at the place above."""
    first = run.first_run
    end = run.first_run + tl.cdiv(run.size, WIDEST)
    place = _places(run.first)
    mean = _add_up(scan, TOTAL, first, end) / tl.maximum(n, 1).to(tl.float64)
    mean = tl.where(job.center != 0, mean, 0)
    before = _add_up(scan, TOTAL, first, number)
    partial = scan.partial + run.start
    sums = before + _load(partial, place, place < n) - mean * (place + 1).to(tl.float64)
    sums_above = before + _load(partial, place - 1, (place > run.first) & (place < n))
    sums_above -= mean * place.to(tl.float64)
    weights_above = _weights(job, run.first - 1, n, job.k)
    if job.WEIGHTS == BINOMIAL:  # The two nearly cancel, so they must share their rounding.
        weights = weights_above * binomial_steps(place, n, job.k)
    else:
        weights = _weights(job, run.first, n, job.k)
    return weights * sums - weights_above * sums_above


@kernel
def finish_runs(batch: Batch, job: RankJob, scratch: Sorted, scan: Scanned) -> None:
    """Joins each run's scan with the summaries of its group, and writes the results."""
    number = tl.program_id(0).to(tl.int64)
    runs = count_runs(batch)
    while number < runs:
        run = find_run(batch, number)
        keys, tags, n = find_sorted(batch, scratch, run)
        highest = tl.load(keys, n > 0, 0)
        bad = is_bad_size(job, n) | ~is_good(highest)
        raise_flag(batch.status, bad)
        if job.PASS == BEST_OF_K:
            lowest = tl.load(keys + n - 1, n > 0, 0)
            end = run.first_run + tl.cdiv(run.size, WIDEST)
            column = number - run.first_run  # The group's runs share out the k.
            while column < job.k_count:
                best = within(_add_up(scan, column, run.first_run, end), lowest, highest)
                at = run.group * job.k_count + column
                tl.store(job.results + at, tl.where(bad, float("nan"), best))
                column += end - run.first_run
        else:
            if job.PASS == ADVANTAGES:
                result = _advantages(job, scan, run, number, n)
            else:
                result = _gradients(job, scan, run, number, n)

            # Scale, and store each result where its rollout came from.
            place = _places(run.first)
            factor = tl.where(bad, float("nan"), tl.where(job.scale != 0, n, 1).to(tl.float64))
            inside = place < run.size
            positions = find_positions(
                batch, run.start, slot=to_slots(_load(tags, place, inside)), inside=inside, DEPTH=1
            )
            store_by_thread(
                job.results,
                at=positions,
                values=tl.where(place < n, result * factor, 0),
                live=inside,
                DEPTH=1,
            )
        number += tl.num_programs(0)
