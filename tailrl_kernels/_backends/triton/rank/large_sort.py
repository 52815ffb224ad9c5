"""Sorts the groups that are wider than a tile: each run of WIDEST slots, and then merges of runs.

Runs are numbered across the batch, and programs stride over them, so one huge group fills the GPU.
Keys and tags go back and forth between two scratch rows. The number of merging passes is fixed by
the host, and each group merges as many runs at a time as it must to finish within them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.batch import WIDEST, Batch
from ..runtime.launch import Int64, kernel
from ..runtime.listing import SortedRun, count_runs, find_run
from ..runtime.numbers import bit_length
from .network import is_above, sort_tile


def sorted_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of the keys for rewards of this type, as `widen` makes them."""
    if dtype in (torch.int32, torch.int64):
        return torch.int64
    return dtype if dtype is torch.float64 else torch.float32


def pairwise_passes(size: int) -> int:
    """Returns how often a group's runs must be merged in pairs."""
    return (max(size - 1, 0) // WIDEST.value).bit_length()


class Sorted(NamedTuple):
    """The scratch of the sort."""

    keys: tl.tensor  # Two rows, each with a place per rollout.
    tags: tl.tensor
    kept: tl.tensor  # With a mask, each group's N, at the number of its first run.
    passes: Int64


@triton.jit
def _plan_merges(size: tl.tensor, passes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A group merges 2^bits runs at a time. Returns those bits, and the passes that it takes."""
    doublings = bit_length((size - 1) // WIDEST)
    bits = tl.cdiv(doublings, passes.to(tl.int32))
    return bits, tl.cdiv(doublings, bits)


@triton.jit
def find_sorted(
    batch: Batch, scratch: Sorted, run: SortedRun
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a group's keys and tags after the last pass, falling, and how many are kept."""
    at = _plan_merges(run.size, scratch.passes)[1] % 2 * batch.rollouts.to(tl.int64) + run.start
    n = run.size if scratch.kept is None else tl.load(scratch.kept + run.first_run).to(tl.int64)
    return scratch.keys + at, scratch.tags + at, n


@kernel
def sort_runs(batch: Batch, scratch: Sorted, rewards: tl.tensor) -> None:
    """Sorts each run by itself into the scratch's first row, and counts its kept rollouts."""
    number = tl.program_id(0).to(tl.int64)
    runs = count_runs(batch)
    while number < runs:
        run = find_run(batch, number)
        size, first = run.size.to(tl.int32), run.first.to(tl.int32)
        keys, tags, kept = sort_tile(
            batch, rewards, run.start, size, first_slot=first, STABLE=True, WIDTH=WIDEST
        )
        place = first + tl.arange(0, WIDEST)
        tl.store(scratch.keys + run.start + place, tl.ravel(keys), place < size)
        tl.store(scratch.tags + run.start + place, tl.ravel(tags), place < size)
        if scratch.kept is not None:
            tl.atomic_add(scratch.kept + run.first_run, tl.sum(kept), sem="relaxed")
        number += tl.num_programs(0)


@triton.jit
def _count_above(
    keys: tl.tensor, tags: tl.tensor, size: tl.tensor, key: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Returns how many of `size` falling keys are above each key.

    Neighbours probe the same sectors.
    """
    above = tl.zeros_like(tag)
    left = size.to(tl.uint32) + 1
    while left > 1:
        half = (left // 2).to(tl.int32)
        # Only a tie needs the tag, but a load that waited to know would be a second trip to memory.
        other, other_tag = tl.load(keys + above + (half - 1)), tl.load(tags + above + (half - 1))
        above += tl.where(
            is_above(other, tag=other_tag, other=key, other_tag=tag, STABLE=True), half, 0
        )
        left -= left // 2
    return above


@kernel
def merge_runs(batch: Batch, scratch: Sorted, step: tl.int64) -> None:
    """Makes one pass of merging, from one scratch row into the other.

    A key's new place is its place among those sorted with it, plus the keys above it in each of the
    sorted stretches that they are merged with.
    """
    number = tl.program_id(0).to(tl.int64)
    runs = count_runs(batch)
    while number < runs:
        run = find_run(batch, number)
        bits, passes = _plan_merges(run.size, scratch.passes)
        if step < passes:
            source = step % 2 * batch.rollouts.to(tl.int64) + run.start
            target = (step + 1) % 2 * batch.rollouts.to(tl.int64) + run.start
            keys, tags = scratch.keys + source, scratch.tags + source

            # The sorted stretch that holds this run, and the first of those that it is merged with.
            stretch = tl.full((), WIDEST, tl.int64) << (bits * step)
            home = run.first & -stretch
            sibling = run.first & -(stretch << bits)
            end = tl.minimum(sibling + (stretch << bits), run.size)
            place = run.first + tl.arange(0, WIDEST)
            inside = place < run.size
            key, tag = tl.load(keys + place, inside, 0), tl.load(tags + place, inside, 0)

            # Count the keys that come before each of this run's.
            merged = (place - home + sibling).to(tl.int32)
            while sibling < end:
                size = tl.where(sibling == home, 0, tl.minimum(stretch, end - sibling))
                merged += _count_above(
                    keys + sibling, tags=tags + sibling, size=size, key=key, tag=tag
                )
                sibling += stretch
            tl.store(scratch.keys + target + merged, key, inside)
            tl.store(scratch.tags + target + merged, tag, inside)
        number += tl.num_programs(0)
