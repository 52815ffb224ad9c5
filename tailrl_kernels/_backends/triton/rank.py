"""Launches the rank kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.types import Layout, result_dtype
from .launch import ALL_REGISTERS, filled, flat, on_own_device
from .rank_large import merge_runs, scan_runs, sort_runs
from .rank_scan import ADVANTAGES, BEST_OF_K, GRADIENTS
from .rank_tile import rank_tile
from .schedule import WIDEST, Launch, Schedule, launch_looping

# Width: (places per thread, warps). Deeper threads shuffle less but need more registers, so the
# second table, for passes in float64, is shallower. Chosen by instruction counts, not by timings.
FLOAT32_TILES = {
    8: (8, 4),
    16: (16, 4),
    32: (16, 4),
    64: (16, 4),
    128: (16, 4),
    256: (16, 4),
    512: (16, 4),
    1024: (16, 2),
}
FLOAT64_TILES = {16: (4, 4), 64: (4, 4), 256: (8, 4), 1024: (8, 4)}

_WIDE_KEYS = {torch.float64: torch.float64, torch.int64: torch.int64, torch.int32: torch.int64}


def _sort_large(rewards: Tensor, schedule: Schedule, key: torch.dtype) -> tuple[Tensor, Tensor]:
    rollouts, offsets = schedule.rollouts, schedule.offsets
    keys = rewards.new_empty(2 * rollouts, dtype=key)
    tags = torch.empty_like(keys, dtype=torch.int32)
    if offsets is None:
        tiles = schedule.groups * triton.cdiv(schedule.largest, WIDEST)
        owners = tile_ends = None
    else:
        tiles = 2 * rollouts // WIDEST  # A large group's tiles are more than half full.
        sizes = offsets.diff()
        tile_ends = ((sizes + WIDEST - 1) // WIDEST * (sizes > WIDEST)).cumsum(0)
        owners = torch.searchsorted(tile_ends, torch.arange(tiles, device=keys.device), right=True)
    shared = offsets, owners, tile_ends, schedule.status, schedule.groups, schedule.largest
    depth, warps = FLOAT64_TILES[WIDEST]
    inputs = rewards, schedule.order, schedule.mask
    sort_runs[(tiles,)](*shared, keys, tags, *inputs, WIDEST, depth, num_warps=warps)
    run, source = WIDEST, 0
    while run < schedule.largest:
        merge_runs[(tiles,)](*shared, keys, tags, source, rollouts - source, run, WIDEST)
        run, source = 2 * run, rollouts - source
    return keys, tags


def _run(
    rewards: Tensor, schedule: Schedule, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """`arguments` are those of the kernels from `grad` on."""
    key = _WIDE_KEYS.get(rewards.dtype, torch.float32)
    narrow = key is torch.float32 and constants["PASS"] == ADVANTAGES and not constants["BINOMIAL"]
    tiles = FLOAT32_TILES if narrow else FLOAT64_TILES
    rewards = flat(rewards)

    def run_tiles(launch: Launch) -> None:
        depth, warps = tiles[launch.width]
        groups = 32 * warps * depth // launch.width
        rank_tile[(triton.cdiv(launch.groups, groups),)](
            *launch.arguments,
            rewards,
            *arguments,
            **constants,
            FLOAT=tl.float32 if narrow else tl.float64,
            FULL=schedule.offsets is None and schedule.largest == launch.width,
            GROUPS=groups,
            WIDTH=launch.width,
            DEPTH=depth,
            num_warps=warps,
            maxnreg=None if narrow else ALL_REGISTERS,
        )

    for launch in schedule.launches(tuple(tiles)):
        if launch.is_large:
            terms = rewards.new_empty(schedule.rollouts, dtype=torch.float64)
            ranked = *_sort_large(rewards, schedule, key), terms, schedule.rollouts
            launch_looping(scan_runs, launch, *ranked, *arguments, **constants)
        else:
            run_tiles(launch)
    schedule.finish(arguments[1])


@on_own_device
def rank(
    rewards: Tensor,
    grad: Tensor | None,
    layout: Layout,
    k: int,
    floor: float,
    center: bool,
    scale: bool,
) -> tuple[Tensor, Tensor]:
    schedule = Schedule(rewards, layout)
    result = rewards.new_empty(rewards.shape, dtype=result_dtype(rewards))
    kind = ADVANTAGES if grad is None else GRADIENTS
    arguments = flat(grad), result, None, 1, k, floor, int(center), int(scale)
    _run(rewards, schedule, arguments, {"PASS": kind, "BINOMIAL": k > 0, "HAS_FLOOR": floor > 0})
    return result, schedule.status


@on_own_device
def best_of_k(rewards: Tensor, layout: Layout, ks: list[int]) -> tuple[Tensor, Tensor]:
    schedule = Schedule(rewards, layout, per_group=True)
    shape = *layout.result_shape(rewards, schedule.groups), len(ks)
    result = rewards.new_empty(shape, dtype=result_dtype(rewards))
    arguments = None, result, filled(ks, torch.int64, rewards), len(ks), max(ks), 0.0, 0, 0
    _run(rewards, schedule, arguments, {"PASS": BEST_OF_K, "BINOMIAL": True, "HAS_FLOOR": False})
    return result, schedule.status
