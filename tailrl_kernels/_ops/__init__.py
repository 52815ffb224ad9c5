"""The private ops. Each runs a back end and, when asked to, turns its flag into an error."""

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for, tail_counts
from .._core.bad_values import (
    NOTHING_RETAINED,
    Domain,
    check,
    check_domain,
    explain,
    rlcpr_domains,
    token_domains,
)
from .._core.types import (
    Binomial,
    Divisor,
    GateOptions,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    result_dtype,
)
from .library import LAYOUT, private_op, with_fused_backward


def _fake_per_rollout(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=result_dtype(values))


def _fake_per_group(
    rewards: Tensor, columns: Any, offsets: Tensor | None, group_ids: Tensor | None, *_: Any
) -> Tensor:
    groups: Any = rewards.shape[:-1]
    if offsets is not None:
        groups = (offsets.shape[0] - 1,)
    elif group_ids is not None:
        groups = (torch.library.get_ctx().new_dynamic_size(),)
    width = columns.shape[0] if isinstance(columns, Tensor) else len(columns)
    return rewards.new_empty((*groups, width), dtype=result_dtype(rewards))


@with_fused_backward
@private_op(
    f"(Tensor rewards, Tensor? grad, {LAYOUT}, int k, float floor, bool center, bool scale, "
    "bool validate) -> Tensor",
    _fake_per_rollout,
)
def rank(
    rewards: Tensor,
    grad: Tensor | None,
    offsets: Tensor | None,
    group_ids: Tensor | None,
    mask: Tensor | None,
    max_group_size: int | None,
    k: int,
    floor: float,
    center: bool,
    scale: bool,
    validate: bool,
) -> Tensor:
    """TailRL when k is 0, PKPO otherwise."""
    layout = Layout(offsets, group_ids, mask, max_group_size)
    options = RankOptions(Binomial(k) if k else Harmonic(floor), center, scale)
    result, bad = backend_for(rewards).rank(rewards, layout, options, grad)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=k)
    return result


@with_fused_backward
@private_op(
    f"(Tensor rewards, Tensor? grad, {LAYOUT}, int estimator, float eps, float correction, "
    "bool validate) -> Tensor",
    _fake_per_rollout,
)
def moments(rewards: Tensor, grad: Tensor | None, *arguments: Any) -> Tensor:
    layout = Layout._make(arguments[:4])
    estimator, eps, correction, validate = arguments[4:]
    options = MomentOptions(Divisor(estimator), eps, correction)
    result, bad = backend_for(rewards).moments(rewards, layout, options, grad)
    if validate and bad:
        explain(layout, Domain("rewards", rewards, 0 if estimator == Divisor.MAXRL else -math.inf))
    return result


@private_op(f"(Tensor rewards, int[] ks, {LAYOUT}, bool validate) -> Tensor", _fake_per_group)
def best_of_k(rewards: Tensor, ks: list[int], *arguments: Any) -> Tensor:
    layout, validate = Layout._make(arguments[:4]), arguments[4]
    result, bad = backend_for(rewards).best_of_k(rewards, layout, ks)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=max(ks), empty_is_bad=True)
    return result


@private_op(
    f"(Tensor rewards, Tensor thresholds, {LAYOUT}, bool validate) -> Tensor", _fake_per_group
)
def tail_probability(rewards: Tensor, thresholds: Tensor, *arguments: Any) -> Tensor:
    layout, validate = Layout._make(arguments[:4]), arguments[4]
    result, bad = tail_counts.tail_probability(rewards, thresholds, layout)
    if validate and bad:
        check(layout, Domain("rewards", rewards))
        explain(Layout(), Domain("thresholds", thresholds))
    return result


def _fake_rlcpr(posteriors: Tensor, lengths: Tensor, base: Tensor | None, *_: Any) -> Any:
    return (
        posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base)),
        posteriors.new_empty(posteriors.shape, dtype=torch.bool),
        posteriors.new_empty((), dtype=torch.float64),
        posteriors.new_empty((), dtype=torch.float64),
    )


@private_op(
    "(Tensor posteriors, Tensor lengths, Tensor? base_rewards, Tensor? length_threshold, "
    f"Tensor? range_threshold, {LAYOUT}, float length_quantile, float range_quantile, "
    "float strength, bool validate) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_rlcpr,
)
def rlcpr(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, layout = arguments[:5], Layout._make(arguments[5:9])
    *options, validate = arguments[9:]
    result, bad = backend_for(tensors[0]).rlcpr(
        *tensors[:3], layout, GateOptions._make([*options, *tensors[3:]])
    )
    if validate and bad:
        explain(layout, *rlcpr_domains(*tensors))
    return tuple(result)


@private_op(
    "(Tensor entropies, float[] quantiles, bool validate) -> Tensor",
    lambda entropies, *_: entropies.new_empty(entropies.shape, dtype=torch.int64),
)
def entropy_bins(entropies: Tensor, quantiles: list[float], validate: bool) -> Tensor:
    result, bad = backend_for(entropies).entropy_bins(entropies, quantiles)
    if validate and bad:
        explain(Layout(), Domain("entropies", entropies, 0))
    return result


@private_op(
    "(Tensor entropies, float[] quantiles, float[] filter_rates, bool validate) -> Tensor",
    _fake_per_rollout,
)
def retention(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float], validate: bool
) -> Tensor:
    result, bad = backend_for(entropies).retention(entropies, quantiles, filter_rates)
    if validate and bad:
        check_domain(Domain("entropies", entropies, 0))
        raise ValueError(NOTHING_RETAINED)
    return result


@private_op(
    "(Tensor advantages, Tensor response_mask, bool validate) -> Tensor",
    lambda advantages, mask, _: mask.new_empty(mask.shape, dtype=result_dtype(advantages)),
)
def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(advantages).broadcast(advantages, response_mask)
    if validate and bad:
        explain(Layout(), *token_domains(advantages, response_mask))
    return result


@private_op(
    "(Tensor[] values, str names, float[] lows, float[] highs, bool validate) -> Tensor[]",
    lambda values, *_: [v.new_empty(v.shape, dtype=torch.bool) for v in values],
)
def find_bad(
    values: list[Tensor], names: str, lows: list[float], highs: list[float], validate: bool
) -> list[Tensor]:
    """Marks bad values, for the functions that are composed of PyTorch ops."""
    domains = [Domain(*fields) for fields in zip(names.split(), values, lows, highs, strict=True)]
    flags = [domain.violations().contiguous() for domain in domains]
    if validate and torch.stack([bad.any() for bad in flags]).any():
        explain(Layout(), *domains)
    return flags
