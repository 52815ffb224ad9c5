"""The fast path on NVIDIA GPUs: advantages and Best-of-k, for rewards that float32 holds.

A tile is read with neighbouring threads on neighbouring rollouts, and each keeps its own rewards.
Through a table in shared memory, a team of LANES threads takes a whole group, up to 32 places each,
and sorts the bare values in registers. It writes them back, with each place's result in a second
table. Every rollout then finds its reward by binary search and takes the result beside it:

    own      3  0  1  1        sorted   0   1   1   3        found    3   0   1   1
                               results  a   b   b'  c        stored   c   a   b   b

So nothing travels with a reward, loads and stores are coalesced, and ties, which all find the first
of their places, get the same bits. A gradient needs stable ranks, so it is left to rank_tile.py.
"""

import triton
import triton.language as tl

from . import ptx
from .launch import fill, kernel
from .numbers import beyond, is_good, log2, widen
from .rank_weights import (
    BEST_OF_K,
    FLOORED,
    TABLE,
    RankJob,
    fewest_survivors,
    find_row,
    is_bad_size,
    within,
)
from .schedule import Batch, Rows, find_groups, for_each_tile, has_bad_layout, report
from .tiles import partner

_DEEPEST = 32  # Deeper threads shuffle less; beyond this, registers limit occupancy.
DENSE_BOUNDS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


@triton.constexpr_function
def program_threads(is_dense: bool) -> int:
    """A thread holds the start of each flat group that it reads, and alone a warp reads fewest."""
    return 64 if is_dense else 32


def most_registers(is_dense: bool) -> int:
    """Per thread: the lowest limits under which nothing spills. 168 leaves an SM 12 warps."""
    return 168 if is_dense else 255


def groups_per_tile(is_dense: bool, bound: int) -> int:
    return program_threads(is_dense) * min(bound, _DEEPEST) // bound


@triton.jit
def _dealt_cell(table: tl.tensor, place: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """`ptx.cell`, split so that the compiler sees one address per thread, plus constants."""
    return ptx.cell(table, place % THREADS) + ptx.cell(0, place // THREADS * THREADS)


@triton.jit
def _locate(
    batch: Batch, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An origin, each place's position from there, and whether it exists.

    They are flat, which makes Triton deal them to the threads in turn.
    """
    THREADS: tl.constexpr = program_threads(batch.offsets is None)
    row, slot = tl.arange(0, GROUPS)[:, None], tl.arange(0, WIDTH)[None, :]
    _, start, size, _ = find_groups(batch, rows, row)
    origin = 0
    if batch.offsets is None:  # Positions are then int32.
        origin, start = rows.first * batch.width, row * batch.width.to(tl.int32)
    own, turn = slot % THREADS, slot // THREADS * THREADS  # Split as in `_dealt_cell`.
    at, inside = tl.ravel(start + own + turn), tl.ravel(turn < size - own)
    return origin, at if batch.order is None else tl.load(batch.order + at, inside), inside


@triton.jit
def _read(
    batch: Batch, job: RankJob, origin: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Rewards, with `beyond` for all that is left out, so that it sorts last."""
    padding = beyond(tl.float32)
    if batch.mask is None and job.rewards.dtype.element_ty == tl.float32:
        return tl.load(job.rewards + origin + at, inside, padding)
    else:
        rewards, kept = widen(tl.load(job.rewards + origin + at, inside)), inside
        if batch.mask is not None:
            kept = tl.load(batch.mask + origin + at, inside, 0) != 0
            # NaN and the highest bad rewards become one that is still bad, but is below padding.
            rewards = tl.minimum(rewards, padding / 2)
        return tl.where(kept, rewards, padding)


@triton.jit
def _count_kept(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    padding = beyond(tl.float32)
    found = ptx.search(row, padding, WIDTH)
    words = (found - row) // 4
    return words - words // 33 + (ptx.load_shared(found) < padding).to(tl.int32)


@triton.jit
def _harmonic_terms(
    job: RankJob, x: tl.tuple, row: tl.tensor, lane: tl.tensor, n: tl.tensor, lowest: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """TailRL's term for each of a thread's places, and what the lowest reward gets."""
    fewest = fewest_survivors(n, job.floor) if job.WEIGHTS == FLOORED else 1
    top = ptx.load_shared(ptx.cell(row, tl.maximum(n - fewest, 0)))
    if job.WEIGHTS == FLOORED:  # Gaps above the top reward that counts must vanish.
        x = [tl.minimum(value, top) for value in x]
    lower = tl.where(lane == 0, lowest, ptx.from_below(x[len(x) - 1], 1))
    survivors, terms = (n - lane * len(x)).to(tl.float32), ()
    for i in tl.static_range(len(x)):
        terms, lower = terms + ((x[i] - lower) * ptx.reciprocal(survivors - i),), x[i]
    # A term times its survivors is its gap, so the mean needs no sum.
    return terms, tl.where(job.center != 0, lowest - top, lowest) * ptx.reciprocal(n.to(tl.float32))


@triton.jit
def _table_terms(
    job: RankJob,
    row: tl.tensor,
    lane: tl.tensor,
    n: tl.tensor,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    SECOND: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The same for weights from a table.

    Here a team's lanes take places in turn, so that their weights are neighbours in memory. Weights
    stay float64 for the product, since a tiny one may meet a huge gap.
    """
    start = find_row(job, n)
    turn = tl.arange(0, DEPTH)[:, None] * LANES  # A thread's places, down a column.
    here, survivors = ptx.cell(0, turn) + (row + 4 * lane)[None, :], (n - lane)[None, :] - turn
    back = tl.where((turn % 32 == 0) & (lane == 0)[None, :], tl.where(turn > 0, 8, 0), 4)
    lower = ptx.load_shared(here - back)
    lower = tl.where((turn == 0) & ((lane == 0) & (job.center == 0))[None, :], 0, lower)
    counted = turn < (tl.where(start >= 0, n, 0) - lane)[None, :]
    weights = ptx.load_global((job.table + start + (n - 1 - lane))[None, :] - turn, counted)
    dealt = ((ptx.load_shared(here) - lower).to(tl.float64) * weights).to(tl.float32)
    ptx.store_shared(here + SECOND, dealt)
    moment = tl.sum(dealt * survivors.to(tl.float32), 0)
    for bit in tl.static_range(log2(LANES)):
        moment += partner(moment, 2**bit)
    tl.debug_barrier()
    terms = ptx.load_registers(ptx.cell(row, lane * DEPTH) + SECOND, DEPTH)
    return terms, tl.where(job.center != 0, (0 - moment) * ptx.reciprocal(n.to(tl.float32)), 0)


@triton.jit
def _best_of(
    k: tl.tensor,
    own: tl.tensor,
    lane: tl.tensor,
    n: tl.tensor,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The mean of the sorted rewards under binomial weights, which are k / n at the top.

    Going down from a reward with j below it multiplies the weight by (j + 1 - k) / j. A thread
    keeps numerators and denominators apart, which 32 factors cannot overflow, and divides once.
    """
    total = tl.zeros(lane.shape, tl.float64)
    weight, unit = total + 1, total + 1
    for i in tl.static_range(DEPTH - 1, -1, -1):
        j = lane * DEPTH + i
        reward = tl.where(j < n, ptx.load_shared(own + 4 * i), 0).to(tl.float64)
        below = tl.maximum(j, 1)
        total = (total + weight * reward) * below.to(tl.float64)
        weight *= tl.where(j < n, tl.maximum(j + 1 - k, 0), below).to(tl.float64)
        unit *= below.to(tl.float64)
    share = 1 / unit
    total, weight = total * share, weight * share
    for bit in tl.static_range(log2(LANES)):
        other_total, other_weight = partner(total, 2**bit), partner(weight, 2**bit)
        is_upper = (lane >> bit & 1) != 0
        total = tl.where(is_upper, total + weight * other_total, other_total + other_weight * total)
        weight *= other_weight
    return total * (k.to(tl.float64) / tl.maximum(n, 1).to(tl.float64))


@triton.jit
def _visit(
    batch: Batch, work: tl.tuple, rows: Rows, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    LANES: tl.constexpr = program_threads(batch.offsets is None) // GROUPS
    DEPTH: tl.constexpr = WIDTH // LANES
    tl.static_assert(LANES <= 32 and DEPTH <= 32, "a team is in one warp, a run between two pads")
    _rank_rows(batch, work[0], rows, ptx.pin(work[1]), WIDTH, DEPTH, LANES)
    if batch.offsets is not None:
        tl.debug_barrier()  # The next tile uses the same tables.


@triton.jit
def _rank_rows(
    batch: Batch,
    job: RankJob,
    rows: Rows,
    table: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    THREADS: tl.constexpr = program_threads(batch.offsets is None)
    SECOND: tl.constexpr = 4 * ptx.table_words(THREADS * DEPTH)  # From a reward to its result.

    # By rollout.
    origin, at, inside = _locate(batch, rows, WIDTH, THREADS // LANES)
    place, rewards = tl.arange(0, THREADS * DEPTH), _read(batch, job, origin, at, inside)
    ptx.store_shared(_dealt_cell(table, place, THREADS), rewards)
    tl.debug_barrier()

    # By team.
    thread = tl.arange(0, THREADS)
    group, _, n, live = find_groups(batch, rows, thread // LANES)
    lane, own = thread % LANES, ptx.cell(table, thread * DEPTH)
    row = ptx.cell(table, thread // LANES * WIDTH)
    x = ptx.sort_registers(ptx.load_registers(own, DEPTH), lane, log2(LANES))
    ptx.store_registers(own, x)
    tl.debug_barrier()

    if batch.mask is not None:
        n = _count_kept(row, WIDTH)
    lowest, highest = ptx.load_shared(row), ptx.load_shared(ptx.cell(row, tl.maximum(n - 1, 0)))
    bad = live & (is_bad_size(job, n) | ((n > 0) & ~(is_good(lowest) & is_good(highest))))
    report(batch, bad)

    if job.PASS == BEST_OF_K:
        column = tl.zeros((), tl.int64)
        while column < job.k_count:
            k = tl.minimum(tl.load(job.ks + column), WIDTH).to(tl.int32)
            best = within(_best_of(k, own, lane, n, DEPTH, LANES), lowest, highest)
            result = job.results + group * job.k_count + column
            tl.store(result, tl.where(bad, float("nan"), best), live & (lane == 0))
            column += 1
    else:
        if job.WEIGHTS == TABLE:
            terms, first = _table_terms(job, row, lane, n, DEPTH, LANES, SECOND)
        else:
            terms, first = _harmonic_terms(job, x, row, lane, n, lowest)
        # Places from n on may hold anything, since sums only run upwards.
        total, sums = tl.zeros_like(first), ()
        for i in tl.static_range(DEPTH):
            total += terms[i]
            sums += (total,)
        if LANES > 1:
            for bit in tl.static_range(log2(LANES)):
                total += tl.where(lane >= 2**bit, ptx.from_below(total, 2**bit), 0)
            first += tl.where(lane > 0, ptx.from_below(total, 1), 0)
        factor = tl.where(bad, float("nan"), tl.where(job.scale != 0, n, 1).to(tl.float32))
        first *= factor
        ptx.store_registers(own + SECOND, [tl.fma(value, factor, first) for value in sums])
        if batch.mask is not None:  # Masked rollouts will find place n.
            ptx.store_shared(ptx.cell(row, n) + SECOND, tl.zeros_like(n), lane == n // DEPTH)
        tl.debug_barrier()

        # By rollout again. Positions are found anew, since they would crowd the registers.
        found = ptx.search(_dealt_cell(table, place // WIDTH * WIDTH, THREADS), rewards, WIDTH)
        origin, at, inside = _locate(batch, rows, WIDTH, THREADS // LANES)
        tl.store(job.results + origin + at, ptx.load_shared(found + SECOND), inside)


@kernel
def rank_by_search(batch: Batch, job: RankJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    if has_bad_layout(batch):
        fill(job.results, job.result_size, float("nan"))
    PLACES: tl.constexpr = CLASSES[len(CLASSES) - 1] * GROUPS[len(CLASSES) - 1]
    table = ptx.allocate_shared(2 * ptx.table_words(PLACES))
    for_each_tile(_visit, batch, (job, table), CLASSES, GROUPS)
