"""Cuts a large group into pieces, so that one huge group has the whole GPU.

A kernel that needs totals over a group is launched twice. In the first launch, each piece shares
its own totals. In the second, each gathers those of its group, in a fixed order, and goes on. A
group of one piece skips the first. No program waits for another, and no result depends on which
program took a piece.
"""

import triton
import triton.language as tl

from .batch import PIECES, WIDEST, Batch, Span
from .launch import cdiv
from .listing import SortedRun

SHORTEST = tl.constexpr(4 * WIDEST.value)
MOST = WIDEST  # Of one group, so that their totals are one tile.
_MOST_PROGRAMS = 2039  # Only a group's first runs stand for pieces. A prime spreads those evenly.


def may_split(size: int) -> bool:
    """Whether a group of this size has more than one piece."""
    return size >= 2 * SHORTEST.value


def room(rollouts: int) -> int:
    """Returns the scratch that one shared number of every piece needs."""
    return rollouts // SHORTEST.value


def programs(rollouts: int) -> int:
    """Returns how many programs to launch over the pieces."""
    return min(cdiv(rollouts, WIDEST.value), _MOST_PROGRAMS)


@triton.jit
def find(run: SortedRun) -> Span:
    """Returns the piece that has the run's number within its group. There may not be that many."""
    piece = (run.first // WIDEST).to(tl.int32)
    size = run.size.to(tl.int32)
    pieces = tl.maximum(tl.minimum(size // SHORTEST, MOST), 1)
    each = size // pieces // 32 * 32
    piece_size = tl.where(piece + 1 == pieces, size - piece * each, each)
    return Span(
        run.group,
        start=run.start + piece * each,
        size=piece_size,
        piece=piece,
        pieces=pieces,
        first_piece=run.start // SHORTEST,
    )


@triton.jit
def _row(batch: Batch, span: Span, row: tl.tensor) -> tl.tensor:
    """Returns the address of one shared number of the group's first piece."""
    return batch.scratch + row * (batch.rollouts.to(tl.int64) // SHORTEST) + span.first_piece


@triton.jit
def is_gathering(batch: Batch, span: Span) -> tl.tensor:
    """Whether this piece reads its group's totals from the others, in place of finding its own."""
    return (span.pieces > 1) & (batch.is_last != 0)


@triton.jit
def share(batch: Batch, span: Span, row: tl.tensor, value: tl.tensor) -> None:
    """Stores one of a piece's numbers for the second launch. The value is a tile of one element."""
    bits = value.to(tl.float64).to(tl.int64, bitcast=True) if value.dtype.is_floating() else value
    tl.store(_row(batch, span, row) + span.piece + tl.full(value.shape, 0, tl.int32), bits)


@triton.jit
def gather(batch: Batch, span: Span, row: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Loads what each piece of the group has shared.

    Spare places get `other`, which sets the type.
    """
    piece = tl.arange(0, MOST)[None, :]
    bits = tl.load(_row(batch, span, row) + piece, piece < span.pieces, 0)
    values = bits.to(tl.float64, bitcast=True) if other.dtype.is_floating() else bits
    return tl.where(piece < span.pieces, values.to(other.dtype), other)


@triton.jit
def combine(
    batch: Batch, span: Span, row: tl.tensor, value: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """Returns a group's "sum", "min" or "max" of a value in the last launch, and shares it in the
    first.

    A piece that gathers passes the identity.

    Any other unit is a whole group already.
    """
    if batch.UNIT == PIECES:
        if batch.is_last == 0:
            share(batch, span, row, value)
        elif span.pieces > 1:
            values = gather(batch, span, row, value)
            if HOW == "sum":
                value = tl.sum(values, 1, keep_dims=True)
            elif HOW == "min":
                value = tl.min(values, 1, keep_dims=True)
            else:
                tl.static_assert(HOW == "max")
                value = tl.max(values, 1, keep_dims=True)
    return value
