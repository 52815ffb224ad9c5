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
    """Describes a result tensor to the kernels."""
    return result.data_ptr(), result.numel(), result.dtype is torch.float64


def float32_rows(values: Tensor) -> tuple[Tensor, Any, Any, Any] | None:
    """Prepares the usual small call, on dense float32 rows, in half of Call's time.

    Returns the result tensor, and the kernel's array, groups and output. None for any other call.
    """
    size = values.numel()
    if values.dtype is not float32 or not values.is_contiguous() or not size:
        return None
    result = empty_like(values)
    width = values.shape[-1]
    groups = size, size // width, width, 0, 0, None
    return result, (values.data_ptr(), 0, 1, 1, 1), groups, (result.data_ptr(), size, False)


def _group(function: Any, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """Calls `find_runs` or `sort_by_id`, and returns what it wrote, with the offsets if it
    succeeded.

    Pages that they do not touch cost nothing.
    """
    out = ids.new_empty(len(ids))
    offsets = ids.new_empty(len(ids) + 1)
    addresses = out.data_ptr(), offsets.data_ptr()
    count = function(ids.data_ptr(), len(ids), *addresses, torch.get_num_threads())
    return out, None if count < 0 else offsets[: count + 1]


def _runs_or_order(group_ids: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Groups ids.

    Returns the runs' ids if each id has one run, or else an order; and the offsets.
    """
    ids = group_ids.contiguous()
    run_ids, offsets = _group(native.find_runs, ids)
    if offsets is not None:
        return run_ids[: len(offsets) - 1], None, offsets
    order, offsets = _group(native.sort_by_id, ids)
    assert offsets is not None
    return None, order, offsets


def group_by_id(group_ids: Tensor) -> tuple[Tensor | None, Tensor]:
    """Returns a stable order that joins equal ids, or None if none is needed; and the offsets."""
    return _runs_or_order(group_ids)[1:]


class Call:
    """The arguments of a call. It keeps alive every temporary whose address it gives out."""

    __slots__ = ("_held", "_run_ids", "offsets", "order")

    def __init__(self) -> None:
        self._held: list[Tensor | None] = []
        self.order: Tensor | None = None

    def array(self, values: Tensor | None) -> tuple[int, ...] | None:
        """Describes a tensor to the kernels, with its strides."""
        if values is None:
            return None
        if values.is_contiguous():
            return values.data_ptr(), _DTYPES[values.dtype], 1, 1, 1
        # A view, unless the leading dimensions have no common stride.
        matrix = values.reshape(-1, values.shape[-1])
        self._held.append(matrix)
        return matrix.data_ptr(), _DTYPES[values.dtype], matrix.shape[1], *matrix.stride()

    def held_array(self, temporary: Tensor | None) -> tuple[int, ...] | None:
        """The same for a temporary, which is kept alive until the call is over."""
        self._held.append(temporary)
        return self.array(temporary)

    def groups(self, values: Tensor, layout: Layout) -> tuple[Any, ...] | None:
        """Describes a layout to the kernels.

        Returns None for a bad one, which no kernel may see.
        """
        offsets, group_ids, mask, max_group_size = layout
        size = values.numel()
        if offsets is None and group_ids is None:
            *leading, width = values.shape
            return size, math.prod(leading), width, 0, 0, self.array(mask)
        order = None
        if group_ids is not None:
            self._run_ids, order, offsets = _runs_or_order(group_ids)
        assert offsets is not None
        self.offsets = offsets.contiguous()
        self.order = order
        count = len(offsets) - 1
        if group_ids is None or max_group_size is not None:
            largest = size if max_group_size is None else max_group_size
            if not native.offsets_are_valid(self.offsets.data_ptr(), count, size, largest):
                return None
        address = 0 if order is None else order.data_ptr()
        return size, count, 0, self.offsets.data_ptr(), address, self.array(mask)

    def groups_or_ids(self, values: Tensor, layout: Layout) -> tuple[Any, ...] | None:
        """The same, but ids are passed as they are.

        Kernels with a result per rollout group them.
        """
        if layout.group_ids is None:
            return self.groups(values, layout)
        ids = layout.group_ids.contiguous()
        self._held.append(ids)
        return ids.data_ptr(), len(ids), layout.largest_size(values), self.array(layout.mask)

    def by_id(self, per_group: Tensor, layout: Layout) -> Tensor:
        """Puts a result per group in the order of the sorted ids.

        The kernels took runs as they came.
        """
        if layout.group_ids is None or self._run_ids is None:
            return per_group
        return per_group[_group(native.sort_by_id, self._run_ids)[0]]
