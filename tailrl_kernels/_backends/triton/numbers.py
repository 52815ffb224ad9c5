"""Loading values exactly, and telling good ones from bad."""

import triton
import triton.language as tl

INT64_MAX = tl.constexpr(2**63 - 1)
NO_KEY = tl.constexpr(-1)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32 if that holds the type, otherwise to float64 or int64."""
    if values.dtype == tl.float64:
        return values
    elif values.dtype == tl.int32 or values.dtype == tl.int64:
        return values.to(tl.int64)
    else:
        return values.to(tl.float32)


@triton.jit
def is_good(widened: tl.tensor) -> tl.tensor:
    if widened.dtype == tl.float64:
        return tl.abs(widened) <= 1e300
    elif widened.dtype == tl.float32:
        return tl.abs(widened) <= tl.full((), 1e30, tl.float32)
    else:
        return widened == widened


@triton.jit
def minus(high: tl.tensor, low: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    """high - low, where high >= low. Integers are subtracted before they are rounded."""
    if high.dtype == tl.int64:
        return (high - low).to(tl.uint64, bitcast=True).to(FLOAT)
    else:
        return high.to(FLOAT) - low.to(FLOAT)


@triton.jit
def any_in_row(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 1, keep_dims=True) > 0


@triton.jit
def report(status: tl.tensor, bad: tl.tensor, code: tl.constexpr) -> None:
    tl.store(status + tl.zeros(bad.shape, tl.int32), code, bad)


@triton.jit
def to_key(values: tl.tensor) -> tl.tensor:
    """A non-negative int64 that orders like the value: an integer itself, or a float's bits.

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
    """The value behind a key, as float64 or int64."""
    if tl.float64 == DTYPE:
        return key.to(tl.float64, bitcast=True)
    elif DTYPE.is_floating():
        return key.to(tl.int32).to(tl.float32, bitcast=True).to(tl.float64)
    else:
        return key
