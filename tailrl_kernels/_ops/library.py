"""Registration with torch.ops.

Each public function is also the body of the public op of its name, so the two cannot differ. It
checks its arguments and calls a private op, which is opaque to torch.compile, has a fake kernel,
and runs a back end.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

_library = torch.library.Library("tailrl_kernels", "DEF")

# The closing arguments of every public group op, and the layout arguments of a private one.
GROUP_KEYWORDS = (
    "Tensor? offsets=None, Tensor? group_ids=None, Tensor? mask=None, int? max_group_size=None, "
    "bool validate=True"
)
LAYOUT = "Tensor? offsets, Tensor? group_ids, Tensor? mask, int? max_group_size"

Function = TypeVar("Function", bound=Callable[..., Any])


def public_op(*schemas: str) -> Callable[[Function], Function]:
    """Registers a function as an op. A schema that starts with ``.name`` is an overload."""

    def register(function: Function) -> Function:
        for schema in schemas:
            name = function.__name__ + schema.partition("(")[0]
            _library.define(function.__name__ + schema, tags=torch.Tag.pt2_compliant_tag)
            _library.impl(name, function, "CompositeImplicitAutograd")
        return function

    return register


def private_op(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Replaces a function with an op that runs it. The op's results carry no gradient."""

    def register(function: Callable[..., Any]) -> Any:
        name = f"_{function.__name__}"
        _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"tailrl_kernels::{name}", fake, lib=_library)
        return getattr(torch.ops.tailrl_kernels, name).default

    return register


def wants_gradient(values: Tensor) -> bool:
    # Forward mode is not supported. Reporting it here gets an error in place of a lost tangent.
    return (values.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def with_fused_backward(op: Any) -> Callable[..., Tensor]:
    """Makes ``op(rewards, grad, *layout, *options, validate)`` differentiable in the rewards.

    The op is the forward pass when grad is None, and the backward pass otherwise. This is an
    autograd.Function, not a registered formula, because only the first works under torch.func and
    costs nothing when no gradient is wanted.
    """

    class FusedBackward(torch.autograd.Function):
        @staticmethod
        def forward(
            rewards: Tensor, offsets: Any, group_ids: Any, mask: Any, options: Any
        ) -> Tensor:
            return op(rewards, None, offsets, group_ids, mask, *options)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[:4])
            ctx.options = inputs[4]

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            rewards, *layout = ctx.saved_tensors
            result = op(rewards, grad, *layout, *ctx.options[:-1], False)
            return result.to(rewards.dtype), None, None, None, None

    def call(rewards: Tensor, offsets: Any, group_ids: Any, mask: Any, *options: Any) -> Tensor:
        if wants_gradient(rewards):
            return FusedBackward.apply(rewards, offsets, group_ids, mask, options)
        return op(rewards, None, offsets, group_ids, mask, *options)

    return call
