"""Launches the kernels that read log-probabilities. Rows have at least one of them."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from ..._core.types import Bins, Layout, result_dtype
from . import extension
from .arrays import Call, output

__all__ = ["bin_masses", "likelihood", "mean_probability", "spread_bins"]


def mean_probability(log_probs: Tensor, layout: Layout, validate: bool) -> tuple[Tensor, bool]:
    """Computes each row's mean probability, over the tokens that the mask keeps."""
    result = log_probs.new_empty(log_probs.shape[:-1], dtype=result_dtype(log_probs))
    call = Call()
    inputs = call.array(log_probs), call.groups(log_probs, layout)
    return result, extension.kernels.mean_probability(*inputs, output(result), get_num_threads())


def _outcomes(call: Call, log_probs: Tensor, rewards: Tensor, edges: Tensor | None = None) -> Any:
    """Describes rows of outcomes to the kernels, with the edges of any bins."""
    width = log_probs.shape[-1]
    arrays = call.array(log_probs), call.array(rewards.expand_as(log_probs))
    bins = (0, 0) if edges is None else (edges.data_ptr(), len(edges))
    return *arrays, log_probs.numel() // width, width, *bins


def likelihood(log_probs: Tensor, rewards: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """Computes each row's exact objective, the log of its total probability, and the gradient."""
    gradient = log_probs.new_empty(log_probs.shape, dtype=result_dtype(log_probs, rewards))
    call = Call()
    rows = log_probs.new_empty((*log_probs.shape[:-1], 2), dtype=torch.float64)
    given = _outcomes(call, log_probs, rewards)
    extension.kernels.likelihood(given, floor, rows.data_ptr(), output(gradient), get_num_threads())
    return rows[..., 0], rows[..., 1], gradient


def bin_masses(
    log_probs: Tensor, rewards: Tensor, bins: Bins, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the log-probability of each row's bins."""
    *rows, width = log_probs.shape
    blocks = -(-width // extension.native.outcomes_per_block)
    call = Call()
    masses = log_probs.new_empty((*rows, blocks, len(bins.thresholds) + 1), dtype=torch.float64)
    given = _outcomes(call, log_probs, rewards, bins.thresholds)
    is_wide = result_dtype(log_probs, rewards) is torch.float64
    extension.kernels.bin_masses(given, is_wide, masses.data_ptr(), get_num_threads())
    return masses.logsumexp(-2), False


def spread_bins(
    log_probs: Tensor, rewards: Tensor, bins: Bins, masses: Tensor, grad: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the gradient of `bin_masses`: each outcome's share of its bin's gradient."""
    result = log_probs.new_empty(log_probs.shape, dtype=result_dtype(log_probs, rewards))
    call = Call()
    given = _outcomes(call, log_probs, rewards, bins.thresholds)
    by_bin = masses.data_ptr(), grad.data_ptr()
    extension.kernels.spread_bins(given, *by_bin, output(result), get_num_threads())
    return result, False
