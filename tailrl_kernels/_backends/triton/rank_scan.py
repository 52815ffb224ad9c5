"""The arithmetic on sorted rewards. Rows fall, so the reward at `place` has place + 1 survivors."""

import triton
import triton.language as tl

from .numbers import is_good, minus
from .tiles import cumulative

ADVANTAGES = tl.constexpr(0)
GRADIENTS = tl.constexpr(1)
BEST_OF_K = tl.constexpr(2)


@triton.jit
def is_counted(
    place: tl.tensor, n: tl.tensor, floor: tl.tensor, HAS_FLOOR: tl.constexpr
) -> tl.tensor:
    """Whether a place holds a kept reward whose tail probability reaches the floor."""
    counted = place < n
    if HAS_FLOOR:
        size, share = tl.maximum(n, 1).to(tl.float64), tl.full((), floor, tl.float64)
        guess = tl.floor(share * size + 0.5)
        fewest = tl.where(guess / size < share, guess + 1, guess)
        counted &= place + 1 >= fewest.to(tl.int32)
    return counted


@triton.jit
def rank_weights(
    place: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    counted: tl.tensor,
    BINOMIAL: tl.constexpr,
    FLOAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weights c. Binomial ones are relative to that of the place before the tile.

    C(j - 1, k - 1) / C(N, k) is k / N at the top, and the step down to rank j multiplies it by
    (j + 1 - k) / j. No binomial is ever formed, so none can overflow.
    """
    if BINOMIAL:
        j = n - place
        above = tl.where(place == 0, tl.minimum(k, n), tl.maximum(j + 1 - k, 0))
        steps = tl.where(counted, above.to(FLOAT) / tl.maximum(j, 1).to(FLOAT), 0)
        return cumulative(steps, True, DEPTH)
    elif tl.float32 == FLOAT and place.shape[1] != DEPTH:
        root = tl.rsqrt((place + 1).to(FLOAT))  # A division that is not constant costs twice this.
        return tl.where(counted, root * root, 0)
    else:
        return tl.where(counted, 1 / (place + 1).to(FLOAT), 0)


@triton.jit
def gaps_below(
    values: tl.tensor, lower: tl.tensor, has_gap: tl.tensor, FLOAT: tl.constexpr
) -> tl.tensor:
    return tl.where(has_gap, minus(values, lower, FLOAT), 0)


@triton.jit
def suffix_sums(terms: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Sums of non-negative terms from each place to the row's end.

    They are added in fixed point, which is associative: a term of zero then gives a tie the same
    bits however the scan is split between threads.
    """
    if terms.dtype == tl.float64:
        total = tl.maximum(tl.sum(terms, 1, keep_dims=True), 2.0**-1022)
        steps = (terms * (1 / total) * 2.0**62 + 0.5).to(tl.int64)
        unit = 2.0**-62
    else:
        total = tl.maximum(tl.sum(terms, 1, keep_dims=True), 2.0**-126)
        steps = (terms * (1 / total) * 2.0**30 + 0.5).to(tl.int32)
        unit = 2.0**-30
    remaining = tl.sum(steps, 1, keep_dims=True) - (cumulative(steps, False, DEPTH) - steps)
    return remaining.to(terms.dtype) * unit * total


@triton.jit
def first_term(
    lowest: tl.tensor, span: tl.tensor, n: tl.tensor, center: tl.tensor, BINOMIAL: tl.constexpr
) -> tl.tensor:
    """What the lowest reward gets. `span` is the sum of the gaps that count.

    The mean of omega is (highest reward that counts) / N, so centring only moves this term, and
    equal rewards get exact zeros at any offset.
    """
    if BINOMIAL:
        return tl.zeros_like(span)
    else:
        return tl.where(center != 0, 0 - span, lowest.to(span.dtype)) / n.to(span.dtype)


@triton.jit
def is_bad_group(highest: tl.tensor, n: tl.tensor, k: tl.tensor, PASS: tl.constexpr) -> tl.tensor:
    bad = (n < k) | (is_good(highest) == 0)
    return bad if PASS == BEST_OF_K else bad & (n > 0)


@triton.jit
def within(mean: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Best-of-k is a weighted mean; holding it in range makes it exact for equal rewards."""
    return tl.minimum(tl.maximum(mean, lowest.to(tl.float64)), highest.to(tl.float64))
