"""The advantage ops. Each is its own backward pass, when it is given an incoming gradient."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core import tables
from .._core.bad_values import Domain, check, explain
from .._core.notices import warn_once
from .._core.types import Binomial, Divisor, Harmonic, Layout, MomentOptions, RankOptions
from . import batching, fakes
from .derivatives import differentiate, no_forward_mode, no_second_derivative
from .library import Arguments, PrivateOp, constant_op

_GRAD = 1 + len(Layout._fields)  # Its place among an op's arguments.


def _advantage_op(function: Callable[Arguments, Tensor]) -> PrivateOp[Arguments, Tensor]:
    """For ``function(rewards, layout, grad, *options, validate)``, which callers give no `grad`."""
    forward = PrivateOp(function, fakes.per_value, batching.as_more_groups)
    adjoint = PrivateOp(function, fakes.per_value, batching.as_more_groups, suffix="_backward")

    def backward(variant: str, grad: Tensor, *arguments: Any) -> Tensor:
        op = adjoint.variants["default" if variant == "waiting" else variant]
        return op(*arguments[:_GRAD], grad, *arguments[_GRAD + 1 : -1], False)

    differentiate(forward, backward=backward, jvp=no_forward_mode)
    differentiate(adjoint, backward=no_second_derivative, jvp=no_second_derivative)
    return forward


def _warn_of_a_column(rewards: Tensor, layout: Layout) -> None:
    """Here, where torch.compile does not look."""
    if rewards.shape[-1] == 1 and layout.is_dense and rewards.numel() > 1:
        warn_once(
            "rewards has a last dimension of 1, so every group has one rollout and gets an "
            "advantage of 0. For a reward model's [B, 1], use rewards.view(-1, group_size)"
        )


@_advantage_op
def harmonic_rank(
    rewards: Tensor,
    layout: Layout,
    grad: Tensor | None,
    floor: float,
    center: bool,
    scale_by_group_size: bool,
    validate: bool,
) -> Tensor:
    if center:
        _warn_of_a_column(rewards, layout)
    options = RankOptions(Harmonic(floor), center, scale_by_group_size)
    result, bad = backend_for(rewards).rank(rewards, layout, options, grad, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards))
    return result


@_advantage_op
def binomial_rank(
    rewards: Tensor,
    layout: Layout,
    grad: Tensor | None,
    k: int,
    scale_by_group_size: bool,
    validate: bool,
) -> Tensor:
    options = RankOptions(Binomial(k), center=False, scale_by_group_size=scale_by_group_size)
    result, bad = backend_for(rewards).rank(rewards, layout, options, grad, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=k)
    return result


@_advantage_op
def table_rank(
    rewards: Tensor,
    layout: Layout,
    grad: Tensor | None,
    weights: Tensor,
    table_sizes: Tensor | None,
    center: bool,
    scale_by_group_size: bool,
    validate: bool,
) -> Tensor:
    if center:
        _warn_of_a_column(rewards, layout)
    table = tables.index_rows(weights, table_sizes, layout.largest_size(rewards))
    options = RankOptions(table, center, scale_by_group_size)
    result, bad = backend_for(rewards).rank(rewards, layout, options, grad, validate)
    if validate and bad:
        check(layout, Domain("rewards", rewards))
        tables.check_rows(rewards, layout, weights, table_sizes)
        explain(layout, Domain("rewards", rewards))
    return result


@_advantage_op
def moments(
    rewards: Tensor,
    layout: Layout,
    grad: Tensor | None,
    divisor: str,
    eps: float,
    correction: float,
    validate: bool,
) -> Tensor:
    _warn_of_a_column(rewards, layout)
    options = MomentOptions(Divisor[divisor], eps, correction)
    result, bad = backend_for(rewards).moments(rewards, layout, options, grad, validate)
    if validate and bad:
        lowest = 0 if options.divisor is Divisor.MAXRL else -math.inf
        explain(layout, Domain("rewards", rewards, lowest))
    return result


def _fake_sizes(rewards: Tensor, layout: Layout, _: bool) -> tuple[Tensor, Tensor]:
    return tables.fake_distinct_sizes(rewards)


def _sizes_of_all(op: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """Under vmap, one table has the rows of every sample."""
    pairs = list(zip(arguments, dims, strict=True))
    samples = range(info.batch_size if any(dim is not None for dim in dims[1:]) else 1)
    found = [op(*(x if dim is None else x.select(dim, i) for x, dim in pairs)) for i in samples]
    return tuple(map(torch.cat, zip(*found, strict=True))), (None, None)


@constant_op(_fake_sizes, batch=_sizes_of_all)
def distinct_sizes(rewards: Tensor, layout: Layout, validate: bool) -> tuple[Tensor, Tensor]:
    """The N that the batch's groups have, and a tensor as long as their table."""
    return tables.distinct_sizes(rewards, layout, backend_for(rewards).group_by_id)
