"""The rewards that an estimator ranks, which differ from a trainer's totals in a few cases.

A None is put no higher than its function's scores, totals that only rounding sets apart are made
equal, the functions may be put on a common scale, and RLCPR has penalties.
"""

import torch
from torch import Tensor

from .._core.bad_values import Domain, check_domain
from .._core.limits import largest_value
from .._ops.combine import combine_rewards, deviations_beyond_rounding
from .batch import Batch, Functions


def _without_none(batch: Batch, functions: Functions) -> Functions:
    """Replaces each None by 0, or by its function's worst score in the group if 0 would be better.

    So a verifier's None loses to its successes, and a judge's None does not beat negative scores.
    """
    scores, weights = functions
    zeroed = scores.where(~scores.isnan(), 0)
    sign = weights.sign()
    if batch.grouping.offsets is not None:  # Its groups have one rollout each.
        return Functions(zeroed, weights)
    worst = (zeroed * sign).amin(1, keepdim=True) * sign
    return Functions(scores.where(~scores.isnan(), worst), weights)


def _weighted_functions(batch: Batch) -> Functions:
    """The functions that have a weight. A batch that names none has one: its rewards."""
    if batch.functions is None:
        return Functions(batch.rewards[..., None], batch.rewards.new_ones(1))
    scores, weights = batch.functions
    if weights.all():
        return batch.functions
    return Functions(scores[..., weights != 0], weights[weights != 0])


def _check_finite(batch: Batch, totals: Tensor) -> None:
    """Raises for a bad total, with its position in the caller's order."""
    if totals.numel() and not totals.abs().max().item() <= largest_value(totals.dtype):
        mask = None if batch.mask is None else batch.grouping.scatter(batch.mask)
        check_domain(Domain("rewards", batch.grouping.scatter(totals)), mask)


def summed_rewards(batch: Batch) -> Tensor:
    """Returns each rollout's weighted total, grouped."""
    grouping = batch.grouping
    functions = _weighted_functions(batch)
    totals = batch.rewards
    if batch.functions is not None and batch.mask is not None:
        functions = _without_none(batch, functions)
        totals = (functions.scores * functions.weights).sum(-1)
    _check_finite(batch, totals)
    deviations = deviations_beyond_rounding(*functions, grouping.layout(batch.mask))
    is_tied = grouping.spread(grouping.maxima(deviations) <= 0)
    if batch.mask is not None:
        is_tied = is_tied & batch.mask
    return torch.where(is_tied, grouping.spread(grouping.maxima(totals, batch.mask)), totals)


def normalized_rewards(batch: Batch, center: bool) -> Tensor:
    """Returns the grouped totals of ``combine_rewards``: TRL's ``normalize_then_sum``."""
    functions = _weighted_functions(batch)
    present = None
    if batch.mask is not None:
        # A function's scale comes from the groups that it scored, as in a dataset of mixed tasks.
        is_scored = ~functions.scores.isnan()
        if batch.grouping.offsets is None:
            is_scored = is_scored.any(1, keepdim=True)
        present = is_scored & batch.mask[..., None]
        functions = _without_none(batch, functions)
    scores = functions.scores.double()  # A function's mean may be many times its spread.
    groups = batch.grouping.keywords(present)
    return combine_rewards(scores, functions.weights, center=center, **groups)


def missing_answers(batch: Batch) -> Tensor:
    """Flags the rollouts that have no answer, in groups in which another has one."""
    assert batch.answered is not None
    return ~batch.answered & batch.grouping.spread(batch.grouping.counts(batch.answered) > 0)


def lifted(batch: Batch, rewards: Tensor, penalized: Tensor) -> Tensor:
    """Adds to each group of penalised rewards what makes up for any that fell below 0."""
    shortfall = torch.where(rewards >= 0, -penalized, 0)
    lift = batch.grouping.maxima(shortfall, batch.mask).clamp(min=0)
    return penalized + batch.grouping.spread(lift)
