"""From one advantage per rollout to one per token. It is linear, so it has every derivative."""

from typing import Any

import torch
from torch import Tensor

from .._backends import cpu, has_cpu_kernels, on_backend
from .._backends.cpu import gradients
from .._core import arguments as check
from .._core.bad_values import explain, token_domains
from .._core.sums import row_sums
from .._core.types import Layout, result_dtype
from .._dispatch import batching
from .._dispatch.derivatives import Gradient
from .._dispatch.private import private_op
from .._dispatch.public import public_op
from .._dispatch.shortcut import is_direct


@public_op("(Tensor advantages, Tensor response_mask, *, bool validate=True) -> Tensor")
def broadcast_to_tokens(
    advantages: Tensor, response_mask: Tensor, *, validate: bool = True
) -> Tensor:
    """Gives each token its rollout's advantage: ``advantages[:, None] * response_mask``, fused.

    Args:
        advantages: ``[B]``, one per rollout.
        response_mask: ``[B, T]``: bool, integer or float. Where it is 0 the result is 0, even if
            the advantage is NaN.
        validate: {shared}

    Returns:
        ``[B, T]``, differentiable in `advantages`: float64 if they are, and else float32.

    Example:
        >>> broadcast_to_tokens(torch.tensor([2.0, 3.0]), torch.tensor([[1, 1], [1, 0]]))
        tensor([[2., 2.],
                [3., 0.]])
    """
    advantages = check.values("advantages", advantages, dims=1)
    mask = check.response_mask(response_mask, advantages)
    mask = mask.detach() if mask.dtype.is_floating_point else mask
    return broadcast(advantages, mask, check.flag("validate", validate))


def _fake(advantages: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    return response_mask.new_empty(response_mask.shape, dtype=result_dtype(advantages))


def _backward(grad: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    """Returns the gradient in the advantages: each row's masked sum."""
    if is_direct(grad, response_mask) and has_cpu_kernels(grad):
        return gradients.of_broadcast(grad, response_mask)
    return row_sums(torch.where(response_mask != 0, grad * response_mask.to(grad.dtype), 0))


def _jvp(tangent: Tensor, advantages: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    """Returns the forward-mode derivative, which is the tangent's own broadcast."""
    dtype = result_dtype(advantages)
    return torch.where(response_mask != 0, tangent.to(dtype)[:, None] * response_mask.to(dtype), 0)


@private_op(
    fake=_fake,
    vmap=batching.one_by_one,
    gradient=[Gradient("advantages", _backward, _jvp)],
)
def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> Tensor:
    """Runs the back end for `broadcast_to_tokens`."""
    result, bad = on_backend(cpu.broadcast, advantages)(advantages, response_mask, validate)
    if validate and bad:
        explain(Layout(), *token_domains(advantages, response_mask))
    return result
