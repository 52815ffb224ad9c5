"""The reference, behind the interface of a back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._core.bad_values import layout_fault
from .._core.types import GRPO, MAXRL, REINFORCE, RLOO, Flag, Layout, RLCPRResult, result_dtype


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
    rewards: Tensor,
    grad: Tensor | None,
    layout: Layout,
    k: int,
    floor: float,
    center: bool,
    scale: bool,
) -> tuple[Tensor, Flag]:
    tailrl = partial(reference.tailrl_advantage, center=center, min_tail_probability=floor)
    estimator = partial(reference.pkpo_advantage, k=k) if k else tailrl
    return _run(partial(estimator, scale_by_group_size=scale), rewards, layout, grad)


def best_of_k(rewards: Tensor, layout: Layout, ks: list[int]) -> tuple[Tensor, Flag]:
    return _run(partial(reference.best_of_k, k=ks), rewards, layout)


def tail_probability(rewards: Tensor, thresholds: Tensor, layout: Layout) -> tuple[Tensor, Flag]:
    return _run(partial(reference.tail_probability, thresholds=thresholds), rewards, layout)


def moments(
    rewards: Tensor,
    grad: Tensor | None,
    layout: Layout,
    estimator: int,
    eps: float,
    correction: float,
) -> tuple[Tensor, Flag]:
    functions: dict[int, Callable[..., Tensor]] = {
        REINFORCE: reference.reinforce_advantage,
        RLOO: reference.rloo_advantage,
        GRPO: partial(reference.grpo_advantage, eps=eps, correction=correction),
        MAXRL: reference.maxrl_advantage,
    }
    return _run(functions[estimator], rewards, layout, grad)


def rlcpr(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    length_threshold: Tensor | None,
    range_threshold: Tensor | None,
    layout: Layout,
    length_quantile: float,
    range_quantile: float,
    strength: float,
) -> tuple[RLCPRResult, Flag]:
    function = partial(
        reference.rlcpr_rewards,
        lengths=lengths,
        base_rewards=base_rewards,
        length_threshold=length_threshold,
        range_threshold=range_threshold,
        length_quantile=length_quantile,
        range_quantile=range_quantile,
        strength=strength,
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
