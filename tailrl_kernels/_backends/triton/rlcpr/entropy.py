"""Entropy bins. A prompt's bin is the number of edges that its key is above.

PyTorch's sort finds the edges. A run does this once, so it would not repay a selection of its own.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._core.quantiles import counts_below
from ...._core.types import result_dtype
from ..checks import rlcpr as checks
from ..runtime.calls import on_own_device
from ..runtime.devices import Device
from ..runtime.launch import BLOCK, cdiv, fill, filled, flat, kernel, striding_programs
from ..runtime.numbers import to_key


@triton.jit
def _count_below(ascending: tl.tensor, size: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Returns how many of the `size` ascending values in memory are below each key."""
    found = tl.zeros_like(keys)
    left = size.to(tl.int64) + 1
    while left > 1:
        half = left // 2
        found += tl.where(to_key(tl.load(ascending + found + half - 1)) < keys, half, 0)
        left -= half
    return found


@kernel
def find_bins(
    entropies: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    results: tl.tensor,
    status: tl.tensor,
    size: tl.int64,
    edge_count: tl.int64,
    lowest_bin: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each prompt's bin or, given a table, the table's entry for it."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    keys = to_key(tl.load(entropies + at, at < size, 0))
    tl.store(status + tl.zeros_like(at), 1, keys < 0)
    bins = _count_below(edges, edge_count, keys)
    if table is None:
        tl.store(results + at, lowest_bin + bins, at < size)
    else:
        tl.store(results + at, tl.load(table + bins), at < size)


@kernel
def poison_bins(results: tl.tensor, status: tl.tensor, size: tl.int64) -> None:
    """Overwrites all results, with -1 or NaN, if any entropy was bad."""
    if tl.load(status) != 0:
        fill(results, size, -1 if results.dtype.element_ty == tl.int64 else float("nan"))


def _bin(
    device: Device,
    entropies: Tensor,
    quantiles: Sequence[float],
    filter_rates: Sequence[float] | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns each prompt's bin or, given `filter_rates`, its probability; and the flag."""
    size = len(entropies)
    status = entropies.new_zeros((), dtype=torch.int32)
    result = entropies.new_empty(size, dtype=dtype)
    if size == 0:
        return result, status
    # At least c entropies are below h exactly when h is above the c-th smallest. Every prompt
    # reaches a quantile of 0, which needs no edge.
    values = flat(entropies)
    ranks = [count - 1 for count in counts_below(quantiles, size) if count > 0]
    lowest_bin = len(quantiles) - len(ranks)
    ascending = values.sort().values
    edges = ascending[filled(ranks, torch.int64, values)]
    table = None
    if filter_rates is not None:
        weights = 1 - filled(filter_rates[lowest_bin:], torch.float64, values)
        at_most = torch.searchsorted(ascending, edges, right=True)
        sizes = at_most.diff(prepend=at_most.new_zeros(1), append=at_most.new_full((1,), size))
        total = (weights * sizes).sum()
        table = (weights / total).to(dtype)
        status = (total == 0).int()
    find_bins.launch(
        device,
        cdiv(size, BLOCK),
        values,
        edges,
        table,
        result,
        status,
        size,
        len(ranks),
        lowest_bin,
        BLOCK,
        threads=256,
    )
    poison_bins.launch(device, striding_programs(size), result, status, size)
    return result, status


@on_own_device(checks.ENTROPY_BINS)
def entropy_bins(
    device: Device, entropies: Tensor, quantiles: Sequence[float], validate: bool
) -> tuple[Tensor, Tensor]:
    """Computes each prompt's bin."""
    return _bin(device, entropies, quantiles, filter_rates=None, dtype=torch.int64)


@on_own_device(checks.RETENTION)
def retention(
    device: Device,
    entropies: Tensor,
    quantiles: Sequence[float],
    filter_rates: Sequence[float],
    validate: bool,
) -> tuple[Tensor, Tensor]:
    """Computes each prompt's probability."""
    return _bin(device, entropies, quantiles, filter_rates, dtype=result_dtype(entropies))
