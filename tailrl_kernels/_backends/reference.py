"""The reference, behind the interface of a back end."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._core.bad_values import layout_fault
from .._core.flat import group_by_id as group_by_id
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
    Summary,
    WeightTable,
    result_dtype,
)
from ..reference import _advantages, _measures


def _gradient(
    function: Callable[..., Tensor], values: Tensor, layout: Layout, grad: Tensor
) -> Tensor:
    """An op's thread has autograd shut off, so a new thread differentiates copies on the CPU."""
    named = {k: v.cpu() if isinstance(v, Tensor) else v for k, v in layout._asdict().items()}
    rewards, incoming = values.detach().cpu().to(result_dtype(values)), grad.detach().cpu()

    def differentiate() -> Tensor:
        leaf = rewards.clone().requires_grad_()
        return torch.autograd.grad(function(leaf, **named, validate=False), leaf, incoming)[0]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(differentiate).result().to(values.device)


def _run(
    function: Callable[..., Any], values: Tensor, layout: Layout, grad: Tensor | None = None
) -> tuple[Any, Flag]:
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


def summarize(advantages: Tensor, layout: Layout, validate: bool) -> Summary:
    return _measures.totals(advantages, tuple(layout), False)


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


def __getattr__(name: str) -> Callable[..., tuple[Tensor, Flag]]:
    """Any other is ``name(values, layout, *arguments, validate)``, for the reference's `name`."""
    if name not in reference.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = getattr(reference, name)
    return lambda values, layout, *rest: _run(
        lambda given, **named: function(given, *rest[:-1], **named), values, layout
    )
