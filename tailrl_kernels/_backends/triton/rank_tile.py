"""TailRL, PKPO, Best-of-k and their gradients for groups that fit a tile, in one kernel.

A group is spread over WIDTH / DEPTH threads, which sort it in registers, scan it, and write each
result to the slot that travelled with its reward. Where one thread holds a whole float32 group, it
sorts bare values instead and each rollout adds up the terms that it reaches, so stores stay
coalesced.
"""

import triton
import triton.language as tl

from .launch import BAD_VALUE, kernel
from .network import sort_bare, sort_tagged, sortable, to_slots, to_tags
from .numbers import report, widen
from .rank_scan import (
    ADVANTAGES,
    BEST_OF_K,
    GRADIENTS,
    first_term,
    gaps_below,
    is_bad_group,
    is_counted,
    rank_weights,
    suffix_sums,
    within,
)
from .schedule import find_groups, find_positions, find_rollouts
from .tiles import (
    add_terms_reached,
    cumulative,
    dealt_slots,
    load_by_thread,
    load_rows,
    neighbours,
    store_by_thread,
    store_rows,
    value_at,
)


@triton.jit
def sort_tile(
    rewards: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    first_slot: tl.tensor,
    STABLE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sorted keys and tags of WIDTH slots of each group, and how many of them are kept."""
    slot = first_slot + dealt_slots(WIDTH, DEPTH)
    at, inside, kept = find_rollouts(order, mask, start, size, slot, DEPTH)
    n = tl.minimum(size - first_slot, WIDTH)
    if mask is not None:
        n = tl.sum(kept.to(tl.int32), 1, keep_dims=True)
    values = widen(load_by_thread(rewards, at, inside, DEPTH))
    tags = to_tags(tl.broadcast_to(slot, at.shape), kept, values.dtype)
    stable: tl.constexpr = STABLE or values.dtype == tl.int64
    keys, tags = sort_tagged(sortable(values, kept), tags, stable, DEPTH)
    return keys, tags, n


@kernel
def rank_tile(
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
    ks: tl.tensor,
    k_count: tl.int64,
    k: tl.int64,
    floor: tl.float64,
    center: tl.int64,
    scale: tl.int64,
    PASS: tl.constexpr,
    BINOMIAL: tl.constexpr,
    HAS_FLOOR: tl.constexpr,
    FLOAT: tl.constexpr,
    FULL: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    LOOK_UP: tl.constexpr = tl.float32 == FLOAT and DEPTH == WIDTH and WIDTH <= 16
    if offsets is not None:
        if tl.program_id(0).to(tl.int64) * GROUPS >= tl.load(listed_count):
            return
    group, start, size, live = find_groups(
        offsets, listed, listed_count, status, dense_groups, WIDTH if FULL else dense_width, GROUPS
    )
    size = size.to(tl.int32)
    if FULL:
        # With one size for all, spare rows repeat the last group, and bounds checks fold away.
        start = tl.minimum(group, dense_groups - 1) * WIDTH
        size = tl.full(size.shape, WIDTH, tl.int32)
    place = tl.arange(0, WIDTH)[None, :]

    if LOOK_UP:
        at, inside, kept = find_rollouts(order, None if FULL else mask, start, size, place, DEPTH)
        if FULL:
            own = load_rows(rewards + start, WIDTH)
            if mask is not None:
                kept = load_rows(mask + start, WIDTH) != 0
        else:
            own = load_by_thread(rewards, at, inside, DEPTH)
        own = sortable(widen(own), kept)
        n = size if mask is None else tl.sum(kept.to(tl.int32), 1, keep_dims=True)
        values = sort_bare(own)
    else:
        stable: tl.constexpr = PASS == GRADIENTS
        values, tags, n = sort_tile(rewards, order, mask, start, size, 0, stable, WIDTH, DEPTH)
        slots = to_slots(tags, values.dtype)
        kept = place < n
        inside = place < size if FULL else slots < size
    highest, lowest = value_at(values, 0), value_at(values, n - 1)
    bad = is_bad_group(highest, n, k if BINOMIAL else 0, PASS) & live
    report(status, bad, BAD_VALUE)
    counted = is_counted(place, n, floor, HAS_FLOOR)

    if PASS == BEST_OF_K:
        column = tl.zeros((), tl.int64)
        while column < k_count:
            weights = rank_weights(place, n, tl.load(ks + column), counted, True, FLOAT, DEPTH)
            mean = tl.sum(weights * values.to(FLOAT), 1, keep_dims=True)
            best = tl.where(bad, float("nan"), within(mean, lowest, highest))
            tl.store(results + group * k_count + column, best, live)
            column += 1
    else:
        weights = rank_weights(place, n, k, counted, BINOMIAL, FLOAT, DEPTH)
        factor = tl.where(bad, float("nan"), tl.where(scale != 0, n, 1).to(FLOAT))
        if not LOOK_UP:
            at = find_positions(order, start, slots, inside, DEPTH)
        if PASS == ADVANTAGES:
            lower = neighbours(values, 1, DEPTH)
            gaps = gaps_below(values, lower, counted & (place + 1 < n), FLOAT)
            first = first_term(lowest, tl.sum(gaps, 1, keep_dims=True), n, center, BINOMIAL)
            if LOOK_UP:
                result = add_terms_reached(first + tl.zeros_like(own), own, values, gaps * weights)
            else:
                result = first + suffix_sums(gaps * weights, DEPTH)
        else:
            # With S the sum of the incoming gradient down to a place, the gradient there is c * S
            # less the same for the place above.
            incoming = tl.where(kept, load_by_thread(grad, at, inside, DEPTH).to(FLOAT), 0)
            mean = tl.sum(incoming, 1, keep_dims=True) / tl.maximum(n, 1).to(FLOAT)
            pulls = weights * cumulative(incoming - tl.where(center != 0, mean, 0), False, DEPTH)
            result = pulls - tl.where(place > 0, neighbours(pulls, -1, DEPTH), 0)
        result = tl.where(kept, result * factor, 0).to(results.dtype.element_ty)
        if LOOK_UP and FULL:
            store_rows(results + start, result, live)
        else:
            store_by_thread(results, at, result, inside & live, DEPTH)
