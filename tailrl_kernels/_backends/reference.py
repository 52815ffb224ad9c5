"""The reference, behind the interface of a back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._core.bad_values import layout_fault
from .._core.types import (
    Binomial,
    Divisor,
    Flag,
    GateOptions,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    RLCPRResult,
    result_dtype,
)


def _run(
    function: Callable[..., Any], values: Tensor, layout: Layout, grad: Tensor | None = None
) -> tuple[Any, Flag]:
    call = partial(function, **layout._asdict(), validate=False)
    if grad is None:
        result = call(values.detach())
    else:  # An op runs below autograd, where only torch.func can differentiate.
        (result,) = torch.func.vjp(call, values.detach().to(result_dtype(values)))[1](grad)
    first = result[0] if isinstance(result, tuple) else result
    return result, first.isnan().any() | (layout_fault(layout, values.numel()) is not None)


def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None = None
) -> tuple[Tensor, Flag]:
    match options.weights:
        case Harmonic(floor):
            estimator = partial(
                reference.tailrl_advantage, center=options.center, min_tail_probability=floor
            )
        case Binomial(k):
            estimator = partial(reference.pkpo_advantage, k=k)
    return _run(
        partial(estimator, scale_by_group_size=options.scale_by_group_size), rewards, layout, grad
    )


def best_of_k(rewards: Tensor, layout: Layout, ks: list[int]) -> tuple[Tensor, Flag]:
    return _run(partial(reference.best_of_k, k=ks), rewards, layout)


def tail_probability(rewards: Tensor, thresholds: Tensor, layout: Layout) -> tuple[Tensor, Flag]:
    return _run(partial(reference.tail_probability, thresholds=thresholds), rewards, layout)


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None = None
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
) -> tuple[RLCPRResult, Flag]:
    function = partial(
        reference.rlcpr_rewards, lengths=lengths, base_rewards=base_rewards, **options._asdict()
    )
    return _run(function, posteriors, layout)


def entropy_bins(entropies: Tensor, quantiles: list[float]) -> tuple[Tensor, Flag]:
    bins = reference.entropy_bins(entropies, quantiles=quantiles, validate=False)
    return bins, (bins < 0).any()


def retention(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float]
) -> tuple[Tensor, Flag]:
    result = reference.retention_probabilities(
        entropies, quantiles=quantiles, filter_rates=filter_rates, validate=False
    )
    return result, result.isnan().any()


def broadcast(advantages: Tensor, response_mask: Tensor) -> tuple[Tensor, Flag]:
    result = reference.broadcast_to_tokens(advantages.detach(), response_mask, validate=False)
    return result, result.isnan().any()
