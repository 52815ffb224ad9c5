"""Rank estimators, their gradients and Best-of-k for groups that fit a tile, in plain Triton.

A group is spread over WIDTH / DEPTH threads, which sort it in registers, scan it in float64, and
write each result to the slot that travelled with its reward.
"""

import triton
import triton.language as tl

from ..runtime.batch import Batch, Rows, find_groups, find_positions, raise_flag, tile_depth
from ..runtime.launch import fill, kernel
from ..runtime.numbers import is_good, minus, row_sum
from ..runtime.schedule import for_each_tile
from ..runtime.tiles import cumulative, load_by_thread, neighbours, store_by_thread, value_at
from .network import sort_tile, to_slots
from .weights import (
    ADVANTAGES,
    BEST_OF_K,
    GRADIENTS,
    RankJob,
    first_term,
    is_bad_size,
    rank_weights,
    suffix_sums,
    surviving_share,
    within,
)


@triton.jit
def _visit(
    batch: Batch, job: RankJob, _: None, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Computes one tile's results."""
    DEPTH: tl.constexpr = tile_depth(WIDTH)
    group, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    place = tl.arange(0, WIDTH)[None, :]

    # Sort each group, and check it by its size and its highest key.
    values, tags, n = sort_tile(
        batch, job.rewards, start, size, first_slot=0, STABLE=job.PASS == GRADIENTS, WIDTH=WIDTH
    )
    highest = value_at(values, 0)
    lowest = value_at(values, n - 1)
    bad = live & (is_bad_size(job, n) | ((n > 0) & ~is_good(highest)))
    raise_flag(batch.status, bad)

    if job.PASS == BEST_OF_K:
        # A weighted mean of the sorted rewards, for each k.
        column = tl.zeros((), tl.int64)
        while column < job.k_count:
            weights = rank_weights(job, place, n, k=tl.load(job.ks + column), DEPTH=DEPTH)
            best = within(row_sum(weights * values.to(tl.float64)), lowest, highest)
            at = group * job.k_count + column
            tl.store(job.results + at, tl.where(bad, float("nan"), best), live)
            column += 1
    else:
        weights = rank_weights(job, place, n, job.k, DEPTH)
        kept = place < n
        inside = to_slots(tags) < size
        at = find_positions(batch, start, slot=to_slots(tags), inside=inside, DEPTH=DEPTH)
        if job.PASS == ADVANTAGES:
            # Each place gets the sum of gap * weight over the gaps below it.
            gaps = tl.where(place + 1 < n, minus(values, neighbours(values, 1, DEPTH)), 0)
            terms = gaps * weights
            lowest_term = row_sum(tl.where(place + 1 == n, weights, 0)) * lowest.to(tl.float64)
            first = first_term(job, lowest_term, row_sum(terms * surviving_share(place, n)))
            result = first + suffix_sums(terms, row_sum(tl.abs(terms)), DEPTH)
        else:
            tl.static_assert(job.PASS == GRADIENTS)
            # With S the sum of the incoming gradient down to a place, the gradient there is c * S
            # less the same for the place above.
            incoming = tl.where(kept, load_by_thread(job.grad, at, inside, DEPTH).to(tl.float64), 0)
            mean = tl.where(job.center != 0, row_sum(incoming) / tl.maximum(n, 1).to(tl.float64), 0)
            pulls = weights * cumulative(incoming - mean, PRODUCT=False, DEPTH=DEPTH)
            result = pulls - tl.where(place > 0, neighbours(pulls, -1, DEPTH), 0)

        # Scale, and store each result where its rollout came from.
        factor = tl.where(bad, float("nan"), tl.where(job.scale != 0, n, 1).to(tl.float64))
        result = tl.where(kept, result * factor, 0).to(job.results.dtype.element_ty)
        store_by_thread(job.results, at, values=result, live=inside, DEPTH=DEPTH)


@kernel
def rank_by_tags(batch: Batch, job: RankJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel: visits this program's tiles. A bad layout makes all results NaN."""
    if for_each_tile(
        _visit, batch, job, held=None, CLASSES=CLASSES, GROUPS=GROUPS, IS_CROWDED=True
    ):
        fill(job.results, job.result_size, float("nan"))
