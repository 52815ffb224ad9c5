"""A trainer's batch, as the adapters hand it over."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.rounding import rounding


class Rollouts(NamedTuple):
    """One entry per rollout."""

    rewards: Tensor
    groups: Sequence[Hashable]
    kept: Tensor | None = None
    lengths: Tensor | None = None  # The model's own tokens. Only the gate needs them.
    posteriors: Tensor | None = None  # By default the rewards. NaN keeps one out of the gate.
    answered: Tensor | None = None  # Known where the trainer computes the posteriors.
    noise: Tensor | None = None  # The rounding of rewards that are sums, if it is above their own.


def summed(by_function: Tensor, weights: Tensor) -> Rollouts:
    """From ``[groups, N, functions]``, with NaN where a function gave no reward.

    That counts as the function's mean in its group, and so neither helps nor harms. A rollout is
    left out if no function with a weight scored it.
    """
    groups, size, _ = by_function.shape
    scores, weights = by_function[..., weights != 0], weights[weights != 0]
    is_missing, means = scores.isnan(), scores.nanmean(1, keepdim=True)
    filled = scores.where(~is_missing, means.where(~means.isnan(), 0))
    noise = torch.zeros_like(by_function[..., 0])
    for column, weight in zip(filled.unbind(-1), weights.abs(), strict=True):
        noise += rounding(column) * weight
    return Rollouts(
        rewards=(filled * weights).sum(-1).flatten(),
        groups=[i // size for i in range(groups * size)],
        kept=~is_missing.all(-1).flatten(),
        noise=noise.flatten(),
    )


class Arrangement:
    """The cheapest layout that a batch has: dense if its groups are equal, or else offsets."""

    def __init__(self, groups: Sequence[Hashable], device: torch.device) -> None:
        seen: dict[Hashable, int] = {}
        self.numbers = np.array([seen.setdefault(g, len(seen)) for g in groups], dtype=np.int64)
        sizes = np.bincount(self.numbers)
        self.largest, self.shape, self.order = int(sizes.max(initial=0)), (len(groups),), None
        self.layout: dict[str, Any] = {}
        if self.largest > 1 and sizes.min() == self.largest:
            self.shape = (len(sizes), self.largest)  # type: ignore[assignment]
        else:
            offsets = torch.from_numpy(np.pad(sizes.cumsum(), (1, 0))).to(device)
            self.layout = {"offsets": offsets, "max_group_size": self.largest}
        if (np.diff(self.numbers) < 0).any():
            self.order = torch.from_numpy(self.numbers.argsort(kind="stable")).to(device)
        self.ids = torch.from_numpy(np.sort(self.numbers)).to(device)

    def gather(self, values: Tensor) -> Tensor:
        return (values if self.order is None else values[self.order]).reshape(self.shape)

    def scatter(self, values: Tensor) -> Tensor:
        flat = values.reshape(-1)
        return flat if self.order is None else torch.empty_like(flat).scatter_(0, self.order, flat)

    def counts(self, flags: Tensor) -> Tensor:
        """For each rollout, how many of its group have the flag."""
        totals = torch.zeros_like(self.ids).index_add_(0, self.ids, flags.reshape(-1).long())
        return totals[self.ids].view(self.shape)

    def largest_of(self, values: Tensor, kept: Tensor | None = None) -> Tensor:
        """For each rollout, the largest value that its group has kept, or -inf."""
        flat = (values if kept is None else values.where(kept, -torch.inf)).reshape(-1)
        tops = torch.full_like(flat, -torch.inf).scatter_reduce_(0, self.ids, flat, "amax")
        return tops[self.ids].view(self.shape)

    def without_noise(self, rollouts: Rollouts) -> Tensor:
        """The gathered rewards, made equal in each group in which only rounding sets them apart."""
        rewards = self.gather(rollouts.rewards)
        kept = None if rollouts.kept is None else self.gather(rollouts.kept)
        noise = rounding(rewards) if rollouts.noise is None else self.gather(rollouts.noise)
        top = self.largest_of(rewards, kept)
        spread = top + self.largest_of(-rewards, kept)
        return torch.where(
            spread.isfinite() & (spread <= self.largest_of(noise, kept)), top, rewards
        )
