"""How a program finds its groups in a small flat batch, so that a call is one launch.

Every program reads all the offsets or all the ids, which is cheap at this size and needs no word
from any other. With offsets, programs take the groups in turn. With ids, a program takes the ids
that hash to it, in ascending order, and lists each one's positions in its own stretch of `order`:

    ids  7 4 7 9 4        owners  1 0 1 0 0        order  1 4 | 3 | 0 2
                                                          program 0   program 1

A group by ids is numbered by where its list begins.
"""

import triton
import triton.language as tl

from ...._core.limits import SMALL_BATCH
from .batch import Batch, Span
from .numbers import INT64_MAX
from .tiles import THREADS

STEP = THREADS  # The slots that a program takes at a time.
_SCAN = tl.constexpr(4 * THREADS.value)


def fits(rollouts: int, groups: int) -> bool:
    """Whether a flat batch is small enough for one launch."""
    return rollouts <= SMALL_BATCH and groups <= SMALL_BATCH


@triton.jit
def has_bad_offsets(batch: Batch) -> tl.tensor:
    """Whether the offsets fall, start or end wrongly, or make a group above the bound."""
    bad = tl.full((_SCAN,), 0, tl.int32)
    first = 0
    while first <= batch.groups:  # Before the first bound stands a 0.
        at = first + tl.arange(0, _SCAN)
        live = at <= batch.groups
        start = tl.load(batch.offsets + at - 1, live & (at > 0), 0)
        end = tl.load(batch.offsets + at, live, 0)
        wrong = (end < start) | (end - start > tl.where(at > 0, batch.width, 0))
        bad |= (wrong | ((at == batch.groups) & (end != batch.rollouts))).to(tl.int32)
        first += _SCAN
    return tl.max(bad) != 0


@triton.jit
def group_at(batch: Batch, group: tl.tensor) -> Span:
    """Returns a group of a batch with offsets, as one Span."""
    start = tl.load(batch.offsets + group).to(tl.int32)
    size = tl.load(batch.offsets + group + 1).to(tl.int32) - start
    return Span(group, start, size, piece=0, pieces=1, first_piece=0)


@triton.jit
def _owner(ids: tl.tensor) -> tl.tensor:
    """Returns the program that takes each id, by a hash that spreads consecutive ids evenly."""
    mixed = (ids.to(tl.uint32) + (ids >> 32).to(tl.uint32) * 0x6A09E667) * 0x9E3779B9
    return (mixed >> 16).to(tl.int32) * tl.num_programs(0) >> 16


@triton.jit
def scan_ids(
    batch: Batch, wanted: tl.tensor, start: tl.tensor, is_first: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Lists the positions of an id from `start` on, or at first only counts other programs' ids.

    Returns how many it listed, how many rollouts earlier programs have, and this program's next id,
    if it has one.
    """
    size = 0
    first = 0
    rollouts = batch.rollouts.to(tl.int32)
    tally = tl.full((_SCAN,), 0, tl.int32)
    following = tl.full((_SCAN,), INT64_MAX, tl.int64)
    while first < rollouts:
        at = first + tl.arange(0, _SCAN)
        ids = tl.load(batch.ids + at, at < rollouts, 0)
        owner = tl.where(at < rollouts, _owner(ids) - tl.program_id(0), 1)
        is_later = (owner == 0) & ((ids > wanted) | is_first)
        following = tl.where(is_later & (ids < following), ids, following)
        tally += tl.where(owner < 0, 1 << 16, is_later.to(tl.int32))
        member = ((owner == 0) & ~is_later & (ids == wanted)).to(tl.int32)
        found = tl.sum(member)
        if found > 0:
            tl.store(batch.order + start + size - 1 + tl.cumsum(member, 0), at, member != 0)
        size, first = size + found, first + _SCAN
    total = tl.sum(tally)
    return size, total >> 16, tl.min(following), total & 0xFFFF != 0
