"""Several rewards, and the scale of a batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values, rounding
from .._core.bad_values import Domain
from .._core.limits import LARGEST_FLOAT32
from .._core.types import GroupIds, Layout, result_dtype
from ._groups import Groups, exact, minus

__all__ = ["combine_rewards", "normalize_advantages"]


def _rms(values: Tensor) -> Tensor:
    """Returns the root mean square, or infinity for zeros, so that dividing leaves them 0."""
    if not values.any():
        return torch.tensor(math.inf, dtype=torch.float64)
    unit = values.detach().abs().max()
    return unit * (values / unit).square().mean().sqrt()


def _range_and_noise(rows: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's range, and how much of it may be rounding. _core/rounding.py has the rule.

    Both are 0 for a row that does not vary.
    """
    rows = rows.detach()
    filled = rows.where(present, rows.gather(1, present.int().argmax(1, keepdim=True)))
    low, high = filled.aminmax(dim=1, keepdim=True)
    width = minus(high, low)
    if not rows.is_floating_point():  # Their deviations are rounded, as they become floats.
        return width, width * rounding.ROUNDING_FLOAT64
    largest = torch.maximum(low.abs(), high.abs())
    is_single = (low.float() == low) & (high.float() == high)
    noise = torch.where(
        is_single, largest * rounding.ROUNDING_FLOAT32, largest * rounding.ROUNDING_FLOAT64
    )
    is_capped = largest <= rounding.ROUNDING_CAPPED_UP_TO
    noise = torch.where(is_capped, noise.clamp(max=rounding.ROUNDING_CAP), noise)
    varies = width > noise
    return width.where(varies, 0), noise.where(varies, 0)


def _zero_unless(is_kept: Tensor, values: Tensor) -> Tensor:
    """Zeroes the values that are not kept, but leaves them their derivative."""
    return torch.where(is_kept, values, values - values.detach())


class Parts(NamedTuple):
    """What one reward function is made of, with an entry for each rollout."""

    mean: Tensor
    deviation: Tensor
    width: Tensor  # The range in the rollout's group, or 0 if that is only rounding.
    noise: Tensor
    is_present: Tensor

    def scaled(self, scale: Callable[[Tensor], Tensor]) -> "Parts":
        """The same parts in other units."""
        mean, deviation, width, noise = map(scale, self[:-1])
        return Parts(mean, deviation, width, noise, self.is_present)


def parts_of(rewards: Tensor, present: Tensor | None, groups: Groups) -> list[Parts]:
    """Splits each reward function into its groups' means and the deviations from those."""
    values = exact(rewards).flatten(0, -2)
    has = torch.ones_like(values).bool() if present is None else present.cpu().flatten(0, -2)
    parts = []
    for column, kept in zip(values.T, has.T, strict=True):
        mean = deviation = torch.where(torch.tensor(False), column.double(), 0.0)
        width = noise = torch.zeros_like(mean)
        for _, positions in groups.by_size():
            rows = column[positions].where(kept[positions], 0)
            has_value = kept[positions]
            first = rows.gather(1, has_value.int().argmax(1, keepdim=True))
            shifted = minus(rows, first).where(has_value, 0)
            middle = shifted.sum(1, keepdim=True) / has_value.sum(1, keepdim=True).clamp(min=1)
            widths, noises = _range_and_noise(rows, has_value)
            found = _zero_unless(widths > 0, (shifted - middle).where(has_value, 0))
            mean = mean.index_put((positions,), first + middle)
            deviation = deviation.index_put((positions,), found)
            width = width.index_put((positions,), widths)
            noise = noise.index_put((positions,), noises)
        parts.append(Parts(mean, deviation, width, noise, is_present=kept))
    return parts


def weighted_sum(parts: list[Parts], weights: Tensor, groups: Groups, center: bool) -> Tensor:
    """Adds up parts that are already scaled. A sum that is only their rounding becomes 0."""
    means, deviations, widths, noises, _ = (torch.stack(x, -1) for x in zip(*parts, strict=True))
    total = (deviations * weights).sum(-1)
    widths = (widths * weights.abs()).detach()
    narrowest = widths.where(widths > 0, math.inf).amin(-1)
    noise = (noises * weights.abs()).sum(-1).detach()
    noise = noise.minimum(rounding.ROUNDING_LEFT_BY_CANCELLING * narrowest)
    for _, positions in groups.by_size():
        is_quiet = (total[positions].abs() <= noise[positions]).all(1, keepdim=True)
        total = total.index_put((positions,), _zero_unless(~is_quiet, total[positions]))
    return total if center else total + (means * weights).sum(-1)


def _is_bad(validate: bool, *checks: tuple[Domain, Tensor | None]) -> bool:
    """Whether any of the arguments has a bad value under its mask. With `validate`, that raises."""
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
    if factors is None:
        factors = torch.ones(rewards.shape[-1], dtype=torch.float64, device="cpu")
    blank = Domain("rewards", torch.zeros_like(rewards[..., 0]))
    groups = Groups((offsets, group_ids, layout.mask, max_group_size), validate, blank)
    domain = Domain("weights", factors, -LARGEST_FLOAT32, LARGEST_FLOAT32)
    is_bad = _is_bad(validate, (Domain("rewards", rewards), present), (domain, None))
    scaled = []
    for parts in parts_of(rewards, present, groups):
        rms = _rms(parts.deviation[parts.is_present])
        scaled.append(parts.scaled(partial(torch.div, other=rms)))
    total = weighted_sum(scaled, factors.cpu(), groups, check.flag("center", center))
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
