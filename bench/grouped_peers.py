"""What a good user would write in PyTorch for groups with a mask, or by id.

These peers assume what such a user would know: that no group is empty, and that ids count from 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import peers


class Masked:
    """Dense groups of which a mask keeps a part."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def kept(self, values: Tensor) -> Tensor:
        return values * self.mask

    def sizes(self) -> Tensor:
        return self.mask.sum(-1, keepdim=True)

    def sums(self, kept: Tensor) -> Tensor:
        return kept.sum(-1, keepdim=True)

    def per_rollout(self, per_group: Tensor) -> Tensor:
        return per_group


class ById:
    """Flat groups, whose ids are below `groups`."""

    def __init__(self, ids: Tensor, groups: int) -> None:
        self.ids = ids
        self.groups = groups

    def kept(self, values: Tensor) -> Tensor:
        return values

    def sizes(self) -> Tensor:
        return self.ids.bincount()

    def sums(self, kept: Tensor) -> Tensor:
        return kept.new_zeros(self.groups).index_add_(0, self.ids, kept)

    def per_rollout(self, per_group: Tensor) -> Tensor:
        return per_group.index_select(0, self.ids)


Groups = Masked | ById


def _deviations(rewards: Tensor, groups: Groups, sizes: Tensor) -> Tensor:
    return groups.kept(rewards - groups.per_rollout(groups.sums(groups.kept(rewards)) / sizes))


def reinforce(rewards: Tensor, groups: Groups) -> Tensor:
    return _deviations(rewards, groups, groups.sizes())


def rloo(rewards: Tensor, groups: Groups) -> Tensor:
    sizes = groups.sizes()
    return _deviations(rewards, groups, sizes) * groups.per_rollout(sizes / (sizes - 1))


def grpo(rewards: Tensor, groups: Groups) -> Tensor:
    sizes = groups.sizes()
    deviations = _deviations(rewards, groups, sizes)
    spread = (groups.sums(deviations.square()) / (sizes - 1)).sqrt()
    return deviations / groups.per_rollout(spread + 1e-6)


def maxrl(rewards: Tensor, groups: Groups) -> Tensor:
    means = groups.sums(groups.kept(rewards)) / groups.sizes()
    return groups.kept(rewards / groups.per_rollout(means) - 1)


def tail_probability(rewards: Tensor, threshold: float, groups: Groups) -> Tensor:
    return (groups.sums(groups.kept(rewards > threshold).float()) / groups.sizes()).view(-1)


def diagnostics(advantages: Tensor, groups: Groups) -> Tensor:
    kept = groups.kept(advantages)
    squares = groups.sums(kept.square())
    effective = (groups.sums(kept.abs()).square() / squares).nanmean()
    rms = (squares.sum() / groups.sizes().sum()).sqrt()
    return torch.stack([(squares == 0).float().mean(), effective, rms])


def normalize(advantages: Tensor, mask: Tensor) -> Tensor:
    kept = advantages * mask
    return kept / (kept.square().sum() / mask.sum()).sqrt()


def combine_masked(rewards: Tensor, mask: Tensor) -> Tensor:
    kept = mask[..., None]
    means = (rewards * kept).sum(-2, keepdim=True) / kept.sum(-2, keepdim=True)
    deviations = ((rewards - means) * kept).flatten(0, -2)
    return (deviations @ (deviations.square().sum(0) / mask.sum()).rsqrt()).view(mask.shape)


def combine_by_id(rewards: Tensor, groups: ById) -> Tensor:
    sums = rewards.new_zeros(groups.groups, rewards.shape[-1]).index_add_(0, groups.ids, rewards)
    deviations = rewards - groups.per_rollout(sums / groups.sizes()[:, None])
    return deviations @ deviations.square().mean(0).rsqrt()


def _sorted(rewards: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The kept rewards in ascending order and then zeros, that order, the survivors, and n."""
    ascending, order = rewards.masked_fill(~mask, torch.inf).sort()
    n = mask.sum(-1, keepdim=True)
    survivors = n - torch.arange(rewards.shape[-1])
    return ascending.masked_fill(survivors <= 0, 0), order, survivors, n


def rank_masked(
    rewards: Tensor, weights: Callable[[Tensor, Tensor], Tensor], center: bool, mask: Tensor
) -> Tensor:
    ascending, order, survivors, n = _sorted(rewards, mask)
    kept = survivors > 0
    omega = (peers.gaps(ascending) * weights(survivors.clamp(min=1), n)).cumsum(-1) * kept
    if center:
        omega = (omega - omega.sum(-1, keepdim=True) / n) * kept
    return torch.empty_like(omega).scatter_(-1, order, omega)


def best_of_two(survivors: Tensor, n: Tensor) -> Tensor:
    """The chance that a reward is the better of two, which is also its weight in PKPO."""
    return 2 * (n - survivors) / (n * (n - 1))


def best_of_two_masked(rewards: Tensor, mask: Tensor) -> Tensor:
    ascending, _, survivors, n = _sorted(rewards, mask)
    return (ascending * best_of_two(survivors, n)).sum(-1)


def rlcpr_masked(posteriors: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
        lowest = values.where(mask, torch.inf).amin(-1, keepdim=True)
        return lowest, (values * mask).amax(-1, keepdim=True)

    lengths = lengths.float()
    shortest, longest = extremes(lengths)
    lowest, highest = extremes(posteriors)
    ranges = highest - lowest
    gate = (shortest > lengths[mask].quantile(0.5)) & (ranges < ranges.quantile(0.5))
    shares = gate / (longest - shortest).clamp(min=1)
    return posteriors.addcmul(lengths - shortest, shares, value=-1) * mask


def through_rows(peer: Callable[..., Tensor], *arguments: Tensor | int, groups: ById) -> Tensor:
    """Sorts groups of one size into rows for a dense peer, and puts its results back."""
    order = groups.ids.argsort()

    def as_rows(argument: Tensor | int) -> Tensor | int:
        if isinstance(argument, Tensor) and argument.shape == order.shape:
            return argument.index_select(0, order).view(groups.groups, -1)
        return argument

    result = peer(*map(as_rows, arguments)).view(-1)
    if len(result) == groups.groups:
        return result
    return torch.empty_like(result).scatter_(0, order, result)
