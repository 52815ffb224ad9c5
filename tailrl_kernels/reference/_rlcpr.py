"""RLCPR. Quantiles come from a full sort, and gates are decided in rational arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values
from .._core.bad_values import Domain
from .._core.types import GroupIds, Layout, RLCPRResult, float64_device, result_dtype
from ._groups import Groups, exact

__all__ = [
    "entropy_bins",
    "entropy_cdf",
    "probability_reward",
    "retention_probabilities",
    "rlcpr_rewards",
]


def _quantile(parts: list[Tensor], q: float) -> Fraction | float:
    """Returns the exact quantile of all the parts' values, or NaN if there are none."""
    if not parts:
        return math.nan
    ascending = torch.cat([part.reshape(-1) for part in parts]).sort().values
    position = Fraction(str(q)) * (len(ascending) - 1)
    low, high = (Fraction(ascending[f(position)].item()) for f in (math.floor, math.ceil))
    return low + (high - low) * (position - math.floor(position))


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
    """p - strength * gate * (L - min L) / max(max L - min L, 1)."""
    posteriors = check.values("posteriors", posteriors).detach()
    lengths = check.values_like("lengths", lengths, posteriors).detach()
    base = posteriors if base_rewards is None else base_rewards
    base = check.values_like("base_rewards", base, posteriors).detach()
    quantiles = (
        check.number("length_quantile", length_quantile, high=1.0),
        check.number("range_quantile", range_quantile, high=1.0),
    )
    given = (
        check.threshold("length_threshold", length_threshold, posteriors),
        check.threshold("range_threshold", range_threshold, posteriors),
    )
    strength = check.number("strength", strength)
    domains = bad_values.rlcpr_domains(posteriors, lengths, base, *given)
    groups = Groups((offsets, group_ids, mask, max_group_size), validate, *domains)
    bad_gate = groups.bad(domains[0]) | groups.bad(domains[1])
    bad_base = groups.bad(domains[2])
    all_bad = (
        groups.is_broken
        or any(d.values is not None and bool(d.violations()) for d in domains[3:])
        or (any(t is None for t in given) and bool(bad_gate.any()))
    )

    # The thresholds: delta for lengths, and alpha for ranges.
    dtype = result_dtype(posteriors, base)
    flat_p, flat_lengths, flat_base = (exact(x).reshape(-1) for x in (posteriors, lengths, base))
    members = [positions for _, positions in groups.by_size()]
    ranges = [(flat_p[at].amax(-1) - flat_p[at].amin(-1)).to(dtype) for at in members]
    delta, alpha = (
        math.nan if all_bad else _quantile(parts, q) if t is None else t.item()
        for t, parts, q in zip(
            given, ([flat_lengths[at] for at in members], ranges), quantiles, strict=True
        )
    )

    # The penalty, for the groups of each size.
    rewards = torch.full(flat_p.shape, math.nan if groups.is_broken else 0.0, dtype=torch.float64)
    gated = torch.zeros_like(rewards, dtype=torch.bool)
    for at, spread in zip(members, ranges, strict=True):
        shortest = flat_lengths[at].amin(-1, keepdim=True)
        pairs = zip(shortest[:, 0].tolist(), spread.tolist(), strict=True)
        gate = torch.tensor([[length > delta and width < alpha] for length, width in pairs])
        gate &= ~bad_gate[at].any(-1, keepdim=True)
        excess = (flat_lengths[at] - shortest).double()
        penalty = strength * gate * excess / excess.amax(-1, keepdim=True).clamp(min=1)
        is_bad = (bad_gate | bad_base)[at].any(-1, keepdim=True) | all_bad
        rewards[at] = (flat_base[at] - penalty).masked_fill(is_bad, math.nan)
        gated[at] = gate
    results = (
        rewards.to(dtype).view(posteriors.shape),
        gated.view(posteriors.shape),
        torch.tensor(float(delta), dtype=torch.float64),
        torch.tensor(float(alpha), dtype=torch.float64),
    )
    device = posteriors.device
    return RLCPRResult(
        *(x.to(float64_device(posteriors) if x.dim() == 0 else device) for x in results)
    )


def probability_reward(
    log_probs: Tensor,
    mask: Tensor,
    *,
    baseline: Tensor | float | None = None,
    validate: bool = True,
) -> Tensor:
    """clamp(mean of exp(log_probs) - baseline, 0, 1)."""
    log_probs = check.values("log_probs", log_probs)
    kept = check.values_like("mask", mask, log_probs) != 0
    groups = Groups((None, None, kept, None), validate, Domain("log_probs", log_probs, high=0))
    floor = check.baseline(baseline, kept.sum(-1))
    domain = Domain("baseline", floor, 0, 1)
    if validate:
        bad_values.check_domain(domain)
    wide = torch.where(kept.cpu(), exact(log_probs.detach()).double().exp(), 0)
    reward = (wide.sum(-1) / kept.cpu().sum(-1).clamp(min=1) - exact(floor)).clamp(0, 1)
    bad = groups.bad(groups.domain).view(kept.shape).any(-1) | domain.violations().cpu()
    return reward.masked_fill(bad, math.nan).to(result_dtype(log_probs)).to(log_probs.device)


def _count_below(entropies: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Returns #{j : h(j) < h(i)}, and whether any entropy is bad."""
    entropies = check.values("entropies", entropies, dims=1).detach()
    domain = Domain("entropies", entropies, 0)
    if check.flag("validate", validate):
        bad_values.check(Layout(), domain)
    _, index, counts = exact(entropies).unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - counts)[index], bool(domain.violations().any())


def entropy_cdf(entropies: Tensor, *, validate: bool = True) -> Tensor:
    """#{j : h(j) < h(i)} / n."""
    below, bad = _count_below(entropies, validate)
    cdf = below.double() / (math.nan if bad else len(below))
    return cdf.to(result_dtype(entropies)).to(entropies.device)


def entropy_bins(
    entropies: Tensor, *, quantiles: Sequence[float] = (0.33, 0.67), validate: bool = True
) -> Tensor:
    """How many of the quantiles are at most the entropy's cdf."""
    below, bad = _count_below(entropies, validate)
    needed = [math.ceil(Fraction(str(q)) * len(below)) for q in check.quantiles(quantiles)]
    bins = torch.bucketize(below, torch.tensor(needed, dtype=torch.int64), right=True)
    return (bins.fill_(-1) if bad else bins).to(entropies.device)


def retention_probabilities(
    entropies: Tensor,
    *,
    quantiles: Sequence[float] = (0.33, 0.67),
    filter_rates: Sequence[float] = (0.0, 0.3, 0.7),
    validate: bool = True,
) -> Tensor:
    """1 - filter_rates[bin], normalised."""
    bins = entropy_bins(entropies, quantiles=quantiles, validate=validate).cpu()
    rates = check.filter_rates(filter_rates, len(quantiles) + 1)
    weights = 1 - torch.tensor([*rates, math.nan], dtype=torch.float64)[bins]
    if validate and len(weights) > 0 and not weights.any():
        raise ValueError(bad_values.NOTHING_RETAINED)
    return (weights / weights.sum()).to(result_dtype(entropies)).to(entropies.device)
