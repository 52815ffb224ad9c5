"""Describes tensors and layouts to the kernels, as the structs of csrc/arguments.h."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core.types import Layout
from .extension import native

_DTYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.bool: 4,
    torch.uint8: 4,
    torch.int8: 5,
    torch.int16: 6,
    torch.int32: 7,
    torch.int64: 8,
}


def output(result: Tensor) -> tuple[int, int, bool]:
    return result.data_ptr(), result.numel(), result.dtype is torch.float64


def _group(function: Any, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """What `find_runs` or `sort_by_id` writes. Pages that they do not touch cost nothing."""
    out, offsets = ids.new_empty(len(ids)), ids.new_empty(len(ids) + 1)
    addresses = out.data_ptr(), offsets.data_ptr()
    count = function(ids.data_ptr(), len(ids), *addresses, torch.get_num_threads())
    return out, None if count < 0 else offsets[: count + 1]


def group_by_id(group_ids: Tensor) -> tuple[Tensor | None, Tensor]:
    ids = group_ids.contiguous()
    order, offsets = None, _group(native.find_runs, ids)[1]
    if offsets is None:
        order, offsets = _group(native.sort_by_id, ids)
    assert offsets is not None
    return order, offsets


class Call:
    """The arguments of a call. It keeps alive every temporary whose address it gives out."""

    __slots__ = ("_held", "_order", "offsets")

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def array(self, values: Tensor | None) -> tuple[int, ...] | None:
        if values is None:
            return None
        if values.is_contiguous():
            return values.data_ptr(), _DTYPES[values.dtype], 1, 1, 1
        # A view, unless the leading dimensions have no common stride.
        matrix = values.reshape(-1, values.shape[-1])
        self._held.append(matrix)
        return matrix.data_ptr(), _DTYPES[values.dtype], matrix.shape[1], *matrix.stride()

    def groups(self, values: Tensor, layout: Layout) -> tuple[Any, ...] | None:
        """None for a bad layout, which no kernel may see."""
        offsets, group_ids, mask, max_group_size = layout
        size = values.numel()
        if offsets is None and group_ids is None:
            *leading, width = values.shape
            return size, math.prod(leading), width, 0, 0, self.array(mask)
        order = None
        if group_ids is not None:
            order, offsets = group_by_id(group_ids)
        assert offsets is not None
        self.offsets, self._order, count = offsets.contiguous(), order, len(offsets) - 1
        if group_ids is None or max_group_size is not None:
            largest = size if max_group_size is None else max_group_size
            if not native.offsets_are_valid(self.offsets.data_ptr(), count, size, largest):
                return None
        address = 0 if order is None else order.data_ptr()
        return size, count, 0, self.offsets.data_ptr(), address, self.array(mask)

    def by_id(self, per_group: Tensor, layout: Layout) -> Tensor:
        """Runs of ids are taken as they come, but a result per group follows the sorted ids."""
        if layout.group_ids is None or self._order is not None:
            return per_group
        return per_group[_group(native.sort_by_id, layout.group_ids[self.offsets[:-1]])[0]]
