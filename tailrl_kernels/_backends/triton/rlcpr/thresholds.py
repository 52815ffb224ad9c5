"""RLCPR's quantiles, by radix selection, from counts that only the device knows.

The bits of the largest key are cut into equal digits of at most 13 bits, so lengths up to 8191 take
one pass and an int64 at most five. Step s of a selection first picks digit s - 1 from the counts of
the step before, which every program does for itself, and then counts digit s among the keys that
match so far. Steps that are not needed end at once. Then one program picks the last digit.

The result is a float64 to report and two keys to compare with. No key of the batch lies between the
order statistics around a quantile, so comparing with one of them decides the gate exactly.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._core.quantiles import as_typed
from ..runtime import ptx
from ..runtime.internals import constexpr_function
from ..runtime.launch import Float64, Int64, kernel
from ..runtime.numbers import INT64_MAX, bit_length, from_key, key_size, minus, to_key

DIGIT_BITS = tl.constexpr(13)
BINS = tl.constexpr(2**DIGIT_BITS.value)
THREADS = tl.constexpr(256)
REGISTERS = 64
KEYS_PER_PROGRAM = 2 * BINS.value  # At least, so that clearing and adding up its bins is cheap.
_BLOCK, _BINS_AT_ONCE, _SPARE_BINS = tl.constexpr(2048), tl.constexpr(1024), tl.constexpr(32)
# Integer keys up to this are also kept as uint16, plus 1, and read from there four at a time.
LARGEST_NARROW = tl.constexpr(2**16 - 2)
NARROW_PER_WORD = tl.constexpr(4)

# A selection's int64 counters, which start at 0.
LARGEST = tl.constexpr(0)  # The largest key, which the caller provides.
LOW = tl.constexpr(1)  # The keys on either side of the quantile.
HIGH = tl.constexpr(2)
VALUE = tl.constexpr(3)  # The quantile's float64 bits.
_NEXT_KEY = tl.constexpr(4)  # INT64_MAX less the lowest key above those that the last step counted.
_STEPS = tl.constexpr(8)  # Then for each step: the prefix, the rank within it, the keys counted,
_COUNTS = tl.constexpr(4)  # and after these the bins.
_STEP_SIZE = tl.constexpr(_COUNTS.value + BINS.value)


class Quantile(NamedTuple):
    """A quantile as it was typed, which is numerator / denominator + excess."""

    numerator: Int64
    denominator: Int64
    excess: Float64


@lru_cache(maxsize=256)
def split_quantile(q: float) -> Quantile:
    """Splits a quantile into a fraction of int64 and a tiny rest."""
    # No fraction with a smaller denominator lies strictly between q and its best approximation.
    near = as_typed(q).limit_denominator(2**60)
    return Quantile(near.numerator, near.denominator, float(as_typed(q) - near))


def most_digits(dtype: torch.dtype) -> int:
    """Returns the most digits that a key of this type can have."""
    return triton.cdiv(8 * key_size(dtype), DIGIT_BITS.value)


def counters_for(digits: int) -> int:
    """Returns how many counters a selection of this many digits needs."""
    return _STEPS.value + digits * _STEP_SIZE.value


@triton.jit
def _place(q: Quantile, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Splits q * (count - 1) exactly: a rank, whether a share is left over, and that share.

    float64 finds the whole part to within 1. The remainder is then small, so it is right although
    the products wrap round.
    """
    last = count - 1
    numerator = q.numerator.to(tl.int64)
    divisor = q.denominator.to(tl.int64)
    whole = (numerator.to(tl.float64) / divisor.to(tl.float64) * last.to(tl.float64)).to(tl.int64)
    remainder = numerator * last - whole * divisor
    drift = tl.full((), q.excess, tl.float64) * last.to(tl.float64)
    step = (remainder >= divisor).to(tl.int64) - (remainder < 0).to(tl.int64)
    whole = whole + step
    remainder = remainder - step * divisor
    just_short = (remainder == 0) & (drift < 0)
    whole = whole - just_short.to(tl.int64)
    remainder = tl.where(just_short, divisor, remainder)
    share = remainder.to(tl.float64) / divisor.to(tl.float64) + drift
    return whole, (remainder > 0) | (drift > 0), share


@triton.jit
def _between(
    low: tl.tensor, high: tl.tensor, share: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Interpolates the quantile from the keys on either side of it. Without keys it is NaN."""
    value = from_key(low, DTYPE)
    value = value.to(tl.float64) + share * minus(from_key(high, DTYPE), value)
    return tl.where(count > 0, value, float("nan"))


@triton.jit
def select_in_registers(
    keys: tl.tensor, q: Quantile, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns LOW, HIGH and VALUE for a tile that has all the keys, by bisection.

    It ignores NO_KEY.
    """
    count = tl.sum((keys >= 0).to(tl.int32))
    top = tl.max(keys)
    rank, is_between, share = _place(q, tl.maximum(count, 1).to(tl.int64))
    keys = tl.where(keys >= 0, keys, INT64_MAX)
    low = tl.full((), 0, tl.int64)
    while low < top:
        middle = low + (top - low) // 2
        is_reached = tl.sum((keys <= middle).to(tl.int32)) > rank
        low = tl.where(is_reached, low, middle + 1)
        top = tl.where(is_reached, middle, top)
    is_tied = tl.sum((keys <= low).to(tl.int32)) > rank + is_between.to(tl.int64)
    high = tl.where(is_tied, low, tl.min(tl.where(keys > low, keys, INT64_MAX)))
    return low, high, _between(low, high, share, count, DTYPE)


@triton.jit
def _find_rank(counts: tl.tensor, bins: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bin that holds a rank, and the keys in the bins below.

    Past the last key, `bins`.
    """
    PER_THREAD: tl.constexpr = _BINS_AT_ONCE // THREADS
    found = 0
    passed = tl.zeros((), tl.int64)
    first = 0
    while (first < bins) & (found == first):
        at = first + PER_THREAD * tl.arange(0, THREADS)
        total = tl.zeros((THREADS,), tl.int64)
        totals = ()
        for i in tl.static_range(PER_THREAD):  # A thread adds up its own, so that one scan serves.
            total += tl.load(counts + at + i, at + i < bins, 0)
            totals += (total,)
        before = passed + tl.cumsum(total, 0) - total
        reached, most = tl.zeros_like(at), tl.zeros_like(total)
        for i in tl.static_range(PER_THREAD):
            is_reached = (before + totals[i] <= rank) & (at + i < bins)
            reached = reached + is_reached
            most = tl.where(is_reached, before + totals[i], most)
        found += tl.sum(reached)
        passed = tl.maximum(passed, tl.max(most))
        first = first + _BINS_AT_ONCE
    return found, passed


@triton.jit
def _read_keys(values: tl.tensor, mask: tl.tensor, start: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Loads blocks of unsigned keys, in which NO_KEY is the largest number."""
    lanes = tl.arange(0, _BLOCK)
    if values.dtype.element_ty == tl.uint16:
        live = lanes * NARROW_PER_WORD < tl.minimum(size - start, 4 * _BLOCK).to(tl.int32)
        words = tl.load((values + start).to(tl.pointer_type(tl.uint64)) + lanes, live, 0)
        low = words.to(tl.uint32)
        high = (words >> 32).to(tl.uint32)
        return (low & 0xFFFF) - 1, (low >> 16) - 1, (high & 0xFFFF) - 1, (high >> 16) - 1
    else:
        live = lanes < tl.minimum(size - start, _BLOCK).to(tl.int32)
        if mask is not None:
            live = tl.load(mask + start + lanes, live, 0) != 0
        keys = tl.where(live, to_key(tl.load(values + start + lanes, live, 0)), -1)
        is_long: tl.constexpr = values.dtype.element_ty.primitive_bitwidth == 64
        return (keys.to(tl.uint64 if is_long else tl.uint32),)


@triton.jit
def _count_digit(
    values: tl.tensor,
    mask: tl.tensor,
    size: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    base: tl.tensor,
    shift: tl.tensor,
    bits: tl.tensor,
) -> tl.tensor:
    """Counts (key - base) >> shift where that has `bits` bits. Returns the lowest key beyond those.

    With a table in shared memory, a program counts there first: ties make global atomics queue.
    Other keys go to a spare bin of each lane, since ptxas would branch round a guarded atomic.
    """
    DTYPE: tl.constexpr = values.dtype.element_ty
    KEY: tl.constexpr = tl.uint64 if DTYPE.primitive_bitwidth == 64 else tl.uint32
    EACH: tl.constexpr = _BLOCK * (NARROW_PER_WORD if tl.uint16 == DTYPE else 1)
    lanes = tl.arange(0, _BINS_AT_ONCE)
    bins = 1 << bits
    spare = bins + tl.arange(0, _BLOCK) % _SPARE_BINS

    # Clear the table.
    if table is not None:
        first = 0
        while first < bins + _SPARE_BINS:
            ptx.store_shared(table + 4 * (first + lanes), tl.zeros_like(lanes))
            first += _BINS_AT_ONCE
        tl.debug_barrier()
    # Unsigned, so that keys below the range, and NO_KEY, wrap round to above any real distance.
    span = tl.minimum((bins.to(tl.uint64) << shift.to(tl.uint64)) - 1, _largest_key(KEY)).to(KEY)
    beyond = tl.full((_BLOCK,), -1, tl.int64).to(KEY)
    total = tl.zeros((), tl.int64)
    start = tl.program_id(0).to(tl.int64) * EACH

    # Count this program's keys.
    while start < size:
        blocks = _read_keys(values, mask, start, size)
        for i in tl.static_range(len(blocks)):
            offset = blocks[i] - base.to(KEY)
            digit = (offset >> shift.to(KEY)).to(tl.int32)
            if table is None:
                tl.atomic_add(counts + digit, 1, offset <= span, sem="relaxed")
                total += tl.sum((offset <= span).to(tl.int32))
            else:
                ptx.count_shared(table + 4 * tl.where(offset <= span, digit, spare))
            beyond = tl.minimum(beyond, offset - span - 1)
        start += tl.num_programs(0).to(tl.int64) * EACH

    # Add the table to the global counts.
    if table is not None:
        tl.debug_barrier()
        first = 0
        sums = tl.zeros_like(lanes)
        while first < bins:
            in_bin = ptx.load_shared(table + 4 * (first + lanes), tl.int32)
            in_bin = tl.where(first + lanes < bins, in_bin, 0)
            tl.atomic_add(counts + first + lanes, in_bin.to(tl.int64), in_bin > 0, sem="relaxed")
            first, sums = first + _BINS_AT_ONCE, sums + in_bin
        total += tl.sum(sums.to(tl.int64))
        tl.debug_barrier()
    tl.atomic_add(counts - _COUNTS + 2, total, sem="relaxed")
    lowest = tl.min(beyond) + span + 1 + base.to(KEY)
    is_real = (lowest > base.to(KEY) + span) & (lowest <= _largest_key(KEY))
    return tl.where(is_real, lowest.to(tl.int64), INT64_MAX)


@constexpr_function
def _largest_key(key: tl.dtype) -> int:
    """Returns the largest real key in an unsigned type."""
    return 2 ** (key.primitive_bitwidth - 1) - 1


@triton.jit
def _plan_digits(counters: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many digits the keys have, and the bits of each."""
    key_bits = tl.maximum(bit_length(tl.load(counters + LARGEST)), 1)
    digits = tl.cdiv(key_bits, DIGIT_BITS)
    return digits, tl.cdiv(key_bits, digits)


@triton.jit
def _pick(
    counters: tl.tensor, q: Quantile, step: tl.tensor, bits: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Picks a digit from a step's counts.

    Returns the prefix with that digit, and the wanted rank before and after it.
    """
    of_step = counters + _STEPS + step * _STEP_SIZE
    prefix = tl.load(of_step)
    rank = tl.load(of_step + 1)
    if step == 0:
        rank = _place(q, tl.maximum(tl.load(of_step + 2), 1))[0]
    digit, below = _find_rank(of_step + _COUNTS, 1 << bits, rank)
    return (prefix << bits) + tl.minimum(digit, (1 << bits) - 1), rank, rank - below


@triton.jit
def _select(
    values: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    size: tl.tensor,
    counters: tl.tensor,
    q: Quantile,
    table: tl.tensor,
    step: tl.tensor,
) -> None:
    """Makes one step of a selection: picks the last step's digit, and counts the next."""
    digits, bits = _plan_digits(counters)
    is_first = tl.program_id(0) == 0
    if (step < digits) & (is_first | (tl.program_id(0).to(tl.int64) * _BLOCK < size)):
        prefix = tl.zeros((), tl.int64)
        of_step = counters + _STEPS + step * _STEP_SIZE
        if step > 0:
            prefix, _, rank = _pick(counters, q, step - 1, bits)
            tl.store(of_step, prefix, is_first)
            tl.store(of_step + 1, rank, is_first)
        shift = (digits - 1 - step.to(tl.int32)) * bits
        base = prefix << bits << shift
        counts = of_step + _COUNTS
        if narrow is not None and tl.load(counters + LARGEST) <= LARGEST_NARROW:
            lowest = _count_digit(
                narrow,
                mask=None,
                size=size,
                counts=counts,
                table=table,
                base=base,
                shift=shift,
                bits=bits,
            )
        else:
            lowest = _count_digit(values, mask, size, counts, table, base, shift, bits)
        if (shift == 0) & (lowest < INT64_MAX):
            tl.atomic_max(counters + _NEXT_KEY, lowest ^ INT64_MAX, sem="relaxed")


@triton.jit
def _finish(counters: tl.tensor, q: Quantile, DTYPE: tl.constexpr) -> None:
    """Picks the last digit, and stores LOW, HIGH and VALUE."""
    digits, bits = _plan_digits(counters)
    low, rank, _ = _pick(counters, q, digits - 1, bits)
    count = tl.load(counters + _STEPS + 2)
    _whole, is_between, share = _place(q, tl.maximum(count, 1))
    counts = counters + _STEPS + (digits - 1) * _STEP_SIZE + _COUNTS
    upper = _find_rank(counts, 1 << bits, rank + is_between.to(tl.int64))[0]
    next_key = tl.load(counters + _NEXT_KEY) ^ INT64_MAX
    high = tl.where(upper < 1 << bits, (low >> bits << bits) + upper, next_key)
    tl.store(counters + LOW, low)
    tl.store(counters + HIGH, high)
    tl.store(counters + VALUE, _between(low, high, share, count, DTYPE).to(tl.int64, bitcast=True))


class Selections(NamedTuple):
    """The keys of both quantiles. One that is not wanted has None for its counters."""

    lengths: tl.tensor
    narrow_lengths: tl.tensor
    mask: tl.tensor
    rollouts: Int64
    length_counters: tl.tensor
    ranges: tl.tensor
    groups: Int64
    range_counters: tl.tensor


@kernel
def select_step(
    keys: Selections, length_q: Quantile, range_q: Quantile, step: tl.int64, SHARED: tl.constexpr
) -> None:
    """The kernel for one step of both selections. With SHARED, it counts in shared memory first."""
    if SHARED:
        _select_both(
            keys, length_q, range_q, table=ptx.allocate_shared(BINS + _BINS_AT_ONCE), step=step
        )
    else:
        _select_both(keys, length_q, range_q, table=None, step=step)


@triton.jit
def _select_both(
    keys: Selections, length_q: Quantile, range_q: Quantile, table: tl.tensor, step: tl.tensor
) -> None:
    """Makes one step of each selection that is wanted."""
    if keys.length_counters is not None:
        _select(
            keys.lengths,
            narrow=keys.narrow_lengths,
            mask=keys.mask,
            size=keys.rollouts,
            counters=keys.length_counters,
            q=length_q,
            table=table,
            step=step,
        )
    if keys.range_counters is not None:
        _select(
            keys.ranges,
            narrow=None,
            mask=None,
            size=keys.groups,
            counters=keys.range_counters,
            q=range_q,
            table=table,
            step=step,
        )


@kernel
def finish_selections(keys: Selections, length_q: Quantile, range_q: Quantile) -> None:
    """The kernel, of one program, that ends both selections."""
    if keys.length_counters is not None:
        _finish(keys.length_counters, length_q, keys.lengths.dtype.element_ty)
    if keys.range_counters is not None:
        _finish(keys.range_counters, range_q, keys.ranges.dtype.element_ty)
