"""The checks of the advantages and the measures."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._core import tables
from ...._core.types import (
    Binomial,
    Divisor,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    Summary,
    WeightTable,
)
from ... import cpu
from ..runtime.comparison import largest
from ..runtime.first_use import Check
from ..runtime.probes import MadeUpBatch, Probe, batches, cast, scale_of

_K = 3
_WIDEST_RANK_CLASS = 16384
_RANK_NAMES = {
    Harmonic: "tailrl_advantage",
    Binomial: "pkpo_advantage",
    WeightTable: "rank_advantage",
}


def _has_grad(rewards: Tensor, layout: Layout, options: Any, grad: Tensor | None) -> bool:
    """Whether a launcher was given an incoming gradient."""
    return grad is not None


def _gradient_terms(
    function: Callable[..., Any], rewards: Tensor, layout: Layout, options: Any, grad: Tensor | None
) -> float:
    """Returns the size of the terms of a gradient, which cancel if the incoming one is even.

    They do not once that is scrambled.
    """
    if grad is None:
        return 0.0
    noise = torch.rand(grad.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return max(largest(grad), largest(function(rewards, layout, options, grad * noise, False)[0]))


def _table_for(batch: MadeUpBatch) -> WeightTable:
    """Returns weights with a row for each size in the batch.

    In the second turn some are negative.
    """
    sizes = batch.group[batch.is_kept].bincount().unique()
    sizes = sizes[sizes > 0]
    if batch.has_bad_values:  # The smallest groups have no row.
        sizes = sizes[1:] if len(sizes) > 1 else sizes
    survivors, n = tables.entries(sizes, int(sizes.sum()))
    return tables.index_rows((survivors % 3 + 1 - 1.5 * batch.turn) / n, sizes, int(sizes[-1]))


def _rank_probes(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None
) -> Iterator[Probe]:
    """Yields calls with the caller's kind of weights: once centred, and once scaled."""
    weights = options.weights
    fewest = _K if isinstance(weights, Binomial) else 0
    for batch in batches(
        rewards.shape, layout, turns=2, fewest=fewest, widest_class=_WIDEST_RANK_CLASS
    ):
        if isinstance(weights, Harmonic):
            weights = Harmonic(0.3 if weights.floor > 0 else 0.0)
        elif isinstance(weights, Binomial):
            weights = Binomial(_K)
        else:
            weights = _table_for(batch)
        made_up = RankOptions(weights, center=batch.turn == 0, scale_by_group_size=batch.turn == 1)
        yield batch.probe(batch.values(rewards.dtype), batch.layout, made_up, batch.gradient(grad))


RANK = Check(
    lambda rewards, layout, options, grad: _RANK_NAMES[type(options.weights)],
    _rank_probes,
    term_size=lambda *arguments: _gradient_terms(cpu.rank, *arguments),
    is_gradient=_has_grad,
)


def _best_of_k_probes(rewards: Tensor, layout: Layout, ks: Sequence[int]) -> Iterator[Probe]:
    """Yields calls with several k, out of order."""
    for batch in batches(
        rewards.shape, layout, fewest=_K, per_group=True, widest_class=_WIDEST_RANK_CLASS
    ):
        yield batch.probe(batch.values(rewards.dtype), batch.layout, [1, _K, 2])


BEST_OF_K = Check(
    "best_of_k", _best_of_k_probes, term_size=lambda rewards, layout, ks: largest(rewards)
)


def _moment_probes(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None
) -> Iterator[Probe]:
    """Yields calls of all four estimators, since they share their kernels."""
    for batch in batches(rewards.shape, layout, turns=len(Divisor)):
        divisor = Divisor(batch.turn)
        values = batch.values(rewards.dtype, is_signed=divisor is not Divisor.MAXRL)
        made_up = MomentOptions(divisor, eps=scale_of(rewards.dtype) / 8, correction=1.0)
        yield batch.probe(values, batch.layout, made_up, batch.gradient(grad))


def _moment_terms(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None
) -> float:
    """Returns the size of a gradient's terms: an incoming gradient over a divisor that may be tiny.

    They can cancel whatever the incoming gradient is, as in GRPO with two rollouts and no eps.
    """
    if grad is None:
        return 0.0
    advantages, deviations = (
        cpu.moments(rewards.double(), layout, estimator, None, False)[0]
        for estimator in (options, options._replace(divisor=Divisor.REINFORCE))
    )
    gains = (advantages / deviations).nan_to_num(0, posinf=math.inf)  # It is 0 / 0 at the mean.
    scrambled = _gradient_terms(cpu.moments, rewards, layout, options, grad)
    return max(scrambled, largest(grad) * gains.max().item())


MOMENTS = Check(
    lambda rewards, layout, options, grad: f"{options.divisor.name.lower()}_advantage",
    _moment_probes,
    term_size=_moment_terms,
    is_gradient=_has_grad,
)


def _tail_probes(rewards: Tensor, layout: Layout, thresholds: Tensor) -> Iterator[Probe]:
    """Yields calls with thresholds that some rewards equal."""
    scale = min(scale_of(rewards.dtype), torch.finfo(torch.float16).max)
    if not thresholds.is_floating_point():
        scale = min(scale, scale_of(thresholds.dtype))
    levels = torch.tensor([0.5, 0.0, 0.25], dtype=torch.float64) * scale  # Rewards tie with them.
    for batch in batches(rewards.shape, layout, per_group=True):
        values = batch.poison(cast(batch.fractions() * scale, rewards.dtype))
        yield batch.probe(values, batch.layout, cast(levels, thresholds.dtype))


TAIL_PROBABILITY = Check("tail_probability", _tail_probes)


def _summary_probes(advantages: Tensor, layout: Layout) -> Iterator[Probe]:
    """Yields calls, for float64 at each of the three scales at which its squares are summed."""
    scales = (1e200, 1e-200, 1.0) if advantages.dtype is torch.float64 else (1,)
    for batch in batches(advantages.shape, layout, turns=len(scales)):
        values = batch.values(advantages.dtype).masked_fill(batch.group == 2, 0)
        yield batch.probe((values * scales[batch.turn]).to(values.dtype), batch.layout)


def _summary_fields(summary: Summary) -> Sequence[Any]:
    """Returns the totals to compare: all NaN beside a bad value, when the others mean nothing."""
    return summary if math.isfinite(summary.norm) else [math.nan] * len(summary)


SUMMARY = Check("diagnostics", _summary_probes, _summary_fields)


def _broadcast_probes(advantages: Tensor, response_mask: Tensor) -> Iterator[Probe]:
    """Yields calls with weights of 0 in some places, and in one whole row."""
    for batch in batches(response_mask.shape, Layout()):
        weights = batch.values(response_mask.dtype)
        weights = weights.masked_fill((batch.slot % 3 == 1) | (batch.group == 2), 0)
        per_row = batch.values(advantages.dtype)[:, 0].roll(1)  # Other rows get the bad ones.
        yield batch.probe(per_row, weights)


BROADCAST = Check("broadcast_to_tokens", _broadcast_probes)
