"""Gives a private op its derivatives, in the way that PyTorch's own ops have theirs.

They are attached at the op's Autograd key, one level at a time, so every transform, however
nested, goes through them. Neither public way does that: torch.library.register_autograd fails under
torch.func and drops forward-mode tangents, and torch.compile traces an autograd.Function under
torch.func as a constant. So this file uses private names of PyTorch's autograd.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .library import PrivateOp, private_library

# Takes the name of the variant that ran, a gradient or a tangent, and the op's arguments.
Derivative = Callable[..., Tensor]
_BELOW = torch._C._after_autograd_keyset


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"the fused kernels of tailrl_kernels have no {what}. Detach the input if it is meant to "
        "be constant, or call the same function of tailrl_kernels.reference, which is plain PyTorch"
    )


def no_forward_mode(*_: Any) -> NoReturn:
    _refuse("forward-mode derivative (jvp) in the rewards")


def no_second_derivative(*_: Any) -> NoReturn:
    _refuse("second derivative in the rewards, which differentiating them twice needs")


def _is_tracked(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    # There is only one level. The default is a Python variable, which a compiled graph never sets.
    return forward_ad.unpack_dual(value, level=0).tangent is not None


def _attach(
    owner: PrivateOp[..., Tensor], variant: str, backward: Derivative, jvp: Derivative
) -> None:
    op = owner.variants[variant]
    names = [argument.name for argument in op._schema.arguments]
    tensors = [i for i, a in enumerate(op._schema.arguments) if "Tensor" in str(a.type)]

    def arguments_of(ctx: Any, moving: Any) -> list[Any]:
        """Only the first argument has a derivative. No other's may be dropped in silence."""
        if backward is not no_second_derivative:
            for name, moves in zip(names[1:], moving[1:], strict=False):
                if moves:
                    _refuse(f"derivative in {name}")
        saved = dict(zip(tensors, ctx.saved_tensors, strict=True))
        return [saved.get(i, value) for i, value in enumerate(ctx.constants)]

    class Fused(_SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            *arguments, (keys, has_grad_mode) = arguments  # type: ignore[assignment]
            ctx.set_materialize_grads(False)
            ctx.constants = [None if i in tensors else value for i, value in enumerate(arguments)]
            ctx.save_for_backward(*(arguments[i] for i in tensors))
            ctx.save_for_forward(*(arguments[i] for i in tensors))
            # A Function turns both modes off, but outer levels of torch.func still need them.
            with (
                torch.set_grad_enabled(has_grad_mode),
                forward_ad._set_fwd_grad_enabled(True),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keys, *arguments)

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            if grad is None:
                return (None,) * (len(names) + 1)
            arguments = arguments_of(ctx, ctx.needs_input_grad)
            return backward(variant, grad, *arguments).to(arguments[0].dtype), *[None] * len(names)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
            moving = [tangent is not None for tangent in tangents]
            with forward_ad._set_fwd_grad_enabled(True):
                return jvp(variant, tangents[0], *arguments_of(ctx, moving))

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        keys = keys & _BELOW
        for i in tensors:
            if _is_tracked(arguments[i]):
                with enable_single_level_autograd_function():
                    return fused.apply(*arguments, (keys, torch.is_grad_enabled()))
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys, *arguments)

    fused: Any = Fused
    fused.__name__ = owner.name
    private_library.impl(op, kernel, "Autograd", with_keyset=True)


def differentiate(op: PrivateOp[..., Tensor], *, backward: Derivative, jvp: Derivative) -> None:
    """In the op's first argument."""
    for variant in op.variants:
        _attach(op, variant, backward, jvp)
