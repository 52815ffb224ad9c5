"""The fast path on NVIDIA GPUs, for rewards that float32 holds.

A tile is read with neighbouring threads on neighbouring rollouts, and each keeps its own rewards.
Through a table in shared memory, a team of LANES threads takes a whole group, up to 32 places each,
and sorts the bare values in registers. It writes them back, with each place's result in a second
table. Every rollout then finds its reward by binary search and takes the result beside it:

    own      3  0  1  1        sorted   0   1   1   3        found    3   0   1   1
                               results  a   b   b'  c        stored   c   a   b   b

So nothing travels with a reward, loads and stores are coalesced, and ties, which all find the first
of their places, get the same bits.

A gradient needs stable ranks. So the place that a rollout found and its own cell make one number,
(3, 0) (0, 1) (1, 2) (1, 3) above, and a second sort of those gives each place its rollout's cell.
"""

import triton
import triton.language as tl

from ..runtime import ptx
from ..runtime.batch import Batch, Rows, find_groups, raise_flag
from ..runtime.devices import Device
from ..runtime.internals import constexpr_function
from ..runtime.launch import fill, kernel
from ..runtime.numbers import beyond, is_good, log2, widen
from ..runtime.schedule import TILE_BOUNDS, Classes, for_each_tile
from .teams import (
    best_of,
    harmonic_gradients,
    harmonic_terms,
    never_falling,
    running_sums,
    table_terms,
    top_place,
)
from .weights import ADVANTAGES, BEST_OF_K, GRADIENTS, HARMONIC, TABLE, RankJob, is_bad_size, within

# After a flat batch's tables stands a directory: each group's size above its start, as an int64.
# With ids, each place's position follows, or -1.
_SIZE_BIT = tl.constexpr(48)
_DIRECTORY = tl.constexpr(8 * 64)
_CELL_BITS = tl.constexpr(15)  # Of a cell's offset in its table.
_NEEDS_MORE_REGISTERS = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))


@constexpr_function
def program_threads(width: int) -> int:
    """Returns the threads of a program whose groups have this width."""
    return max(64, width // 32)


def _dense_depth(width: int) -> int:
    """Returns the places that a thread sorts in a dense tile.

    Deeper threads shuffle less, but take registers from the warps that hide memory's latency.
    """
    return min(width, 16 if width <= 256 else 32)


DENSE = Classes(
    tuple(2**i for i in range(2, 13)), lambda n: program_threads(n) * _dense_depth(n) // n
)
FLAT = Classes(TILE_BOUNDS, lambda width: 64 * 16 // width)


def resources(device: Device, batch: Batch, job: RankJob) -> tuple[int, int]:
    """Returns a launch's threads, and the fewest registers for each with which no variant spills.

    An SM has 24 warps at 80 registers, 20 at 96, 16 at 128 and 12 at 168.
    """
    is_lean = job.WEIGHTS is HARMONIC and job.PASS is ADVANTAGES and batch.order is None
    if batch.offsets is not None:
        return 64, 80 if is_lean else 128
    if batch.mask is not None and (batch.width <= 128 or device.target.arch >= 100):
        is_lean = False
    if batch.width <= 256:
        needs_more = batch.width <= 64 and (_NEEDS_MORE_REGISTERS or device.target.arch < 90)
        is_leanest = batch.mask is None and not needs_more
        return 64, (80 if is_leanest else 96) if is_lean else 128
    return 64 if batch.width <= 2048 else 128, 128 if is_lean and batch.width > 512 else 168


@triton.jit
def _strided_cell(table: tl.tensor, place: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Returns `ptx.cell`, split so that the compiler sees an address a thread, plus constants."""
    return ptx.cell(table, place % THREADS) + ptx.cell(0, place // THREADS * THREADS)


@triton.jit
def _find_slots(
    directory: tl.tensor, place: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each place's slot from the start of a flat batch, and whether it exists."""
    THREADS: tl.constexpr = program_threads(WIDTH)
    lane = ptx.thread_of(place, THREADS)
    turn = place // THREADS * THREADS
    entry = ptx.load_shared_long(directory + lane // WIDTH * 8 + turn // WIDTH * 8)
    lane, turn = lane % WIDTH, turn % WIDTH
    return (entry & 2**_SIZE_BIT - 1) + lane + turn, turn < (entry >> _SIZE_BIT).to(tl.int32) - lane


@triton.jit
def _locate(
    batch: Batch, rows: Rows, directory: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns an origin, each place's position from there, and whether it exists.

    They are flat, which makes Triton stride them: neighbouring threads get neighbouring ones.
    """
    THREADS: tl.constexpr = program_threads(WIDTH)
    if batch.offsets is None:  # Positions are then int32.
        row = tl.arange(0, GROUPS)[:, None]
        slot = tl.arange(0, WIDTH)[None, :]
        size = find_groups(batch, rows, row)[2]
        start = row * batch.width.to(tl.int32)
        # Split as in `_strided_cell`.
        lane = slot % THREADS
        turn = slot // THREADS * THREADS
        return rows.first * batch.width, tl.ravel(start + lane + turn), tl.ravel(turn < size - lane)
    else:
        place = tl.arange(0, GROUPS * WIDTH)
        if batch.order is None:
            at, inside = _find_slots(directory, place, WIDTH)
        else:
            at = ptx.load_shared_long(directory + _DIRECTORY + 8 * place)
            inside = at >= 0
        return 0, at, inside


@triton.jit
def read_rewards(
    batch: Batch,
    job: RankJob,
    origin: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    IS_TILE: tl.constexpr = False,
) -> tl.tensor:
    """Loads rewards, with `beyond` for all that is left out, so that it sorts last.

    With IS_TILE, no position in `at` is beyond its length.
    """
    padding = beyond(tl.float32)
    if batch.mask is None and job.rewards.dtype.element_ty == tl.float32:
        return tl.load(job.rewards + origin + at, inside, padding)
    elif batch.mask is None:
        return tl.where(inside, widen(tl.load(job.rewards + origin + at, inside)), padding)
    else:
        # A thread has seven predicates, and short of those ptxas waits for a few loads at a time.
        # But spare places of a dense tile may read the next group, so only the last tiles need any.
        if IS_TILE and origin + at.numel <= batch.rollouts:
            loaded, mask = tl.load(job.rewards + origin + at), tl.load(batch.mask + origin + at)
        else:
            loaded = tl.load(job.rewards + origin + at, inside)
            mask = tl.load(batch.mask + origin + at, inside)
        # NaN and the highest bad rewards become one that is still bad, but is below padding.
        return tl.where(inside & (mask != 0), tl.minimum(widen(loaded), padding / 2), padding)


@triton.jit
def _count_kept(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns how many of a sorted row's places hold a reward, and not padding."""
    padding = beyond(tl.float32)
    found = ptx.search(row, padding, WIDTH)
    return ptx.place_of(row, found) + (ptx.load_shared(found) < padding).to(tl.int32)


@triton.jit
def _visit(
    batch: Batch,
    job: RankJob,
    shared: tl.tensor,
    rows: Rows,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Computes one tile's results."""
    THREADS: tl.constexpr = program_threads(WIDTH)
    LANES: tl.constexpr = THREADS // GROUPS
    DEPTH: tl.constexpr = WIDTH // LANES
    SECOND: tl.constexpr = 4 * ptx.table_words(THREADS * DEPTH)  # From a reward to its result.
    tl.static_assert(DEPTH <= 32, "a thread's places lie between two pads")
    table = shared
    thread = tl.arange(0, THREADS)
    place = tl.arange(0, THREADS * DEPTH)
    if batch.offsets is not None:  # Or every class's addresses would be held throughout the loop.
        table = ptx.pin(shared)
        thread = ptx.thread_of(thread, THREADS)
    directory = table + 2 * SECOND
    lane = thread % LANES
    group, start, n, live = find_groups(batch, rows, thread // LANES)
    if batch.offsets is not None:  # Each team looks up one group, for all who will read it.
        entry = start + (n.to(tl.int64) << _SIZE_BIT)
        ptx.store_shared_long(directory + thread // LANES * 8, entry)
        tl.debug_barrier()
    if batch.order is not None:
        # Between barriers, these loads go out in one trip. Mixed with loads from shared memory
        # they would share scoreboards, and waiting for one of those would wait for them too.
        at, inside = _find_slots(directory, place, WIDTH)
        at = tl.where(inside, at, 0)  # Spare places read entry 0, so no load needs a predicate.
        tl.debug_barrier()
        at = tl.where(inside, tl.load(batch.order + at), -1)
        ptx.store_shared_long(directory + _DIRECTORY + 8 * place, at)
        tl.debug_barrier()

    # By rollout: load the rewards, and put them into the table.
    origin, at, inside = _locate(batch, rows, directory, WIDTH, GROUPS)
    rewards = read_rewards(batch, job, origin, at, inside, IS_TILE=batch.offsets is None)
    cells = _strided_cell(table, place, THREADS)
    if batch.order is not None:
        tl.debug_barrier()  # And these.
    ptx.store_shared(cells, rewards)
    tl.debug_barrier()

    # By team: sort each group in registers, and write it back.
    own_cells = ptx.cell(table, thread * DEPTH)
    row = ptx.cell(table, thread // LANES * WIDTH)
    x = ptx.sort_registers(ptx.load_registers(own_cells, DEPTH), thread, table, log2(LANES), DEPTH)
    ptx.store_registers(own_cells, x)
    tl.debug_barrier()

    # Check each group by its size and its extremes.
    if batch.mask is not None:
        n = _count_kept(row, WIDTH)
    lowest = ptx.load_shared(row)
    highest = ptx.load_shared(ptx.cell(row, tl.maximum(n - 1, 0)))
    bad = live & (is_bad_size(job, n) | ((n > 0) & ~(is_good(lowest) & is_good(highest))))
    raise_flag(batch.status, bad)
    factor = tl.where(bad, float("nan"), tl.where(job.scale != 0, n, 1).to(tl.float32))
    own_row = _strided_cell(table, place // WIDTH * WIDTH, THREADS)

    if job.PASS == BEST_OF_K:
        # A weighted mean of the sorted rewards, for each k.
        column = tl.zeros((), tl.int64)
        while column < job.k_count:
            k = tl.minimum(tl.load(job.ks + column), WIDTH).to(tl.int32)
            best = within(best_of(k, own_cells, lane, n, DEPTH, LANES), lowest, highest)
            result = job.results + group * job.k_count + column
            tl.store(result, tl.where(bad, float("nan"), best), live & (lane == 0))
            column += 1
    elif job.PASS == ADVANTAGES:
        # Add up gap * weight into the second table. Each rollout then searches for its place.
        if job.WEIGHTS == TABLE:
            terms, first, only_rises = table_terms(job, row, lane, n, DEPTH, LANES, SECOND)
        else:
            top = ptx.load_shared(ptx.cell(row, top_place(job, n)))
            lower = ptx.load_shared(ptx.cell(row, tl.maximum(lane * DEPTH - 1, 0)))
            terms, first = harmonic_terms(job, x, lane, n, lowest, lower, top)
            only_rises = True
        # Places from n on may hold anything, since sums only run upwards.
        sums = running_sums(terms, first, factor, lane, LANES)
        ptx.store_registers(own_cells + SECOND, never_falling(sums, lane, LANES, only_rises))
        if batch.mask is not None:  # Masked rollouts will find place n.
            ptx.store_shared(ptx.cell(row, n) + SECOND, tl.zeros_like(n), lane == n // DEPTH)
        tl.debug_barrier()
        results = ptx.load_shared(ptx.search(own_row, rewards, WIDTH) + SECOND)
    else:
        # Sort again, for stable ranks, and scan the incoming gradient in that order.
        tl.static_assert(job.PASS == GRADIENTS and SECOND < 2**_CELL_BITS)
        # Offsets are multiples of 4. As float32 from 2.0 up, these numbers keep their order.
        found = ptx.search(own_row, rewards, WIDTH) - table
        ptx.store_shared(cells + SECOND, (found << _CELL_BITS - 2) + (cells - table) + 2**30)
        origin, at, inside = _locate(batch, rows, directory, WIDTH, GROUPS)
        kept = inside if batch.mask is None else rewards < beyond(tl.float32)
        incoming = tl.load(job.grad + origin + at, kept, 0).to(tl.float32)
        tl.debug_barrier()
        ptx.store_shared(cells, incoming)
        keys = ptx.load_registers(own_cells + SECOND, DEPTH)
        keys = ptx.sort_registers(keys, thread, table + SECOND, log2(LANES), DEPTH)
        tl.debug_barrier()
        homes = [table + (key.to(tl.int32, bitcast=True) & 2**_CELL_BITS - 1) for key in keys]
        harmonic_gradients(job, homes, lane, n, factor, LANES, SECOND)
        tl.debug_barrier()
        results = ptx.load_shared(cells + SECOND)
        if batch.mask is not None:
            results = tl.where(kept, results, 0)

    if job.PASS != BEST_OF_K:  # Positions are found anew, since they would crowd the registers.
        origin, at, inside = _locate(batch, rows, directory, WIDTH, GROUPS)
        tl.store(job.results + origin + at, results, inside)
    if batch.offsets is not None:
        tl.debug_barrier()  # The next tile uses the same tables.


@kernel
def rank_by_search(batch: Batch, job: RankJob, CLASSES: tl.constexpr, GROUPS: tl.constexpr) -> None:
    """The kernel: sets aside the tables in shared memory, and visits this program's tiles."""
    PLACES: tl.constexpr = CLASSES[0] * GROUPS[0]
    DIRECTORY_BYTES: tl.constexpr = 0 if batch.offsets is None else _DIRECTORY
    POSITION_BYTES: tl.constexpr = 0 if batch.order is None else 8 * PLACES
    EXTRA: tl.constexpr = DIRECTORY_BYTES + POSITION_BYTES
    shared = ptx.allocate_shared(2 * ptx.table_words(PLACES) + EXTRA // 4)
    if for_each_tile(_visit, batch, job, held=shared, CLASSES=CLASSES, GROUPS=GROUPS):
        fill(job.results, job.result_size, float("nan"))
