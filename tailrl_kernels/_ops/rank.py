"""TailRL and PKPO, whose rank weights the kernels compute themselves."""

from functools import lru_cache

from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.bad_values import Domain, explain
from .._core.types import Binomial, GroupIds, Harmonic, Layout, RankOptions
from .._dispatch.private import fused_in_rewards
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .checks import warn_of_a_column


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
        {advantages}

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
    return harmonic_rank(rewards, layout, floor, center, scale, check.flag("validate", validate))


@lru_cache(64)
def _harmonic_options(floor: float, center: bool, scale: bool) -> RankOptions:
    """Returns TailRL's options. Making them anew would be a twentieth of a small call."""
    return RankOptions(Harmonic(floor), center, scale)


@fused_in_rewards
def harmonic_rank(
    rewards: Tensor,
    layout: Layout,
    floor: float,
    center: bool,
    scale: bool,
    validate: bool,
    grad: Tensor | None = None,
) -> Tensor:
    """Runs the rank kernel with TailRL's weights, or with `grad` for their gradient."""
    if center:
        warn_of_a_column(rewards, layout)
    options = _harmonic_options(floor, center, scale)
    result, bad = on_backend(cpu.rank, rewards)(rewards, layout, options, grad, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards))
    return result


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
        {advantages}

    Example:
        >>> pkpo_advantage(torch.tensor([[0.0, 1.0, 4.0]]), k=2)
        tensor([[0.0000, 0.3333, 2.3333]])
    """
    k = check.integer("k", k, 2)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    return binomial_rank(rewards, layout, k, scale, check.flag("validate", validate))


@fused_in_rewards
def binomial_rank(
    rewards: Tensor, layout: Layout, k: int, scale: bool, validate: bool, grad: Tensor | None = None
) -> Tensor:
    """Runs the rank kernel with PKPO's weights, or with `grad` for their gradient."""
    options = RankOptions(Binomial(k), center=False, scale_by_group_size=scale)
    result, bad = on_backend(cpu.rank, rewards)(rewards, layout, options, grad, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=k)
    return result
