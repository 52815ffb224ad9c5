"""The op that spreads advantages over tokens. It is linear, so it has every derivative."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import explain, token_domains
from .._core.sums import row_sums
from .._core.types import Layout, result_dtype
from . import batching
from .derivatives import Gradient
from .private import private_op, when_validating


def _fake(advantages: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    return response_mask.new_empty(response_mask.shape, dtype=result_dtype(advantages))


def _backward(grad: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    return row_sums(torch.where(response_mask != 0, grad * response_mask.to(grad.dtype), 0))


def _jvp(tangent: Tensor, advantages: Tensor, response_mask: Tensor, **_: Any) -> Tensor:
    dtype = result_dtype(advantages)
    return torch.where(response_mask != 0, tangent.to(dtype)[:, None] * response_mask.to(dtype), 0)


@private_op(
    "(Tensor advantages, Tensor response_mask, bool validate) -> Tensor",
    fake=_fake,
    vmap=batching.one_by_one,
    gradient=Gradient(of="advantages", backward=_backward, jvp=_jvp),
    synchronizes=when_validating,
)
def broadcast(advantages: Tensor, response_mask: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(advantages).broadcast(advantages, response_mask, validate)
    if validate and bad:
        explain(Layout(), *token_domains(advantages, response_mask))
    return result
