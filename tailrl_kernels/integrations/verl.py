"""The adapter for verl, which finds it by itself. docs/trainers/verl.md lists its settings."""

from typing import Any

import torch
from torch import Tensor

from ..lm._markers import Marker
from ..lm._replies import has_answer
from ._verl.batch import advantages_of, batch_of
from ._verl.settings import Settings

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
    """verl's advantage estimator hook. verl calls it, so you need not.

    Args:
        name: A name in ``tailrl_kernels.ESTIMATORS``, an objective's text, or an import path.
        token_level_rewards: ``[B, T]``. A row's sum is its reward.
        response_mask: ``[B, T]``, non-zero at the model's own tokens.
        index: ``[B]``, each row's group: verl's ``uid``.
        config: verl's ``algorithm`` configuration.

    Returns:
        The advantages and the returns, which are the same ``[B, T]`` tensor.
    """
    settings = Settings.of(name, config)
    batch = batch_of(settings, token_level_rewards, response_mask, index)
    settings.pipeline.check_groups_of(batch)
    advantages = advantages_of(settings, batch, token_level_rewards, response_mask)
    return advantages, advantages


def format_reward(solution_str: str, marker: Any = None, prompt: str = "", **_: Any) -> float:
    """``lm.format_reward``, for verl's ``reward.custom_reward_function``.

    Args:
        solution_str: The model's reply.
        marker: The fields of a ``lm.Marker``. The plug-in passes ``algorithm.rlcpr_marker``.
        prompt: A prompt in the chat template, which may open a thinking block. The plug-in
            passes one.

    Returns:
        1.0 if the reply has a final answer in the marker, and else 0.0.
    """
    return float(has_answer(prompt, solution_str, Marker.of(marker or {})))
