"""Launches the kernels for the prompts' entropies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, get_num_threads

from ..._core.quantiles import NO_KEY, counts_below
from . import extension
from .results import per_value

__all__ = ["entropy_bins", "entropy_cdf", "retention"]


def _find_edges(entropies: Tensor, quantiles: Sequence[float]) -> list[int] | None:
    """Returns the keys between the bins, or None if an entropy is bad.

    At least c entropies are below h exactly when h is above the c-th smallest.
    """
    ranks = [count - 1 for count in counts_below(quantiles, entropies.numel()) if count > 0]
    keys = extension.kernels.select(entropies, ranks, get_num_threads())
    return None if keys is None else [NO_KEY] * (len(quantiles) - len(ranks)) + keys


def entropy_cdf(entropies: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Computes the share of the entropies that are below each."""
    result = per_value(entropies)
    return result, extension.kernels.cdf(entropies, result, get_num_threads())


def entropy_bins(
    entropies: Tensor, quantiles: Sequence[float], validate: bool
) -> tuple[Tensor, bool]:
    """Computes each prompt's bin."""
    bins = entropies.new_empty(entropies.numel(), dtype=torch.int64)
    edges = _find_edges(entropies, quantiles)
    if edges is None:
        return bins.fill_(-1), True
    extension.kernels.write_bins(entropies, edges, bins, get_num_threads())
    return bins, False


def retention(
    entropies: Tensor, quantiles: Sequence[float], filter_rates: Sequence[float], validate: bool
) -> tuple[Tensor, bool]:
    """Computes each prompt's probability: one pass counts the bins, and a second writes."""
    result = per_value(entropies)
    edges = _find_edges(entropies, quantiles)
    if edges is None:
        return result.fill_(math.nan), True
    counts = extension.kernels.count_bins(entropies, edges, get_num_threads())
    total = math.fsum([(1 - rate) * n for rate, n in zip(filter_rates, counts, strict=True)])
    if total == 0:
        return result.fill_(math.nan), result.numel() > 0
    table = [(1 - rate) / total for rate in filter_rates]
    extension.kernels.look_up_bins(entropies, edges, table, result, get_num_threads())
    return result, False
