"""Spreads one advantage per rollout over its tokens. A program takes whole rows."""

import torch
import triton.language as tl
from torch import Tensor

from .._types import Layout, result_dtype
from .launch import BAD_VALUE, flat, kernel, on_own_device
from .numbers import any_in_row, is_good, report, widen
from .schedule import Schedule, find_groups, launch_looping


@kernel
def spread_rows(
    offsets: tl.tensor,
    order: tl.tensor,
    mask: tl.tensor,
    listed: tl.tensor,
    listed_count: tl.tensor,
    status: tl.tensor,
    dense_groups: tl.int64,
    dense_width: tl.int64,
    advantages: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, start, size, live = find_groups(
        offsets, listed, listed_count, status, dense_groups, dense_width, GROUPS
    )
    FLOAT: tl.constexpr = results.dtype.element_ty
    lanes = tl.arange(0, WIDTH)[None, :]
    advantage = widen(tl.load(advantages + row, live, 0)).to(FLOAT)
    bad = is_good(advantage) == 0
    # A bad weight spoils its whole row, so such a row is walked a second time.
    walks = tl.full((), 2, tl.int32)
    while walks > 0:
        advantage = tl.where(bad, float("nan"), advantage)
        used = tl.zeros((GROUPS, WIDTH), tl.int1)
        bad_weight = used
        first = tl.zeros((), tl.int64)
        while first < dense_width:
            at, inside = start + first + lanes, first + lanes < size
            weight = widen(tl.load(weights + at, inside, 0))
            used |= weight != 0
            bad_weight |= (is_good(weight) & is_good(weight.to(FLOAT))) == 0
            product = tl.where(weight != 0, advantage * weight.to(FLOAT) + 0.0, 0)
            tl.store(results + at, product, inside)
            first += WIDTH
        bad |= any_in_row(bad_weight)
        report(status, bad & any_in_row(used), BAD_VALUE)
        walks = tl.where(tl.max(bad_weight.to(tl.int32)) > 0, walks - 1, 0)


@on_own_device
def broadcast(advantages: Tensor, response_mask: Tensor) -> tuple[Tensor, Tensor]:
    schedule = Schedule(response_mask, Layout())
    result = torch.empty(
        response_mask.shape, dtype=result_dtype(advantages), device=advantages.device
    )
    for launch in schedule.launches():
        launch_looping(spread_rows, launch, flat(advantages), flat(response_mask), result)
    return result, schedule.status
