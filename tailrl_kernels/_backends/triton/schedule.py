"""Hands groups to programs.

Groups fall into classes by size, and a tile holds GROUPS groups of one class. A dense batch has one
class, and a tile per program. A flat batch is first listed by class, on the device; then one launch
takes every class in turn, its programs striding over the tiles. So nothing is padded to the largest
group, nothing waits, and the number of launches does not depend on the batch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.flat import count_groups, offsets_of, sort_ids
from ..._core.types import Layout
from .launch import Int64, flat, kernel
from .tiles import load_by_thread

WIDEST = tl.constexpr(1024)  # The most slots of one group in a tile. Larger groups are "large".
LARGEST_GROUP = 2**31 - 1  # Slots within a group are int32.
BOUNDS = tl.constexpr((16, 64, 256, WIDEST.value, LARGEST_GROUP))  # Each class's largest size.
LARGE = tl.constexpr(len(BOUNDS.value) - 1)
THREADS = tl.constexpr(128)  # Per program, in the kernels that are built on tiles.py.
_LIST_BLOCK = 1024

# The ledger is a call's int64 counters, which start at 0. These are its entries.
STATUS = tl.constexpr(0)  # Whether anything was bad.
BAD_LAYOUT = tl.constexpr(1)
LISTED = tl.constexpr(2)  # Per class, its groups; above bit 32 of the last, their runs of WIDEST.
LEDGER_SIZE = LISTED.value + len(BOUNDS.value)


class Batch(NamedTuple):
    """The first argument of every kernel that works on groups. Absent tensors are None."""

    offsets: tl.tensor
    order: tl.tensor  # The position of each slot, where ids scatter the groups.
    mask: tl.tensor
    lists: tl.tensor
    ledger: tl.tensor
    groups: Int64
    rollouts: Int64
    width: Int64  # The size of a dense group.


class Rows(NamedTuple):
    """A tile's groups: the entries of a list, or the dense groups, from `first` and below `end`."""

    listed: Any
    first: Any
    end: Any


@triton.jit
def class_list(batch: Batch, INDEX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a class's list begins, and its room. After the last are its groups' first runs."""
    listed, room = batch.lists, batch.groups.to(tl.int64)
    for index in tl.static_range(INDEX):
        listed += room
        room = batch.rollouts.to(tl.int64) // BOUNDS[index if index < LARGE else LARGE - 1]
    return listed, room


@kernel
def list_groups(batch: Batch, smallest: tl.int64, largest: tl.int64, BLOCK: tl.constexpr) -> None:
    """Checks the offsets and appends each group to its class's list. Programs come in any order."""
    offsets, ledger, groups, rollouts = batch.offsets, batch.ledger, batch.groups, batch.rollouts
    first = tl.program_id(0).to(tl.int64) * BLOCK
    if batch.order is not None:  # Ids have room for a group per rollout; spare ones come last.
        if tl.load(offsets + first) == rollouts:
            return
    group = first + tl.arange(0, BLOCK)
    live = group < groups
    start, end = tl.load(offsets + group, live, 0), tl.load(offsets + group + 1, live, 0)
    bad = tl.max(((end < start) | (end - start > largest)).to(tl.int32)) > 0
    if bad | (tl.load(offsets) != 0) | (tl.load(offsets + groups) != rollouts):
        tl.store(ledger + STATUS, 1)
        tl.store(ledger + BAD_LAYOUT, 1)
    else:
        size = tl.where(live, end - start, -1).to(tl.int32)
        for index in tl.static_range(LARGE + 1):
            least = smallest if index == 0 else BOUNDS[index - 1] + 1
            member = (size >= least) & (size <= BOUNDS[index])
            if index == LARGE:  # One atomic takes both, so first runs ascend along the list.
                adds = tl.where(member, tl.cdiv(size.to(tl.int64), WIDEST) * 2**32 + 1, 0)
            else:
                adds = member.to(tl.int32)
            total = tl.sum(adds).to(tl.int64)
            if total != 0:
                before = tl.atomic_add(ledger + LISTED + index, total, sem="relaxed")
                before += tl.cumsum(adds, 0) - adds
                listed, room = class_list(batch, index)
                entry = before & 0xFFFFFFFF if index == LARGE else before
                tl.store(listed + entry, group, member & (entry < room))
                if index == LARGE:
                    tl.store(listed + room + entry, before >> 32, member & (entry < room))


@triton.jit
def has_bad_layout(batch: Batch) -> tl.tensor:
    return False if batch.offsets is None else tl.load(batch.ledger + BAD_LAYOUT) != 0


@triton.jit
def count_listed(batch: Batch, INDEX: tl.constexpr) -> tl.tensor:
    """A class's counter. Bad offsets leave no groups, so nothing is read or written by them."""
    return tl.where(has_bad_layout(batch), 0, tl.load(batch.ledger + LISTED + INDEX))


@triton.jit
def for_each_tile(
    visit: tl.constexpr, batch: Batch, job: tl.tuple, CLASSES: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    """Calls ``visit(batch, job, rows, BOUND, GROUPS)`` for each of this program's tiles."""
    program = tl.program_id(0).to(tl.int64)
    if batch.offsets is None:
        visit(batch, job, Rows(None, program * GROUPS[0], batch.groups), CLASSES[0], GROUPS[0])
    else:
        for index in tl.static_range(len(CLASSES)):
            listed, end = class_list(batch, index)[0], count_listed(batch, index)
            if index == LARGE:
                end &= 0xFFFFFFFF
            first = program * GROUPS[index]
            while first < end:
                visit(batch, job, Rows(listed, first, end), CLASSES[index], GROUPS[index])
                first += tl.num_programs(0).to(tl.int64) * GROUPS[index]


@triton.jit
def find_groups(
    batch: Batch, rows: Rows, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For rows of a tile: the group's number, first slot and size, and whether there is one."""
    live = row < tl.minimum(rows.end - rows.first, WIDEST).to(tl.int32)
    if batch.offsets is None:
        width = batch.width.to(tl.int32)
        group, size = rows.first + row, tl.where(live, width, 0)
        start = rows.first * width + row * width  # Only small groups share a tile.
    else:
        has_all = rows.end == batch.groups  # As most batches' one class does. It needs no list.
        group = tl.load(rows.listed + rows.first + row, tl.where(has_all, False, live), 0)
        group = tl.where(has_all, rows.first + row, group)
        start = tl.load(batch.offsets + group, live, 0)
        size = (tl.load(batch.offsets + group + 1, live, 0) - start).to(tl.int32)
    return group, start, size, live


@triton.jit
def find_positions(
    batch: Batch, start: tl.tensor, slot: tl.tensor, inside: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    if batch.order is None:
        return start + slot
    else:
        return load_by_thread(batch.order, start + slot, inside, DEPTH)


@triton.jit
def find_rollouts(
    batch: Batch, start: tl.tensor, size: tl.tensor, slot: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For slots within groups: their positions, whether they exist, and whether they are kept."""
    inside = slot < size
    at = find_positions(batch, start, slot, inside, DEPTH)
    kept = inside
    if batch.mask is not None:
        kept = load_by_thread(batch.mask, at, inside, DEPTH) != 0
    return at, inside, kept


@triton.jit
def count_kept(batch: Batch, kept: tl.tensor, slots_left: tl.tensor) -> tl.tensor:
    if batch.mask is None:
        # No load ties `kept` to a layout, so Triton 3.6 would have every thread sum all of it.
        return tl.minimum(tl.maximum(slots_left, 0), kept.shape[1]).to(tl.int32)
    else:
        return tl.sum(kept.to(tl.int32), 1, keep_dims=True)


@triton.jit
def report(batch: Batch, bad: tl.tensor, ENTRY: tl.constexpr = STATUS) -> None:
    tl.store(batch.ledger + ENTRY + tl.zeros(bad.shape, tl.int32), 1, bad != 0)


@triton.constexpr_function
def tile_width(bound: int) -> int:
    return min(bound, WIDEST.value)


@triton.constexpr_function
def tile_depth(bound: int) -> int:
    """Places per thread, for tiles.py. Four threads to a group make half a sector of float32."""
    return min(bound // 4, WIDEST.value // THREADS.value)


def groups_per_tile(bound: int) -> int:
    return THREADS.value * tile_depth(bound) // tile_width(bound)


class Schedule:
    """A batch's groups on the device, and the ledger of the call."""

    def __init__(
        self, values: Tensor, layout: Layout, *, per_group: bool = False, extra_counters: int = 0
    ) -> None:
        """With `per_group`, the count of groups is exact and empty groups are visited too."""
        rollouts, offsets, order, lists = values.numel(), flat(layout.offsets), None, None
        ledger = values.new_zeros(LEDGER_SIZE + extra_counters, dtype=torch.int64)
        if layout.group_ids is not None:
            order, numbers = sort_ids(layout.group_ids)
            offsets = offsets_of(numbers, count_groups(numbers) if per_group else rollouts)
        if offsets is None:
            groups, self.bound = math.prod(values.shape[:-1]), values.shape[-1]
            if self.bound > LARGEST_GROUP:
                raise ValueError(f"a group on the GPU may have at most {LARGEST_GROUP} rollouts")
        else:
            hint = LARGEST_GROUP if layout.max_group_size is None else layout.max_group_size
            groups, self.bound = len(offsets) - 1, min(hint, LARGEST_GROUP)
            rooms = [rollouts // bound for bound in BOUNDS.value[:-1]]
            lists = ledger.new_empty(groups + sum(rooms) + rooms[-1])

        # `bound` chooses the kernels, so it must not depend on the size of a flat batch.
        self.largest = min(self.bound, rollouts)
        self.is_dense, self.status = offsets is None, ledger[STATUS.value]
        mask = flat(layout.mask)
        self.batch = Batch(offsets, order, mask, lists, ledger, groups, rollouts, self.bound)
        if offsets is not None:
            programs = max(1, triton.cdiv(groups, _LIST_BLOCK))
            unmasked = self.batch._replace(mask=None)
            list_groups.launch(programs, unmasked, int(not per_group), self.largest, _LIST_BLOCK)

    @property
    def may_be_large(self) -> bool:
        return self.bound > WIDEST.value

    def launch(
        self,
        function: kernel,
        *arguments: Any,
        bounds: tuple[int, ...] = BOUNDS.value,
        tile: Callable[[int], int] = groups_per_tile,
        **named: Any,
    ) -> None:
        """Launches a kernel that calls `for_each_tile`, for those of the classes that can occur.

        `tile` gives the groups per tile for a class. Flat batches have a prefix of BOUNDS.
        """
        last = next((i for i, bound in enumerate(bounds) if bound >= self.bound), len(bounds) - 1)
        classes = bounds[last if self.is_dense else 0 : last + 1]
        groups = tuple(map(tile, classes))
        programs = triton.cdiv(self.batch.groups, groups[0])
        if not self.is_dense:  # A tile or two each, if the groups fill their classes.
            programs = triton.cdiv(self.batch.rollouts, WIDEST.value)
        function.launch(
            max(programs, 1), self.batch, *arguments, CLASSES=classes, GROUPS=groups, **named
        )
