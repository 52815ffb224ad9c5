"""Hands groups to programs.

A program takes a tile of GROUPS groups, each up to WIDTH wide. Dense groups need one launch. Flat
ones are first listed by class of width, on the device, and each class gets a launch that is sized
for the most groups it could have; so nothing is padded to the largest group, and nothing waits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.flat import count_groups, sort_ids
from ..._core.types import Layout
from .launch import ALL_REGISTERS, BAD_LAYOUT, flat, kernel, new_status, spoil
from .tiles import load_by_thread

WIDTHS = (16, 64, 256, 1024)
WIDEST = WIDTHS[-1]
LARGEST_GROUP = 2**31 - 1  # Slots within a group are int32.
_LIST_BLOCK = 1024

# Places per thread in a looping kernel's tile. In the layout of an ordinary load, each of a narrow
# group's slots would have a thread of its own, which repeats the whole group's arithmetic.
LOOP_DEPTH = tl.constexpr(8)


class Launch(NamedTuple):
    """The groups of one class."""

    width: int
    groups: int  # How many there can be.
    is_large: bool  # Whether they exceed `width`.
    arguments: tuple[Any, ...]  # The kernel's arguments from `offsets` to `dense_width`.


@kernel
def _list_groups(
    offsets: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    status: tl.tensor,
    groups: tl.int64,
    rollouts: tl.int64,
    smallest: tl.int64,
    largest: tl.int64,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Checks the offsets and appends each group to its class's list, in no particular order."""
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = group < groups
    start = tl.load(offsets + group, live, 0)
    end = tl.load(offsets + group + 1, live, 0)
    size = end - start
    bad = tl.max(((end < start) | (size > largest)).to(tl.int32)) > 0
    if bad | (tl.load(offsets) != 0) | (tl.load(offsets + groups) != rollouts):
        tl.store(status, BAD_LAYOUT)
    for index in tl.static_range(len(WIDTHS) + 1):
        if index == 0:
            member = live & (size >= smallest)
            capacity = groups.to(tl.int64)
        else:
            lists += capacity
            member = size > WIDTHS[index - 1]
            capacity = rollouts.to(tl.int64) // WIDTHS[index - 1]
        if index < len(WIDTHS):
            member &= size <= WIDTHS[index]
        joined = member.to(tl.int32)
        place = tl.atomic_add(counts + index, tl.sum(joined).to(tl.int64), sem="relaxed")
        place += tl.cumsum(joined, 0) - 1
        tl.store(lists + place, group, member & (place < capacity))


@triton.jit
def find_groups(
    offsets: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.tensor,
    dense_width: tl.tensor,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's groups, as columns: number, first slot, size, and whether it exists."""
    entry = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    if offsets is None:
        live = entry < dense_groups
        group, start, size = entry, entry * dense_width, tl.where(live, dense_width, 0)
    else:
        live = entry < tl.where(tl.load(status) == BAD_LAYOUT, 0, tl.load(listed_count))
        group = tl.load(listed + entry, live, 0)
        start = tl.load(offsets + group, live, 0)
        size = tl.load(offsets + group + 1, live, 0) - start
    return group, start, size, live


@triton.jit
def find_positions(
    order: tl.tensor, start: tl.tensor, slot: tl.tensor, inside: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    if order is None:
        return start + slot
    else:
        return load_by_thread(order, start + slot, inside, DEPTH)


@triton.jit
def find_rollouts(
    order: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    slot: tl.tensor,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For slots within groups: their positions, whether they exist, and whether they are kept."""
    inside = slot < size
    at = find_positions(order, start, slot, inside, DEPTH)
    kept = inside
    if mask is not None:
        kept = load_by_thread(mask, at, inside, DEPTH) != 0
    return at, inside, kept


@triton.jit
def count_kept(kept: tl.tensor, mask: tl.tensor, slots_left: tl.tensor) -> tl.tensor:
    if mask is None:
        # No load ties `kept` to a layout, so Triton 3.6 would have every thread sum all of it.
        return tl.minimum(tl.maximum(slots_left, 0), kept.shape[1]).to(tl.int32)
    else:
        return tl.sum(kept.to(tl.int32), 1, keep_dims=True)


class Schedule:
    """A batch's groups on the device, and the status word of the call."""

    def __init__(self, values: Tensor, layout: Layout, *, per_group: bool = False) -> None:
        """With `per_group`, the count of groups is exact and empty groups are visited too."""
        self.rollouts = rollouts = values.numel()
        self.status = new_status(values)
        self.mask = flat(layout.mask)
        self.offsets, self.order = flat(layout.offsets), None
        self._smallest = 0 if per_group else 1
        if layout.group_ids is not None:
            self.order, numbers = sort_ids(layout.group_ids)
            bound = count_groups(numbers) if per_group else rollouts
            self.offsets = torch.searchsorted(
                numbers, torch.arange(bound + 1, device=values.device)
            )
        if self.offsets is None:
            self.groups, self.largest = math.prod(values.shape[:-1]), values.shape[-1]
            if self.largest > LARGEST_GROUP:
                raise ValueError(f"a group on the GPU may have at most {LARGEST_GROUP} rollouts")
        else:
            hint = LARGEST_GROUP if layout.max_group_size is None else layout.max_group_size
            self.groups, self.largest = len(self.offsets) - 1, min(rollouts, hint, LARGEST_GROUP)

    def launches(self, dense_widths: tuple[int, ...] = WIDTHS) -> list[Launch]:
        if self.offsets is not None:
            return list(self._list_by_class())
        if self.groups == 0 or self.largest < self._smallest:
            return []
        width = next((w for w in dense_widths if w >= self.largest), WIDEST)
        arguments = None, None, self.mask, None, None, self.status, self.groups, self.largest
        return [Launch(width, self.groups, self.largest > WIDEST, arguments)]

    def _list_by_class(self) -> Iterator[Launch]:
        capacities = [self.groups, *(self.rollouts // width for width in WIDTHS)]
        lists = self.offsets.new_empty(sum(capacities))
        counts = self.offsets.new_zeros(len(capacities))
        limits = self.groups, self.rollouts, self._smallest, self.largest
        _list_groups[(max(1, triton.cdiv(self.groups, _LIST_BLOCK)),)](
            self.offsets, lists, counts, self.status, *limits, WIDTHS, _LIST_BLOCK
        )
        for index, listed in enumerate(lists.split(capacities)):
            if self.groups == 0 or (index > 0 and self.largest <= WIDTHS[index - 1]):
                return
            where = self.offsets, self.order, self.mask, listed, counts[index]
            is_large = index == len(WIDTHS)
            width = WIDEST if is_large else WIDTHS[index]
            groups = min(len(listed), self.groups)
            yield Launch(width, groups, is_large, (*where, self.status, 0, 0))

    def finish(self, *results: Tensor) -> None:
        """Bad offsets leave no result standing."""
        if self.offsets is not None:
            for result in results:
                spoil(result, self.status, BAD_LAYOUT)


def launch_looping(function: Any, launch: Launch, *arguments: Any, **constants: Any) -> None:
    """Runs a kernel that walks along its groups, WIDTH slots at a time."""
    groups, warps = WIDEST // launch.width, WIDEST // (32 * LOOP_DEPTH.value)
    function[(triton.cdiv(launch.groups, groups),)](
        *launch.arguments,
        *arguments,
        GROUPS=groups,
        WIDTH=launch.width,
        num_warps=warps,
        maxnreg=ALL_REGISTERS,
        **constants,
    )
