"""Groups wider than a tile: sort tiles, merge them pairwise, then scan.

Keys go back and forth between two scratch rows, one launch for each doubling of the sorted runs.
Sorting and merging take one program per tile; the scan takes one per group.
"""

import triton
import triton.language as tl

from .launch import BAD_LAYOUT, BAD_VALUE, kernel
from .network import is_above, to_slots
from .numbers import report
from .rank_scan import (
    ADVANTAGES,
    BEST_OF_K,
    first_term,
    gaps_below,
    is_bad_group,
    is_counted,
    rank_weights,
    suffix_sums,
    within,
)
from .rank_tile import sort_tile
from .schedule import count_kept, find_groups, find_positions, find_rollouts


@triton.jit
def _find_tile(
    offsets: tl.tensor,
    owners: tl.tensor,
    tile_ends: tl.tensor,
    status: tl.tensor,
    groups: tl.tensor,
    dense_width: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start and size of this program's group, and its tile's first slot. Size 0 for none."""
    tile = tl.program_id(0).to(tl.int64)
    if offsets is None:
        tiles = tl.cdiv(dense_width, WIDTH)
        start, size, index = tile // tiles * dense_width, dense_width, tile % tiles
    else:
        group = tl.load(owners + tile)
        live = (group < groups) & (tl.load(status) != BAD_LAYOUT)
        start = tl.load(offsets + group, live, 0)
        size = tl.load(offsets + group + 1, live, 0) - start
        index = tile - tl.load(tile_ends + group, live, 0) + tl.cdiv(size, WIDTH)
    return start, size.to(tl.int32), (index * WIDTH).to(tl.int32)


@kernel
def sort_runs(
    offsets: tl.tensor,
    owners: tl.tensor,
    tile_ends: tl.tensor,
    status: tl.tensor,
    groups: tl.int64,
    dense_width: tl.int64,
    keys: tl.tensor,
    tags: tl.tensor,
    rewards: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    start, size, first = _find_tile(offsets, owners, tile_ends, status, groups, dense_width, WIDTH)
    if size > 0:
        key, tag, _ = sort_tile(rewards, order, mask, start, size, first, True, WIDTH, DEPTH)
        # Padding ties with masked rollouts and may sort ahead of them, so it is squeezed out.
        inside = to_slots(tag, key.dtype) < size
        at = start + first + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(keys + at, key, inside)
        tl.store(tags + at, tag, inside)


@kernel
def merge_runs(
    offsets: tl.tensor,
    owners: tl.tensor,
    tile_ends: tl.tensor,
    status: tl.tensor,
    groups: tl.int64,
    dense_width: tl.int64,
    keys: tl.tensor,
    tags: tl.tensor,
    source: tl.int64,
    target: tl.int64,
    run: tl.int64,
    WIDTH: tl.constexpr,
) -> None:
    """A key's new place is its place in its own run, plus the keys above it in the sibling run."""
    start, size, first = _find_tile(offsets, owners, tile_ends, status, groups, dense_width, WIDTH)
    if size > run:
        place = first + tl.arange(0, WIDTH)
        inside = place < size
        key = tl.load(keys + source + start + place, inside, 0)
        tag = tl.load(tags + source + start + place, inside, 0)
        own = first - first % run.to(tl.int64)
        sibling = own ^ run
        above = tl.zeros((WIDTH,), tl.int32)
        step = run.to(tl.int32)
        while step > 0:
            probe = above + step
            live = probe <= tl.minimum(run, size - sibling)
            at = source + start + sibling + probe - 1
            other = tl.load(keys + at, live, 0)
            other_tag = tl.load(tags + at, live & (other == key), 0)
            above = tl.where(live & is_above(other, other_tag, key, tag, True), probe, above)
            step //= 2
        merged = target + start + tl.minimum(own, sibling) + (place - own) + above
        tl.store(keys + merged, key, inside)
        tl.store(tags + merged, tag, inside)


@triton.jit
def _load_slots(tags: tl.tensor, place: tl.tensor, end: tl.tensor, KEY: tl.constexpr) -> tl.tensor:
    return to_slots(tl.load(tags + place, place < end, 0), KEY)


@kernel
def scan_runs(
    offsets: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.int64,
    dense_width: tl.int64,
    keys: tl.tensor,
    tags: tl.tensor,
    terms: tl.tensor,
    rollouts: tl.int64,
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
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Walks down the group, leaving each place's term in `terms`, and then back up."""
    group, start, size, live = find_groups(
        offsets, listed, listed_count, status, dense_groups, dense_width, GROUPS
    )
    end = tl.max(size).to(tl.int64)
    lanes = tl.arange(0, WIDTH)[None, :]
    zero = tl.zeros((GROUPS, 1), tl.float64)
    source, run = tl.zeros((), tl.int64), tl.full((), WIDTH, tl.int64)
    while run < end:
        source, run = rollouts - source, run * 2
    KEY: tl.constexpr = keys.dtype.element_ty
    ranked, ranked_tags = keys + source + start, tags + source + start

    n, mean = size.to(tl.int64), zero
    if mask is not None or grad is not None:
        n = tl.zeros_like(n)
        first = tl.zeros((), tl.int64)
        while first < end:
            at, _, kept = find_rollouts(order, mask, start, size, first + lanes, None)
            n += count_kept(kept, mask, size - first)
            if grad is not None:
                mean += tl.sum(tl.load(grad + at, kept, 0).to(tl.float64), 1, keep_dims=True)
            first += WIDTH
        mean = tl.where(center != 0, mean / tl.maximum(n, 1).to(tl.float64), 0)
    highest = tl.load(ranked, n > 0, 0)
    lowest = tl.load(ranked + n - 1, n > 0, 0)
    bad = is_bad_group(highest, n, k, PASS) & live
    report(status, bad, BAD_VALUE)

    total = zero
    column = tl.zeros((), tl.int64)
    while column < k_count:
        column_k = tl.load(ks + column) if PASS == BEST_OF_K else k
        # A scalar: as a column, it makes Triton 3.6 give every thread the whole tile of weights.
        total, weight_above = zero, tl.full((), 1, tl.float64)
        first = tl.zeros((), tl.int64)
        while first < end:
            place = first + lanes
            values = tl.load(ranked + place, place < n, 0)
            counted = is_counted(place, n, floor, HAS_FLOOR)
            weights = rank_weights(place, n, column_k, counted, BINOMIAL, tl.float64, None)
            if BINOMIAL:
                weights *= weight_above
                weight_above = tl.min(weights)
            if PASS == BEST_OF_K:
                total += tl.sum(weights * values.to(tl.float64), 1, keep_dims=True)
            else:
                if PASS == ADVANTAGES:
                    lower = tl.load(ranked + place + 1, place + 1 < n, 0)
                    parts = gaps_below(values, lower, counted & (place + 1 < n), tl.float64)
                    term = weights * parts
                else:
                    slot = _load_slots(ranked_tags, place, n, KEY)
                    at = find_positions(order, start, slot, slot < size, None)
                    parts = tl.load(grad + at, place < n, 0).to(tl.float64) - mean
                    term = weights * (total + tl.cumsum(parts, 1))
                total += tl.sum(parts, 1, keep_dims=True)
                tl.store(terms + start + place, term, place < n)
            first += WIDTH
        if PASS == BEST_OF_K:
            best = tl.where(bad, float("nan"), within(total, lowest, highest))
            tl.store(results + group * k_count + column, best, live)
        column += 1

    if PASS != BEST_OF_K:
        tl.debug_barrier()  # Terms are read by other threads than wrote them.
        factor = tl.where(bad, float("nan"), tl.where(scale != 0, n, 1).to(tl.float64))
        below = first_term(lowest, total, n, center, BINOMIAL)
        first = tl.cdiv(end, WIDTH) * WIDTH
        while first > 0:
            first -= WIDTH
            place = first + lanes
            term = tl.load(terms + start + place, place < n, 0)
            if PASS == ADVANTAGES:
                result = below + suffix_sums(term, None)
                below = tl.max(result, 1, keep_dims=True)  # The same bits, for a tie across tiles.
            else:
                above = tl.load(terms + start + place - 1, (place > 0) & (place < n), 0)
                result = term - above
            slot = _load_slots(ranked_tags, place, size, KEY)
            at = find_positions(order, start, slot, slot < size, None)
            tl.store(results + at, tl.where(place < n, result * factor, 0), place < size)
