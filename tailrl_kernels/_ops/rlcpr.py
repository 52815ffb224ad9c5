"""RLCPR's rewards: the length penalty, and the probability of the reference answer."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._backends import cpu, lacks_kernels, on_backend
from .._core import arguments as check
from .._core.bad_values import Domain, check_domain, explain, rlcpr_domains
from .._core.types import GateOptions, GroupIds, Layout, RLCPRResult, result_dtype
from .._dispatch import batching
from .._dispatch.private import private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op


def _schema(overload: str, length_type: str, range_type: str) -> str:
    """Returns the schema of one overload. They differ in the types of the two thresholds."""
    return (
        f"{overload}(Tensor posteriors, Tensor lengths, *, float length_quantile=0.5, "
        f"float range_quantile=0.5, float strength=1.0, {length_type}? length_threshold=None, "
        f"{range_type}? range_threshold=None, Tensor? base_rewards=None, {GROUP_KEYWORDS}) "
        "-> (Tensor rewards, Tensor gated, Tensor length_threshold, Tensor range_threshold)"
    )


@public_op(
    _schema("", "Tensor", "Tensor"),
    _schema(".integer_length", "int", "Tensor"),
    _schema(".integer_length_number_range", "int", "float"),
    _schema(".number_length", "float", "Tensor"),
    _schema(".number_range", "Tensor", "float"),
    _schema(".numbers", "float", "float"),
)
def rlcpr_rewards(
    posteriors: Tensor,
    lengths: Tensor,
    *,
    length_quantile: float = 0.5,
    range_quantile: float = 0.5,
    strength: float = 1.0,
    length_threshold: float | Tensor | None = None,
    range_threshold: float | Tensor | None = None,
    base_rewards: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> RLCPRResult:
    """RLCPR's rewards: a length penalty in the groups that are long and whose rewards nearly agree.

    A group is gated when its shortest rollout is longer than the length threshold and the range of
    its posteriors is below the range threshold. There, a rollout of length L loses
    ``strength * (L - min L) / max(max L - min L, 1)``.

    Args:
        posteriors: ``[..., N]``, or ``[M]`` with `offsets` or `group_ids`: the probability of the
            reference answer after each rollout's reasoning, in [0, 1].
        lengths: Each rollout's length in tokens, in the same shape.
        length_quantile: The length threshold is this quantile of the batch's lengths.
        range_quantile: The range threshold is this quantile of the groups' ranges.
        strength: The penalty of a gated group's longest rollout.
        length_threshold: A number or a scalar tensor, in place of `length_quantile`.
        range_threshold: A number or a scalar tensor, in place of `range_quantile`.
        base_rewards: What to subtract the penalty from, in the same shape; by default, the
            posteriors.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        An :class:`RLCPRResult`, without a gradient. Pass its `rewards` to any estimator.

    Example:
        >>> posteriors = torch.tensor([[0.1, 0.9], [0.50, 0.51]])
        >>> rlcpr_rewards(posteriors, torch.tensor([[1, 2], [100, 200]])).rewards
        tensor([[ 0.1000,  0.9000],
                [ 0.5000, -0.4900]])
    """
    posteriors = check.values("posteriors", posteriors)
    if base_rewards is not None:
        base_rewards = check.values_like("base_rewards", base_rewards, posteriors)
    results = gate(
        posteriors,
        check.layout(posteriors, offsets, group_ids, mask, max_group_size),
        check.values_like("lengths", lengths, posteriors),
        base_rewards,
        check.number("length_quantile", length_quantile, high=1.0),
        check.number("range_quantile", range_quantile, high=1.0),
        check.number("strength", strength),
        check.threshold("length_threshold", length_threshold, posteriors),
        check.threshold("range_threshold", range_threshold, posteriors),
        check.flag("validate", validate),
    )
    return results if isinstance(results, RLCPRResult) else RLCPRResult(*results)


def _fake_gate(posteriors: Tensor, base_rewards: Tensor | None, **_: Any) -> Any:
    return (
        posteriors.new_empty(posteriors.shape, dtype=result_dtype(posteriors, base_rewards)),
        posteriors.new_empty(posteriors.shape, dtype=torch.bool),
        posteriors.new_empty((), dtype=torch.float64),
        posteriors.new_empty((), dtype=torch.float64),
    )


@private_op(
    fake=_fake_gate,
    vmap=batching.one_by_one,
    gradient=None,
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
    """Runs the back end for `rlcpr_rewards`, and returns the fields of RLCPRResult."""
    thresholds = length_threshold, range_threshold
    options = GateOptions(length_quantile, range_quantile, strength, *thresholds)
    result, bad = on_backend(cpu.rlcpr, posteriors)(
        posteriors, lengths, base_rewards, layout, options, validate
    )
    if validate and bad:
        explain(layout, *rlcpr_domains(posteriors, lengths, base_rewards, *thresholds))
    return result


@public_op(
    "(Tensor log_probs, Tensor mask, *, Tensor? baseline=None, bool validate=True) -> Tensor",
    ".number(Tensor log_probs, Tensor mask, *, float? baseline=None, bool validate=True) -> Tensor",
)
def probability_reward(
    log_probs: Tensor,
    mask: Tensor,
    *,
    baseline: Tensor | float | None = None,
    validate: bool = True,
) -> Tensor:
    """RLPR's reward: the mean probability of the reference answer's tokens.

    Args:
        log_probs: ``[..., T]`` log-probabilities of the tokens, at most 0.
        mask: ``[..., T]``, non-zero at the answer's tokens.
        baseline: The same score without reasoning, as a number or ``[...]``. The result is then
            ``clamp(score - baseline, 0, 1)``.
        validate: {shared}

    Returns:
        ``[...]`` rewards in [0, 1], without a gradient; 0 for an answer without tokens.

    Example:
        >>> probability_reward(torch.tensor([[0.9, 0.5, 0.1]]).log(), torch.tensor([[1, 1, 0]]))
        tensor([0.7000])
    """
    log_probs = check.values("log_probs", log_probs)
    kept = check.values_like("mask", mask, log_probs)
    kept = kept if kept.dtype is torch.bool else kept.bool()
    validate = check.flag("validate", validate)
    if lacks_kernels(log_probs):
        return reference.probability_reward(log_probs, mask, baseline=baseline, validate=validate)
    floor = None
    if baseline is not None:
        floor = check.baseline(baseline, kept.new_empty(()).expand(kept.shape[:-1]))
    return mean_probability(log_probs, kept, floor, validate)


def _fake_means(log_probs: Tensor, **_: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape[:-1], dtype=result_dtype(log_probs))


@private_op(fake=_fake_means, vmap=batching.one_by_one, gradient=None)
def mean_probability(
    log_probs: Tensor, mask: Tensor, baseline: Tensor | None, validate: bool
) -> Tensor:
    """Runs the back end for `probability_reward`, and subtracts any baseline."""
    layout = Layout(mask=mask)
    if log_probs.numel():
        scores, bad = on_backend(cpu.mean_probability, log_probs)(log_probs, layout, validate)
        if validate and bad:
            explain(layout, Domain("log_probs", log_probs, high=0))
    else:
        scores = _fake_means(log_probs).zero_()
    if baseline is None:
        return scores
    floor = Domain("baseline", baseline, 0, 1)
    if validate:
        check_domain(floor)
    rewards = (scores.double() - baseline.double()).clamp(0, 1).to(scores.dtype)
    return rewards.masked_fill_(floor.violations(), math.nan).contiguous()
