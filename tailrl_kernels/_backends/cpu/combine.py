"""Launches the kernels for several reward functions."""

import torch
from torch import Tensor, get_num_threads

from ..._core import squares
from ..._core.types import Combination, Layout
from . import extension
from .results import shaped

__all__ = ["combine", "deviation_totals"]


def readable(rewards: Tensor, layout: Layout) -> Tensor:
    """Returns the rewards as these kernels take them: contiguous, and for ids in their own type."""
    if layout.group_ids is not None and rewards.dtype not in (torch.float32, torch.float64):
        rewards = rewards.float()
    return rewards.contiguous()


def deviation_totals(
    rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool
) -> tuple[Tensor, bool]:
    """Adds up each function's squared deviations from its groups' means, as a row of totals."""
    totals = rewards.new_zeros(rewards.shape[-1], squares.LENGTH, dtype=torch.int64)
    rewards = readable(rewards, layout)
    if extension.kernels.deviation_totals(rewards, present, layout, totals, get_num_threads()):
        totals[:, 1] = 1  # The layout is bad.
    return totals, False


def combine(
    rewards: Tensor, layout: Layout, present: Tensor | None, how: Combination, validate: bool
) -> tuple[Tensor, bool]:
    """Computes the weighted sum of the scaled functions."""
    result = shaped(rewards.shape[:-1], rewards)
    rewards = readable(rewards, layout)
    return result, extension.kernels.combine(
        rewards, present, layout, *how, result, get_num_threads()
    )
