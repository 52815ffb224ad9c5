"""Several rewards, and the scale of a batch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values
from .._core.bad_values import Domain
from .._core.limits import LARGEST_FLOAT32
from .._core.rounding import rounding
from .._core.types import GroupIds, Layout, result_dtype
from ._groups import Groups, exact, minus

__all__ = ["combine_rewards", "normalize_advantages"]


def _rms(values: Tensor) -> Tensor:
    """Infinity for zeros, which dividing then leaves as they are."""
    if not values.any():
        return torch.tensor(math.inf, dtype=torch.float64)
    unit = values.detach().abs().max()
    return unit * (values / unit).square().mean().sqrt()


def _without_noise(rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A row within its noise becomes 0, and keeps its derivative. Also which rows are not."""
    varies = ~(rows.abs() <= noise).all(1, keepdim=True)
    return torch.where(varies, rows, rows - rows.detach()), varies


def _is_bad(validate: bool, *checks: tuple[Domain, Tensor | None]) -> bool:
    if check.flag("validate", validate):
        for domain, mask in checks:
            bad_values.check_domain(domain, mask)
    return any(domain.violations(mask).any() for domain, mask in checks)


def combine_rewards(
    rewards: Tensor,
    weights: Tensor | Sequence[float] | None = None,
    *,
    center: bool = True,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The sum over functions of weight * d / (the batch's RMS of d), for d = r - its group's mean.

    Where a group's d, or its sums, are no more than rounding, they are 0.
    """
    rewards, factors, layout, present = check.several_rewards(
        rewards,
        weights,
        Layout(offsets, group_ids, mask, max_group_size),  # type: ignore[arg-type]
    )
    blank = Domain("rewards", torch.zeros_like(rewards[..., 0]))
    groups = Groups((offsets, group_ids, layout.mask, max_group_size), validate, blank)
    domain = Domain("weights", factors, -LARGEST_FLOAT32, LARGEST_FLOAT32)
    is_bad = _is_bad(validate, (Domain("rewards", rewards), present), (domain, None))
    values = exact(rewards).flatten(0, -2)
    has = torch.ones_like(values).bool() if present is None else present.cpu().flatten(0, -2)
    own_error = 4 * torch.finfo(result_dtype(rewards)).eps
    total = means = noise = torch.where(torch.tensor(False), values[:, 0].double(), 0.0)
    given = rewards.cpu().flatten(0, -2).masked_fill(~has, 0)
    for column, kept, factor, last_places in zip(
        values.T, has.T, factors.cpu(), map(rounding, given.T), strict=True
    ):
        mean = deviation = error = torch.zeros_like(total)
        for _, positions in groups.by_size():
            rows, own = column[positions].where(kept[positions], 0), kept[positions]
            first = rows.gather(1, own.int().argmax(1, keepdim=True))
            shifted = minus(rows, first).where(own, 0)
            middle = shifted.sum(1, keepdim=True) / own.sum(1, keepdim=True).clamp(min=1)
            found, varies = _without_noise((shifted - middle).where(own, 0), last_places[positions])
            mean = mean.index_put((positions,), first + middle)
            deviation = deviation.index_put((positions,), found)
            bound = (last_places[positions] + own_error * found.detach().abs()) * varies
            error = error.index_put((positions,), bound)
        scale = _rms(deviation[kept])
        total, means = total + factor * (deviation / scale), means + factor * (mean / scale)
        noise = noise + (factor.abs() * (error / scale)).detach()
    for _, positions in groups.by_size():
        bound = noise[positions] + noise[positions].mean(1, keepdim=True)
        total = total.index_put((positions,), _without_noise(total[positions], bound)[0])
    total = total if check.flag("center", center) else total + means
    total = total * (math.nan if is_bad or groups.is_broken else 1)
    return total.view(rewards.shape[:-1]).to(result_dtype(rewards)).to(rewards.device)


def normalize_advantages(
    advantages: Tensor, *, mask: Tensor | None = None, validate: bool = True
) -> Tensor:
    """A / sqrt(mean(A^2))."""
    advantages = check.values("advantages", advantages)
    check.layout(advantages, None, None, mask, None)
    is_bad = _is_bad(validate, (Domain("advantages", advantages), mask))
    kept = torch.ones(advantages.shape, dtype=torch.bool) if mask is None else mask.cpu()
    values = exact(advantages).double().where(kept, 0)
    result = values / _rms(values[kept]) * (math.nan if is_bad else 1)
    return result.to(result_dtype(advantages)).to(advantages.device)
