"""A bitonic network that puts each row of a tile in falling order."""

import triton
import triton.language as tl

from .numbers import INT64_MAX, is_good
from .tiles import opaque, partner


@triton.jit
def sortable(rewards: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Widened rewards. Bad ones become the highest and the left out the lowest, both finite."""
    if rewards.dtype == tl.int64:
        return tl.where(kept, rewards, -INT64_MAX - 1)
    else:
        beyond = tl.full((), 1e305 if rewards.dtype == tl.float64 else 1e38, rewards.dtype)
        return tl.where(kept, tl.where(is_good(rewards), rewards, beyond), -beyond)


@triton.jit
def to_tags(slots: tl.tensor, kept: tl.tensor, KEY: tl.constexpr) -> tl.tensor:
    """What travels with a key. No int64 is spare, so there the left out lose ties by their tags."""
    return tl.where(kept, slots, -1 - slots) if tl.int64 == KEY else slots


@triton.jit
def to_slots(tags: tl.tensor, KEY: tl.constexpr) -> tl.tensor:
    return to_tags(tags, tags >= 0, KEY)


@triton.jit
def is_above(
    key: tl.tensor, tag: tl.tensor, other: tl.tensor, other_tag: tl.tensor, STABLE: tl.constexpr
) -> tl.tensor:
    """With STABLE, the earlier of two ties is the lower."""
    if STABLE:
        return (key > other) | ((key == other) & (tag > other_tag))
    else:
        return key > other


@triton.jit
def sort_tagged(
    keys: tl.tensor, tags: tl.tensor, STABLE: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Stages between a thread's own places are most of them, and need no shuffle."""
    place = tl.arange(0, keys.shape[1])[None, :]
    for phase in tl.static_range(1, 11):
        if 2**phase <= keys.shape[1]:
            rising = (place & 2**phase) != 0
            for stage in tl.static_range(phase - 1, -1, -1):
                others, other_tags = partner(keys, 2**stage), partner(tags, 2**stage)
                first = (place & 2**stage) == 0
                if 2**stage < DEPTH:  # Both of a pair ask the same question, so it is asked once.
                    above = is_above(keys, tags, others, other_tags, STABLE)
                    below = is_above(others, other_tags, keys, tags, STABLE)
                    swap = tl.where(first, above, below) == rising
                    keys = tl.where(swap, others, keys)
                elif STABLE:
                    swap = is_above(keys, tags, others, other_tags, True) == (first == rising)
                    keys = tl.where(swap, others, keys)
                else:  # On a tie, both keep their own.
                    chosen = tl.where(
                        first == rising, tl.minimum(keys, others), tl.maximum(keys, others)
                    )
                    swap, keys = chosen != keys, chosen
                tags = tl.where(swap, other_tags, tags)
            keys, tags = opaque(keys), opaque(tags)
    return keys, tags


@triton.jit
def sort_bare(values: tl.tensor) -> tl.tensor:
    """Up to 16 values without tags: a stage is one minimum or maximum per value."""
    place = tl.arange(0, values.shape[1])[None, :]
    for phase in tl.static_range(1, 5):
        if 2**phase <= values.shape[1]:
            for stage in tl.static_range(phase - 1, -1, -1):
                others = partner(values, 2**stage)
                takes_low = ((place & 2**stage) != 0) ^ ((place & 2**phase) != 0)
                values = tl.where(takes_low, tl.minimum(values, others), tl.maximum(values, others))
    return values
