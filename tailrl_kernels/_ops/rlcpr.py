"""RLCPR's ops: the gate, and the functions of entropies."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import NOTHING_RETAINED, Domain, check_domain, explain, rlcpr_domains
from .._core.types import GateOptions, Layout, result_dtype
from . import batching, fakes
from .private import private_op, when_validating
from .schema import LAYOUT


def _fake_gate(posteriors: Tensor, base_rewards: Tensor | None, **_: Any) -> Any:
    return (
        posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base_rewards)),
        posteriors.new_empty(posteriors.shape, dtype=torch.bool),
        posteriors.new_empty((), dtype=torch.float64),
        posteriors.new_empty((), dtype=torch.float64),
    )


@private_op(
    f"(Tensor posteriors, {LAYOUT}, Tensor lengths, Tensor? base_rewards, float length_quantile, "
    "float range_quantile, float strength, Tensor? length_threshold, Tensor? range_threshold, "
    "bool validate) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_gate,
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def gate(
    posteriors: Tensor,
    layout: Layout,
    lengths: Tensor,
    base_rewards: Tensor | None,
    length_quantile: float,
    range_quantile: float,
    strength: float,
    length_threshold: Tensor | None,
    range_threshold: Tensor | None,
    validate: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    thresholds = length_threshold, range_threshold
    options = GateOptions(length_quantile, range_quantile, strength, *thresholds)
    result, bad = backend_for(posteriors).rlcpr(
        posteriors, lengths, base_rewards, layout, options, validate
    )
    if validate and bad:
        explain(layout, *rlcpr_domains(posteriors, lengths, base_rewards, *thresholds))
    return result


@private_op(
    "(Tensor entropies, bool validate) -> Tensor",
    fake=lambda entropies, **_: fakes.per_value(entropies),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def entropy_cdf(entropies: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(entropies).entropy_cdf(entropies, validate)
    if validate and bad:
        explain(Layout(), Domain("entropies", entropies, 0))
    return result


@private_op(
    "(Tensor entropies, float[] quantiles, bool validate) -> Tensor",
    fake=lambda entropies, **_: entropies.new_empty(entropies.shape, dtype=torch.int64),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def entropy_bins(entropies: Tensor, quantiles: list[float], validate: bool) -> Tensor:
    result, bad = backend_for(entropies).entropy_bins(entropies, quantiles, validate)
    if validate and bad:
        explain(Layout(), Domain("entropies", entropies, 0))
    return result


@private_op(
    "(Tensor entropies, float[] quantiles, float[] filter_rates, bool validate) -> Tensor",
    fake=lambda entropies, **_: fakes.per_value(entropies),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def retention(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float], validate: bool
) -> Tensor:
    result, bad = backend_for(entropies).retention(entropies, quantiles, filter_rates, validate)
    if validate and bad:
        check_domain(Domain("entropies", entropies, 0))
        raise ValueError(NOTHING_RETAINED)
    return result
