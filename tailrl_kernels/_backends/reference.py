"""The reference, behind the interface of a back end."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._core import squares, tails
from .._core.bad_values import Domain, layout_fault
from .._core.flat import group_by_id as group_by_id
from .._core.limits import LARGEST_FLOAT32
from .._core.quantiles import gate_keys as gate_keys
from .._core.tables import index_rows as index_rows
from .._core.tails import likelihood as likelihood
from .._core.types import (
    Binomial,
    Bins,
    Combination,
    Divisor,
    Flag,
    GateOptions,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    RLCPRResult,
    Summary,
    WeightTable,
    float64_device,
    result_dtype,
)
from ..reference import _advantages, _measures, _scales
from ..reference._groups import Groups
from .cpu import inverse_scales as _inverse_scales


def _gradient(
    function: Callable[..., Tensor], values: Tensor, layout: Layout, grad: Tensor
) -> Tensor:
    """Returns a reference function's gradient in its first argument.

    An op's thread has autograd shut off, so a new thread differentiates copies on the CPU.
    """
    named = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in layout._asdict().items()}
    rewards = values.detach().cpu().to(result_dtype(values))
    incoming = grad.detach().cpu()

    def differentiate() -> Tensor:
        leaf = rewards.clone().requires_grad_()
        return torch.autograd.grad(function(leaf, **named, validate=False), leaf, incoming)[0]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(differentiate).result().to(values.device)


def _run(
    function: Callable[..., Any], values: Tensor, layout: Layout, grad: Tensor | None = None
) -> tuple[Any, Flag]:
    """Calls a reference function, or with `grad` its gradient, and flags any NaN or bad layout."""
    result: Any
    if grad is None:
        result = function(values.detach(), **layout._asdict(), validate=False)
    else:
        result = _gradient(function, values, layout, grad)
    first = result[0] if isinstance(result, tuple) else result
    return result, first.isnan().any() | (layout_fault(layout, values.numel()) is not None)


def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, Flag]:
    match options.weights:
        case Harmonic(floor):
            estimator = partial(
                reference.tailrl_advantage, center=options.center, min_tail_probability=floor
            )
        case Binomial(k):
            estimator = partial(reference.pkpo_advantage, k=k)
        case WeightTable(values, starts):
            table = WeightTable(values.detach().cpu(), starts.cpu())
            estimator = partial(_advantages.with_table, table=table, center=options.center)
    return _run(
        partial(estimator, scale_by_group_size=options.scale_by_group_size), rewards, layout, grad
    )


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None, validate: bool
) -> tuple[Tensor, Flag]:
    functions: dict[int, Callable[..., Tensor]] = {
        Divisor.REINFORCE: reference.reinforce_advantage,
        Divisor.RLOO: reference.rloo_advantage,
        Divisor.GRPO: partial(
            reference.grpo_advantage, eps=options.eps, correction=options.correction
        ),
        Divisor.MAXRL: reference.maxrl_advantage,
    }
    return _run(functions[options.divisor], rewards, layout, grad)


def rlcpr(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    layout: Layout,
    options: GateOptions,
    validate: bool,
) -> tuple[RLCPRResult, Flag]:
    function = partial(
        reference.rlcpr_rewards, lengths=lengths, base_rewards=base_rewards, **options._asdict()
    )
    return _run(function, posteriors, layout)


def summarize(advantages: Tensor, layout: Layout, validate: bool) -> tuple[Summary, Flag]:
    total = _measures.totals(advantages, tuple(layout), False)
    return total, math.isnan(total.norm)


def entropy_bins(
    entropies: Tensor, quantiles: Sequence[float], validate: bool
) -> tuple[Tensor, Flag]:
    bins = reference.entropy_bins(entropies, quantiles=quantiles, validate=False)
    return bins, (bins < 0).any()


def retention(
    entropies: Tensor, quantiles: Sequence[float], filter_rates: Sequence[float], validate: bool
) -> tuple[Tensor, Flag]:
    result = reference.retention_probabilities(
        entropies, quantiles=quantiles, filter_rates=filter_rates, validate=False
    )
    return result, result.isnan().any()


def entropy_cdf(entropies: Tensor, validate: bool) -> tuple[Tensor, Flag]:
    result = reference.entropy_cdf(entropies, validate=False)
    return result, result.isnan().any()


def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> tuple[Tensor, Flag]:
    result = reference.broadcast_to_tokens(advantages.detach(), response_mask, validate=False)
    return result, result.isnan().any()


def _kept(values: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the values in float64 on the CPU, with 0 for those that the mask leaves out."""
    wide = values.detach().cpu().double()
    return wide if mask is None else wide.where(mask.cpu(), 0)


def square_totals(values: Tensor, mask: Tensor | None, validate: bool) -> tuple[Tensor, Flag]:
    count = values.numel() if mask is None else int(mask.sum())
    is_bad = bool(Domain("", values).violations(mask).any())
    return squares.totals_of(_kept(values, mask), count, is_bad)[None].to(values.device), False


def inverse_scales(totals: Tensor, limbs: int, validate: bool) -> tuple[Tensor, Flag]:
    return _inverse_scales(totals.cpu(), limbs, validate)[0].to(float64_device(totals)), False


def rescale(
    values: Tensor, mask: Tensor | None, scales: Tensor, validate: bool
) -> tuple[Tensor, Flag]:
    ((unit, gain),) = scales.tolist()
    result = (_kept(values, mask) * unit * gain).to(result_dtype(values))
    return result.to(values.device), math.isnan(gain)


def _parts(
    rewards: Tensor, layout: Layout, present: Tensor | None
) -> tuple[list[_scales.Parts], Groups]:
    """Returns each reward function's means and deviations, and the groups."""
    layout = layout._replace(mask=None if present is None else present.any(-1))
    groups = Groups(layout, False, Domain("", torch.zeros_like(rewards[..., 0])))
    return _scales.parts_of(rewards.detach(), present, groups), groups


def deviation_totals(
    rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool
) -> tuple[Tensor, Flag]:
    parts, groups = _parts(rewards, layout, present)
    is_bad = groups.is_broken or bool(Domain("", rewards).violations(present).any())
    rows = [squares.totals_of(p.deviation, int(p.is_present.sum()), is_bad) for p in parts]
    return torch.stack(rows).to(rewards.device), False


def combine(
    rewards: Tensor, layout: Layout, present: Tensor | None, how: Combination, validate: bool
) -> tuple[Tensor, Flag]:
    (parts, groups) = _parts(rewards, layout, present)
    weights = how.weights.detach().cpu()
    for i, (unit, gain) in enumerate(how.scales.tolist()):
        parts[i] = parts[i].scaled(partial(torch.mul, other=unit))
        parts[i] = parts[i].scaled(partial(torch.mul, other=gain))
    total = _scales.weighted_sum(parts, weights, groups, how.center).view(rewards.shape[:-1])
    is_bad = bool(how.scales.isnan().any()) or not (weights.abs() <= LARGEST_FLOAT32).all()
    return (total * (math.nan if is_bad else 1)).to(result_dtype(rewards)).to(
        rewards.device
    ), is_bad


def mean_probability(log_probs: Tensor, layout: Layout, validate: bool) -> tuple[Tensor, Flag]:
    assert layout.mask is not None
    result = reference.probability_reward(log_probs, layout.mask, validate=False)
    return result, result.isnan().any()


def bin_masses(
    log_probs: Tensor, rewards: Tensor, bins: Bins, validate: bool
) -> tuple[Tensor, Flag]:
    logs = log_probs.detach().double()
    bin_of = tails.bins_of(rewards, bins.thresholds, log_probs)
    each = [
        logs.where(bin_of == i, -math.inf).logsumexp(-1) for i in range(len(bins.thresholds) + 1)
    ]
    is_bad = (Domain("", log_probs).violations() | Domain("", rewards).violations()).any(-1)
    return torch.stack(each, -1).masked_fill(is_bad[..., None], math.nan), False


def spread_bins(
    log_probs: Tensor, rewards: Tensor, bins: Bins, masses: Tensor, grad: Tensor, validate: bool
) -> tuple[Tensor, Flag]:
    bin_of = tails.bins_of(rewards, bins.thresholds, log_probs)
    result = (log_probs.detach() - masses.gather(-1, bin_of)).exp() * grad.gather(-1, bin_of)
    return result.to(result_dtype(log_probs, rewards)).contiguous(), False


def __getattr__(name: str) -> Callable[..., tuple[Tensor, Flag]]:
    """Serves any other reference function as ``name(values, layout, *arguments, validate)``."""
    if name not in reference.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = getattr(reference, name)
    return lambda values, layout, *rest: _run(
        lambda given, **named: function(given, *rest[:-1], **named), values, layout
    )
