"""Launches the advantage kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.types import Binomial, Harmonic, Layout, MomentOptions, RankOptions, result_dtype
from . import extension
from .arrays import Call, output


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
    weights, center, scale = options
    ks = [weights.k] if isinstance(weights, Binomial) else []
    floor = weights.floor if isinstance(weights, Harmonic) else 0.0
    kernel = extension.kernels.rank
    return _per_rollout(kernel, rewards, grad, layout, ks, floor, center, scale, False)


def moments(
    rewards: Tensor, layout: Layout, options: MomentOptions, grad: Tensor | None = None
) -> tuple[Tensor, bool]:
    return _per_rollout(extension.kernels.moments, rewards, grad, layout, *options)


def best_of_k(rewards: Tensor, layout: Layout, ks: list[int]) -> tuple[Tensor, bool]:
    call = Call()
    groups = call.groups(rewards, layout)
    count = len(call.bounds(layout)[0]) - 1 if groups is None else groups[1]
    shape = *layout.result_shape(rewards, count), len(ks)
    result = rewards.new_empty(shape, dtype=result_dtype(rewards))
    if groups is None:
        return result.fill_(math.nan), True
    options = ks, 0.0, False, False, True
    return result, extension.kernels.rank(
        call.array(rewards), None, groups, *options, output(result), torch.get_num_threads()
    )


def broadcast(advantages: Tensor, response_mask: Tensor) -> tuple[Tensor, bool]:
    result = advantages.new_empty(response_mask.shape, dtype=result_dtype(advantages))
    call = Call()
    inputs = call.array(advantages), call.array(response_mask)
    return result, result.numel() > 0 and extension.kernels.broadcast(
        *inputs, *result.shape, output(result), torch.get_num_threads()
    )
