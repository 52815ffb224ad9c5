"""Entropy bins. A prompt's bin is the number of edges that its key is above."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.quantiles import counts_below
from ..._core.types import result_dtype
from .launch import BAD_VALUE, BLOCK, filled, flat, kernel, new_status, on_own_device, spoil
from .numbers import report, to_key
from .select import count_below, key_bytes, select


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
    report(status, keys < 0, BAD_VALUE)
    bins = count_below(edges, edge_count, keys)
    if table is None:
        tl.store(results + at, lowest_bin + bins, at < size)
    else:
        tl.store(results + at, tl.load(table + bins), at < size)


def _bin(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float] | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    size, status = len(entropies), new_status(entropies)
    result = entropies.new_empty(size, dtype=dtype)
    if size == 0:
        return result, status
    # At least c entropies are below h exactly when h is above the c-th smallest. Every prompt
    # reaches a quantile of 0, which needs no edge.
    values = flat(entropies)
    ranks = [count - 1 for count in counts_below(quantiles, size) if count > 0]
    lowest_bin = len(quantiles) - len(ranks)
    wanted = filled(ranks, torch.int64, values)
    edges, at_most = select(values, None, wanted, None, key_bytes(values.dtype))
    table = None
    if filter_rates is not None:
        weights = 1 - filled(filter_rates[lowest_bin:], torch.float64, values)
        sizes = at_most.diff(prepend=at_most.new_zeros(1), append=at_most.new_full((1,), size))
        total = (weights * sizes).sum()
        table = (weights / total).to(dtype)
        status = (total == 0).int()
    find_bins[(triton.cdiv(size, BLOCK),)](
        values, edges, table, result, status, size, len(ranks), lowest_bin, BLOCK, num_warps=8
    )
    spoil(result, status, BAD_VALUE)
    return result, status


@on_own_device
def entropy_bins(entropies: Tensor, quantiles: list[float]) -> tuple[Tensor, Tensor]:
    return _bin(entropies, quantiles, None, torch.int64)


@on_own_device
def retention(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float]
) -> tuple[Tensor, Tensor]:
    return _bin(entropies, quantiles, filter_rates, result_dtype(entropies))
