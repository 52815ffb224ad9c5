"""What all launchers share: kernel definition, device choice, and the status word."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Kernels report in one int32, which starts at 0.
BAD_VALUE = tl.constexpr(1)
BAD_LAYOUT = tl.constexpr(2)

BLOCK = 2048  # Elements per program, or per step, in kernels that ignore groups.
MOST_STRIDING_PROGRAMS = 1024

# For `maxnreg`. Given no limit, ptxas sets a low one, and may spill float64 work to meet it.
ALL_REGISTERS = 255


class kernel:
    """triton.jit, for functions that are launched.

    The value of an int64 argument never causes another compilation. Multiplies and adds are never
    fused unasked, so that every Triton release, and the interpreter, round alike.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [p.name for p in parameters if p.annotation is tl.int64]
        self._jit = triton.jit(function, do_not_specialize=sizes)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self._jit[grid], enable_fp_fusion=False)


def on_own_device(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Triton launches on the current device, so make that the device of the first argument."""

    @wraps(launcher)
    def run(values: Tensor, *arguments: Any) -> Any:
        with torch.cuda.device(values.get_device()):  # -1, for the interpreter, changes nothing.
            return launcher(values, *arguments)

    return run


def flat(values: Any) -> Any:
    """A tensor as contiguous memory that Triton can load; None stays None."""
    if values is None:
        return None
    values = values.contiguous()
    return values.view(torch.uint8) if values.dtype is torch.bool else values


def new_status(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.int32)


def filled(numbers: Sequence[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    """A small tensor made on the device, since a copy from the host would wait."""
    result = like.new_empty(len(numbers), dtype=dtype)
    for entry, number in zip(result, numbers, strict=True):
        entry.fill_(number)
    return result


def striding_programs(size: int) -> int:
    return max(1, min(triton.cdiv(size, BLOCK), MOST_STRIDING_PROGRAMS))


@kernel
def _spoil(
    results: tl.tensor, status: tl.tensor, size: tl.int64, level: tl.int64, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    end = tl.where(tl.load(status) >= level, size, 0)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        if results.dtype.element_ty == tl.int64:
            tl.store(results + at, -1, at < end)
        elif results.dtype.element_ty == tl.uint8:
            tl.store(results + at, 0, at < end)
        else:
            tl.store(results + at, float("nan"), at < end)
        start += tl.num_programs(0) * BLOCK


def spoil(results: Tensor, status: Tensor, level: tl.constexpr) -> None:
    """Fills results with NaN (-1, False) if the status reaches `level`, at no cost otherwise."""
    size = results.numel()
    _spoil[(striding_programs(size),)](flat(results), status, size, level.value, BLOCK)
