"""The op that spreads advantages over tokens. It is linear, so it has every derivative."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import explain, token_domains
from .._core.sums import row_sums
from .._core.types import Layout, result_dtype
from .derivatives import differentiate
from .library import PrivateOp


def _fake(advantages: Tensor, response_mask: Tensor, _: bool) -> Tensor:
    return response_mask.new_empty(response_mask.shape, dtype=result_dtype(advantages))


def broadcast_to_tokens(advantages: Tensor, response_mask: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(advantages).broadcast(advantages, response_mask)
    if validate and bad:
        explain(Layout(), *token_domains(advantages, response_mask))
    return result


def _backward(_: str, grad: Tensor, advantages: Tensor, mask: Tensor, *__: Any) -> Tensor:
    return row_sums(torch.where(mask != 0, grad * mask.to(grad.dtype), 0))


def _jvp(_: str, tangent: Tensor, advantages: Tensor, mask: Tensor, *__: Any) -> Tensor:
    dtype = result_dtype(advantages)
    return torch.where(mask != 0, tangent.to(dtype)[:, None] * mask.to(dtype), 0)


broadcast = PrivateOp(broadcast_to_tokens, _fake)
differentiate(broadcast, backward=_backward, jvp=_jvp)
