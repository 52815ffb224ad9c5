"""The advantage ops, each after the op that is its backward pass."""

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core import tables
from .._core.bad_values import Domain, check, explain
from .._core.notices import warn_once
from .._core.types import Binomial, Divisor, Harmonic, Layout, MomentOptions, RankOptions
from . import batching, fakes
from .derivatives import NO_SECOND_DERIVATIVE, Gradient
from .private import PrivateOp, private_op, when_validating
from .schema import LAYOUT


def _like_rewards(rewards: Tensor, **_: Any) -> Tensor:
    return fakes.per_value(rewards)


def _in_rewards(backward_op: PrivateOp[..., Tensor]) -> Gradient:
    return Gradient(
        of="rewards",
        backward=lambda grad, validate, **arguments: backward_op(grad, **arguments),
        jvp=None,
    )


def _warn_of_a_column(rewards: Tensor, layout: Layout) -> None:
    """Here, where torch.compile does not look."""
    if rewards.shape[-1] == 1 and layout.is_dense and rewards.numel() > 1:
        warn_once(
            "rewards has a last dimension of 1, so every group has one rollout and gets an "
            "advantage of 0. For a reward model's [B, 1], use rewards.view(-1, group_size)"
        )


@private_op(
    f"(Tensor grad, Tensor rewards, {LAYOUT}, float floor, bool center, bool scale) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("grad", "rewards"),
    gradient=NO_SECOND_DERIVATIVE,
    synchronizes=None,
)
def harmonic_rank_backward(
    grad: Tensor, rewards: Tensor, layout: Layout, floor: float, center: bool, scale: bool
) -> Tensor:
    options = RankOptions(Harmonic(floor), center, scale)
    return backend_for(rewards).rank(rewards, layout, options, grad, False)[0]


@private_op(
    f"(Tensor rewards, {LAYOUT}, float floor, bool center, bool scale, bool validate) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("rewards"),
    gradient=_in_rewards(harmonic_rank_backward),
    synchronizes=when_validating,
)
def harmonic_rank(
    rewards: Tensor, layout: Layout, floor: float, center: bool, scale: bool, validate: bool
) -> Tensor:
    if center:
        _warn_of_a_column(rewards, layout)
    options = RankOptions(Harmonic(floor), center, scale)
    result, bad = backend_for(rewards).rank(rewards, layout, options, None, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards))
    return result


@private_op(
    f"(Tensor grad, Tensor rewards, {LAYOUT}, SymInt k, bool scale) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("grad", "rewards"),
    gradient=NO_SECOND_DERIVATIVE,
    synchronizes=None,
)
def binomial_rank_backward(
    grad: Tensor, rewards: Tensor, layout: Layout, k: int, scale: bool
) -> Tensor:
    options = RankOptions(Binomial(k), center=False, scale_by_group_size=scale)
    return backend_for(rewards).rank(rewards, layout, options, grad, False)[0]


@private_op(
    f"(Tensor rewards, {LAYOUT}, SymInt k, bool scale, bool validate) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("rewards"),
    gradient=_in_rewards(binomial_rank_backward),
    synchronizes=when_validating,
)
def binomial_rank(rewards: Tensor, layout: Layout, k: int, scale: bool, validate: bool) -> Tensor:
    options = RankOptions(Binomial(k), center=False, scale_by_group_size=scale)
    result, bad = backend_for(rewards).rank(rewards, layout, options, None, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=k)
    return result


@private_op(
    f"(Tensor grad, Tensor rewards, {LAYOUT}, Tensor weights, Tensor? table_sizes, bool center, "
    "bool scale) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("grad", "rewards"),
    gradient=NO_SECOND_DERIVATIVE,
    synchronizes=None,
)
def table_rank_backward(
    grad: Tensor,
    rewards: Tensor,
    layout: Layout,
    weights: Tensor,
    table_sizes: Tensor | None,
    center: bool,
    scale: bool,
) -> Tensor:
    table = tables.index_rows(weights, table_sizes, layout.largest_size(rewards))
    options = RankOptions(table, center, scale)
    return backend_for(rewards).rank(rewards, layout, options, grad, False)[0]


@private_op(
    f"(Tensor rewards, {LAYOUT}, Tensor weights, Tensor? table_sizes, bool center, bool scale, "
    "bool validate) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("rewards"),
    gradient=_in_rewards(table_rank_backward),
    synchronizes=when_validating,
)
def table_rank(
    rewards: Tensor,
    layout: Layout,
    weights: Tensor,
    table_sizes: Tensor | None,
    center: bool,
    scale: bool,
    validate: bool,
) -> Tensor:
    if center:
        _warn_of_a_column(rewards, layout)
    table = tables.index_rows(weights, table_sizes, layout.largest_size(rewards))
    options = RankOptions(table, center, scale)
    result, bad = backend_for(rewards).rank(rewards, layout, options, None, validate)
    if validate and bad:
        check(layout, Domain("rewards", rewards))
        tables.check_rows(rewards, layout, weights, table_sizes)
        explain(layout, Domain("rewards", rewards))
    return result


@private_op(
    f"(Tensor grad, Tensor rewards, {LAYOUT}, str divisor, float eps, float correction) -> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("grad", "rewards"),
    gradient=NO_SECOND_DERIVATIVE,
    synchronizes=None,
)
def moments_backward(
    grad: Tensor, rewards: Tensor, layout: Layout, divisor: str, eps: float, correction: float
) -> Tensor:
    options = MomentOptions(Divisor[divisor], eps, correction)
    return backend_for(rewards).moments(rewards, layout, options, grad, False)[0]


@private_op(
    f"(Tensor rewards, {LAYOUT}, str divisor, float eps, float correction, bool validate) "
    "-> Tensor",
    fake=_like_rewards,
    vmap=batching.as_more_groups("rewards"),
    gradient=_in_rewards(moments_backward),
    synchronizes=when_validating,
)
def moments(
    rewards: Tensor, layout: Layout, divisor: str, eps: float, correction: float, validate: bool
) -> Tensor:
    _warn_of_a_column(rewards, layout)
    options = MomentOptions(Divisor[divisor], eps, correction)
    result, bad = backend_for(rewards).moments(rewards, layout, options, None, validate)
    if validate and bad:
        lowest = 0 if options.divisor is Divisor.MAXRL else -math.inf
        explain(layout, Domain("rewards", rewards, lowest))
    return result


def _sizes_of_all(call: batching.BatchedCall) -> tuple[Any, Any]:
    """Under vmap, one table has the rows of every sample."""
    samples = call.size if any(map(call.is_batched, Layout._fields)) else 1
    found = [call.run_sample(i) for i in range(samples)]
    return tuple(map(torch.cat, zip(*found, strict=True))), (None, None)


@private_op(
    f"(Tensor rewards, {LAYOUT}) -> (Tensor, Tensor)",
    fake=lambda rewards, **_: tables.fake_distinct_sizes(rewards),
    vmap=_sizes_of_all,
    gradient=None,
    synchronizes=None,
)
def distinct_sizes(rewards: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The N that the batch's groups have, and a tensor as long as their table."""
    return tables.distinct_sizes(rewards, layout, backend_for(rewards).group_by_id)
