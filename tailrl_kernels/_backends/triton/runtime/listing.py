"""Lists the groups of a large flat batch by class of size, on the device.

So nothing is padded to the largest group, nothing waits, and the number of launches does not depend
on the groups. Groups of the last class are also cut into runs of WIDEST slots, numbered across the
batch, so that many programs can share one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .batch import LARGEST_GROUP, WIDEST, Batch
from .internals import constexpr_function
from .launch import kernel
from .numbers import INT64_MAX, bit_length, log2

BOUNDS = tl.constexpr((16, 64, 256, WIDEST.value, LARGEST_GROUP))  # Each class's largest size.
LARGE = tl.constexpr(len(BOUNDS.value) - 1)
GROUPS_PER_PROGRAM = tl.constexpr(512)

# A call's int64 counters, which start at 0.
BAD_LAYOUT = tl.constexpr(0)
LISTED = tl.constexpr(1)  # Per class, its groups; above bit 32 of the last, their runs.
ID_TRAITS = tl.constexpr(LISTED.value + len(BOUNDS.value))  # Three, which by_id.py sets.
STATUS = ID_TRAITS.value + 3
COUNTERS = STATUS + 1


def list_room(groups: int, rollouts: int) -> int:
    """Returns how many int64 the lists of all classes may need."""
    rooms = [rollouts // bound for bound in BOUNDS.value[:-1]]
    return groups + sum(rooms) + rooms[-1]


@constexpr_function
def class_of(width: int) -> int:
    """Returns the index of the class whose tiles have this width."""
    return sum(bound < width for bound in BOUNDS.value)


@triton.jit
def class_list(batch: Batch, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns where a class's list begins, and its room.

    After the last are its groups' first runs.
    """
    listed = batch.lists
    room = batch.groups.to(tl.int64)
    for below in tl.static_range(LARGE):
        listed += tl.where(below < index, room, 0)
        room = tl.where(below < index, batch.rollouts.to(tl.int64) >> log2(BOUNDS[below]), room)
    return listed, room


@triton.jit
def _append(
    batch: Batch, group: tl.tensor, size: tl.tensor, member: tl.tensor, index: tl.tensor
) -> None:
    """Appends the groups that are members of a class to its list.

    One atomic takes both a large group's entry and its runs, so first runs ascend.
    """
    runs = tl.where(index == LARGE, (size - 1) // WIDEST + 1, 0)
    adds = tl.where(member, (runs.to(tl.int64) << 32) + 1, 0)
    before = tl.atomic_add(batch.counters + LISTED + index, tl.sum(adds), sem="relaxed")
    before += tl.cumsum(adds, 0) - adds
    listed, room = class_list(batch, index)
    entry = before & tl.where(index == LARGE, 0xFFFFFFFF, INT64_MAX)
    tl.store(listed + entry, group, member & (entry < room))
    tl.store(listed + room + entry, before >> 32, (runs > 0) & member & (entry < room))


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Bitwise or, for tl.reduce."""
    return a | b


@kernel
def list_groups(batch: Batch, count: tl.tensor, smallest: tl.int64) -> None:
    """Checks the offsets and appends each group to its class's list. Programs come in any order.

    Ids have room for a group per rollout, and `count` says how many there are. The classes are a
    loop, since written out they took longer to compile than the rest of a first call.
    """
    offsets, counters, rollouts = batch.offsets, batch.counters, batch.rollouts
    groups = batch.groups if count is None else tl.load(count)
    first = tl.program_id(0).to(tl.int64) * GROUPS_PER_PROGRAM
    if count is not None:
        if first >= groups:
            return
    lane = tl.arange(0, GROUPS_PER_PROGRAM)
    in_block = tl.minimum(groups - first, GROUPS_PER_PROGRAM)
    group = first + lane
    live = lane < in_block.to(tl.int32)
    bad = (tl.load(offsets) != 0) | (tl.load(offsets + groups) != rollouts)
    start = tl.load(offsets + group, live, 0)
    end = tl.load(offsets + group + 1, live, 0)
    size = (end - start).to(tl.int32)

    # A bit for each group's class. Then come one for groups that are left out, and one for bad.
    bit = tl.where(size < smallest.to(tl.int32), 2 * 2**LARGE, 1)
    for below in tl.static_range(LARGE):
        bit = tl.where(size > BOUNDS[below], 2 << below, bit)
    is_bad = (end < start) | ((end - start).to(tl.uint64) > tl.minimum(batch.width, rollouts))
    bit = tl.where(live, tl.where(is_bad, 4 * 2**LARGE, bit), 0)
    present = tl.reduce(bit, 0, _either)

    # Flag a bad layout, or else append the groups: all at once if they are of one class.
    if bad | (present >= 4 * 2**LARGE):
        tl.store(batch.status, 1)
        tl.store(counters + BAD_LAYOUT, 1)
    elif (present & present - 1 == 0) & (present > 0) & (present < 2**LARGE):  # It needs no scan.
        only = bit_length(present) - 1
        before = tl.atomic_add(counters + LISTED + only, in_block, sem="relaxed")
        listed, room = class_list(batch, only)
        tl.store(listed + before + lane, group, tl.where(before + in_block <= room, live, False))
    else:
        index = tl.zeros((), tl.int32)
        while index <= LARGE:
            if present & 1 << index != 0:
                _append(batch, group, size, member=bit == 1 << index, index=index)
            index += 1


@triton.jit
def count_listed(batch: Batch, INDEX: tl.constexpr) -> tl.tensor:
    """Returns a class's counter, or 0 for bad offsets, so that no access goes by those."""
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
    """Returns how many runs of WIDEST slots the large groups have in all."""
    if batch.offsets is None:
        return batch.groups.to(tl.int64) * tl.cdiv(batch.width.to(tl.int64), WIDEST)
    else:
        return count_listed(batch, LARGE) >> 32


@triton.jit
def find_run(batch: Batch, number: tl.tensor) -> SortedRun:
    """Returns the run with this number. In a flat batch its group is found by bisection."""
    if batch.offsets is None:
        size = batch.width.to(tl.int64)
        group = number // tl.cdiv(size, WIDEST)
        start = group * size
        first_run = group * tl.cdiv(size, WIDEST)
    else:
        listed, room = class_list(batch, LARGE)
        entry = tl.zeros((), tl.int64)
        left = count_listed(batch, LARGE) & 0xFFFFFFFF
        while left > 1:
            half = left // 2
            entry += tl.where(tl.load(listed + room + entry + half) <= number, half, 0)
            left -= half
        group = tl.load(listed + entry)
        first_run = tl.load(listed + room + entry)
        start = tl.load(batch.offsets + group)
        size = tl.load(batch.offsets + group + 1) - start
    return SortedRun(group, start, size, first_run, first=(number - first_run) * WIDEST)
