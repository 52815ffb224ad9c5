"""Hands groups to programs. A kernel gives `for_each_tile` a function, which visits each unit.

| batch               | unit                                                                     |
| ------------------- | ------------------------------------------------------------------------ |
| dense               | a tile of groups, one for each program                                   |
| flat and small      | a group, which the program finds for itself (small.py)                   |
| flat and large      | a tile of groups of one class of size (listing.py); programs stride      |
| groups above WIDEST | in launches of their own, a piece of a group (pieces.py), or rank's runs |
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._core.types import Layout
from . import by_id, forecast, listing, pieces, small
from .batch import GROUP, LARGEST_GROUP, PIECES, TILES, WIDEST, Batch, Rows, Span, groups_per_tile
from .devices import Device
from .launch import cdiv, flat, kernel
from .listing import BAD_LAYOUT, LISTED, class_list, class_of, count_runs, find_run
from .numbers import log2

TILE_BOUNDS = listing.BOUNDS.value[:-1]
_WIDEST = WIDEST.value
_ONE_GROUP = (small.STEP.value,), (1,)


class Classes:
    """The tiles of a kernel: for each class of size, its width and how many groups a tile has."""

    def __init__(self, widths: tuple[int, ...], groups: Callable[[int], int]) -> None:
        tiles = [(width, groups(width)) for width in widths]
        self.widest = widths[-1]
        # By the bit length of the largest slot, and by a bit for each class that may occur.
        last = [sum(width < 1 << bits for width in widths[:-1]) for bits in range(32)]
        self.dense = [tuple(zip(tiles[i], strict=True)) for i in last]
        self.flat = [
            tuple(zip(*(tile for i, tile in enumerate(tiles) if bits >> i & 1), strict=True))
            for bits in range(2 ** len(TILE_BOUNDS))
        ]


PLAIN_CLASSES = Classes(TILE_BOUNDS, groups_per_tile)


@triton.jit
def has_bad_layout(batch: Batch) -> tl.tensor:
    """Whether the layout is bad. It cannot know of a small batch's ids: see `Schedule.poison`.

    The answer is the same in every program.
    """
    if batch.offsets is None:
        return False
    elif batch.UNIT == GROUP:
        return small.has_bad_offsets(batch)
    else:
        return tl.load(batch.counters + BAD_LAYOUT) != 0


@triton.jit
def _visit_listed(
    visit: tl.constexpr,
    batch: Batch,
    job: tl.tuple,
    held: tl.tensor,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Visits this program's tiles of a listed batch, and returns whether the layout is bad.

    Tiles are numbered through the classes. The counters are read anew, to spare registers.
    """
    tile = tl.program_id(0).to(tl.int64)
    has_more = True
    is_broken = False
    while has_more:
        # Find the class that this tile's number falls in, and the tile's groups in its list.
        chosen = 0
        first = tile
        end = tile
        passed = tile * 0
        is_broken = has_bad_layout(batch)  # Here, it shares the counters' trip to memory.
        for index in tl.static_range(len(CLASSES)):
            count = tl.load(batch.counters + LISTED + class_of(CLASSES[index]))
            is_reached = tile >= passed
            chosen = tl.where(is_reached, 1 << index, chosen)
            end = tl.where(is_reached, count, end)
            first = tl.where(is_reached, (tile - passed) * GROUPS[index], first)
            passed += count + GROUPS[index] - 1 >> log2(GROUPS[index])
        passed = tl.where(is_broken, 0, passed)
        chosen = tl.where(tile < passed, chosen, 0)
        tile += tl.num_programs(0)
        has_more = tile < passed
        for index in tl.static_range(len(CLASSES)):
            if chosen & 1 << index != 0:  # Equalities would become an indirect branch.
                rows = Rows(class_list(batch, class_of(CLASSES[index]))[0], first, end)
                visit(batch, job, held, rows, CLASSES[index], GROUPS[index])
    return is_broken


@triton.jit
def _visit_class_by_class(
    visit: tl.constexpr,
    batch: Batch,
    job: tl.tuple,
    held: tl.tensor,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Visits this program's tiles of a listed batch, one class after the other.

    That takes a trip to memory for each class, but ptxas holds one class's loop invariants at a
    time.
    """
    for index in tl.static_range(len(CLASSES)):
        end = listing.count_listed(batch, class_of(CLASSES[index]))
        first = tl.program_id(0).to(tl.int64) * GROUPS[index]
        while first < end:
            rows = Rows(class_list(batch, class_of(CLASSES[index]))[0], first, end)
            visit(batch, job, held, rows, CLASSES[index], GROUPS[index])
            first += tl.num_programs(0).to(tl.int64) * GROUPS[index]


@triton.jit
def for_each_tile(
    visit: tl.constexpr,
    batch: Batch,
    job: tl.tuple,
    held: tl.tensor,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
    IS_CROWDED: tl.constexpr = False,
) -> tl.tensor:
    """Calls ``visit(batch, job, held, rows, WIDTH, GROUPS)`` for each of this program's units.

    `job` is a record, and `held` a scalar that the kernel has made, or None. Returns
    `has_bad_layout`; then there were no units. IS_CROWDED is for a kernel short of registers.
    """
    is_broken = False if batch.UNIT == TILES else has_bad_layout(batch)
    if batch.UNIT == PIECES:
        # Pieces of large groups.
        number = tl.program_id(0).to(tl.int64)
        runs = count_runs(batch)
        while number < runs:
            piece = pieces.find(find_run(batch, number))
            if (piece.piece < piece.pieces) & ((piece.pieces > 1) | (batch.is_last != 0)):
                visit(batch, job, held, piece, WIDEST, 1)
            number += tl.num_programs(0)
    elif batch.ids is not None:
        # A small batch by ids: the groups whose ids hash to this program.
        wanted = tl.full((), 0, tl.int64)
        start = 0
        is_first = True
        has_more = True
        while has_more:
            size, before, wanted, has_more = small.scan_ids(batch, wanted, start, is_first)
            tl.debug_barrier()
            if size > 0:
                tl.store(batch.status, 1, size > batch.width)
                tl.store(batch.counters + BAD_LAYOUT, 1, size > batch.width)
                visit(
                    batch,
                    job,
                    held,
                    Span(start, start, size, piece=0, pieces=1, first_piece=0),
                    small.STEP,
                    1,
                )
            start = tl.where(is_first, before, start + size)
            is_first = False
    elif batch.UNIT == GROUP:
        # A small batch by offsets: groups in turn.
        tl.store(batch.status, 1, is_broken)
        tl.store(batch.counters + BAD_LAYOUT, 1, is_broken)
        group = tl.program_id(0)
        while group < tl.where(is_broken, 0, batch.groups):
            visit(batch, job, held, small.group_at(batch, group), small.STEP, 1)
            group += tl.num_programs(0)
    elif batch.offsets is not None:
        # A large flat batch: tiles from the lists.
        if IS_CROWDED:
            _visit_class_by_class(visit, batch, job, held, CLASSES, GROUPS)
            is_broken = has_bad_layout(batch)
        else:
            is_broken = _visit_listed(visit, batch, job, held, CLASSES, GROUPS)
    else:
        # A dense batch: one tile.
        rows = Rows(None, tl.program_id(0).to(tl.int64) * GROUPS[0], batch.groups)
        visit(batch, job, held, rows, CLASSES[0], GROUPS[0])
    return is_broken


class Schedule:
    """A call's groups on the device, and its flag for bad values.

    Clearing a flag would be a launch. So a call that is going to read its flag borrows a clear one
    from the device, and gives it back once it has waited for the kernels and found it clear. No two
    calls then share a flag, on any thread or stream. A call that does not wait, as in a CUDA graph,
    owns a flag that nothing reads.
    """

    _is_borrowed = False
    _traits = forecast.EVERYTHING
    _forecast: tuple[Layout, int] | None = None

    def __init__(
        self,
        device: Device,
        values: Tensor,
        layout: Layout,
        validate: bool,
        *,
        per_group: bool = False,
        more_counters: int | None = None,
        scratch: int = 0,
    ) -> None:
        """Groups the batch on the device, which for a large flat one takes launches.

        Args:
            validate: Whether `verdict` is wanted.
            per_group: The count of groups is exact, and empty groups are visited too.
            more_counters: How many to add after those of listing.py. Unless this is None, the
                counters and `status` may be read on the device.
            scratch: In a small flat batch, the int64 to set aside per rollout, after the order.
        """
        offsets, ids, mask, hint = layout
        rollouts = values.numel()
        self.device = device
        self._validate = validate

        # The count of groups, and a bound on their size. Ids have room for a group per rollout.
        self.is_dense = is_dense = offsets is None and ids is None
        if is_dense:
            bound = values.shape[-1]
            if bound > LARGEST_GROUP:
                raise ValueError(f"a group on the GPU may have at most {LARGEST_GROUP} rollouts")
            groups = rollouts // bound if bound else math.prod(values.shape[:-1])
        else:
            groups = rollouts if offsets is None else offsets.numel() - 1
            bound = LARGEST_GROUP if hint is None else min(hint, LARGEST_GROUP)
        self.is_small = is_small = not is_dense and small.fits(rollouts, groups)
        is_listed = not (is_dense or is_small)
        is_by_hash = is_small and not per_group
        self._may_poison = is_by_hash and ids is not None and bound < rollouts and not validate

        # The counters, and the flag for bad values.
        if is_listed or more_counters is not None or self._may_poison:
            counters = values.new_zeros(listing.COUNTERS + (more_counters or 0), dtype=torch.int64)
            status = counters[listing.STATUS]
        elif validate:  # Of the counters, only BAD_LAYOUT would be written, with the status.
            counters = status = self._borrow(values)
        else:
            counters = status = values.new_empty(size=(), dtype=torch.int64)
        self.status = status
        # `bound` chooses the kernels, so it does not depend on the size of a flat batch.
        self.bound = bound
        if is_listed:
            self._plan(layout, int(not per_group))
        self.largest = self.bound if self.bound < rollouts else rollouts

        # Turn ids into offsets, unless the kernel does that itself, and list the groups by class.
        order = count = lists = room = None
        if ids is not None:
            ids = ids.contiguous()
            if not is_by_hash:
                noted = None if self._forecast is None else counters
                offsets, order, count = by_id.find_groups(device, ids, self._traits, noted)
                ids = None
                groups = int(count) if per_group else groups
        elif offsets is not None:
            offsets = offsets.contiguous()
        if is_listed:
            lists = values.new_empty(listing.list_room(groups, rollouts), dtype=torch.int64)
        elif is_small and (scratch or ids is not None):
            room = values.new_empty((1 + scratch) * rollouts, dtype=torch.int64)
            order = order if ids is None else room
        mask = None if mask is None else flat(mask)
        unit = GROUP if is_small else TILES
        self.batch = Batch(
            ids,
            offsets,
            order,
            mask,
            lists,
            counters,
            status,
            room,
            groups,
            rollouts,
            bound,
            1,
            unit,
        )
        if is_listed:
            programs = cdiv(groups, listing.GROUPS_PER_PROGRAM.value) or 1
            bare = self.batch._replace(order=None, mask=None)
            listing.list_groups.launch(device, programs, bare, count, int(not per_group))

    def _plan(self, layout: Layout, smallest: int) -> None:
        """Narrows the traits to allow for: by the caller's bound, or else by the forecast."""
        classes = 2 ** (1 + sum(self.bound > width for width in TILE_BOUNDS)) - 1
        if self._validate:
            self._forecast = layout, smallest
            self._traits = forecast.expect(self.device, layout, smallest)
            if layout.max_group_size is None:
                classes = self._traits & forecast.CLASSES or 1
                self.bound = listing.BOUNDS.value[classes.bit_length() - 1]
        self._traits = self._traits & ~forecast.CLASSES | classes
        forecast.note_planned(self._traits)

    def _borrow(self, values: Tensor) -> Tensor:
        """Takes a clear flag from the device, or makes one."""
        self._is_borrowed = True
        try:
            return self.device.clear_flags.pop()
        except IndexError:
            return values.new_zeros((), dtype=torch.int64)

    def confirm(self) -> bool:
        """Waits for the kernels and checks the forecast, if there was one.

        Call it after the last launch.

        Returns whether anything was bad, or False without a forecast.
        """
        if self._forecast is None:
            return False
        counters = self.batch.counters[: listing.COUNTERS].tolist()
        forecast.confirm(self.device, *self._forecast, self._traits, counters)
        return counters[listing.STATUS] != 0

    def verdict(self) -> bool:
        """Returns whether anything was bad, if that was asked for.

        Call it after the last launch.
        """
        if not self._validate:
            return False
        if self._forecast is not None:
            return self.confirm()
        if self.status.item():
            return True
        if self._is_borrowed:
            self.device.clear_flags.append(self.status)
        return False

    def poison(self, *results: Tensor) -> None:
        """Makes the results NaN if a small batch by ids has a group above `max_group_size`.

        The kernel cannot, since only one of its programs sees that group.
        """
        if self._may_poison:
            is_broken = self.batch.counters[BAD_LAYOUT.value] != 0
            for result in results:
                result.masked_fill_(is_broken, math.nan if result.is_floating_point() else False)

    def has_large(self, classes: Classes = PLAIN_CLASSES) -> bool:
        """Whether there may be groups that `launch` leaves out."""
        return not self.is_small and self.largest > classes.widest

    def launch(
        self,
        function: kernel,
        job: tuple[Any, ...],
        classes: Classes = PLAIN_CLASSES,
        threads: int = 128,
        registers: int = 255,
    ) -> None:
        """Launches ``function(batch, job, CLASSES, GROUPS)``, for the classes that can occur."""
        batch = self.batch
        if self.is_dense:
            if self.bound > classes.widest and batch.groups:
                return
            tiles = classes.dense[(self.bound - 1).bit_length() if self.bound else 0]
            programs = cdiv(batch.groups, tiles[1][0]) or 1
        elif self.is_small:  # Ids do not tell how many groups there are.
            groups = batch.groups if batch.ids is None else cdiv(batch.rollouts, 8)
            tiles = _ONE_GROUP
            programs = min(groups, 8 * self.device.multiprocessors) or 1
        else:  # A tile or two each, if the groups fill their classes.
            tiles = classes.flat[self._traits % len(classes.flat)]
            if not tiles:
                return
            programs = max(cdiv(batch.rollouts, _WIDEST), cdiv(batch.groups, _WIDEST), 1)
        widths, counts = tiles
        function.launch(
            self.device, programs, batch, job, widths, counts, threads=threads, registers=registers
        )

    def walk(
        self,
        function: kernel,
        job: tuple[Any, ...],
        shared: int = 0,
        classes: Classes = PLAIN_CLASSES,
    ) -> None:
        """Does `launch`, and then launches over the large groups' pieces.

        `shared` is how many numbers each piece may `pieces.share`.
        """
        self.launch(function, job, classes)
        if self.has_large():
            room = self.status.new_empty(shared * pieces.room(self.batch.rollouts))
            programs = pieces.programs(self.batch.rollouts)
            for is_last in (0, 1) if shared and pieces.may_split(self.largest) else (1,):
                batch = self.batch._replace(scratch=room, is_last=is_last, UNIT=PIECES)
                function.launch(self.device, programs, batch, job, (_WIDEST,), (1,))
