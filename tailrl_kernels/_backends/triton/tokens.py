"""Spreads one advantage per rollout over its tokens. A program takes whole rows."""

import triton.language as tl
from torch import Tensor

from ..._core.types import Layout, result_dtype
from .checks import advantages as checks
from .runtime.batch import Batch, Rows, find_groups, raise_flag
from .runtime.calls import on_own_device
from .runtime.devices import Device
from .runtime.launch import cdiv, flat, kernel
from .runtime.numbers import is_good, widen
from .runtime.schedule import PLAIN_CLASSES, Schedule


@kernel
def spread_rows(
    batch: Batch,
    advantages: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Writes advantage * weight for GROUPS rows, WIDTH tokens at a time."""
    rows = Rows(None, tl.program_id(0).to(tl.int64) * GROUPS, batch.groups)
    row, start, size, live = find_groups(batch, rows, tl.arange(0, GROUPS)[:, None])
    FLOAT: tl.constexpr = results.dtype.element_ty
    lanes = tl.arange(0, WIDTH)[None, :]
    advantage = widen(tl.load(advantages + row, live, 0)).to(FLOAT)
    bad = is_good(advantage) == 0
    # A bad weight makes its whole row NaN, so such a row is walked a second time.
    walks = tl.full((), 2, tl.int32)
    while walks > 0:
        advantage = tl.where(bad, float("nan"), advantage)
        worst = tl.zeros((GROUPS, WIDTH), tl.int32)  # 1 for a non-zero weight, 2 for a bad one.
        first = tl.zeros((), tl.int64)
        while first < batch.width:
            at = start + first + lanes
            inside = first + lanes < size
            weight = widen(tl.load(weights + at, inside, 0))
            good = is_good(weight) & is_good(weight.to(FLOAT))
            worst = tl.maximum(worst, tl.where(good, (weight != 0).to(tl.int32), 2))
            product = tl.where(weight != 0, advantage * weight.to(FLOAT) + 0.0, 0)
            tl.store(results + at, product, inside)
            first += WIDTH
        in_row = tl.max(worst, 1, keep_dims=True)
        bad |= in_row == 2
        raise_flag(batch.status, bad & (in_row > 0))
        walks = tl.where(tl.max(in_row) == 2, walks - 1, 0)


@on_own_device(checks.BROADCAST)
def broadcast(
    device: Device, advantages: Tensor, response_mask: Tensor, validate: bool
) -> tuple[Tensor, bool]:
    """Gives each token its row's advantage, times its weight in the mask."""
    schedule = Schedule(device, response_mask, Layout(), validate)
    result = advantages.new_empty(response_mask.shape, dtype=result_dtype(advantages))
    (width,), (rows,) = PLAIN_CLASSES.dense[max(schedule.bound - 1, 0).bit_length()]
    inputs = flat(advantages), flat(response_mask)
    programs = cdiv(len(advantages), rows)
    spread_rows.launch(device, programs, schedule.batch, *inputs, result, width, rows)
    return result, schedule.verdict()
