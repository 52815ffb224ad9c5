"""Looks at a batch's groups, for the functions that must know them before a kernel runs."""

import torch
from torch import Tensor, get_num_threads

from ..._core.types import Layout, WeightTable
from .extension import native

__all__ = ["group_by_id", "index_rows"]


def group_by_id(group_ids: Tensor) -> tuple[Tensor | None, Tensor]:
    """Returns a stable order that joins equal ids, or None if none is needed; and the offsets."""
    size = group_ids.numel()
    order = group_ids.new_empty(size)  # Pages that are not touched cost nothing.
    offsets = group_ids.new_empty(size + 1)
    count, has_order = native.group_by_id(group_ids, order, offsets, get_num_threads())
    return order if has_order else None, offsets[: count + 1]


def listed_sizes(rewards: Tensor, layout: Layout) -> list[int]:
    """Returns the distinct N of a CPU batch's groups, ascending, or none if its layout is bad."""
    return native.distinct_sizes(rewards, layout, get_num_threads())


def index_rows(weights: Tensor, sizes: Tensor | None, largest: int) -> WeightTable:
    """Returns the table with the start of each size's row, for sizes up to `largest`."""
    if weights.dtype is not torch.float64:
        weights = weights.double()
    starts = weights.new_empty(min(largest, weights.numel()) + 1, dtype=torch.int64)
    native.index_rows(weights, sizes, starts)
    return WeightTable(weights, starts)
