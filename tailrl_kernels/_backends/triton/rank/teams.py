"""The arithmetic of search.py. A team of LANES threads has a sorted group, ascending.

Each lane has DEPTH neighbouring places. `row` is the address of the group's first place in shared
memory, `own_cells` that of the lane's, and SECOND leads from a place to its result.
"""

import triton
import triton.language as tl

from ..runtime import ptx
from ..runtime.numbers import log2
from ..runtime.tiles import partner
from .weights import FLOORED, HARMONIC, RankJob, fewest_survivors, find_row

_BLOCK = tl.constexpr(8)  # Terms that `running_sums` adds up before it starts from 0 again.


@triton.jit
def team_sums(
    total: tl.tensor, lane: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the sums over the lanes below, those above, and all.

    The compiler drops unused ones.
    """
    below = tl.full(total.shape, 0, total.dtype)
    above = below
    for bit in tl.static_range(log2(LANES)):
        other = partner(total, 2**bit)
        is_upper = (lane & 2**bit) != 0
        below = tl.where(is_upper, below + other, below)
        above = tl.where(is_upper, above, above + other)
        total += other
    return below, above, total


@triton.jit
def running_sums(
    terms: tl.tuple, first: tl.tensor, factor: tl.tensor, lane: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """Returns each place's result: `first` plus the team's terms up to it, times the factor.

    A lane adds its terms in blocks. In one long sum, a large term would swallow the tiny ones after
    it, at half an ulp each. A block goes on from the result before it, so a lane's results never
    fall unless a term is negative.
    """
    BLOCK: tl.constexpr = min(len(terms), _BLOCK)
    sums = ()
    for i in tl.static_range(len(terms)):
        # A block starts with an addition to 0. Without it, PKPO is slower under Triton 3.6.
        sums += ((0 if i % BLOCK == 0 else sums[i - 1]) + terms[i],)
    if LANES > 1:
        total = sums[BLOCK - 1]
        for end in tl.static_range(2 * BLOCK - 1, len(terms), BLOCK):
            total += sums[end]
        first += team_sums(total, lane, LANES)[0]
    before = first * factor
    results = ()
    for i in tl.static_range(len(terms)):
        results += (tl.fma(sums[i], factor, before),)
        if i % BLOCK == BLOCK - 1:
            before = results[i]
    return results


@triton.jit
def never_falling(
    results: tl.tuple, lane: tl.tensor, LANES: tl.constexpr, is_wanted: tl.tensor = True
) -> tl.tuple:
    """Raises each of `running_sums`' results to those of the lanes below.

    Lanes add the same terms in different orders. So one lane may start an ulp below the end of the
    one before, which would give a higher reward a lower advantage.
    """
    if LANES > 1:
        highest = results[len(results) - 1]
        floor = tl.full(highest.shape, float("-inf"), tl.float32)
        for bit in tl.static_range(log2(LANES)):
            other = partner(highest, 2**bit)
            floor = tl.where(((lane & 2**bit) != 0) & is_wanted, tl.maximum(floor, other), floor)
            highest = tl.maximum(highest, other)
        results = [tl.maximum(result, floor, tl.PropagateNan.ALL) for result in results]
    return results


@triton.jit
def top_place(job: RankJob, n: tl.tensor) -> tl.tensor:
    """Returns the place of the highest reward whose gap counts."""
    return tl.maximum(n - (fewest_survivors(n, job.floor) if job.WEIGHTS == FLOORED else 1), 0)


@triton.jit
def harmonic_terms(
    job: RankJob,
    x: tl.tuple,
    lane: tl.tensor,
    n: tl.tensor,
    lowest: tl.tensor,
    lower: tl.tensor,
    top: tl.tensor,
) -> tuple[tl.tuple, tl.tensor]:
    """Returns TailRL's term for each of a thread's places, and what the lowest reward gets.

    `lower` is the reward before the thread's first, and `top` the one at `top_place`.
    """
    if job.WEIGHTS == FLOORED:  # Gaps above the top reward that counts must vanish.
        x = [tl.minimum(value, top) for value in x]
    else:
        tl.static_assert(job.WEIGHTS == HARMONIC)
    lower = tl.minimum(lower, top)
    survivors = (n - lane * len(x)).to(tl.float32)
    terms = ()
    for i in tl.static_range(len(x)):
        terms = terms + ((x[i] - lower) * ptx.reciprocal(survivors - i),)
        lower = x[i]
    # A term times its survivors is its gap, so the mean needs no sum.
    return terms, tl.where(job.center != 0, lowest - top, lowest) * ptx.reciprocal(n.to(tl.float32))


@triton.jit
def table_terms(
    job: RankJob,
    row: tl.tensor,
    lane: tl.tensor,
    n: tl.tensor,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    SECOND: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Returns the same for weights from a table, and whether no gap's term is negative.

    Here a team's lanes take places in turn, so that their weights are neighbours in memory. Weights
    stay float64 for the product, since a tiny one may meet a huge gap.
    """
    start = find_row(job, n)
    turn = tl.arange(0, DEPTH)[:, None] * LANES  # A thread's places, down a column.

    # Each gap times its weight, by strided places.
    here = ptx.cell(0, turn) + ptx.cell(row, lane)[None, :]
    survivors = (n - lane)[None, :] - turn
    back = tl.where((turn % 32 == 0) & (lane % 32 == 0)[None, :], 8, 4)  # Over a pad.
    lower = ptx.load_shared(here - tl.where((turn == 0) & (lane == 0)[None, :], 0, back))
    lower = tl.where((turn == 0) & ((lane == 0) & (job.center == 0))[None, :], 0, lower)
    counted = turn < (tl.where(start >= 0, n, 0) - lane)[None, :]
    weights = ptx.load_global((job.table + start + (n - 1 - lane))[None, :] - turn, counted)
    strided = ((ptx.load_shared(here) - lower).to(tl.float64) * weights).to(tl.float32)
    ptx.store_shared(here + SECOND, strided)
    # By shares of the group, since a term times its survivors could overflow.
    shares = survivors.to(tl.float32) * ptx.reciprocal(tl.maximum(n, 1).to(tl.float32))[None, :]
    mean = team_sums(tl.sum(strided * shares, 0), lane, LANES)[2]

    # Read the terms back by neighbouring places, as `running_sums` takes them.
    tl.debug_barrier()
    terms = ptx.load_registers(ptx.cell(row, lane * DEPTH) + SECOND, DEPTH)
    least = tl.where(lane == 0, 0, terms[0])  # The team's first term is no gap's.
    for i in tl.static_range(1, DEPTH):
        least = tl.minimum(least, terms[i])
    only_rises = team_sums((least < 0).to(tl.int32), lane, LANES)[2] == 0
    return terms, tl.where(job.center != 0, 0 - mean, 0), only_rises


@triton.jit
def best_of(
    k: tl.tensor,
    own_cells: tl.tensor,
    lane: tl.tensor,
    n: tl.tensor,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Returns the mean of the sorted rewards under binomial weights, which are k / n at the top.

    Going down from a reward with j below it multiplies the weight by (j + 1 - k) / j. A thread
    keeps numerators and denominators apart, which 32 factors cannot overflow, and divides once.
    """
    total = tl.zeros(lane.shape, tl.float64)
    weight, unit = total + 1, total + 1
    for i in tl.static_range(DEPTH - 1, -1, -1):
        j = lane * DEPTH + i
        reward = tl.where(j < n, ptx.load_shared(own_cells + 4 * i), 0).to(tl.float64)
        below = tl.maximum(j, 1)
        total = (total + weight * reward) * below.to(tl.float64)
        weight *= tl.where(j < n, tl.maximum(j + 1 - k, 0), below).to(tl.float64)
        unit *= below.to(tl.float64)
    share = 1 / unit
    total, weight = total * share, weight * share

    # Join the lanes: an upper lane's product of steps carries over to the lower one's sum.
    for bit in tl.static_range(log2(LANES)):
        other_total, other_weight = partner(total, 2**bit), partner(weight, 2**bit)
        is_upper = (lane >> bit & 1) != 0
        total = tl.where(is_upper, total + weight * other_total, other_total + other_weight * total)
        weight *= other_weight
    return total * (k.to(tl.float64) / tl.maximum(n, 1).to(tl.float64))


@triton.jit
def harmonic_gradients(
    job: RankJob,
    homes: tl.tuple,
    lane: tl.tensor,
    n: tl.tensor,
    factor: tl.tensor,
    LANES: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """Stores TailRL's gradient for each of a thread's places, beside its incoming gradient.

    `homes` are the cells of the places' incoming gradients, which are 0 from place n on.

    With h the centred incoming gradient and S its sum over the places above, a place with s
    survivors gets (h - S / (s - 1)) / s. Sums are float64, since h may be small beside the mean.
    """
    DEPTH: tl.constexpr = len(homes)
    total = tl.full(lane.shape, 0, tl.float64)
    for i in tl.static_range(DEPTH):
        total += ptx.load_shared(homes[i]).to(tl.float64)
    _, above, total = team_sums(total, lane, LANES)
    mean = tl.where(job.center != 0, total / tl.maximum(n, 1).to(tl.float64), 0)
    # The lane's top place may have no survivors, or fewer. Then `mean` is taken too often for it.
    survivors = n - lane * DEPTH - (DEPTH - 1)
    sums = above - mean * (survivors - 1).to(tl.float64)
    fewest = fewest_survivors(n, job.floor) if job.WEIGHTS == FLOORED else 1
    count = survivors.to(tl.float32)
    last = ptx.reciprocal(count - 1)
    for i in tl.static_range(DEPTH - 1, -1, -1):
        h = ptx.load_shared(homes[i]).to(tl.float64) - mean  # Read again, to spare registers.
        weight = ptx.reciprocal(count + (DEPTH - 1 - i))
        spare = fewest - (DEPTH - 1 - i)
        if job.WEIGHTS == FLOORED:
            pull = tl.where(survivors > spare, h, h + sums).to(tl.float32)
        else:
            pull = h.to(tl.float32)
        pull -= tl.where(survivors > spare, sums.to(tl.float32) * last, 0)
        result = tl.where(survivors >= spare, pull * weight, 0)
        ptx.store_shared(homes[i] + SECOND, result * factor)
        sums = sums + h
        last = weight
