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


def group_by_id(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    ids = group_ids.contiguous()
    order, offsets = ids.new_empty(len(ids)), ids.new_empty(len(ids) + 1)
    count = native.group_by_id(
        ids.data_ptr(), len(ids), order.data_ptr(), offsets.data_ptr(), torch.get_num_threads()
    )
    return order, offsets[: count + 1]


class Call:
    """The arguments of a call. It keeps alive every temporary whose address it gives out."""

    __slots__ = ("_held",)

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
        offsets, order = self.bounds(layout)
        count = len(offsets) - 1
        largest = size if max_group_size is None else max_group_size
        if not native.offsets_are_valid(offsets.data_ptr(), count, size, largest):
            return None
        return size, count, 0, offsets.data_ptr(), order, self.array(mask)

    def bounds(self, layout: Layout) -> tuple[Tensor, int]:
        """A flat layout's offsets, and the address of its order or 0."""
        if layout.offsets is not None:
            self._held.append(layout.offsets.contiguous())
            return self._held[-1], 0
        assert layout.group_ids is not None
        order, offsets = group_by_id(layout.group_ids)
        self._held += order, offsets
        return offsets, order.data_ptr()
