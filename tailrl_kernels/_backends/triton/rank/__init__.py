"""Chooses and launches the rank kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...._core.types import Binomial, Harmonic, Layout, RankOptions, WeightTable, result_dtype
from ..checks import advantages as checks
from ..runtime.batch import LARGEST_GROUP, WIDEST
from ..runtime.calls import on_own_device
from ..runtime.devices import Device
from ..runtime.launch import MOST_STRIDING_PROGRAMS, cdiv, filled, flat
from ..runtime.schedule import PLAIN_CLASSES, Schedule
from . import search, small, wide
from .large_scan import SUMMARY_ROWS, Scanned, finish_runs, summarize_runs
from .large_sort import Sorted, merge_runs, pairwise_passes, sort_runs, sorted_type
from .tile import rank_by_tags
from .weights import (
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

_WIDEST = WIDEST.value
# With the listing, the tiles, a sort and two scans, this makes 8 launches for offsets of any size.
_PASSES_WITHOUT_A_BOUND = 3
_WIDE_TYPES = frozenset({torch.float64, torch.int64, torch.int32})  # float32 does not hold these.


def _with_binomial_table(schedule: Schedule, job: RankJob, has_one_size: bool) -> RankJob:
    """Returns the job with PKPO's weights as a table, for all sizes that a tile may have.

    That is at most 4 MiB.
    """
    size = schedule.bound if has_one_size else min(schedule.largest, _WIDEST)
    room, rows = (size, 1) if has_one_size else (size * (size + 1) // 2, size + 1)
    table = job.rewards.new_empty(room, dtype=torch.float64)
    starts = None if has_one_size else table.new_empty(rows, dtype=torch.int64)
    width = _WIDEST if size <= _WIDEST else search.DENSE.widest
    tabulate_binomial.launch(schedule.device, rows, table, starts, size, job.k, width)
    return job._replace(
        table=table, starts=starts, table_size=size if has_one_size else rows, WEIGHTS=TABLE
    )


def _run_large(schedule: Schedule, job: RankJob, most_passes: int) -> None:
    """Sorts and scans the groups that are wider than a tile."""
    device, batch, rewards = schedule.device, schedule.batch, job.rewards
    if schedule.is_dense:
        runs = batch.groups * cdiv(batch.width, _WIDEST)
    else:  # A large group's runs are more than half full.
        runs = 2 * batch.rollouts // _WIDEST
    # Merging in pairs is the least work, where the size is known to keep its passes few.
    passes = pairwise_passes(schedule.largest)
    if schedule.bound == LARGEST_GROUP:
        passes = min(passes, most_passes)

    # Scratch for the sort and the scan.
    keys = rewards.new_empty(2 * batch.rollouts, dtype=sorted_type(rewards.dtype))
    kept = None if batch.mask is None else keys.new_zeros(runs, dtype=torch.int32)
    scratch = Sorted(keys, torch.empty_like(keys, dtype=torch.int32), kept, passes)
    sums = keys.new_empty(0 if job.PASS is BEST_OF_K else batch.rollouts, dtype=torch.float64)
    scan = Scanned(sums, sums.new_empty(max(SUMMARY_ROWS, job.k_count) * runs), runs)

    # Sort each run, merge the runs, and scan in two launches.
    programs = min(runs, cdiv(batch.rollouts, _WIDEST), MOST_STRIDING_PROGRAMS)
    unmasked = batch._replace(mask=None)
    sort_runs.launch(device, programs, batch, scratch, rewards)
    for step in range(passes):
        merge_runs.launch(
            device, programs, unmasked._replace(order=None), scratch._replace(kept=None), step
        )
    for scanning in (summarize_runs, finish_runs):
        scanning.launch(device, programs, unmasked, job._replace(rewards=None), scratch, scan)


def _run(schedule: Schedule, job: RankJob) -> None:
    """Launches the kernels that suit the job, the types and the sizes of the groups."""
    if schedule.is_small:
        schedule.launch(small.rank_in_memory, job)
        schedule.poison(job.results)
        return

    # The kernels that search are quicker than those that carry tags, but serve fewer jobs.
    is_harmonic = job.WEIGHTS is HARMONIC or job.WEIGHTS is FLOORED
    bound = schedule.bound
    tabulates = job.PASS is ADVANTAGES and job.WEIGHTS is BINOMIAL
    has_one_size = schedule.is_dense and schedule.batch.mask is None
    by_search = (
        schedule.device.uses_ptx
        and job.rewards.dtype not in _WIDE_TYPES
        and (is_harmonic or job.PASS is not GRADIENTS)
        # Rows for all the sizes of a wider group would make too large a table.
        and not (tabulates and schedule.is_dense and bound > _WIDEST and not has_one_size)
    )
    is_wide = schedule.is_dense and search.DENSE.widest < bound <= wide.WIDTHS[-1]
    if is_wide and by_search and is_harmonic and job.PASS is ADVANTAGES:
        wide.run(schedule, job)
        return
    classes = PLAIN_CLASSES
    tabulates = tabulates and by_search
    if not by_search:
        schedule.launch(rank_by_tags, job)
    else:
        classes = search.DENSE if schedule.is_dense else search.FLAT
        if bound <= classes.widest or not schedule.is_dense:
            tile_job = _with_binomial_table(schedule, job, has_one_size) if tabulates else job
            threads, registers = search.resources(schedule.device, schedule.batch, tile_job)
            schedule.launch(search.rank_by_search, tile_job, classes, threads, registers)
    if schedule.has_large(classes):
        # Tabulating has taken one of the launches.
        most_passes = _PASSES_WITHOUT_A_BOUND - 1 if tabulates else _PASSES_WITHOUT_A_BOUND
        _run_large(schedule, job, most_passes)


def _settings(options: RankOptions, is_backward: bool) -> tuple[Any, ...]:
    """Returns the fields of a RankJob that come after `result_size`."""
    weights, center, scale = options
    fields: dict[str, Any]
    if isinstance(weights, Harmonic):
        fields = {"floor": weights.floor, "WEIGHTS": FLOORED if weights.floor > 0 else HARMONIC}
    elif isinstance(weights, Binomial):
        fields = {"k": weights.k, "WEIGHTS": BINOMIAL}
    else:
        table, starts = weights
        fields = {"table": table, "starts": starts, "table_size": starts.numel(), "WEIGHTS": TABLE}
    kind = GRADIENTS if is_backward else ADVANTAGES
    job = RankJob(None, center=int(center), scale=int(scale), PASS=kind, **fields)
    return job[_FIRST_SETTING:]


_FIRST_SETTING = RankJob._fields.index("result_size") + 1
_cached_settings = lru_cache(64)(_settings)  # A floor is at most 1 and a k at least 2.


@on_own_device(checks.RANK)
def rank(
    device: Device,
    rewards: Tensor,
    layout: Layout,
    options: RankOptions,
    grad: Tensor | None,
    validate: bool,
) -> tuple[Tensor, bool]:
    """Computes a rank estimator's advantages, or with `grad` their gradient."""
    schedule = Schedule(device, rewards, layout, validate, scratch=small.SCRATCH)
    rewards = flat(rewards)
    results = torch.empty_like(rewards, dtype=result_dtype(rewards))
    settings = _settings if isinstance(options.weights, WeightTable) else _cached_settings
    size = schedule.batch.rollouts
    job = RankJob(rewards, flat(grad), results, size, *settings(options, grad is not None))
    _run(schedule, job)
    return results, schedule.verdict()


@on_own_device(checks.BEST_OF_K)
def best_of_k(
    device: Device, rewards: Tensor, layout: Layout, ks: Sequence[int], validate: bool
) -> tuple[Tensor, bool]:
    """Computes Best-of-k for each group and each k."""
    scratch = small.SCRATCH
    schedule = Schedule(device, rewards, layout, validate, per_group=True, scratch=scratch)
    shape = *layout.result_shape(rewards, schedule.batch.groups), len(ks)
    results = rewards.new_empty(shape, dtype=result_dtype(rewards))
    job = RankJob(
        flat(rewards),
        results=results,
        result_size=results.numel(),
        ks=filled(ks, torch.int64, rewards),
        k_count=len(ks),
        k=max(ks),
        PASS=BEST_OF_K,
        WEIGHTS=BINOMIAL,
    )
    _run(schedule, job)
    return results, schedule.verdict()
