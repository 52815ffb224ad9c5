"""TailRL's advantages for dense groups of up to 16,384, on NVIDIA GPUs. A program has one group.

As in search.py, threads sort 32 bare rewards each, and every rollout finds its result by
binary search. But a program has one table of 8,192 cells, so that it runs on any GPU from sm_80.
The table first holds the sorted rewards, and then, once every rollout has found its cell, their
results. Of a wider group it holds every second place, and a rollout adds the term that is missing:

    sorted   0  1  3  7        table   0  3        the 7 finds the 3's cell,
                               then    a  c        and gets c + (7 - 3) / 1 survivor
"""

import triton
import triton.language as tl

from ..runtime import ptx
from ..runtime.batch import Batch, raise_flag
from ..runtime.launch import kernel
from ..runtime.numbers import beyond, is_good, log2, widen
from ..runtime.schedule import Schedule
from .search import read_rewards
from .teams import harmonic_terms, never_falling, running_sums, top_place
from .weights import RankJob

DEPTH, _CELLS = tl.constexpr(32), tl.constexpr(8192)
WIDTHS = 8192, 16384


@triton.jit
def _sampled(x: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    """Returns every STEP-th of a thread's registers."""
    chosen = ()
    for i in tl.static_range(0, len(x), STEP):
        chosen += (x[i],)
    return chosen


@triton.jit
def _infinite_beyond(x: tl.tuple, count: tl.tensor) -> tl.tuple:
    """Returns a thread's registers, with infinity from the `count`-th on."""
    kept = ()
    for i in tl.static_range(len(x)):
        kept += (tl.where(i < count, x[i], float("inf")),)
    return kept


@triton.jit
def _registers(x: tl.tensor) -> tl.tuple:
    """Returns the columns of ``[threads, n]``, in some order.

    A load for each would compile for 30 s.
    """
    if x.shape[1] == 2:
        return tl.split(x)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        return _registers(even) + _registers(odd)


@triton.jit
def _read(
    batch: Batch, job: RankJob, origin: tl.tensor, at: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Loads a group's rewards, with padding for all that is left out.

    The mask comes first, and chooses the loads. Both at once would overflow the registers.
    """
    if batch.mask is None:
        return read_rewards(batch, job, origin, at, inside=at < size)
    else:
        kept = tl.load(batch.mask + origin + at, at < size, 0) != 0
        padding = beyond(tl.float32)
        loaded = widen(tl.load(job.rewards + origin + at, kept, 0))
        return tl.where(kept, tl.minimum(loaded, padding / 2), padding)  # NaN stays bad.


@kernel
def rank_wide_group(batch: Batch, job: RankJob, WIDTH: tl.constexpr) -> None:
    """Computes one group's advantages."""
    THREADS: tl.constexpr = WIDTH // DEPTH
    STEP: tl.constexpr = WIDTH // _CELLS
    tl.static_assert(STEP == 1 or STEP == 2, "a rollout adds at most one term")
    table = ptx.allocate_shared(ptx.table_words(_CELLS))
    thread = tl.arange(0, THREADS)
    size = batch.width.to(tl.int32)
    padding = beyond(tl.float32)
    origin = tl.program_id(0).to(tl.int64) * size
    own_cells = ptx.cell(table, thread * (DEPTH // STEP))

    # Load the group, and sort it in registers.
    at = tl.arange(0, WIDTH)
    rewards = _read(batch, job, origin, at, size)
    n = size if batch.mask is None else tl.sum((rewards < padding).to(tl.int32))
    x = _registers(tl.trans(tl.reshape(rewards, (DEPTH, THREADS))))
    x = ptx.sort_registers(x, thread, table, log2(THREADS), DEPTH // STEP)

    # Find the reward before each thread's first and the group's extremes, and check those.
    ptx.store_shared(own_cells, x[DEPTH - 1])
    tl.debug_barrier()
    before = ptx.load_shared(ptx.cell(table, tl.maximum(thread - 1, 0) * (DEPTH // STEP)))
    highest = x[0]
    top = x[0]
    is_top = top_place(job, n) - thread * DEPTH
    for i in tl.static_range(1, DEPTH):
        highest = tl.where(i < n - thread * DEPTH, x[i], highest)
        top = tl.where(i <= is_top, x[i], top)
    # A NaN has reached every place. A minimum with the padding keeps it out of the reductions.
    is_bad = (thread * DEPTH < n) & ~(is_good(x[0]) & is_good(highest))
    bad = tl.max(is_bad.to(tl.int32)) != 0
    lowest = tl.min(tl.minimum(x[0], padding))
    top = tl.max(tl.where(is_top >= 0, tl.minimum(top, padding), -padding))
    raise_flag(batch.status, bad)
    factor = tl.where(bad, float("nan"), tl.where(job.scale != 0, n, 1).to(tl.float32))
    lower = tl.where(thread == 0, lowest, before)
    tl.debug_barrier()
    ptx.store_registers(
        own_cells, _sampled(x, STEP)
    )  # Now, so that the sums can have their registers.

    # Add up gap / survivors.
    terms, first = harmonic_terms(
        job, x, lane=thread, n=n + tl.zeros_like(thread), lowest=lowest, lower=lower, top=top
    )
    results = never_falling(
        running_sums(terms, first, factor, lane=thread, LANES=THREADS), thread, THREADS
    )
    if STEP == 2:
        results = _infinite_beyond(results, n - thread * DEPTH)
    results = [ptx.pin(result) for result in _sampled(results, STEP)]
    tl.debug_barrier()

    # Each rollout searches for its cell.
    # The rewards are read again, from the cache, since they would have crowded the registers.
    # A position is the thread's own part plus a constant, so that none needs a register either.
    part = ptx.thread_of(at, THREADS)
    turn = at // THREADS * THREADS
    at = part + turn
    rewards = widen(tl.load(job.rewards + origin + at, turn < size - part, 0))
    cells = ptx.search(table + tl.zeros_like(at), rewards, _CELLS, True)
    if STEP == 2:
        gaps = tl.minimum(rewards, top) - tl.minimum(ptx.load_shared(cells), top)
        survivors = tl.maximum(n - 2 * ptx.place_of(table, cells) - 1, 1)
        missing = gaps * ptx.reciprocal(survivors.to(tl.float32))
    tl.debug_barrier()

    # The results replace the rewards in the table, and each rollout takes its own.
    ptx.store_registers(own_cells, results)
    if STEP == 2:  # So that the word after each cell holds the next result, even where it is a pad.
        last = ptx.cell(table, (thread * (DEPTH // STEP) - 1) & (_CELLS - 1))
        ptx.store_shared(last + 4, tl.where(thread == 0, float("inf"), results[0]))
    tl.debug_barrier()
    found = ptx.load_shared(cells)
    if STEP == 2:  # Rounding must not lift a rollout above the next cell's.
        found = tl.fma(missing, factor, found)
        found = tl.minimum(found, ptx.load_shared(cells + 4), tl.PropagateNan.ALL)
    at = ptx.thread_of(at, THREADS) + tl.arange(0, WIDTH) // THREADS * THREADS
    tl.store(job.results + origin + at, found, at < size)
    if batch.mask is not None:  # Last, since until now there was no register for it.
        is_left_out = tl.load(batch.mask + origin + at, at < size, 1) == 0
        tl.store(job.results + origin + at, 0, is_left_out)


def run(schedule: Schedule, job: RankJob) -> None:
    """Launches a program for each group, at the narrowest width that holds it."""
    width = next(width for width in WIDTHS if width >= schedule.bound)
    batch = schedule.batch
    threads = width // DEPTH.value
    rank_wide_group.launch(
        schedule.device, batch.groups, batch, job, width, threads=threads, registers=128
    )
