"""For kernels that make several passes over each group, in any order within it.

A tile of groups is read once and kept in registers. Any other unit is read again for each pass, a
tile's width at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .batch import PIECES, TILES, Batch, Span, find_positions, find_rollouts
from .pieces import is_gathering
from .tiles import THREADS, load_by_thread, store_by_thread, strided_slots


class Slots(NamedTuple):
    """Some slots of each of a tile's groups."""

    at: Any
    inside: Any
    kept: Any


@triton.jit
def walk_length(batch: Batch, rows: Span) -> tl.tensor:
    """Returns how many slots a pass covers.

    For a tile it is one step, and the compiler drops the loop.
    """
    return tl.full((), 1, tl.int32) if batch.UNIT == TILES else rows.size


@triton.jit
def totals_length(batch: Batch, rows: Span) -> tl.tensor:
    """The same for a pass that finds totals, which a piece makes in its first launch alone."""
    if batch.UNIT == PIECES:
        return tl.where(is_gathering(batch, rows), 0, rows.size)
    else:
        return walk_length(batch, rows)


@triton.jit
def finishes(batch: Batch, rows: Span, live: tl.tensor) -> tl.tensor:
    """Flags the live groups whose result this visit writes."""
    if batch.UNIT == PIECES:  # Not by &, since the interpreter mistypes a scalar comparison.
        live = tl.where((batch.is_last != 0) & (rows.piece == 0), live, False)
    return live


@triton.jit
def find_slots(
    batch: Batch, start: tl.tensor, size: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr
) -> Slots:
    """Returns the WIDTH slots of each group from slot `first` on."""
    DEPTH: tl.constexpr = start.shape[0] * WIDTH // THREADS
    slot = strided_slots(WIDTH, DEPTH)
    if batch.UNIT == TILES:
        at, inside, kept = find_rollouts(batch, start, size, slot, DEPTH)
    else:  # Spare lanes repeat the last slot, so no load needs a predicate. Short of those, ptxas
        # would wait for each load before it issues the next.
        inside = slot + first < size
        last = tl.minimum(slot + first, size - 1)
        at = find_positions(batch, start, slot=last, inside=_all(last), DEPTH=DEPTH)
        kept = inside
        if batch.mask is not None:
            kept &= load_by_thread(batch.mask, at, _all(at), DEPTH) != 0
    return Slots(at, inside, kept)


@triton.jit
def _all(like: tl.tensor) -> tl.tensor:
    """Returns True in the shape of a tensor."""
    return tl.full(like.shape, True, tl.int1)


@triton.jit
def read(batch: Batch, values: tl.tensor, slots: Slots, live: tl.tensor = True) -> tl.tensor:
    """Loads the values of some slots, with 0 for all that is left out."""
    DEPTH: tl.constexpr = slots.at.numel // THREADS
    if batch.UNIT == TILES:
        return load_by_thread(values, slots.at, slots.kept & live, DEPTH)
    else:
        loaded = load_by_thread(values, slots.at, _all(slots.at) & live, DEPTH)
        return tl.where(slots.kept, loaded, tl.full((), 0, loaded.dtype))


@triton.jit
def write(results: tl.tensor, slots: Slots, values: tl.tensor) -> None:
    """Stores the results of some slots, with 0 for masked rollouts."""
    values = tl.where(slots.kept, values.to(results.dtype.element_ty), 0)
    store_by_thread(results, slots.at, values, live=slots.inside, DEPTH=slots.at.numel // THREADS)
