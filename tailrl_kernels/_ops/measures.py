"""Measures of a policy's upper tail, with one result per group."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core import bad_values
from .._core.bad_values import Domain, explain
from .._core.types import GroupIds, Layout
from .._dispatch import batching, fakes
from .._dispatch.private import private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op


def _when_validating_or_by_id(layout: Layout, validate: bool, **_: Any) -> bool:
    """Whether a call synchronises. With ids it must, since their number is its result's shape."""
    return validate or layout.group_ids is not None


@public_op(
    f"(Tensor rewards, int k, *, {GROUP_KEYWORDS}) -> Tensor",
    f".sequence(Tensor rewards, int[] k, *, {GROUP_KEYWORDS}) -> Tensor",
)
def best_of_k(
    rewards: Tensor,
    k: int | Sequence[int],
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The unbiased estimate of the best reward among k rollouts: Pass@k on 0/1 rewards.

    Args:
        rewards: {shared}
        k: An integer, or a sequence of K integers, which share one sort. A group smaller than k,
            even an empty one, is a bad value.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        One value per group, ``[...]`` or ``[G]``, without a gradient. Groups given by id are in the
        order of their sorted ids. A sequence of k adds a last dimension of K.

    Example:
        >>> best_of_k(torch.tensor([[0, 0, 0, 1]]), k=[1, 2, 4])
        tensor([[0.2500, 0.5000, 1.0000]])
    """
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    result = best_of_ks(rewards, layout, check.ks(k), check.flag("validate", validate))
    return result if check.is_sequence(k) else result.squeeze(-1)


@private_op(
    fake=lambda rewards, layout, ks, **_: fakes.per_group(rewards, layout, len(ks)),
    vmap=batching.as_more_groups("rewards"),
    gradient=None,
    synchronizes=_when_validating_or_by_id,
)
def best_of_ks(rewards: Tensor, layout: Layout, ks: list[int], validate: bool) -> Tensor:
    """Runs the rank kernel for Best-of-k: a row for each group, and a column for each k."""
    result, bad = on_backend(cpu.best_of_k, rewards)(rewards, layout, ks, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=max(ks), empty_is_bad=True)
    return result


@public_op(
    f"(Tensor rewards, Tensor thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".integer(Tensor rewards, int thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".integers(Tensor rewards, int[] thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".number(Tensor rewards, float thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".sequence(Tensor rewards, float[] thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
)
def tail_probability(
    rewards: Tensor,
    thresholds: float | Sequence[float] | Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The fraction of each group's rewards that is strictly above a threshold.

    Args:
        rewards: {shared}
        thresholds: A number, or ``[K]`` as a sequence or a tensor.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        One value per group, ``[...]`` or ``[G]``, without a gradient; 0 for an empty group. Groups
        given by id are in the order of their sorted ids. K thresholds add a last dimension.

    Example:
        >>> tail_probability(torch.tensor([[0.1, 0.4, 0.6, 0.9]]), [0.5, 0.8])
        tensor([[0.5000, 0.2500]])
    """
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    levels = check.thresholds(thresholds, rewards)
    return shares_above(rewards, layout, levels, check.flag("validate", validate))


def _fake_shares(rewards: Tensor, layout: Layout, thresholds: Tensor, **_: Any) -> Tensor:
    return fakes.per_group(rewards, layout, *thresholds.shape)


@private_op(
    fake=_fake_shares,
    vmap=batching.as_more_groups("rewards"),
    gradient=None,
    synchronizes=_when_validating_or_by_id,
)
def shares_above(rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool) -> Tensor:
    """Runs the kernel of `tail_probability`, on a scalar or a vector of thresholds."""
    result, bad = on_backend(cpu.tail_probability, rewards)(rewards, layout, thresholds, validate)
    if validate and bad:
        bad_values.check(layout, Domain("rewards", rewards))
        explain(Layout(), Domain("thresholds", thresholds.reshape(-1)))
    return result
