"""The advantage estimators."""

from torch import Tensor

from .._core import arguments as check
from .._core.types import GroupIds, Layout
from .._ops import advantages as ops
from .._ops.public import GROUP_KEYWORDS, public_op

_NO_OPTIONS = f"(Tensor rewards, *, {GROUP_KEYWORDS}) -> Tensor"


def _mean_based(
    divisor: str,
    rewards: Tensor,
    layout: Layout,
    validate: bool,
    eps: float,
    correction: float,
) -> Tensor:
    return ops.moments(rewards, layout, divisor, eps, correction, check.flag("validate", validate))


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
    """TailRL advantages, which give rare high rewards more weight than GRPO's do.

    The rewards of a group are sorted, and each gap between neighbours is shared equally by the
    rollouts above it. In the gradient, the earlier of two tied rewards counts as the lower.

    Args:
        rewards: {shared}
        center: Subtract the group's mean, as a baseline.
        scale_by_group_size: {shared}
        min_tail_probability: Ignore a gap if less than this fraction of the group is above it.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> tailrl_advantage(torch.tensor([[0.0, 1.0, 3.0]]), scale_by_group_size=True)
        tensor([[-3.0000, -1.5000,  4.5000]])
        >>> tailrl_advantage(torch.tensor([0, 5, 1, 5]), group_ids=["a", "b", "a", "b"])
        tensor([-0.5000,  0.0000,  0.5000,  0.0000])
    """
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    center = check.flag("center", center)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return ops.harmonic_rank(
        rewards, layout, floor, center, scale, check.flag("validate", validate)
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
    """Pass@K Policy Optimization (PKPO), in its leave-one-out-minus-one form. Not centred.

    Args:
        rewards: {shared}
        k: The k of Pass@k, at least 2. A non-empty group smaller than k is a bad value.
        scale_by_group_size: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> pkpo_advantage(torch.tensor([[0.0, 1.0, 4.0]]), k=2)
        tensor([[0.0000, 0.3333, 2.3333]])
    """
    k = check.integer("k", k, 2)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return ops.binomial_rank(rewards, layout, k, scale, check.flag("validate", validate))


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
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> reinforce_advantage(torch.tensor([[0.0, 1.0, 5.0]]))
        tensor([[-2., -1.,  3.]])
    """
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
    """REINFORCE leave-one-out: each reward minus the mean of the others; 0 for a group of one.

    Args:
        rewards: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> rloo_advantage(torch.tensor([[0.0, 1.0, 5.0]]))
        tensor([[-3.0000, -1.5000,  4.5000]])
    """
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
    """GRPO: ``(reward - mean) / (std + eps)`` within each group.

    Args:
        rewards: {shared}
        eps: Added to the standard deviation. Equal rewards get 0, even if this is 0.
        correction: The variance divides by ``N - correction``. A group for which that is not
            positive gets 0.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> grpo_advantage(torch.tensor([[0, 0, 0, 1]]))
        tensor([[-0.5000, -0.5000, -0.5000,  1.5000]])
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
    """MaxRL: ``(reward - mean) / mean``, or 0 if the mean is 0. Negative rewards are bad values.

    Args:
        rewards: {shared}
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        The advantages, in the shape of `rewards` and differentiable in them: float64 for float64
        rewards, and else float32.

    Example:
        >>> maxrl_advantage(torch.tensor([[0, 0, 0, 1]]))
        tensor([[-1., -1., -1.,  3.]])
    """
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return _mean_based("MAXRL", rewards, layout, validate, 0.0, 0.0)
