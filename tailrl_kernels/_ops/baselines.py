"""The estimators of the form (reward - mean) / divisor."""

import math
from functools import lru_cache
from typing import Any

from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.bad_values import Domain, explain
from .._core.types import Divisor, GroupIds, Layout, MomentOptions
from .._dispatch.private import fused_in_rewards
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .checks import warn_of_a_column

_NO_OPTIONS = f"(Tensor rewards, *, {GROUP_KEYWORDS}) -> Tensor"


@public_op(_NO_OPTIONS)
def reinforce_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """REINFORCE with a baseline: each reward minus its group's mean.

    Args:
        rewards: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        {advantages}

    Example:
        >>> reinforce_advantage(torch.tensor([[0.0, 1.0, 5.0]]))
        tensor([[-2., -1.,  3.]])
    """
    groups = (offsets, group_ids, mask, max_group_size)
    return _mean_based("REINFORCE", rewards, groups, validate, eps=0.0, correction=0.0)


@public_op(_NO_OPTIONS)
def rloo_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """REINFORCE leave-one-out: each reward minus the mean of the others; 0 for a group of one.

    Args:
        rewards: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        {advantages}

    Example:
        >>> rloo_advantage(torch.tensor([[0.0, 1.0, 5.0]]))
        tensor([[-3.0000, -1.5000,  4.5000]])
    """
    groups = (offsets, group_ids, mask, max_group_size)
    return _mean_based("RLOO", rewards, groups, validate, eps=0.0, correction=0.0)


@public_op(f"(Tensor rewards, *, float eps=1e-06, float correction=1, {GROUP_KEYWORDS}) -> Tensor")
def grpo_advantage(
    rewards: Tensor,
    *,
    eps: float = 1e-6,
    correction: float = 1,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """GRPO: ``(reward - mean) / (std + eps)`` within each group.

    Args:
        rewards: {shared}
        eps: Added to the standard deviation. Equal rewards get 0, even if this is 0.
        correction: The variance divides by ``N - correction``. A group for which that is not
            positive gets 0.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        {advantages}

    Example:
        >>> grpo_advantage(torch.tensor([[0, 0, 0, 1]]))
        tensor([[-0.5000, -0.5000, -0.5000,  1.5000]])
    """
    eps, correction = check.number("eps", eps), check.number("correction", correction)
    groups = (offsets, group_ids, mask, max_group_size)
    return _mean_based("GRPO", rewards, groups, validate, eps=eps, correction=correction)


@public_op(_NO_OPTIONS)
def maxrl_advantage(
    rewards: Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """MaxRL: ``(reward - mean) / mean``, or 0 if the mean is 0. Negative rewards are bad values.

    Args:
        rewards: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        {advantages}

    Example:
        >>> maxrl_advantage(torch.tensor([[0, 0, 0, 1]]))
        tensor([[-1., -1., -1.,  3.]])
    """
    groups = (offsets, group_ids, mask, max_group_size)
    return _mean_based("MAXRL", rewards, groups, validate, eps=0.0, correction=0.0)


def _mean_based(
    divisor: str, rewards: Tensor, groups: Any, validate: bool, eps: float, correction: float
) -> Tensor:
    """Checks the arguments that the four estimators share, and runs the one with this `divisor`."""
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, *groups)
    return moments(rewards, layout, divisor, eps, correction, check.flag("validate", validate))


@lru_cache(64)
def _options(divisor: str, eps: float, correction: float) -> MomentOptions:
    """Returns the kernel's options. Making them anew would be a twentieth of a small call."""
    return MomentOptions(Divisor[divisor], eps, correction)


@fused_in_rewards
def moments(
    rewards: Tensor,
    layout: Layout,
    divisor: str,
    eps: float,
    correction: float,
    validate: bool,
    grad: Tensor | None = None,
) -> Tensor:
    """Runs the kernel for (reward - mean) / divisor, or with `grad` for its gradient."""
    warn_of_a_column(rewards, layout)
    options = _options(divisor, eps, correction)
    result, bad = on_backend(cpu.moments, rewards)(rewards, layout, options, grad, validate)
    if validate and bad:
        lowest = 0 if options.divisor is Divisor.MAXRL else -math.inf
        explain(layout, Domain("rewards", rewards, lowest))
    return result
