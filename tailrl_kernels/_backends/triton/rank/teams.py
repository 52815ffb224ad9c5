"""The arithmetic of search.py. A team of LANES threads has a sorted group, ascending.

Each lane has DEPTH neighbouring places. `row` is the address of the group's first place in shared
memory, `own` that of the lane's, and SECOND leads from a place to its result.
"""

import triton
import triton.language as tl

from ..runtime import ptx
from ..runtime.numbers import log2
from ..runtime.tiles import partner
from .weights import FLOORED, HARMONIC, RankJob, fewest_survivors, find_row


@triton.jit
def team_sums(
    total: tl.tensor, lane: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the lanes below, those above, and all. The compiler drops what is not used."""
    below = tl.full(total.shape, 0, total.dtype)
    above = below
    for bit in tl.static_range(log2(LANES)):
        other, is_upper = partner(total, 2**bit), (lane & 2**bit) != 0
        below = tl.where(is_upper, below + other, below)
        above = tl.where(is_upper, above, above + other)
        total += other
    return below, above, total


@triton.jit
def running_sums(
    terms: tl.tuple, first: tl.tensor, factor: tl.tensor, lane: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """Each place's result: `first` plus the team's terms up to it, times the factor."""
    total, sums = tl.zeros_like(first), ()
    for i in tl.static_range(len(terms)):
        total += terms[i]
        sums += (total,)
    if LANES > 1:
        first += team_sums(total, lane, LANES)[0]
    first *= factor
    return [tl.fma(value, factor, first) for value in sums]


@triton.jit
def top_place(job: RankJob, n: tl.tensor) -> tl.tensor:
    """That of the highest reward whose gap counts."""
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
    """TailRL's term for each of a thread's places, and what the lowest reward gets.

    `lower` is the reward before the thread's first, and `top` the one at `top_place`.
    """
    if job.WEIGHTS == FLOORED:  # Gaps above the top reward that counts must vanish.
        x = [tl.minimum(value, top) for value in x]
    else:
        tl.static_assert(job.WEIGHTS == HARMONIC)
    lower, survivors, terms = tl.minimum(lower, top), (n - lane * len(x)).to(tl.float32), ()
    for i in tl.static_range(len(x)):
        terms, lower = terms + ((x[i] - lower) * ptx.reciprocal(survivors - i),), x[i]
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
) -> tuple[tl.tuple, tl.tensor]:
    """The same for weights from a table.

    Here a team's lanes take places in turn, so that their weights are neighbours in memory. Weights
    stay float64 for the product, since a tiny one may meet a huge gap.
    """
    start = find_row(job, n)
    turn = tl.arange(0, DEPTH)[:, None] * LANES  # A thread's places, down a column.
    here, survivors = ptx.cell(0, turn) + ptx.cell(row, lane)[None, :], (n - lane)[None, :] - turn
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
    tl.debug_barrier()
    terms = ptx.load_registers(ptx.cell(row, lane * DEPTH) + SECOND, DEPTH)
    return terms, tl.where(job.center != 0, 0 - mean, 0)


@triton.jit
def best_of(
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
def harmonic_gradients(
    job: RankJob,
    homes: tl.tuple,
    lane: tl.tensor,
    n: tl.tensor,
    factor: tl.tensor,
    LANES: tl.constexpr,
    SECOND: tl.constexpr,
) -> None:
    """`homes` are the cells of the places' incoming gradients, which are 0 from place n on.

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
        weight, spare = ptx.reciprocal(count + (DEPTH - 1 - i)), fewest - (DEPTH - 1 - i)
        if job.WEIGHTS == FLOORED:
            pull = tl.where(survivors > spare, h, h + sums).to(tl.float32)
        else:
            pull = h.to(tl.float32)
        pull -= tl.where(survivors > spare, sums.to(tl.float32) * last, 0)
        result = tl.where(survivors >= spare, pull * weight, 0)
        ptx.store_shared(homes[i] + SECOND, result * factor)
        sums, last = sums + h, weight
