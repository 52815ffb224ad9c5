"""The adapter for verl, which finds it by itself. docs/trainers.md lists its settings."""

from typing import Any

import torch
from torch import Tensor

from ._verl.batch import VerlRecipe, advantages_of

__all__ = ["compute_advantage", "format_reward"]


@torch.no_grad()
def compute_advantage(
    name: str,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any = None,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """verl's estimator hook, for the estimator `name`: advantages and returns, both ``[B, T]``."""
    advantages = advantages_of(VerlRecipe(name, config), token_level_rewards, response_mask, index)
    return advantages, advantages


def format_reward(solution_str: str, marker: Any = None, **_: Any) -> float:
    """``lm.format_reward`` for ``reward.custom_reward_function``: 1.0 for a marked answer, or 0.0.

    verl's default trainer gives it ``algorithm.rlcpr_marker``.
    """
    from .. import lm

    return lm.format_reward([solution_str], marker=lm.Marker.of(marker or {}))[0]
