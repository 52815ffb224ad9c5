"""Best-of-k, tail probabilities and the exact objective."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values
from .._core.bad_values import Domain
from .._core.sums import row_sums
from .._core.types import Diagnostics, GroupIds, Layout, Summary, result_dtype
from ._groups import Groups, exact, gaps

__all__ = ["best_of_k", "diagnostics", "tail_likelihood", "tail_probability"]


def best_of_k(
    rewards: Tensor,
    k: int | Sequence[int],
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The sum of gap(j) * (1 - C(j - 1, k) / C(N, k))."""
    ks = check.ks(k)

    def chances(n: int, k: int) -> list[float]:
        subsets = math.comb(n, k)
        return [(subsets - math.comb(j - 1, k)) / subsets for j in range(1, n + 1)]

    def formula(rows: Tensor) -> Tensor:
        weights = torch.tensor([chances(rows.shape[-1], k) for k in ks], dtype=torch.float64)
        return (gaps(rows.sort().values)[:, None, :] * weights).sum(-1)

    domain = Domain("rewards", check.values("rewards", rewards))
    layout = (offsets, group_ids, mask, max_group_size)
    groups = Groups(layout, validate, domain, k=max(ks), empty_is_bad=True)
    result = groups.per_group(formula, len(ks), max(ks))
    return result if check.is_sequence(k) else result.squeeze(-1)


def tail_probability(
    rewards: Tensor,
    thresholds: float | Sequence[float] | Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The share of rewards above each threshold, compared as Python compares numbers: exactly."""
    rewards = check.values("rewards", rewards)
    layout = (offsets, group_ids, mask, max_group_size)
    groups = Groups(layout, validate, Domain("rewards", rewards))
    levels = check.thresholds(thresholds, rewards)
    domain = Domain("thresholds", levels.reshape(-1))
    if validate:
        bad_values.check_domain(domain)
    numbers = exact(levels).reshape(-1).tolist()

    def formula(rows: Tensor) -> Tensor:
        n = rows.shape[-1]
        ascending = rows.sort().values.tolist()
        shares = [[(n - bisect.bisect_right(row, t)) / n for t in numbers] for row in ascending]
        return torch.tensor(shares, dtype=torch.float64)

    result = groups.per_group(formula, len(numbers)).masked_fill(domain.violations(), math.nan)
    return result if levels.dim() else result.squeeze(-1)


def _log_tails(logs: Tensor) -> Tensor:
    """Returns the log of each suffix's sum of exponentials, by doubling the reach of each entry.

    torch.logcumsumexp would do, but its second derivative is wrong where a gap is 0.
    """
    reach = 1
    while reach < logs.shape[-1]:
        joined = torch.stack([logs[..., :-reach], logs[..., reach:]]).logsumexp(0)
        logs = torch.cat([joined, logs[..., -reach:]], -1)
        reach = 2 * reach
    return logs


def _rounded_down(rewards: Tensor, thresholds: Tensor) -> Tensor:
    """Rounds each reward down to a threshold.

    Below all, it is 0, or the lowest if that is negative.
    """
    rounded = torch.zeros_like(rewards, dtype=torch.float64) + thresholds.min().clamp(max=0)
    for level in thresholds.sort().values:
        rounded = rounded.where(rewards.double() < level, level)
    return rounded


def tail_likelihood(
    log_probs: Tensor,
    rewards: Tensor,
    *,
    thresholds: Sequence[float] | Tensor | None = None,
    min_tail_probability: float = 0.0,
    validate: bool = True,
) -> Tensor:
    """The sum of gap(j) * log max(P(reward >= r(j)), min_tail_probability)."""
    log_probs = check.values("log_probs", log_probs)
    rewards = check.broadcast_to("rewards", rewards, log_probs).detach()
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    edges = None if thresholds is None else check.bin_edges(thresholds, rewards)
    *domains, mass = bad_values.likelihood_domains(log_probs, rewards)
    if check.flag("validate", validate):
        bad_values.check(Layout(), *domains, mass, Domain("thresholds", edges))
    levels = exact(rewards) if edges is None else _rounded_down(exact(rewards), edges.cpu())
    ascending, order = levels.expand(log_probs.shape).sort()
    log_tails = _log_tails(exact(log_probs).double().gather(-1, order))
    total = (gaps(ascending) * log_tails.clamp(min=math.log(floor) if floor else -math.inf)).sum(-1)
    bad = (domains[0].violations() | domains[1].violations()).any(-1) | mass.violations()
    if edges is not None:
        bad = bad | Domain("thresholds", edges).violations().any().to(bad.device)
    total = total.masked_fill(bad.cpu(), math.nan)
    return total.to(result_dtype(log_probs, rewards)).to(log_probs.device)


def totals(advantages: Tensor, layout: tuple[Any, ...], validate: bool) -> Summary:
    """Returns the sums over a batch from which `diagnostics` follows."""
    groups = Groups(layout, validate, Domain("advantages", advantages))
    flat = exact(advantages.detach()).double().reshape(-1)
    rows = [row for _, positions in groups.by_size() for row in flat[positions]]
    moving = [row for row in rows if row.any()]
    units = [row / row.abs().max() for row in moving]
    effective = sum(float(row.abs().sum() ** 2 / row.square().sum()) for row in units)
    norm = math.hypot(*(math.hypot(*row.tolist()) for row in moving))
    norm = math.nan if groups.is_broken or groups.bad(groups.domain).any() else norm
    return Summary(
        sum(map(len, rows)),
        groups=len(rows),
        with_signal=len(moving),
        effective=effective,
        norm=norm,
    )


def diagnostics(
    advantages: Tensor,
    *,
    rewards: Tensor | None = None,
    base_rewards: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = False,
) -> Diagnostics:
    """A group's effective rollouts are (sum of |A|)^2 / (sum of A^2)."""
    advantages = check.values("advantages", advantages)
    total = totals(advantages, (offsets, group_ids, mask, max_group_size), validate)
    shaped, base = check.shaped_rewards(rewards, base_rewards, advantages)

    def mean(values: Tensor) -> float:
        kept = exact(values if mask is None else values[mask]).double().reshape(-1)
        return float(row_sums(kept) / len(kept))

    metrics = [math.nan] * 5
    if total.rollouts and math.isfinite(total.norm):
        metrics[0] = (total.groups - total.with_signal) / total.groups
        metrics[1] = total.effective / max(total.with_signal, 1)
        metrics[2] = total.norm / math.sqrt(total.rollouts)
    if shaped is not None:
        metrics[3:] = mean(shaped), math.nan if base is None else mean(base) - mean(shaped)
    return Diagnostics(*advantages.new_tensor(metrics, dtype=result_dtype(advantages)))
