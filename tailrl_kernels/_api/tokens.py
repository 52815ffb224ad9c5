"""From one advantage per rollout to one per token."""

from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._core import arguments as check
from .._ops.library import public_op, wants_gradient


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(advantages: Tensor, response_mask: Tensor, validate: bool) -> Tensor:
        return _ops.broadcast(advantages, response_mask, validate)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return torch.where(mask != 0, grad * mask.to(grad.dtype), 0).sum(-1), None, None


@public_op("(Tensor advantages, Tensor response_mask, *, bool validate=True) -> Tensor")
def broadcast_to_tokens(
    advantages: Tensor, response_mask: Tensor, *, validate: bool = True
) -> Tensor:
    """``advantages[:, None] * response_mask`` in one pass, from ``[B]`` and ``[B, T]``.

    The mask may be bool, integer or float. Where it is 0 the result is 0, so a row without tokens
    may have any advantage. The result's type follows ``advantages``, in which it is differentiable.
    """
    advantages = check.values("advantages", advantages, dims=1)
    mask = check.response_mask(response_mask, advantages).detach()
    validate = check.flag("validate", validate)
    if wants_gradient(advantages):
        return _Broadcast.apply(advantages, mask, validate)
    return _ops.broadcast(advantages, mask, validate)
