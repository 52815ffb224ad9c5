"""Where an estimator pushes: the rollouts with a positive advantage, which it makes more likely."""

from typing import NamedTuple

import numpy as np
import torch

from .._pipeline.batch import Batch
from .._pipeline.grouping import Grouping


class SortedGroups(NamedTuple):
    """M rollouts in G groups that follow each other, each from its worst reward to its best.

    Attributes:
        rewards: ``[M]``.
        sizes: ``[G]``. None is 0.
    """

    rewards: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(batch: Batch) -> "SortedGroups":
        """Returns the rollouts of a batch that count."""
        numbers = batch.grouping.numbers().numpy()
        rewards = batch.rewards.reshape(-1).numpy()
        if batch.mask is not None:
            counts = batch.mask.reshape(-1).numpy()
            numbers, rewards = numbers[counts], rewards[counts]
        sizes = batch.sizes().numpy()
        return SortedGroups(rewards[np.lexsort((rewards, numbers))], sizes[sizes > 0])

    def starts(self) -> np.ndarray:
        """``[G]``: where each group begins."""
        return self.sizes.cumsum() - self.sizes

    def places(self) -> np.ndarray:
        """``[M]``: each rollout's place in its group, from 0."""
        return np.arange(len(self.rewards)) - self.starts().repeat(self.sizes)

    def has_signal(self) -> np.ndarray:
        """``[G]``: whether a group's rewards differ."""
        starts = self.starts()
        return self.rewards[starts] != self.rewards[starts + self.sizes - 1]


def as_batch(rewards: np.ndarray, sizes: np.ndarray) -> Batch:
    """Returns the batch of groups that follow each other."""
    return Batch.of_rollouts(Grouping.of_sizes(sizes), torch.from_numpy(rewards))


def shares_of_push(advantages: np.ndarray) -> np.ndarray:
    """Returns each rollout's share of all the positive advantage, or NaN if there is none."""
    push = advantages.clip(min=0)
    return push / (push.sum() or np.nan)


def moved(advantages: np.ndarray, others: np.ndarray) -> float:
    """Returns the share of one estimator's push that another gives to other rollouts.

    That is their total variation distance: 0 if they differ only in scale, and at most 1.
    """
    return float(np.abs(shares_of_push(advantages) - shares_of_push(others)).sum() / 2)
