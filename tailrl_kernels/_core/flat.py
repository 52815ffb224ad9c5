"""Flat layouts, in PyTorch ops that never wait for the device."""

import torch
from torch import Tensor


def sort_ids(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """A stable order by id, and the number of each sorted rollout's group."""
    ids, order = group_ids.sort(stable=True)
    starts_group = torch.zeros_like(ids, dtype=torch.bool)
    torch.ne(ids[1:], ids[:-1], out=starts_group[1:])
    return order, starts_group.cumsum(0)


def count_groups(numbers: Tensor) -> int:
    """How many groups `sort_ids` found. This one does wait."""
    return int(numbers[-1]) + 1 if len(numbers) else 0
