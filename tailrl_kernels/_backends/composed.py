"""What the CPU and the GPU back ends both compose of PyTorch ops."""

import math

import torch
from torch import Tensor

from .._core.bad_values import Domain
from .._core.flat import count_groups, sort_ids
from .._core.types import Flag, Layout, result_dtype


def _group_numbers(rewards: Tensor, layout: Layout) -> tuple[Tensor, int, Tensor]:
    """Each rollout's group, the number of groups, and whether the offsets are bad."""
    size, offsets = rewards.numel(), layout.offsets
    bad = rewards.new_zeros((), dtype=torch.bool)
    if layout.group_ids is not None:
        order, numbers = sort_ids(layout.group_ids)
        return torch.empty_like(numbers).scatter_(0, order, numbers), count_groups(numbers), bad
    positions = torch.arange(size, device=rewards.device)
    if offsets is None:
        return positions // max(rewards.shape[-1], 1), math.prod(rewards.shape[:-1]), bad
    bad = (offsets[0] != 0) | (offsets[-1] != size) | (offsets[1:] < offsets[:-1]).any()
    numbers = torch.searchsorted(offsets[1:].contiguous(), positions, right=True)
    return numbers, len(offsets) - 1, bad


def _thresholds_below(rewards: Tensor, ascending: Tensor) -> Tensor:
    if rewards.dtype is not torch.int64 and ascending.dtype is not torch.int64:
        return torch.searchsorted(ascending.double(), rewards.double())
    # float64 cannot hold every int64, so the float side is rounded to integers instead.
    limit = 2.0**63
    if ascending.is_floating_point():
        floors = ascending.double().floor()
        below = torch.searchsorted(floors.clamp(-limit, limit - 1024).long(), rewards)
        return below.clamp((floors < -limit).sum(), (floors < limit).sum())
    if rewards.is_floating_point():
        ceilings = rewards.double().ceil()
        below = torch.searchsorted(ascending, ceilings.clamp(-limit, limit - 1024).long())
        return below.masked_fill_(ceilings >= limit, len(ascending))
    return torch.searchsorted(ascending.long(), rewards.long())


def tail_probability(rewards: Tensor, layout: Layout, thresholds: Tensor) -> tuple[Tensor, Flag]:
    """Buckets the rewards by threshold, and counts in integers."""
    numbers, groups, bad_layout = _group_numbers(rewards, layout)
    ascending, order = thresholds.sort()
    width = len(order)

    # Columns 0..width count by bucket, and the last two count bad and masked rollouts. The extra
    # row takes rollouts that bad offsets leave without a group.
    column = _thresholds_below(rewards.contiguous().view(-1), ascending)
    column.masked_fill_(Domain("rewards", rewards).violations().reshape(-1), width + 1)
    if layout.mask is not None:
        column.masked_fill_(~layout.mask.reshape(-1), width + 2)
    counts = numbers.new_zeros(groups + 1, width + 3)
    counts.view(-1).index_add_(0, numbers * (width + 3) + column, torch.ones_like(column))
    counts = counts[:groups]

    if layout.max_group_size is not None:
        bad_layout = bad_layout | (counts.sum(1) > layout.max_group_size).any()
    not_above = counts[:, : width + 1].cumsum(1)
    kept = not_above[:, -1:]
    shares = torch.empty((groups, width), dtype=torch.float64, device=rewards.device)
    shares[:, order] = (kept - not_above[:, :-1]).double() / kept.clamp(min=1)
    bad_groups = (counts[:, width + 1] > 0) | bad_layout
    bad_columns = Domain("thresholds", thresholds).violations()
    shares.masked_fill_(bad_groups[:, None] | bad_columns, math.nan)
    shares = shares.to(result_dtype(rewards)).view(*layout.result_shape(rewards, groups), width)
    return shares, bad_layout | bad_groups.any() | bad_columns.any()


def entropy_cdf(entropies: Tensor) -> tuple[Tensor, Flag]:
    dtype, bad = result_dtype(entropies), Domain("entropies", entropies, 0).violations().any()
    ascending, order = entropies.to(dtype if entropies.is_floating_point() else torch.int64).sort()
    shares = torch.searchsorted(ascending, ascending).double() / len(entropies)
    return shares.scatter(0, order, shares).to(dtype).masked_fill(bad, math.nan), bad
