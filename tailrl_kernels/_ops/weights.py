"""Estimators as data: any function of a gap's survivors and the group's size."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._backends import cpu, on_backend
from .._backends.cpu.groups import listed_sizes
from .._core import arguments as check
from .._core import bad_values, tables
from .._core.bad_values import Domain, explain
from .._core.tables import WeightFunction
from .._core.types import (
    PLAIN_ROWS,
    GroupIds,
    Layout,
    RankOptions,
    float64_device,
    is_dense,
)
from .._dispatch import batching
from .._dispatch.internals import is_exporting, is_static
from .._dispatch.private import fused_in_rewards, private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .._dispatch.shortcut import is_eager
from ..objectives import Objective, _cache
from .checks import warn_of_a_column

# Up to this size, tabulating every size is cheaper than finding those that occur.
_ALL_SIZES_UP_TO = 128


def _undefined(survivors: Tensor, n: Tensor) -> Tensor:
    """The weight function of an objective that needs larger groups: NaN throughout."""
    return survivors * math.nan


def _tabulate(
    weights: WeightFunction, rewards: Tensor, layout: Layout, is_in_an_op: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Evaluates a weight function for the sizes that the groups may have.

    Returns the table, and the size of each of its rows, or None if it has one row.
    """
    width = rewards.shape[-1]
    if (
        isinstance(weights, Objective)
        and (type(width) is int or is_static(width))
        and weights._fewest > width
    ):
        weights = _undefined
    bound = layout.size_bound(rewards)
    has_one_size = is_dense(layout) and layout.mask is None
    if is_eager(rewards, layout.offsets, layout.group_ids, layout.mask) and rewards.is_cpu:
        # Nothing is traced, so the sizes may be Python's numbers.
        listed: Any
        if has_one_size:
            listed = [width]
        elif bound is not None and bound <= _ALL_SIZES_UP_TO:
            listed = range(1, bound + 1)
        else:
            listed = listed_sizes(rewards, layout)
        survivors, n, sizes = tables.listed_entries(listed)
        return tables.evaluate(weights, survivors, n), sizes
    device = float64_device(rewards)
    if has_one_size:
        survivors = torch.arange(1, rewards.shape[-1] + 1, dtype=torch.float64, device=device)
        return tables.evaluate(
            weights, survivors, torch.ones_like(survivors) * rewards.shape[-1]
        ), None
    room: Any
    # An export whose width may vary cannot branch on it.
    if bound is not None and (not is_exporting() or is_static(bound)) and bound <= _ALL_SIZES_UP_TO:
        sizes = torch.arange(1, bound + 1, device=device)
        room = bound * (bound + 1) // 2
    elif is_exporting():
        sizes = tables.padded_distinct_sizes(rewards, layout, width).to(device)
        room = rewards.numel()
    else:
        sizes, spare = (distinct_sizes.body if is_in_an_op else distinct_sizes)(rewards, layout)
        sizes = sizes.to(device)
        room = spare.shape[0]
    return tables.evaluate(weights, *tables.entries(sizes, room)), sizes


def _check_centring(weights: Any, center: Any) -> None:
    """Refuses ``center=False`` for an objective."""
    if isinstance(weights, Objective) and center is False:
        raise ValueError(f"center must be True for {weights!r}, or its gradient would be biased")


def _exported(rewards: Tensor, weights: Any, **named: Any) -> Tensor:
    """Stands in for `rank_advantage` under torch.export, where the op takes only a table."""
    if not isinstance(weights, Tensor):
        layout = check.layout(rewards, *(named.get(name) for name in Layout._fields))
        check.weight_function(weights, named.get("table_sizes"))
        _check_centring(weights, named.get("center"))
        weights, named["table_sizes"] = _tabulate(weights, rewards, layout)
    return torch.ops.tailrl_kernels.rank_advantage(rewards, weights, **named)


@public_op(
    "(Tensor rewards, Tensor weights, *, bool center=True, bool scale_by_group_size=False, "
    f"Tensor? table_sizes=None, {GROUP_KEYWORDS}) -> Tensor",
    exported=_exported,
)
def rank_advantage(
    rewards: Tensor,
    weights: WeightFunction | Tensor,
    *,
    center: bool = True,
    scale_by_group_size: bool = False,
    table_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Advantages for an objective such as Pass@k, or for rank weights of your own.

    The rewards of a group are sorted, and a rollout gets the sum of gap * weight over the gaps
    below it. A gap's survivors are the rollouts above it; TailRL's weight is 1 / survivors.

    Args:
        rewards: {shared}
        weights: An objective from ``tailrl_kernels.objectives``. Or an elementwise function
            ``weights(survivors, n)`` of float64 tensors, where n is the group's size. It is called
            again in every call, and may get sizes that no group has. Or a table ``[n]`` with the
            weights of 1 to n survivors, which is the form that ``torch.ops`` takes.
        center: Subtract the group's mean, as a baseline.
        scale_by_group_size: {shared}
        table_sizes: ``[rows]``. For a table that joins the rows of several group sizes, the n of
            each row.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        {advantages}

    Example:
        >>> rank_advantage(torch.tensor([0.0, 1.0, 3.0, 7.0]), objectives.best_of(2))
        tensor([-1.0000, -1.0000, -0.3333,  2.3333])
        >>> rank_advantage(torch.tensor([0.0, 1.0, 3.0]), lambda survivors, n: 1 / survivors)
        tensor([-1.0000, -0.5000,  1.5000])
    """
    rewards = check.values("rewards", rewards)
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    center = check.flag("center", center)
    _check_centring(weights, center)
    scale = check.flag("scale_by_group_size", scale_by_group_size)
    validate = check.flag("validate", validate)
    if isinstance(weights, Tensor):
        table, sizes = check.weight_table(weights, table_sizes, rewards)
        return table_rank(rewards, layout, table, sizes, center, scale, validate)
    check.weight_function(weights, table_sizes)
    if type(weights) is Objective and not is_compiling():
        terms, factors = weights._spelt_out
        return objective_rank(rewards, layout, terms, factors, scale, validate)
    table, sizes = _tabulate(weights, rewards, layout)
    return table_rank(rewards, layout, table, sizes, center, scale, validate)


@fused_in_rewards
def table_rank(
    rewards: Tensor,
    layout: Layout,
    weights: Tensor,
    table_sizes: Tensor | None,
    center: bool,
    scale: bool,
    validate: bool,
    grad: Tensor | None = None,
) -> Tensor:
    """Runs the rank kernel with a table of weights, or with `grad` for its gradient."""
    if center:
        warn_of_a_column(rewards, layout)
    return _with_rows(rewards, layout, weights, table_sizes, center, scale, validate, grad)


def _with_rows(
    rewards: Tensor,
    layout: Layout,
    weights: Tensor,
    table_sizes: Tensor | None,
    center: bool,
    scale: bool,
    validate: bool,
    grad: Tensor | None,
) -> Tensor:
    """Indexes a table's rows by size, and runs the rank kernel with them."""
    table = on_backend(cpu.index_rows, rewards)(weights, table_sizes, layout.largest_size(rewards))
    options = RankOptions(table, center, scale)
    result, bad = on_backend(cpu.rank, rewards)(rewards, layout, options, grad, validate)
    if validate and bad:
        _explain(rewards, layout, weights, table_sizes)
    return result


def _explain(rewards: Tensor, layout: Layout, weights: Tensor, sizes: Tensor | None) -> NoReturn:
    """Raises for what the kernel has flagged: a bad layout, reward or row of weights."""
    bad_values.check(layout, Domain("rewards", rewards))
    tables.check_rows(rewards, layout, weights, sizes)
    explain(layout, Domain("rewards", rewards))


@fused_in_rewards
def objective_rank(
    rewards: Tensor,
    layout: Layout,
    terms: str,
    factors: list[float],
    scale: bool,
    validate: bool,
    grad: Tensor | None = None,
) -> Tensor:
    """Runs the rank kernel with an objective's weights, or with `grad` for their gradient.

    The table comes from the cache wherever the host knows, or may guess, which rows it needs.
    """
    warn_of_a_column(rewards, layout)
    place = _cache.place_of(rewards)
    rank = on_backend(cpu.rank, rewards)

    # Choose the sizes to tabulate, if that is possible without reading the batch.
    sizes: Any = None
    is_sure = True
    if not rewards.numel():
        sizes = ()
    elif layout is PLAIN_ROWS or (layout.is_dense and layout.mask is None):
        sizes = (rewards.shape[-1],)
    elif layout.largest_size(rewards) <= _ALL_SIZES_UP_TO:
        largest = layout.largest_size(rewards)
        sizes = range(1, 1 + (1 << (largest - 1).bit_length()))
    elif layout.size_bound(rewards) is None and (validate or tables.may_wait(rewards)):
        # Finding the sizes may cost as much as the call, and most groups are small.
        sizes = range(1, 1 + _ALL_SIZES_UP_TO)
        is_sure = False

    # Run with the cached table. After a wrong guess, find the real sizes and run again.
    while sizes is not None or tables.may_wait(rewards):
        if sizes is None:
            sizes = tuple(listed_sizes(rewards, layout))
            is_sure = True
        options = RankOptions(
            _cache.table(terms, factors, sizes, place), center=True, scale_by_group_size=scale
        )
        result, bad = rank(rewards, layout, options, grad, validate or not is_sure)
        if is_sure and validate and bad:
            _explain(rewards, layout, *_cache.rows(terms, factors, sizes, place))
        if is_sure or not bad:
            return result
        sizes = None

    # On a GPU that must not be waited for, compute the table in every call.
    rows = _tabulate(_cache.objective(terms, factors), rewards, layout, is_in_an_op=True)
    return _with_rows(rewards, layout, *rows, True, scale, validate, grad)


def _sizes_of_all(call: batching.BatchedCall) -> tuple[Any, Any]:
    """The rule for vmap: one table gets the rows of every sample."""
    samples = call.size if any(map(call.is_batched, Layout._fields)) else 1
    found = [call.run_sample(i) for i in range(samples)]
    return tuple(map(torch.cat, zip(*found, strict=True))), (None, None)


@private_op(
    fake=lambda rewards, **_: tables.fake_distinct_sizes(rewards),
    vmap=_sizes_of_all,
    gradient=None,
)
def distinct_sizes(rewards: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Returns the N that the batch's groups have, and a tensor as long as their table."""
    if tables.may_wait(rewards):
        listed = listed_sizes(rewards, layout)
        sizes = rewards.new_tensor(listed, dtype=torch.int64)
        return sizes, sizes.new_zeros(sum(listed), dtype=torch.bool)
    sizes = tables.padded_distinct_sizes(rewards, layout, layout.largest_size(rewards))
    return sizes, sizes.new_zeros(rewards.numel(), dtype=torch.bool)
