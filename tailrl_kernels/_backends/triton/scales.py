"""The scale of a whole batch: the totals of _core/squares.py, their scales, and the product."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import squares
from ..._core.types import result_dtype
from .checks import scales as checks
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.launch import BLOCK, cdiv, flat, kernel
from .runtime.numbers import is_good, power_of_two, widen

__all__ = ["inverse_scales", "rescale", "square_totals"]

LENGTH, _LIMB_OF_ONE = tl.constexpr(squares.LENGTH), tl.constexpr(squares.LIMB_OF_ONE)
_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _read(
    values: tl.tensor, mask: tl.tensor, size: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads a program's block.

    Returns its size, what it keeps, and its values with 0 for the rest.
    """
    first = tl.program_id(0).to(tl.int64) * COUNT
    lane = tl.arange(0, COUNT)
    left = tl.minimum(size - first, COUNT).to(tl.int32)
    # Without predicates, all loads are in flight together. The few of a short block are anyway.
    if COUNT >= _BLOCK and left == COUNT:
        x = tl.load(values + first + lane)
        kept = lane >= 0
        if mask is not None:
            kept = tl.load(mask + first + lane) != 0
    else:
        x = tl.load(values + first + lane, lane < left, 0)
        kept = lane < left
        if mask is not None:
            kept = tl.load(mask + first + lane, kept, 0) != 0
    x = widen(x)
    x = x.to(tl.float64) if x.dtype == tl.int64 else x
    return left, kept, x if mask is None else tl.where(kept, x, 0)


@kernel
def add_squares(
    values: tl.tensor,
    mask: tl.tensor,
    size: tl.int64,
    totals: tl.tensor,
    ARE_NORMS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Adds a block's squares to the totals. Each column of the grid has a row of values.

    Norms are not counted, and among them only NaN is bad.
    """
    totals += tl.program_id(1) * LENGTH
    left, kept, x = _read(values + tl.program_id(1) * size, mask, size, COUNT)
    # The bits of magnitudes order as they do, with NaN above all.
    bits = tl.abs(x).to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)
    largest = tl.max(bits).to(x.dtype, bitcast=True)
    is_fine = largest == largest if ARE_NORMS else is_good(largest)
    if not ARE_NORMS:
        count = left if mask is None else tl.sum(kept.to(tl.int32))
        tl.atomic_add(totals, count.to(tl.int64), sem="relaxed")
    tl.store(totals + 1, 1, is_fine == 0)

    # Find the limb that the largest square falls in.
    wide = tl.where(is_fine, largest, 0).to(tl.float64)
    is_faint = wide < tl.full((), 2.0**-900, tl.float64)  # It may be subnormal.
    raised = wide * tl.where(is_faint, tl.full((), 2.0**130, tl.float64), 1)
    exponent = (raised.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - tl.where(is_faint, 130, 0)
    top = (exponent + 277) // 13 - 100

    # Add the squares to that limb and the next few below it.
    if wide > 0:
        if x.dtype == tl.float64:
            rest = x * power_of_two(-7 * top) * power_of_two(-6 * top)
        else:
            rest = x.to(tl.float64) * power_of_two(-13 * top)
        rest *= rest
        for limb in tl.static_range(4 if x.dtype == tl.float64 else 3):
            whole = tl.floor(rest)
            at = totals + (top + _LIMB_OF_ONE - limb)
            tl.atomic_add(at, tl.sum(whole).to(tl.int64), sem="relaxed")
            rest = (rest - whole) * 2.0**26


def add_rows(device: Device, rows: Tensor, mask: Tensor | None, are_norms: bool) -> Tensor:
    """Returns a row of totals for each row of values."""
    totals = rows.new_zeros(len(rows), LENGTH.value, dtype=torch.int64)
    size = rows.shape[1]
    count = BLOCK // 4 if are_norms else 2 * BLOCK  # There is only one norm for each group.
    inputs = rows, mask, size, totals, are_norms, count
    add_squares.launch(device, cdiv(size, count), *inputs, columns=len(rows))
    return totals


@on_own_device(checks.SQUARE_TOTALS)
def square_totals(
    device: Device, values: Tensor, mask: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Adds up the squares of the values that the mask keeps, as one row of totals."""
    return add_rows(
        device, flat(values).view(1, values.numel()), flat(mask), are_norms=False
    ), False


@kernel
def find_scales(totals: tl.tensor, limbs: tl.int64, scales: tl.tensor) -> None:
    """Writes the two factors for one row of totals, as csrc/scaling.cpp does."""
    row = totals + tl.program_id(0) * LENGTH
    index = tl.arange(0, 256)
    sums = tl.load(row + index, (index >= 2) & (index < LENGTH), 0)
    top = tl.max(tl.where(sums != 0, index, 0))
    depth = tl.minimum(tl.maximum(top - index, 0), 4)
    total = tl.sum(tl.where(depth < limbs, sums.to(tl.float64) * power_of_two(-26 * depth), 0))
    count = tl.load(row).to(tl.float64)
    exponent = (top - _LIMB_OF_ONE) * -13
    gain = tl.sqrt(count / tl.maximum(total, 1)) * power_of_two(exponent - (exponent >> 1))
    is_gain = tl.arange(0, 2) == 1
    factors = tl.where(top > 0, tl.where(is_gain, gain, power_of_two(exponent >> 1)), 0)
    factors = tl.where(tl.load(row + 1) != 0, float("nan"), factors)
    tl.store(scales + 2 * tl.program_id(0) + tl.arange(0, 2), factors)


@on_own_device(checks.INVERSE_SCALES)
def inverse_scales(
    device: Device, totals: Tensor, limbs: int, validate: bool
) -> tuple[Tensor, bool]:
    """Turns each row of totals into two factors, whose product is 1 / the root mean square."""
    scales = totals.new_empty(len(totals), 2, dtype=torch.float64)
    find_scales.launch(device, len(totals), totals, limbs, scales)
    return scales, False


@kernel
def multiply(
    values: tl.tensor, mask: tl.tensor, size: tl.int64, scales: tl.tensor, results: tl.tensor
) -> None:
    """Multiplies a block of values by both factors."""
    FLOAT: tl.constexpr = results.dtype.element_ty
    unit = tl.load(scales)
    gain = tl.load(scales + 1)
    left, _kept, x = _read(values, mask, size, _BLOCK)
    first = tl.program_id(0).to(tl.int64) * _BLOCK
    lane = tl.arange(0, _BLOCK)
    tl.store(results + first + lane, x.to(FLOAT) * unit.to(FLOAT) * gain.to(FLOAT), lane < left)


@on_own_device(checks.RESCALE)
def rescale(
    device: Device, values: Tensor, mask: Tensor | None, scales: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Multiplies the values by both factors of their scale."""
    result = values.new_empty(values.shape, dtype=result_dtype(values))
    size = values.numel()
    multiply.launch(device, cdiv(size, BLOCK), flat(values), flat(mask), size, scales, result)
    return result, validate and math.isnan(scales[0, 1])
