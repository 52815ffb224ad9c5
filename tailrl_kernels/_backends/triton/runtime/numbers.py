"""Loading values exactly, and telling good ones from bad."""

import torch
import triton
import triton.language as tl

from ...._core import limits
from .internals import constexpr_function

INT64_MAX = tl.constexpr(limits.LARGEST_INT64)
_LARGEST_FLOAT32 = tl.constexpr(limits.LARGEST_FLOAT32)
_LARGEST_FLOAT64 = tl.constexpr(limits.LARGEST_FLOAT64)
NO_KEY = tl.constexpr(-1)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Converts to float32 if that holds the type, and otherwise to float64 or int64."""
    if values.dtype == tl.float64:
        return values
    elif values.dtype == tl.int32 or values.dtype == tl.int64:
        return values.to(tl.int64)
    else:
        return values.to(tl.float32)


@triton.jit
def is_good(widened: tl.tensor) -> tl.tensor:
    """Flags the widened values that are finite and within the library's limit."""
    if widened.dtype == tl.float64:
        return tl.abs(widened) <= _LARGEST_FLOAT64
    elif widened.dtype == tl.float32:
        return tl.abs(widened) <= tl.full((), _LARGEST_FLOAT32, tl.float32)
    else:
        return widened == widened


@triton.jit
def beyond(DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a widened value that no good one exceeds.

    It is finite, so a weight of 0 silences it.
    """
    if tl.int64 == DTYPE:
        return tl.full((), INT64_MAX, DTYPE)
    else:
        return tl.full((), 1e305 if tl.float64 == DTYPE else 1e38, DTYPE)


@triton.jit
def minus(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Returns high - low in float64, where high >= low. Integers are subtracted before rounding."""
    if high.dtype == tl.int64:
        return (high - low).to(tl.uint64, bitcast=True).to(tl.float64)
    else:
        return high.to(tl.float64) - low.to(tl.float64)


@constexpr_function
def log2(power: int) -> int:
    """Returns the exponent of a power of two."""
    return power.bit_length() - 1


@triton.jit
def bit_length(value: tl.tensor) -> tl.tensor:
    """Returns the bits that a non-negative scalar needs, as Python's int.bit_length does."""
    bits = tl.zeros((), tl.int32)
    for step in tl.static_range(5, -1, -1):
        bits += tl.where(value.to(tl.int64) >> (bits + 2**step - 1) > 0, 2**step, 0)
    return bits


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Returns 2^exponent as float64, for an exponent from -1022 to 1023."""
    return (exponent.to(tl.int64) + 1023 << 52).to(tl.float64, bitcast=True)


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    """Returns each row's sum, as a column."""
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def any_in_row(flags: tl.tensor) -> tl.tensor:
    """Returns whether each row has a flag set, as a column."""
    return tl.max(flags.to(tl.int32), 1, keep_dims=True) > 0


def key_size(dtype: torch.dtype) -> int:
    """Returns how many bytes of this type's keys can be other than 0."""
    return max(dtype.itemsize, 4) if dtype.is_floating_point else dtype.itemsize


@triton.jit
def to_key(values: tl.tensor) -> tl.tensor:
    """Returns a non-negative int64 that orders like the value: an integer itself, or a float's
    bits.

    Negative and bad values get NO_KEY.
    """
    if values.dtype.is_floating():
        wide = widen(values)
        if wide.dtype == tl.float64:
            key = wide.to(tl.int64, bitcast=True) & INT64_MAX  # -0 is 0.
        else:
            key = (wide.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.int64)
        return tl.where(is_good(wide) & (wide >= 0), key, NO_KEY)
    else:
        return tl.maximum(values.to(tl.int64), NO_KEY)


@triton.jit
def from_key(key: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the value behind a key, as float64 or int64."""
    if tl.float64 == DTYPE:
        return key.to(tl.float64, bitcast=True)
    elif DTYPE.is_floating():
        return key.to(tl.int32).to(tl.float32, bitcast=True).to(tl.float64)
    else:
        return key
