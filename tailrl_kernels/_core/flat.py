"""Groups of any layout, in PyTorch ops that never wait for the device."""

import torch
from torch import Tensor

from .types import Layout


def group_by_id(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a stable order by id and its offsets, with room for a group per rollout."""
    ids, order = group_ids.sort(stable=True)
    numbers = (ids != torch.cat([ids[:1], ids[:-1]])).cumsum(0)
    return order, torch.searchsorted(numbers, torch.arange(len(ids) + 1, device=ids.device))


def kept_sizes(values: Tensor, layout: Layout) -> Tensor:
    """Returns each group's N.

    Ids may add empty groups at the end, and bad offsets give any numbers.
    """
    offsets, mask = layout.offsets, layout.mask
    if layout.group_ids is not None:
        order, offsets = group_by_id(layout.group_ids)
        mask = mask if mask is None else mask[order]
    if offsets is None:
        full = values.new_full((), values.shape[-1], dtype=torch.int64).expand(values.shape[:-1])
        if mask is None:
            return full
        # sum() first copies the mask into its result's type, so a narrow one is much faster.
        is_short = type(mask.shape[-1]) is int and mask.shape[-1] < 2**15
        return mask.sum(-1, dtype=torch.int16 if is_short else torch.int64).long()
    if mask is None:
        return offsets.diff()
    return torch.nn.functional.pad(mask.cumsum(0), (1, 0))[offsets.clamp(0, len(mask))].diff()
