"""logcumsumexp with derivatives of every order.

PyTorch's own has a NaN second derivative wherever the incoming gradient is 0, as it is at tied
rewards. With x0 and L0 the detached input and result, L = L0 + log(mean(exp(x - x0))), where the
running mean has the constant weights exp(x0 - L0). That mean is linear, and its adjoint is the same
sum from the other end.
"""

from typing import Any

import torch
from torch import Tensor

from . import batching
from .derivatives import Gradient
from .private import private_op


def _backward(grad: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(grad, inner=outer, outer=inner, reverse=not reverse)


def _jvp(tangent: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(tangent, inner, outer, reverse)


@private_op(
    "(Tensor values, Tensor inner, Tensor outer, bool reverse) -> Tensor",
    fake=lambda values, **_: values.new_empty(values.shape),
    vmap=batching.as_more_rows("values", "inner", "outer"),
    gradient=Gradient(of="values", backward=_backward, jvp=_jvp),
    synchronizes=None,
)
def weighted_sums(values: Tensor, inner: Tensor, outer: Tensor, reverse: bool) -> Tensor:
    """exp(outer) times the running sums of exp(inner) * values, none of which need fit float64."""

    def of(part: Tensor) -> Tensor:
        logs = part.clamp(min=0).log() + inner
        sums = logs.flip(-1).logcumsumexp(-1).flip(-1) if reverse else logs.logcumsumexp(-1)
        return (sums + outer).exp()

    return (of(values) - of(-values)).contiguous()


def logcumsumexp(logs: Tensor) -> Tensor:
    """Along the last dimension."""
    fixed = logs.detach()
    totals = torch.logcumsumexp(fixed, -1)
    return totals + weighted_sums((logs - fixed).exp(), fixed, -totals, reverse=False).log()
