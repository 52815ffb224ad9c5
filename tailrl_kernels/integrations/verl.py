"""The adapter for verl, which finds it by itself. docs/trainers.md lists its settings."""

from typing import Any

import torch
from torch import Tensor

from .._core.notices import warn_once
from . import _versions
from ._verl.batch import VerlRecipe, advantages_of

__all__ = ["compute_advantage"]

_version = _versions.installed("verl")
if _version is not None and not _versions.is_supported("verl", _version):
    warn_once(str(_versions.unsupported("verl", "it may not load the plug-in, or lack its hooks")))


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
