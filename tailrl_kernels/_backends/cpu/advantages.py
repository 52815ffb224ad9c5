"""Launches the advantage kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.types import (
    Binomial,
    Harmonic,
    Layout,
    MomentOptions,
    RankOptions,
    Summary,
    WeightTable,
    result_dtype,
)
from . import extension
from .arrays import Call, output

_HARMONIC, _BINOMIAL, _TABLE = range(3)  # WeightKind in csrc/arguments.h.


class _Weights(NamedTuple):
    kind: int
    floor: float = 0.0
    ks: Sequence[int] = ()
    values: int = 0  # The addresses of a table.
    starts: int = 0
    size: int = 0


def _per_rollout(
    kernel: Callable[..., bool], rewards: Tensor, grad: Tensor | None, layout: Layout, *options: Any
) -> tuple[Tensor, bool]:
    result = torch.empty_like(
        rewards, dtype=result_dtype(rewards), memory_format=torch.contiguous_format
    )
    call = Call()
    groups = call.groups(rewards, layout)
    if groups is None:
        return result.fill_(math.nan), True
    inputs = call.array(rewards), call.array(grad), groups
    return result, kernel(*inputs, *options, output(result), torch.get_num_threads())


def rank(
    rewards: Tensor, layout: Layout, options: RankOptions, grad: Tensor | None = None
) -> tuple[Tensor, bool]:
    weights: _Weights
    match options.weights:
        case Harmonic(floor):
            weights = _Weights(_HARMONIC, floor)
        case Binomial(k):
            weights = _Weights(_BINOMIAL, ks=[k])
        case WeightTable(values, starts):
            weights = _Weights(_TABLE, 0.0, [], values.data_ptr(), starts.data_ptr(), len(starts))
    flags = options.center, options.scale_by_group_size, False
    return _per_rollout(extension.kernels.rank, rewards, grad, layout, weights, *flags)


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None = None
) -> tuple[Tensor, bool]:
    return _per_rollout(extension.kernels.moments, rewards, grad, layout, *options)


def best_of_k(rewards: Tensor, layout: Layout, ks: Sequence[int]) -> tuple[Tensor, bool]:
    call = Call()
    groups = call.groups(rewards, layout)
    count = len(call.bounds(layout)[0]) - 1 if groups is None else groups[1]
    shape = *layout.result_shape(rewards, count), len(ks)
    result = rewards.new_empty(shape, dtype=result_dtype(rewards))
    if groups is None:
        return result.fill_(math.nan), True
    options = _Weights(_BINOMIAL, ks=ks), False, False, True
    return result, extension.kernels.rank(
        call.array(rewards), None, groups, *options, output(result), torch.get_num_threads()
    )


def summarize(advantages: Tensor, layout: Layout) -> Summary:
    call = Call()
    groups = call.groups(advantages, layout)
    if groups is None:
        return Summary(0, 0, 0, 0.0, math.nan)
    return Summary(
        *extension.kernels.summarize(call.array(advantages), groups, torch.get_num_threads())
    )


def broadcast(advantages: Tensor, response_mask: Tensor) -> tuple[Tensor, bool]:
    result = advantages.new_empty(response_mask.shape, dtype=result_dtype(advantages))
    call = Call()
    inputs = call.array(advantages), call.array(response_mask)
    return result, result.numel() > 0 and extension.kernels.broadcast(
        *inputs, *result.shape, output(result), torch.get_num_threads()
    )
