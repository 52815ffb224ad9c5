"""What a kernel knows of its batch, and how it finds the rollouts of the groups that it is given.

The glossary in docs/kernels.md defines position, slot, place, tag and the other words used here.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .internals import constexpr_function
from .launch import Int64
from .tiles import THREADS, load_by_thread

WIDEST = tl.constexpr(1024)  # The most slots of one group in a tile. Larger groups are "large".
LARGEST_GROUP = 2**31 - 1  # Slots are int32.

# What a program is given at a time. See schedule.py.
TILES = tl.constexpr("a tile of groups")
PIECES = tl.constexpr("a piece of a large group")
GROUP = tl.constexpr("a group of a small batch")


class Batch(NamedTuple):
    """The first argument of every kernel that works on groups. Absent tensors are None."""

    ids: tl.tensor  # Only where the kernel groups them itself.
    offsets: tl.tensor
    order: tl.tensor  # The position of each slot, where ids scatter the groups.
    mask: tl.tensor
    lists: tl.tensor  # These two are explained in listing.py.
    counters: tl.tensor
    status: tl.tensor  # Set to 1 if anything is bad.
    scratch: tl.tensor  # int64.
    groups: Int64
    rollouts: Int64
    width: Int64  # The size of a dense group, or the most that a flat one may have.
    is_last: Int64  # Whether this is the last launch over the pieces.
    UNIT: tl.constexpr


class Rows(NamedTuple):
    """A tile's groups: the entries of a list, or the dense groups, from `first` and below `end`."""

    listed: Any
    first: Any
    end: Any


class Span(NamedTuple):
    """In place of Rows: some slots of one group, which are its only piece or one of several."""

    group: Any
    start: Any
    size: Any
    piece: Any
    pieces: Any
    first_piece: Any  # A number for piece 0, such that no two pieces of the batch share theirs.


@triton.jit
def find_groups(
    batch: Batch, rows: tl.tuple, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns each row's group, first slot and size, and whether the row holds a group at all.

    `rows` is Rows or a Span.
    """
    if batch.UNIT != TILES:
        group = rows.group + row
        start = rows.start + row
        size = rows.size + row
        live = row == 0
    else:
        live = row < tl.minimum(rows.end - rows.first, WIDEST).to(tl.int32)
        if batch.offsets is None:
            width = batch.width.to(tl.int32)
            group = rows.first + row
            size = tl.where(live, width, 0)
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
    """Returns where in the caller's tensors these slots of each group are."""
    if batch.order is None:
        return start + slot
    else:
        return load_by_thread(batch.order, start + slot, inside, DEPTH)


@triton.jit
def find_rollouts(
    batch: Batch, start: tl.tensor, size: tl.tensor, slot: tl.tensor, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the positions of slots within groups, which exist, and which are kept."""
    inside = slot < size
    at = find_positions(batch, start, slot, inside, DEPTH)
    kept = inside
    if batch.mask is not None:
        kept = load_by_thread(batch.mask, at, inside, DEPTH) != 0
    return at, inside, kept


@triton.jit
def count_kept(batch: Batch, kept: tl.tensor, slots_left: tl.tensor) -> tl.tensor:
    """Returns how many of each row's slots are kept, as a column."""
    if batch.mask is None:
        # No load ties `kept` to a layout, so Triton 3.6 would have every thread sum all of it.
        return tl.minimum(tl.maximum(slots_left, 0), kept.shape[1]).to(tl.int32)
    else:
        return tl.sum(kept.to(tl.int32), 1, keep_dims=True)


@triton.jit
def raise_flag(flag: tl.tensor, bad: tl.tensor) -> None:
    """Sets a flag in memory to 1 if any element of `bad` is set."""
    tl.store(flag + tl.full(bad.shape, 0, tl.int32), 1, bad != 0)


@constexpr_function
def tile_depth(width: int) -> int:
    """Returns the places per thread, for tiles.py.

    Four threads to a group make half a float32 sector.
    """
    return min(width // 4, WIDEST.value // THREADS.value)


def groups_per_tile(width: int) -> int:
    """Returns how many groups of this width fill a program's threads."""
    return THREADS.value * tile_depth(width) // width
