"""Launches the rank kernels."""

from collections.abc import Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from ..._core.types import Binomial, Harmonic, Layout, RankOptions, WeightTable, result_dtype
from . import rank_search
from .large_scan import SUMMARY_ROWS, Scanned, finish_runs, summarize_runs
from .large_sort import Sorted, merge_runs, pairwise_passes, sort_runs, sorted_type
from .launch import MOST_STRIDING_PROGRAMS, filled, flat, on_own_device, uses_ptx
from .rank_tile import rank_by_tags
from .rank_weights import (
    ADVANTAGES,
    BEST_OF_K,
    BINOMIAL,
    FLOORED,
    GRADIENTS,
    HARMONIC,
    TABLE,
    RankJob,
    tabulate_binomial,
)
from .schedule import BOUNDS, LARGEST_GROUP, WIDEST, Schedule

_TILE_BOUNDS = BOUNDS.value[:-1]
# With the listing, the tiles, a sort and two scans, this makes 8 launches for groups of any size.
_PASSES_WITHOUT_A_BOUND = 3
_NO_JOB = RankJob(None, None, None, 0, None, None, 0, None, 0, 0, 0.0, 0, 0, None, None)


def _with_table(job: RankJob, values: Tensor, starts: Tensor | None) -> RankJob:
    size = len(values if starts is None else starts)
    return job._replace(table=values, starts=starts, table_size=size, WEIGHTS=TABLE)


def _binomial_table(schedule: Schedule, k: int) -> tuple[Tensor, Tensor | None]:
    """Rows for all the sizes of group that may be in a tile: at most 4 MiB."""
    ledger, size = schedule.batch.ledger, min(schedule.largest, WIDEST.value)
    has_one_size = schedule.is_dense and schedule.batch.mask is None
    values = ledger.new_empty(size if has_one_size else size * (size + 1) // 2, dtype=torch.float64)
    starts = None if has_one_size else ledger.new_empty(size + 1)
    tabulate_binomial.launch(1 if has_one_size else size + 1, values, starts, size, k)
    return values, starts


def _run_tiles(schedule: Schedule, job: RankJob) -> bool:
    """Returns whether a table of weights took a launch of its own."""
    if sorted_type(job.rewards.dtype).itemsize > 4 or job.grad is not None or not uses_ptx():
        schedule.launch(rank_by_tags, job, bounds=_TILE_BOUNDS)
        return False
    tabulates = job.PASS is ADVANTAGES and job.WEIGHTS is BINOMIAL
    schedule.launch(
        rank_search.rank_by_search,
        _with_table(job, *_binomial_table(schedule, job.k)) if tabulates else job,
        bounds=rank_search.DENSE_BOUNDS if schedule.is_dense else _TILE_BOUNDS,
        tile=partial(rank_search.groups_per_tile, schedule.is_dense),
        threads=rank_search.program_threads(schedule.is_dense),
        registers=rank_search.most_registers(schedule.is_dense),
    )
    return tabulates


def _run_large(schedule: Schedule, job: RankJob, most_passes: int) -> None:
    batch, rewards, widest = schedule.batch, job.rewards, WIDEST.value
    if schedule.is_dense:
        runs = batch.groups * triton.cdiv(batch.width, widest)
    else:  # A large group's runs are more than half full.
        runs = 2 * batch.rollouts // widest if schedule.largest > widest else 0
    # Merging in pairs is the least work, where the size is known to keep its passes few.
    passes = max(pairwise_passes(schedule.largest), 1)
    if schedule.bound == LARGEST_GROUP:
        passes = min(passes, most_passes)

    keys = rewards.new_empty(2 * batch.rollouts, dtype=sorted_type(rewards.dtype))
    kept = None if batch.mask is None else keys.new_zeros(runs, dtype=torch.int32)
    scratch = Sorted(keys, torch.empty_like(keys, dtype=torch.int32), kept, passes)
    sums = keys.new_empty(0 if job.PASS is BEST_OF_K else batch.rollouts, dtype=torch.float64)
    scan = Scanned(sums, sums.new_empty(max(SUMMARY_ROWS, job.k_count) * runs), runs)

    programs = min(runs, triton.cdiv(batch.rollouts, widest), MOST_STRIDING_PROGRAMS)
    unmasked = batch._replace(mask=None)
    sort_runs.launch(programs, batch, scratch, rewards)
    for step in range(passes):
        merge_runs.launch(
            programs, unmasked._replace(order=None), scratch._replace(kept=None), step
        )
    for scanning in (summarize_runs, finish_runs):
        scanning.launch(programs, unmasked, job._replace(rewards=None), scratch, scan)


def _run(schedule: Schedule, job: RankJob) -> tuple[Tensor, Tensor]:
    job, passes = job._replace(result_size=job.results.numel()), _PASSES_WITHOUT_A_BOUND
    if not (schedule.is_dense and schedule.may_be_large):
        passes -= _run_tiles(schedule, job)
    if schedule.may_be_large:
        _run_large(schedule, job, passes)
    return job.results, schedule.status


@on_own_device
def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    job = _NO_JOB._replace(
        rewards=flat(rewards),
        grad=flat(grad),
        results=rewards.new_empty(rewards.shape, dtype=result_dtype(rewards)),
        center=int(options.center),
        scale=int(options.scale_by_group_size),
        PASS=ADVANTAGES if grad is None else GRADIENTS,
    )
    match options.weights:
        case Harmonic(floor):
            job = job._replace(floor=floor, WEIGHTS=FLOORED if floor > 0 else HARMONIC)
        case Binomial(k):
            job = job._replace(k=k, WEIGHTS=BINOMIAL)
        case WeightTable(values, starts):
            job = _with_table(job, values, starts)
    return _run(Schedule(rewards, layout), job)


@on_own_device
def best_of_k(rewards: Tensor, layout: Layout, ks: Sequence[int]) -> tuple[Tensor, Tensor]:
    schedule = Schedule(rewards, layout, per_group=True)
    shape = *layout.result_shape(rewards, schedule.batch.groups), len(ks)
    job = _NO_JOB._replace(
        rewards=flat(rewards),
        results=rewards.new_empty(shape, dtype=result_dtype(rewards)),
        ks=filled(ks, torch.int64, rewards),
        k_count=len(ks),
        k=max(ks),
        PASS=BEST_OF_K,
        WEIGHTS=BINOMIAL,
    )
    return _run(schedule, job)
