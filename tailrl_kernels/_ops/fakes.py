"""Fake kernels, which give torch.compile the shapes and types of results."""

from typing import Any

import torch
from torch import Tensor

from .._core.types import Layout, result_dtype


def per_value(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=result_dtype(values))


def per_group(rewards: Tensor, layout: Layout, columns: Tensor | list[int], *_: Any) -> Tensor:
    groups: Any = rewards.shape[:-1]
    if layout.offsets is not None:
        groups = (layout.offsets.shape[0] - 1,)
    elif layout.group_ids is not None:
        groups = (torch.library.get_ctx().new_dynamic_size(),)
    width = columns.shape[0] if isinstance(columns, Tensor) else len(columns)
    return rewards.new_empty((*groups, width), dtype=result_dtype(rewards))
