"""Lists the groups of a large flat batch by class of size, on the device.

So nothing is padded to the largest group, nothing waits, and the number of launches does not depend
on the groups. Groups of the last class are also cut into runs of WIDEST slots, numbered across the
batch, so that many programs can share one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .batch import LARGEST_GROUP, WIDEST, Batch
from .launch import kernel

BOUNDS = tl.constexpr((16, 64, 256, WIDEST.value, LARGEST_GROUP))  # Each class's largest size.
LARGE = tl.constexpr(len(BOUNDS.value) - 1)
GROUPS_PER_PROGRAM = tl.constexpr(1024)

# A call's int64 counters, which start at 0.
BAD_LAYOUT = tl.constexpr(0)
LISTED = tl.constexpr(1)  # Per class, its groups; above bit 32 of the last, their runs.
STATUS = LISTED.value + len(BOUNDS.value)
COUNTERS = STATUS + 1


def list_room(groups: int, rollouts: int) -> int:
    rooms = [rollouts // bound for bound in BOUNDS.value[:-1]]
    return groups + sum(rooms) + rooms[-1]


@triton.jit
def class_list(batch: Batch, INDEX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a class's list begins, and its room. After the last are its groups' first runs."""
    listed, room = batch.lists, batch.groups.to(tl.int64)
    for index in tl.static_range(INDEX):
        listed += room
        room = batch.rollouts.to(tl.int64) // BOUNDS[index if index < LARGE else LARGE - 1]
    return listed, room


@triton.jit
def _append(
    batch: Batch, group: tl.tensor, size: tl.tensor, member: tl.tensor, INDEX: tl.constexpr
) -> None:
    if INDEX == LARGE:  # One atomic takes both, so first runs ascend along the list.
        adds = tl.where(member, tl.cdiv(size.to(tl.int64), WIDEST) * 2**32 + 1, 0)
    else:
        adds = member.to(tl.int32)
    before = tl.atomic_add(
        batch.counters + LISTED + INDEX, tl.sum(adds).to(tl.int64), sem="relaxed"
    )
    before += tl.cumsum(adds, 0) - adds
    listed, room = class_list(batch, INDEX)
    entry = before & 0xFFFFFFFF if INDEX == LARGE else before
    tl.store(listed + entry, group, member & (entry < room))
    if INDEX == LARGE:
        tl.store(listed + room + entry, before >> 32, member & (entry < room))


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@kernel
def list_groups(batch: Batch, smallest: tl.int64) -> None:
    """Checks the offsets and appends each group to its class's list. Programs come in any order."""
    offsets, counters, groups, rollouts = (
        batch.offsets,
        batch.counters,
        batch.groups,
        batch.rollouts,
    )
    first = tl.program_id(0).to(tl.int64) * GROUPS_PER_PROGRAM
    if batch.order is not None:  # Ids have room for a group per rollout; spare ones come last.
        if tl.load(offsets + first) == rollouts:
            return
    lane = tl.arange(0, GROUPS_PER_PROGRAM)
    group, live = first + lane, lane < tl.minimum(groups - first, GROUPS_PER_PROGRAM).to(tl.int32)
    bad = (tl.load(offsets) != 0) | (tl.load(offsets + groups) != rollouts)
    start, end = tl.load(offsets + group, live, 0), tl.load(offsets + group + 1, live, 0)
    size = (end - start).to(tl.int32)

    # A bit for each group's class. Then come one for groups that are left out, and one for bad.
    bit = tl.where(size < smallest.to(tl.int32), 2 * 2**LARGE, 1)
    for index in tl.static_range(LARGE):
        bit = tl.where(size > BOUNDS[index], 2 << index, bit)
    is_bad = (end < start) | ((end - start).to(tl.uint64) > tl.minimum(batch.width, rollouts))
    bit = tl.where(live, tl.where(is_bad, 4 * 2**LARGE, bit), 0)
    present = tl.reduce(bit, 0, _either)
    if bad | (present >= 4 * 2**LARGE):
        tl.store(batch.status, 1)
        tl.store(counters + BAD_LAYOUT, 1)
    else:
        for index in tl.static_range(LARGE + 1):
            if present & 1 << index != 0:
                if index < LARGE and present & present - 1 == 0:  # As is usual. It needs no scan.
                    count = tl.minimum(groups - first, GROUPS_PER_PROGRAM)
                    before = tl.atomic_add(counters + LISTED + index, count, sem="relaxed")
                    listed, room = class_list(batch, index)
                    fits = tl.where(before + count <= room, live, False)
                    tl.store(listed + before + lane, group, fits)
                else:
                    _append(batch, group, size, bit == 1 << index, index)


@triton.jit
def count_listed(batch: Batch, INDEX: tl.constexpr) -> tl.tensor:
    """A class's counter. Bad offsets leave no groups, so nothing is read or written by them."""
    count = tl.load(batch.counters + LISTED + INDEX)
    return tl.where(tl.load(batch.counters + BAD_LAYOUT) != 0, 0, count)


class SortedRun(NamedTuple):
    """A run, and its group."""

    group: Any
    start: Any
    size: Any
    first_run: Any  # The number of the group's first run.
    first: Any  # This run's first place in the group.


@triton.jit
def count_runs(batch: Batch) -> tl.tensor:
    if batch.offsets is None:
        return batch.groups.to(tl.int64) * tl.cdiv(batch.width.to(tl.int64), WIDEST)
    else:
        return count_listed(batch, LARGE) >> 32


@triton.jit
def find_run(batch: Batch, number: tl.tensor) -> SortedRun:
    if batch.offsets is None:
        size = batch.width.to(tl.int64)
        group = number // tl.cdiv(size, WIDEST)
        start, first_run = group * size, group * tl.cdiv(size, WIDEST)
    else:
        listed, room = class_list(batch, LARGE)
        entry, left = tl.zeros((), tl.int64), count_listed(batch, LARGE) & 0xFFFFFFFF
        while left > 1:
            half = left // 2
            entry += tl.where(tl.load(listed + room + entry + half) <= number, half, 0)
            left -= half
        group, first_run = tl.load(listed + entry), tl.load(listed + room + entry)
        start = tl.load(batch.offsets + group)
        size = tl.load(batch.offsets + group + 1) - start
    return SortedRun(group, start, size, first_run, (number - first_run) * WIDEST)
