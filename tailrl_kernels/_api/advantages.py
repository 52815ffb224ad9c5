"""Advantage estimators. The package's docstring has the keyword arguments that they share."""

from torch import Tensor

from .._core import arguments as check
from .._core.types import GroupIds, Layout
from .._ops import advantages as ops
from .._ops.library import GROUP_KEYWORDS, public_op

_NO_OPTIONS = f"(Tensor rewards, *, {GROUP_KEYWORDS}) -> Tensor"


def _mean_based(
    divisor: str,
    rewards: Tensor,
    layout: Layout,
    validate: bool,
    eps: float,
    correction: float,
) -> Tensor:
    return ops.moments(
        rewards, layout, None, divisor, eps, correction, check.flag("validate", validate)
    )


@public_op(
    "(Tensor rewards, *, bool center=True, bool scale_by_group_size=False, "
    f"float min_tail_probability=0.0, {GROUP_KEYWORDS}) -> Tensor"
)
def tailrl_advantage(
    rewards: Tensor,
    *,
    center: bool = True,
    scale_by_group_size: bool = False,
    min_tail_probability: float = 0.0,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """TailRL advantages: each gap between sorted rewards is shared by the rollouts above it.

    Differentiable in ``rewards``; among ties, the earlier position counts as lower.

    Args:
        center: Subtract the group's mean weight.
        scale_by_group_size: Multiply by the group's size N. Set this if the loss averages over
            rollouts, as most trainers' do; the default is for a loss that sums over a group.
        min_tail_probability: Ignore gaps that less than this share of the group is above.

    >>> tailrl_advantage(torch.tensor([0.0, 1.0, 3.0]))
    tensor([-1.0000, -0.5000,  1.5000])
    """
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    center = check.flag("center", center)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return ops.harmonic_rank(
        rewards, layout, None, floor, center, scale, check.flag("validate", validate)
    )


@public_op(
    f"(Tensor rewards, int k, *, bool scale_by_group_size=False, {GROUP_KEYWORDS}) -> Tensor"
)
def pkpo_advantage(
    rewards: Tensor,
    k: int,
    *,
    scale_by_group_size: bool = False,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Pass@K Policy Optimization, in its leave-one-out-minus-one form. Not centred.

    Args:
        k: At least 2. A non-empty group smaller than k is a bad value.
        scale_by_group_size: Multiply by the group's size, for a loss that averages.
    """
    k = check.integer("k", k, 2)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return ops.binomial_rank(rewards, layout, None, k, scale, check.flag("validate", validate))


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
    """Each reward minus its group's mean."""
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return _mean_based("REINFORCE", rewards, layout, validate, 0.0, 0.0)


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
    """Each reward minus the mean of the others in its group; 0 for a group of one."""
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return _mean_based("RLOO", rewards, layout, validate, 0.0, 0.0)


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
    """``(reward - mean) / (std + eps)``; 0 for equal rewards, even with an ``eps`` of 0.

    Args:
        correction: The variance divides by ``N - correction``. A group for which that is not
            positive gets 0.
    """
    eps, correction = check.number("eps", eps), check.number("correction", correction)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return _mean_based("GRPO", rewards, layout, validate, eps, correction)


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
    """``(reward - mean) / mean``, and 0 where the mean is 0. Negative rewards are bad values."""
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return _mean_based("MAXRL", rewards, layout, validate, 0.0, 0.0)
