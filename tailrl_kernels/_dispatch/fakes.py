"""Empty results, from which torch.compile takes shapes and types."""

from typing import Any

import torch
from torch import Tensor

from .._core.types import Layout, result_dtype


def per_value(values: Tensor) -> Tensor:
    """Returns an empty result with an entry for each value."""
    return values.new_empty(values.shape, dtype=result_dtype(values))


def per_group(rewards: Tensor, layout: Layout, *columns: int) -> Tensor:
    """Returns an empty result with the dimensions `columns` for each group."""
    groups: Any = rewards.shape[:-1]
    if layout.offsets is not None:
        groups = (layout.offsets.shape[0] - 1,)
    elif layout.group_ids is not None:
        groups = (torch.library.get_ctx().new_dynamic_size(),)
    return rewards.new_empty((*groups, *columns), dtype=result_dtype(rewards))
