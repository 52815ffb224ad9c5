"""Launches the kernels that read log-probabilities. Rows have at least one of them."""

import torch
from torch import Tensor, get_num_threads

from ..._core.bad_values import allowed_log_total
from ..._core.types import Bins, Layout, result_dtype
from . import extension
from .results import shaped

__all__ = ["bin_masses", "likelihood", "mean_probability", "spread_bins"]


def mean_probability(log_probs: Tensor, layout: Layout, validate: bool) -> tuple[Tensor, bool]:
    """Computes each row's mean probability, over the tokens that the mask keeps."""
    result = shaped(log_probs.shape[:-1], log_probs)
    return result, extension.kernels.mean_probability(log_probs, layout, result, get_num_threads())


def _for_each_outcome(rewards: Tensor, log_probs: Tensor) -> Tensor:
    """Returns the rewards in the shape of the log-probabilities."""
    return rewards if rewards.shape == log_probs.shape else rewards.expand_as(log_probs)


def likelihood(
    log_probs: Tensor, rewards: Tensor, floor: float, outcomes: int
) -> tuple[Tensor, Tensor, bool]:
    """Computes each row's exact objective and its gradient, or NaN for a bad row.

    `outcomes` counts them before any binning.
    """
    shape = log_probs.shape
    values = log_probs.new_empty(size=shape[:-1], dtype=torch.float64)
    gradient = log_probs.new_empty(size=shape, dtype=result_dtype(log_probs, rewards))
    inputs = log_probs, _for_each_outcome(rewards, log_probs), floor, allowed_log_total(outcomes)
    bad = extension.kernels.likelihood(*inputs, values, gradient, get_num_threads())
    return values, gradient, bad


def bin_masses(
    log_probs: Tensor, rewards: Tensor, bins: Bins, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the log-probability of each row's bins."""
    *rows, width = log_probs.shape
    blocks = -(-width // extension.native.outcomes_per_block)
    by_block = rows if blocks == 1 else (*rows, blocks)
    masses = log_probs.new_empty(*by_block, bins.thresholds.numel() + 1, dtype=torch.float64)
    inputs = log_probs, _for_each_outcome(rewards, log_probs), bins.thresholds
    is_wide = result_dtype(log_probs, rewards) is torch.float64
    extension.kernels.bin_masses(*inputs, is_wide, masses, get_num_threads())
    return masses if blocks == 1 else masses.logsumexp(-2), False


def spread_bins(
    log_probs: Tensor, rewards: Tensor, bins: Bins, masses: Tensor, grad: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the gradient of `bin_masses`: each outcome's share of its bin's gradient."""
    result = log_probs.new_empty(size=log_probs.shape, dtype=result_dtype(log_probs, rewards))
    inputs = log_probs, _for_each_outcome(rewards, log_probs), bins.thresholds
    extension.kernels.spread_bins(*inputs, masses, grad, result, get_num_threads())
    return result, False
