"""Rank weights, and what else the rank kernels share.

Places fall, so the reward at `place` has place + 1 survivors. Weights are float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime.launch import Float64, Int64, kernel
from ..runtime.numbers import row_sum
from ..runtime.tiles import cumulative, load_by_thread

# What a kernel computes, and where its weights come from.
ADVANTAGES = tl.constexpr("advantages")
GRADIENTS = tl.constexpr("gradients")
BEST_OF_K = tl.constexpr("best of k")
HARMONIC = tl.constexpr("harmonic")
FLOORED = tl.constexpr("harmonic with a floor")
BINOMIAL = tl.constexpr("binomial")
TABLE = tl.constexpr("table")


class RankJob(NamedTuple):
    """What the rank kernels are asked for. Tensors that do not apply are None."""

    rewards: tl.tensor
    grad: tl.tensor = None
    results: tl.tensor = None
    result_size: Int64 = 0
    table: tl.tensor = None  # With `starts`, a WeightTable. Without, the one row.
    starts: tl.tensor = None
    table_size: Int64 = 0  # The length of `starts`, or else of the one row.
    ks: tl.tensor = None
    k_count: Int64 = 0
    k: Int64 = 0  # The smallest group that is not bad, and the k of binomial weights.
    floor: Float64 = 0.0
    center: Int64 = 0
    scale: Int64 = 0
    PASS: tl.constexpr = None
    WEIGHTS: tl.constexpr = None


@triton.jit
def fewest_survivors(n: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Returns the least s for which s / n < floor is false. The product is only a guess at it."""
    size = tl.maximum(n, 1).to(tl.float64)
    share = tl.full((), floor, tl.float64)
    guess = tl.floor(share * size + 0.5)
    return tl.maximum(tl.where(guess / size < share, guess + 1, guess).to(tl.int32), 1)


@triton.jit
def find_row(job: RankJob, n: tl.tensor) -> tl.tensor:
    """Returns where the table's row for groups of n begins, or a negative number if it has none."""
    if job.starts is None:
        return tl.where(n == job.table_size, 0, -1)
    else:
        return tl.load(job.starts + n, n < job.table_size, -1)


@triton.jit
def is_bad_size(job: RankJob, n: tl.tensor) -> tl.tensor:
    """Flags the groups that are smaller than k, or that the table has no row for."""
    bad = n < job.k
    if job.WEIGHTS == TABLE:
        bad |= find_row(job, n) < 0
    return bad if job.PASS == BEST_OF_K else bad & (n > 0)


@triton.jit
def binomial_steps(place: tl.tensor, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Returns factors whose running product is C(j - 1, k - 1) / C(N, k), for the rank j = N -
    place.

    That is k / N at the top, and the step down to rank j multiplies it by (j + 1 - k) / j. No
    binomial is ever formed, so none can overflow.
    """
    j = n - place
    above = tl.where(place == 0, tl.minimum(k, n), tl.maximum(j + 1 - k, 0))
    steps = tl.where(j > 0, above.to(tl.float64) / tl.maximum(j, 1).to(tl.float64), 0)
    return tl.where(place < 0, 1, steps)


@triton.jit
def binomial_weight(place: tl.tensor, n: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the product of the steps down to one place, so that a tile need not wait for others.

    With a and b the less and the greater of `place` and k - 1, it is k / N times the product of
    (N - b - i) / (N - i) for i up to a. That underflows once a * b exceeds 746 N, which bounds a.
    """
    size = tl.maximum(n, 1).to(tl.int64)
    a = tl.minimum(place, k - 1)
    b = tl.minimum(tl.maximum(place, k - 1), size)
    vanishes = (a + b >= size) | (a * b > 746 * size)
    product = tl.full((WIDTH,), 1, tl.float64)
    done = tl.zeros((), tl.int64)
    while done < tl.where(vanishes, 0, a):
        left = size - done - 1 - tl.arange(0, WIDTH)
        ratio = (left - b).to(tl.float64) / tl.maximum(left, 1).to(tl.float64)
        product *= tl.where(left >= size - a, ratio, 1)
        done += WIDTH
    weight = tl.min(tl.cumprod(product, 0)) * (k.to(tl.float64) / size.to(tl.float64))
    return tl.where(place < 0, 1, tl.where(vanishes, 0, weight))


@triton.jit
def rank_weights(
    job: RankJob, place: tl.tensor, n: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Returns the weight of each place, which is 0 from place n on.

    Binomial ones are relative to the weight of the place before the tile.
    """
    counted = (place >= 0) & (place < n)
    if job.WEIGHTS == BINOMIAL:
        return cumulative(binomial_steps(place, n, k), PRODUCT=True, DEPTH=DEPTH)
    elif job.WEIGHTS == TABLE:
        row = find_row(job, n)
        row, place = tl.broadcast(row, place)  # The interpreter mistypes a scalar comparison.
        at = row + place
        counted = counted & (row >= 0)
        return load_by_thread(job.table, at, counted, DEPTH)
    else:
        if job.WEIGHTS == FLOORED:
            counted &= place + 1 >= fewest_survivors(n, job.floor)
        else:
            tl.static_assert(job.WEIGHTS == HARMONIC)
        return tl.where(counted, 1 / tl.maximum(place + 1, 1).to(tl.float64), 0)


@triton.jit
def to_fixed(values: tl.tensor, magnitude: tl.tensor) -> tl.tensor:
    """Converts to int64, in units of 2^-62 of a magnitude that no sum of the values exceeds.

    Integer sums are associative, so ties get the same bits however a scan is split.
    """
    return (values * (1 / tl.maximum(magnitude, 2.0**-1022)) * 2.0**62).to(tl.int64)


@triton.jit
def from_fixed(steps: tl.tensor, magnitude: tl.tensor) -> tl.tensor:
    """Undoes `to_fixed`."""
    return steps.to(tl.float64) * 2.0**-62 * tl.maximum(magnitude, 2.0**-1022)


@triton.jit
def suffix_sums(terms: tl.tensor, magnitude: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns the sums from each place to the row's end."""
    steps = to_fixed(terms, magnitude)
    return from_fixed(
        row_sum(steps) - (cumulative(steps, PRODUCT=False, DEPTH=DEPTH) - steps), magnitude
    )


@triton.jit
def surviving_share(place: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Returns the part of a gap's term that goes to the group's mean.

    Times n, it could overflow.
    """
    return (place + 1).to(tl.float64) * (1 / tl.maximum(n, 1).to(tl.float64))


@triton.jit
def first_term(job: RankJob, lowest_term: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """Returns what the lowest reward gets.

    `mean` adds up each gap's term times its surviving share.

    Centring only moves this term, and the mean is made of gaps alone. So equal rewards get exact
    zeros, and a large common offset costs nothing.
    """
    return tl.where(job.center != 0, 0 - mean, lowest_term)


@triton.jit
def within(mean: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Clamps Best-of-k to its group's range, which makes it exact for equal rewards."""
    return tl.minimum(tl.maximum(mean, lowest.to(tl.float64)), highest.to(tl.float64))


@kernel
def tabulate_binomial(
    table: tl.tensor, starts: tl.tensor, size: tl.int64, k: tl.int64, WIDTH: tl.constexpr
) -> None:
    """Writes PKPO's weights, a row per program: for n = 0, 1, 2 and so on, or else for n = size."""
    n = size.to(tl.int32)
    if starts is not None:
        n = tl.program_id(0)
        tl.store(starts + n, n * (n - 1) // 2)
        table += n * (n - 1) // 2
    place = tl.arange(0, WIDTH)
    tl.store(table + place, tl.cumprod(binomial_steps(place, n, k), 0), place < n)
