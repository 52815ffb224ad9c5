"""Joins the outcomes whose rewards lie between two thresholds: one pass each way, and no sort."""

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import cpu, on_backend
from .._core.bad_values import Domain, explain, is_unnormalised, likelihood_domains
from .._core.limits import LARGEST_FLOAT64
from .._core.tails import bins_of
from .._core.types import Bins, Layout, result_dtype
from .._dispatch import batching
from .._dispatch.derivatives import Gradient
from .._dispatch.private import private_op


def binned(
    log_probs: Tensor, rewards: Tensor, thresholds: Tensor, validate: bool
) -> tuple[Tensor, Tensor]:
    """Returns the log-probability and the reward of each bin.

    An empty bin ties with its row's lowest bin that is not. At its own threshold it would add two
    terms that cancel, and a large pair would round all the others away.
    """
    masses, edges = bin_masses(log_probs, rewards, thresholds, validate)
    levels = torch.cat([edges[:1].clamp(max=0), edges])
    is_empty = masses == -math.inf
    lowest_used = torch.where(is_empty, edges[-1:], levels).amin(-1, keepdim=True)
    levels = torch.where(is_empty, lowest_used, levels)
    return tracked_masses(masses, log_probs, rewards, edges).clamp(min=-LARGEST_FLOAT64), levels


def _fake_masses(log_probs: Tensor, thresholds: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    count = thresholds.shape[0]
    return thresholds.new_empty((*log_probs.shape[:-1], count + 1)), thresholds.new_empty(count)


@private_op(fake=_fake_masses, vmap=batching.one_by_one, gradient=None)
def bin_masses(
    log_probs: Tensor, rewards: Tensor, thresholds: Tensor, validate: bool
) -> tuple[Tensor, Tensor]:
    """Returns the log-probability of each bin, or NaN for a bad row; and the thresholds, sorted."""
    domain = Domain("thresholds", thresholds)
    bad_edges = domain.violations()
    edges = thresholds.masked_fill(bad_edges, 0).sort().values
    is_bad = bad_edges.any()
    if log_probs.numel():
        masses = on_backend(cpu.bin_masses, log_probs)(log_probs, rewards, Bins(edges), validate)[0]
        is_bad = is_bad | is_unnormalised(masses.logsumexp(-1, keepdim=True), log_probs.shape[-1])
    else:
        masses = _fake_masses(log_probs, edges)[0].fill_(-math.inf)
    if validate and is_bad.any():
        explain(Layout(), *likelihood_domains(log_probs, rewards), domain)
    return masses.masked_fill(is_bad, math.nan), edges


def _by_bin(values: Tensor, masses: Tensor, rewards: Tensor, edges: Tensor) -> Tensor:
    """Adds up the outcomes' values in each bin."""
    bins = bins_of(rewards, edges, values)
    return torch.zeros_like(masses).scatter_add(-1, bins, values.double())


def _spread(numbers: Tensor, **named: Any) -> Tensor:
    """Calls `spread`, which is defined only after the op whose gradient it is."""
    return spread(numbers, **named)


def _bin_means(direction: Tensor, log_probs: Tensor, **named: Any) -> Tensor:
    """Returns the mean of a direction in each bin, weighted by the outcomes' probabilities."""
    shares = spread(torch.ones_like(named["masses"]), log_probs=log_probs, **named)
    return _by_bin(shares * direction, **named)


@private_op(
    fake=lambda masses, **_: masses.new_empty(masses.shape),
    vmap=batching.one_by_one,
    gradient=[Gradient("log_probs", _spread, _bin_means)],
)
def tracked_masses(masses: Tensor, log_probs: Tensor, rewards: Tensor, edges: Tensor) -> Tensor:
    """Returns the masses as they are, and ties them to `log_probs` for autograd."""
    return masses.clone(memory_format=torch.contiguous_format)


def _curvature(direction: Tensor, per_bin: Tensor, **named: Any) -> Tensor:
    """Returns the derivative of `spread` in the log-probabilities, times a direction."""
    direct = spread(per_bin, **named) * direction
    return direct - spread(per_bin * _bin_means(direction, **named), **named)


def _fake_spread(log_probs: Tensor, rewards: Tensor, **_: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape, dtype=result_dtype(log_probs, rewards))


@private_op(
    fake=_fake_spread,
    vmap=batching.one_by_one,
    gradient=[
        Gradient(
            "per_bin",
            lambda grad, per_bin, **named: _bin_means(grad, **named),
            lambda tangent, per_bin, **named: _spread(tangent, **named),
        ),
        Gradient("log_probs", _curvature, _curvature),
    ],
)
def spread(
    per_bin: Tensor, masses: Tensor, log_probs: Tensor, rewards: Tensor, edges: Tensor
) -> Tensor:
    """Returns each outcome's share of its bin's probability, times that bin's number."""
    if not log_probs.numel():
        return _fake_spread(log_probs, rewards)
    by_bin = Bins(edges.contiguous()), masses.contiguous(), per_bin.contiguous()
    return on_backend(cpu.spread_bins, log_probs)(log_probs, rewards, *by_bin, False)[0]
