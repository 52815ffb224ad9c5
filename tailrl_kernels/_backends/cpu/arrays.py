"""Describes tensors and layouts to the kernels, as the structs of csrc/arguments.h."""

import math
from typing import Any

import torch
from torch import Tensor, empty_like, float32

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


def float32_rows(values: Tensor) -> tuple[Tensor, Any, Any, Any] | None:
    """The result, array, groups and output of the usual small call, in half of Call's time."""
    if values.dtype is not float32 or not values.is_contiguous() or not (size := values.numel()):
        return None
    result, width = empty_like(values), values.shape[-1]
    groups = size, size // width, width, 0, 0, None
    return result, (values.data_ptr(), 0, 1, 1, 1), groups, (result.data_ptr(), size, False)


def _group(function: Any, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """What `find_runs` or `sort_by_id` writes. Pages that they do not touch cost nothing."""
    out, offsets = ids.new_empty(len(ids)), ids.new_empty(len(ids) + 1)
    addresses = out.data_ptr(), offsets.data_ptr()
    count = function(ids.data_ptr(), len(ids), *addresses, torch.get_num_threads())
    return out, None if count < 0 else offsets[: count + 1]


def _runs_or_order(group_ids: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The ids of the runs if each id has one, or else an order; and the offsets."""
    ids = group_ids.contiguous()
    run_ids, offsets = _group(native.find_runs, ids)
    if offsets is not None:
        return run_ids[: len(offsets) - 1], None, offsets
    order, offsets = _group(native.sort_by_id, ids)
    assert offsets is not None
    return None, order, offsets


def group_by_id(group_ids: Tensor) -> tuple[Tensor | None, Tensor]:
    return _runs_or_order(group_ids)[1:]


class Call:
    """The arguments of a call. It keeps alive every temporary whose address it gives out."""

    __slots__ = ("_held", "_run_ids", "offsets", "order")

    def __init__(self) -> None:
        self._held: list[Tensor | None] = []
        self.order: Tensor | None = None

    def array(self, values: Tensor | None) -> tuple[int, ...] | None:
        if values is None:
            return None
        if values.is_contiguous():
            return values.data_ptr(), _DTYPES[values.dtype], 1, 1, 1
        # A view, unless the leading dimensions have no common stride.
        matrix = values.reshape(-1, values.shape[-1])
        self._held.append(matrix)
        return matrix.data_ptr(), _DTYPES[values.dtype], matrix.shape[1], *matrix.stride()

    def held_array(self, temporary: Tensor | None) -> tuple[int, ...] | None:
        self._held.append(temporary)
        return self.array(temporary)

    def groups(self, values: Tensor, layout: Layout) -> tuple[Any, ...] | None:
        """None for a bad layout, which no kernel may see."""
        offsets, group_ids, mask, max_group_size = layout
        size = values.numel()
        if offsets is None and group_ids is None:
            *leading, width = values.shape
            return size, math.prod(leading), width, 0, 0, self.array(mask)
        order = None
        if group_ids is not None:
            self._run_ids, order, offsets = _runs_or_order(group_ids)
        assert offsets is not None
        self.offsets, self.order, count = offsets.contiguous(), order, len(offsets) - 1
        if group_ids is None or max_group_size is not None:
            largest = size if max_group_size is None else max_group_size
            if not native.offsets_are_valid(self.offsets.data_ptr(), count, size, largest):
                return None
        address = 0 if order is None else order.data_ptr()
        return size, count, 0, self.offsets.data_ptr(), address, self.array(mask)

    def groups_or_ids(self, values: Tensor, layout: Layout) -> tuple[Any, ...] | None:
        """For the kernels with one result per rollout, which group ids themselves."""
        if layout.group_ids is None:
            return self.groups(values, layout)
        self._held.append(ids := layout.group_ids.contiguous())
        return ids.data_ptr(), len(ids), layout.largest_size(values), self.array(layout.mask)

    def by_id(self, per_group: Tensor, layout: Layout) -> Tensor:
        """Runs of ids are taken as they come, but a result per group follows the sorted ids."""
        if layout.group_ids is None or self._run_ids is None:
            return per_group
        return per_group[_group(native.sort_by_id, self._run_ids)[0]]
