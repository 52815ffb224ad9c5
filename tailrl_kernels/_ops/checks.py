"""A check that several families of ops make."""

from torch import Tensor

from .._core.notices import warn_once
from .._core.types import Layout


def warn_of_a_column(rewards: Tensor, layout: Layout) -> None:
    """Warns about ``[B, 1]`` rewards.

    It is called inside the private op, to avoid a graph break.
    """
    if rewards.shape[-1] == 1 and layout.is_dense and rewards.numel() > 1:
        warn_once(
            "rewards has a last dimension of 1, so every group has one rollout and gets an "
            "advantage of 0. For a reward model's [B, 1], use rewards.view(-1, group_size)"
        )
