"""A bitonic network in plain Triton, which puts each row of a tile in falling order.

A tag travels with each key: the rollout's slot, or -1 - slot if it is left out. So in a stable sort
the left out lose every tie, and padding, which has the last slots, comes after masked rollouts.
"""

import triton
import triton.language as tl

from ..runtime.batch import Batch, count_kept, find_rollouts, tile_depth
from ..runtime.numbers import INT64_MAX, beyond, is_good, log2, widen
from ..runtime.tiles import load_by_thread, partner, strided_slots


@triton.jit
def to_slots(tags: tl.tensor) -> tl.tensor:
    """Returns the slot behind each tag, whether or not its rollout is left out."""
    return tl.where(tags >= 0, tags, -1 - tags)


@triton.jit
def is_above(
    key: tl.tensor, tag: tl.tensor, other: tl.tensor, other_tag: tl.tensor, STABLE: tl.constexpr
) -> tl.tensor:
    """Whether a key sorts above another. With STABLE, the earlier of two ties is the lower."""
    if STABLE:
        return (key > other) | ((key == other) & (tag > other_tag))
    else:
        return key > other


@triton.jit
def _exchange(
    keys: tl.tensor,
    tags: tl.tensor,
    rising: tl.tensor,
    DISTANCE: tl.constexpr,
    STABLE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Makes one stage of the network: orders each pair of places that are DISTANCE apart."""
    others, other_tags = partner(keys, DISTANCE, DEPTH), partner(tags, DISTANCE, DEPTH)
    first = (tl.arange(0, keys.shape[1])[None, :] & DISTANCE) == 0
    above = is_above(keys, tag=tags, other=others, other_tag=other_tags, STABLE=STABLE)
    if STABLE and DISTANCE >= DEPTH:
        swap = above == (first == rising)
    else:  # Both of a pair ask the same question. Within a thread it is asked once.
        swap = (
            tl.where(
                first,
                above,
                is_above(others, tag=other_tags, other=keys, other_tag=tags, STABLE=STABLE),
            )
            == rising
        )
    return tl.where(swap, others, keys), tl.where(swap, other_tags, tags)


@triton.jit
def _sort(
    keys: tl.tensor, tags: tl.tensor, STABLE: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sorts each row's keys, falling, and moves the tags with them.

    Phases across threads are a loop that skips stages, so 1024 places compile 16 and not 55.
    """
    THREAD_PHASES: tl.constexpr = log2(DEPTH)
    STAGES: tl.constexpr = log2(keys.shape[1])
    place = tl.arange(0, keys.shape[1])[None, :]
    for thread_phase in tl.static_range(1, THREAD_PHASES + 1):
        for stage in tl.static_range(thread_phase - 1, -1, -1):
            keys, tags = _exchange(
                keys,
                tags,
                rising=place & 2**thread_phase != 0,
                DISTANCE=2**stage,
                STABLE=STABLE,
                DEPTH=DEPTH,
            )
    for phase in range(THREAD_PHASES + 1, STAGES + 1):
        rising = place // DEPTH >> (phase - THREAD_PHASES) & 1 != 0
        for stage in tl.static_range(STAGES - 1, -1, -1):
            if stage <= THREAD_PHASES or stage < phase:
                keys, tags = _exchange(
                    keys, tags, rising, DISTANCE=2**stage, STABLE=STABLE, DEPTH=DEPTH
                )
    return keys, tags


@triton.jit
def to_keys(values: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Returns widened rewards as keys. Bad ones become the highest, and the left out the lowest."""
    values = widen(values)
    if values.dtype == tl.int64:  # No int64 is spare, so the tags must part the left out.
        return tl.where(kept, values, -INT64_MAX - 1)
    else:
        far = beyond(values.dtype)
        return tl.where(kept, tl.where(is_good(values), values, far), -far)


@triton.jit
def sort_tile(
    batch: Batch,
    rewards: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    first_slot: tl.tensor,
    STABLE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads and sorts WIDTH slots of each group.

    Returns their keys, tags, and how many are kept.
    """
    DEPTH: tl.constexpr = tile_depth(WIDTH)
    slot = first_slot + strided_slots(WIDTH, DEPTH)
    at, inside, kept = find_rollouts(batch, start, size, slot, DEPTH)
    keys = to_keys(load_by_thread(rewards, at, inside, DEPTH), kept)
    tags = tl.where(kept, slot, -1 - slot)
    keys, tags = _sort(keys, tags, STABLE or keys.dtype == tl.int64, DEPTH)
    return keys, tags, count_kept(batch, kept, size - first_slot)
