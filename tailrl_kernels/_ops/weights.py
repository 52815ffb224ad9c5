"""Estimators as data: any function of a gap's survivors and the group's size."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core import bad_values, tables
from .._core.bad_values import Domain, explain
from .._core.tables import WeightFunction
from .._core.types import (
    GroupIds,
    Layout,
    RankOptions,
    float64_device,
)
from .._dispatch import batching
from .._dispatch.internals import is_exporting, is_static
from .._dispatch.private import fused_in_rewards, private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .._dispatch.shortcut import is_plain
from ..objectives import Objective
from .checks import warn_of_a_column

# Up to this size, tabulating every size is cheaper than finding those that occur.
_ALL_SIZES_UP_TO = 128
_LONGEST_SHORT_ROW = 8192


def _row(objective: Objective, n: int) -> Tensor:
    survivors = torch.arange(1, n + 1, dtype=torch.float64, device="cpu")
    return objective(survivors, torch.full_like(survivors, n))


# An objective never changes, so its rows are kept: at most 64 MiB of short ones, and 4 long ones.
_short_row, _long_row = lru_cache(1024)(_row), lru_cache(4)(_row)


def _is_eager_on_the_cpu(rewards: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or type(rewards) is not Tensor
    return not is_traced and is_plain((), ()) and tables.may_wait(rewards)


def _from_kept_rows(objective: Objective, rewards: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    width = rewards.shape[-1]
    if layout.is_dense and layout.mask is None:
        sizes = torch.full((1,), width, device="cpu")
    elif (bound := layout.size_bound(rewards)) is not None and bound <= _ALL_SIZES_UP_TO:
        sizes = torch.arange(bound + 1, device="cpu")
    else:
        sizes = distinct_sizes(rewards.detach(), layout)[0]
    rows = [
        (_short_row if n <= _LONGEST_SHORT_ROW else _long_row)(objective, n) for n in sizes.tolist()
    ]
    return torch.cat([sizes.new_empty(0, dtype=torch.float64), *rows]), sizes


def _tabulate(
    weights: WeightFunction, rewards: Tensor, layout: Layout
) -> tuple[Tensor, Tensor | None]:
    """A table and its sizes."""
    if isinstance(weights, Objective) and _is_eager_on_the_cpu(rewards):
        return _from_kept_rows(weights, rewards, layout)
    device, bound = float64_device(rewards), layout.size_bound(rewards)
    if layout.is_dense and layout.mask is None:
        survivors = torch.arange(1, rewards.shape[-1] + 1, dtype=torch.float64, device=device)
        return tables.evaluate(
            weights, survivors, torch.ones_like(survivors) * rewards.shape[-1]
        ), None
    room: Any
    # An export whose width may vary cannot branch on it.
    if bound is not None and (not is_exporting() or is_static(bound)) and bound <= _ALL_SIZES_UP_TO:
        sizes, room = torch.arange(1, bound + 1, device=device), bound * (bound + 1) // 2
    elif is_exporting():
        sizes, room = tables.traceable_sizes(rewards, layout).to(device), rewards.numel()
    else:
        sizes, spare = distinct_sizes(rewards.detach(), layout)
        sizes, room = sizes.to(device), spare.shape[0]
    return tables.evaluate(weights, *tables.entries(sizes, room)), sizes


def _check_centring(weights: Any, center: Any) -> None:
    if isinstance(weights, Objective) and center is False:
        raise ValueError(f"center must be True for {weights!r}, or its gradient would be biased")


def _exported(rewards: Tensor, weights: Any, **named: Any) -> Tensor:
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
    is_unbounded = layout.group_ids is not None and layout.max_group_size is None
    if isinstance(weights, Objective) and is_unbounded and _is_eager_on_the_cpu(rewards):
        # Finding the sizes of groups by id costs as much as the call, and most groups are small.
        # One that is not has no row, and shows as NaN, as does anything bad.
        small = layout._replace(max_group_size=_ALL_SIZES_UP_TO)
        table, rows = _from_kept_rows(weights, rewards, small)
        result = table_rank(rewards, layout, table, rows, center, scale, False)
        if not result.detach().sum().isnan():
            return result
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
    if center:
        warn_of_a_column(rewards, layout)
    table = tables.index_rows(weights, table_sizes, layout.largest_size(rewards))
    options = RankOptions(table, center, scale)
    result, bad = on_backend(cpu.rank, rewards)(rewards, layout, options, grad, validate)
    if validate and bad:
        bad_values.check(layout, Domain("rewards", rewards))
        tables.check_rows(rewards, layout, weights, table_sizes)
        explain(layout, Domain("rewards", rewards))
    return result


def _sizes_of_all(call: batching.BatchedCall) -> tuple[Any, Any]:
    """Under vmap, one table has the rows of every sample."""
    samples = call.size if any(map(call.is_batched, Layout._fields)) else 1
    found = [call.run_sample(i) for i in range(samples)]
    return tuple(map(torch.cat, zip(*found, strict=True))), (None, None)


@private_op(
    fake=lambda rewards, **_: tables.fake_distinct_sizes(rewards),
    vmap=_sizes_of_all,
    gradient=None,
)
def distinct_sizes(rewards: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The N that the batch's groups have, and a tensor as long as their table."""
    return tables.distinct_sizes(rewards, layout, on_backend(cpu.group_by_id, rewards))
