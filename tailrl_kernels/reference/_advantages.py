"""The advantage estimators."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values, tables
from .._core.bad_values import Domain
from .._core.tables import WeightFunction
from .._core.types import GroupIds, Layout, WeightTable, float64_device, result_dtype
from ._groups import Groups, exact, gaps, minus, naming

__all__ = [
    "broadcast_to_tokens",
    "grpo_advantage",
    "maxrl_advantage",
    "pkpo_advantage",
    "rank_advantage",
    "reinforce_advantage",
    "rloo_advantage",
    "tailrl_advantage",
]


def _groups(
    rewards: Tensor, layout: tuple[Any, ...], validate: bool, low: float = -math.inf, k: int = 0
) -> Groups:
    """Checks the rewards and their layout.

    `low` is the lowest good reward, and k the least group.
    """
    return Groups(layout, validate, Domain("rewards", check.values("rewards", rewards), low), k=k)


def _from_lowest(rows: Tensor) -> Tensor:
    """Subtracts each row's lowest reward, which a centred result ignores, for accuracy."""
    return minus(rows, rows.detach().amin(-1, keepdim=True))


def _omega(rows: Tensor, weights: list[float] | Tensor, center: bool = False) -> Tensor:
    """Returns each rollout's sum of gap * weight over the gaps below it.

    `weights` go from the lowest rank to the highest.
    """
    ascending, order = rows.sort(stable=True)
    c = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if center:  # The first term is the same for all, and would only cost accuracy.
        c = torch.cat([c[:1] * 0, c[1:]])
    omega = (gaps(ascending) * c).cumsum(-1)
    if center:
        omega = omega - (omega / omega.shape[-1]).sum(-1, keepdim=True)
    return omega.gather(-1, order.argsort())


def tailrl_advantage(
    rewards: Tensor,
    *,
    center: bool = True,
    scale_by_group_size: bool = False,
    min_tail_probability: float = 0.0,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """omega(i) = sum over j <= i of gap(j) / (N - j + 1), less its mean."""
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    check.flag("center", center)
    check.flag("scale_by_group_size", scale_by_group_size)

    def formula(rows: Tensor) -> Tensor:
        n = rows.shape[-1]
        weights = [0.0 if survivors / n < floor else 1 / survivors for survivors in range(n, 0, -1)]
        advantages = _omega(rows, weights, center)
        return advantages * n if scale_by_group_size else advantages

    layout = (offsets, group_ids, mask, max_group_size)
    return _groups(rewards, layout, validate).per_rollout(formula)


def pkpo_advantage(
    rewards: Tensor,
    k: int,
    *,
    scale_by_group_size: bool = False,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """omega with the weights C(j - 1, k - 1) / C(N, k)."""
    k = check.integer("k", k, 2)
    check.flag("scale_by_group_size", scale_by_group_size)

    def formula(rows: Tensor) -> Tensor:
        n = rows.shape[-1]
        subsets = math.comb(n, k)
        omega = _omega(rows, [math.comb(j - 1, k - 1) / subsets for j in range(1, n + 1)])
        return omega * n if scale_by_group_size else omega

    layout = (offsets, group_ids, mask, max_group_size)
    return _groups(rewards, layout, validate, k=k).per_rollout(formula, k)


def with_table(
    rewards: Tensor,
    table: WeightTable,
    *,
    center: bool,
    scale_by_group_size: bool,
    validate: bool,
    **layout: Any,
) -> Tensor:
    """`rank_advantage`, for a table whose rows are already indexed by size."""
    values, starts = table.values.cpu(), table.starts.tolist()

    def formula(rows: Tensor) -> Tensor:
        n = rows.shape[-1]
        start = starts[n] if n < len(starts) else -1
        weights = values[start : start + n].flip(0) if start >= 0 else [math.nan] * n
        return _omega(rows, weights, center) * (n if scale_by_group_size else 1)

    return _groups(rewards, tuple(layout[f] for f in Layout._fields), validate).per_rollout(formula)


def rank_advantage(
    rewards: Tensor,
    weights: WeightFunction | Tensor,
    *,
    center: bool = True,
    scale_by_group_size: bool = False,
    table_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """omega(i) = sum over j <= i of gap(j) * weights(N - j + 1, N), less its mean."""
    check.flag("center", center)
    check.flag("scale_by_group_size", scale_by_group_size)
    groups = _groups(rewards, (offsets, group_ids, mask, max_group_size), validate)
    if isinstance(weights, Tensor):
        values, sizes = check.weight_table(weights, table_sizes, rewards)
    else:
        function = check.weight_function(weights, table_sizes)
        sizes = groups.sizes[groups.sizes > 0].unique().to(float64_device(rewards))
        counts = [torch.arange(1, n + 1).to(sizes.device, torch.float64) for n in sizes.tolist()]
        rows = [tables.evaluate(function, s, torch.full_like(s, len(s))) for s in counts]
        values = torch.cat([sizes.new_empty(0, dtype=torch.float64), *rows])
    if validate:
        with naming(group_ids):
            tables.check_rows(rewards, groups.layout, values.detach(), sizes)
    return with_table(
        rewards,
        tables.index_rows(values, sizes, rewards.numel()),
        center=center,
        scale_by_group_size=scale_by_group_size,
        validate=False,
        **groups.layout._asdict(),
    )


def _deviations(rows: Tensor) -> Tensor:
    """Returns each reward less its row's mean."""
    shifted = _from_lowest(rows)
    return shifted - shifted.mean(-1, keepdim=True)


def _over(divisor_of: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns the formula deviation / divisor, which is 0 where the divisor is."""

    def formula(rows: Tensor) -> Tensor:
        divisor = divisor_of(rows)
        return _deviations(rows) / divisor.masked_fill(divisor == 0, math.inf)

    return formula


def reinforce_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """r - mean."""
    layout = (offsets, group_ids, mask, max_group_size)
    return _groups(rewards, layout, validate).per_rollout(_deviations)


def rloo_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """r - the mean of the others."""

    def formula(rows: Tensor) -> Tensor:
        shifted = _from_lowest(rows)
        others = rows.shape[-1] - 1
        if others == 0:
            return shifted - shifted
        return shifted - (shifted.sum(-1, keepdim=True) - shifted) / others

    layout = (offsets, group_ids, mask, max_group_size)
    return _groups(rewards, layout, validate).per_rollout(formula)


def grpo_advantage(
    rewards: Tensor,
    *,
    eps: float = 1e-6,
    correction: float = 1,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """(r - mean) / (std + eps)."""
    eps, correction = check.number("eps", eps), check.number("correction", correction)

    def divisor(rows: Tensor) -> Tensor:
        deviations = _deviations(rows)
        freedom = rows.shape[-1] - correction
        if freedom <= 0:
            return deviations.new_zeros(())
        # In this unit, no square overflows.
        unit = deviations.detach().abs().amax(-1, keepdim=True).clamp(min=1e-300)
        return unit * (deviations / unit).norm(dim=-1, keepdim=True) / math.sqrt(freedom) + eps

    layout = (offsets, group_ids, mask, max_group_size)
    return _groups(rewards, layout, validate).per_rollout(_over(divisor))


def maxrl_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """(r - mean) / mean."""
    groups = _groups(rewards, (offsets, group_ids, mask, max_group_size), validate, low=0)
    return groups.per_rollout(_over(lambda rows: rows.double().mean(-1, keepdim=True)))


def broadcast_to_tokens(
    advantages: Tensor, response_mask: Tensor, *, validate: bool = True
) -> Tensor:
    """advantages[:, None] * response_mask."""
    advantages = check.values("advantages", advantages, dims=1)
    mask = check.response_mask(response_mask, advantages).detach()
    rows, weights = bad_values.token_domains(advantages.detach(), mask)
    if check.flag("validate", validate):
        bad_values.check(Layout(), rows, weights)
    bad = (rows.violations() | weights.violations().any(-1)).cpu()
    product = exact(advantages).double().masked_fill(bad, math.nan)[:, None] * exact(mask)
    result = product.masked_fill(mask.cpu() == 0, 0)
    return result.to(result_dtype(advantages)).to(advantages.device)
