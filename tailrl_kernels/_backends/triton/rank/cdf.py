"""The entropy CDF: large_sort.py sorts the prompts as one group, and each finds its last tie."""

import torch
import triton.language as tl
from torch import Tensor

from ...._core.types import Layout, result_dtype
from ..checks import rlcpr as checks
from ..runtime.batch import WIDEST
from ..runtime.calls import on_own_device
from ..runtime.devices import Device
from ..runtime.launch import BLOCK, cdiv, flat, kernel, striding_programs
from ..runtime.numbers import is_good
from ..runtime.schedule import Schedule
from .large_sort import Sorted, merge_runs, pairwise_passes, sort_runs, sorted_type
from .network import to_slots


@kernel
def share_below(
    keys: tl.tensor,
    tags: tl.tensor,
    shares: tl.tensor,
    status: tl.tensor,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the share of the keys that are below each, to the prompt that its tag names.

    Keys fall, and bad ones come first. Neighbouring threads probe the same sectors.
    """
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + place, place < size, 0)

    # Count the keys that are at least this one, by bisection.
    reaching = tl.zeros_like(place)
    left = size.to(tl.int64) + 1
    while left > 1:
        half = left // 2
        reaching += tl.where(tl.load(keys + reaching + half - 1) >= key, half, 0)
        left -= half

    # The first key is the highest and the last the lowest, so they show any bad one.
    bad = ~is_good(tl.load(keys)) | (tl.load(keys + size - 1) < 0)
    tl.store(status, 1, bad)
    share = (size - reaching).to(tl.float64) / tl.where(bad, float("nan"), size.to(tl.float64))
    tl.store(shares + to_slots(tl.load(tags + place, place < size, 0)), share, place < size)


@on_own_device(checks.ENTROPY_CDF)
def entropy_cdf(device: Device, entropies: Tensor, validate: bool) -> tuple[Tensor, bool]:
    """Computes the share of the entropies that are below each."""
    size = len(entropies)
    schedule = Schedule(device, entropies, Layout(), validate)
    shares = entropies.new_empty(size, dtype=result_dtype(entropies))
    passes = pairwise_passes(size)
    keys = entropies.new_empty(2, size, dtype=sorted_type(entropies.dtype))
    scratch = Sorted(keys, torch.empty_like(keys, dtype=torch.int32), None, passes)
    programs = striding_programs(size, WIDEST.value) if size else 0
    sort_runs.launch(device, programs, schedule.batch, scratch, flat(entropies))
    for step in range(passes):
        merge_runs.launch(device, programs, schedule.batch, scratch, step)
    last = keys[passes % 2], scratch.tags[passes % 2]
    share_below.launch(
        device, cdiv(size, BLOCK), *last, shares, schedule.status, size, BLOCK, threads=256
    )
    return shares, schedule.verdict()
