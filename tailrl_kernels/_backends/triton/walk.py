"""For kernels that make several passes over each group, in any order within it.

A group that fits a tile is read once and kept in registers. A large one has a program to itself,
which reads it again for each pass, WIDEST slots at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .schedule import WIDEST, Batch, find_rollouts, tile_depth, tile_width
from .tiles import dealt_slots, load_by_thread, store_by_thread


class Slots(NamedTuple):
    """Some slots of each of a tile's groups."""

    at: Any
    inside: Any
    kept: Any


@triton.jit
def walk_length(size: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """How far a pass goes. For a tile it is one step, and the compiler drops the loop."""
    return tl.max(size).to(tl.int64) if BOUND > WIDEST else tl.full((), 1, tl.int64)


@triton.jit
def find_slots(
    batch: Batch, start: tl.tensor, size: tl.tensor, first: tl.tensor, BOUND: tl.constexpr
) -> Slots:
    slot = dealt_slots(tile_width(BOUND), tile_depth(BOUND))
    if BOUND > WIDEST:
        slot += first.to(tl.int32)
    at, inside, kept = find_rollouts(batch, start, size, slot, tile_depth(BOUND))
    return Slots(at, inside, kept)


@triton.jit
def read(values: tl.tensor, slots: Slots, live: tl.tensor = True) -> tl.tensor:
    """0 for all that is left out."""
    return load_by_thread(values, slots.at, slots.kept & live, tile_depth(slots.at.shape[1]))


@triton.jit
def write(results: tl.tensor, slots: Slots, values: tl.tensor) -> None:
    """0 for masked rollouts."""
    values = tl.where(slots.kept, values.to(results.dtype.element_ty), 0)
    store_by_thread(results, slots.at, values, slots.inside, tile_depth(slots.at.shape[1]))
