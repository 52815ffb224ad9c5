"""Gives a private op its derivatives, in the way that PyTorch's own ops have theirs.

They are attached at the op's Autograd key, one level at a time, so every transform, however
nested, goes through them. Neither public way does that: torch.library.register_autograd fails under
torch.func and drops forward-mode tangents, and torch.compile traces an autograd.Function under
torch.func as a constant.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import internals
from .schema import Schema


class Gradient(NamedTuple):
    """The derivatives in one argument. Asking for one that an op does not list raises."""

    of: str
    backward: Callable[..., Tensor]  # Takes the incoming gradient, then the arguments by name.
    jvp: Callable[..., Tensor] | None  # Takes the tangent, likewise. None refuses forward mode.


class Refusal(NamedTuple):
    """Stands for the derivatives of an op that has none. `lacking` names them in the error."""

    lacking: str


NO_SECOND_DERIVATIVE = Refusal(
    "second derivative in the rewards, which differentiating them twice needs"
)


def _refuse(what: str) -> NoReturn:
    """Raises for a derivative that the kernels do not have."""
    raise NotImplementedError(
        f"the fused kernels of tailrl_kernels have no {what}. Detach the input if it is meant to "
        "be constant, or call the same function of tailrl_kernels.reference, which is plain PyTorch"
    )


def _is_tracked(value: Any) -> bool:
    """Whether autograd follows a value, in backward or in forward mode."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    # There is only one level. The default is a Python variable, which a compiled graph never sets.
    return forward_ad.unpack_dual(value, level=0).tangent is not None


def kernel(
    gradient: list[Gradient] | Refusal, op: Any, schema: Schema, tensors: Sequence[int]
) -> Callable[..., Tensor]:
    """Returns the op's kernel for the Autograd key.

    `tensors` index the arguments that may be one.
    """
    names = schema.flat_names

    def rules_and_arguments(
        ctx: Any, moving: Sequence[bool]
    ) -> tuple[list[Gradient], dict[str, Any]]:
        """Returns the rules for the arguments that need a derivative, and all arguments by name."""
        if isinstance(gradient, Refusal):
            _refuse(gradient.lacking)
        known = {rule.of: rule for rule in gradient}
        rules = [
            known.get(name) or _refuse(f"derivative in {name}")
            for name, moves in zip(names, moving, strict=False)
            if moves
        ]
        saved = dict(zip(tensors, ctx.saved_tensors, strict=True))
        return rules, schema.by_name([saved.get(i, x) for i, x in enumerate(ctx.constants)])

    class Fused(internals.SingleLevelFunction):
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
                internals.set_forward_mode(True),
                internals.below_autograd(),
            ):
                return op.redispatch(keys, *arguments)

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            results: list[Tensor | None] = [None] * (len(names) + 1)
            if grad is not None:
                rules, arguments = rules_and_arguments(ctx, ctx.needs_input_grad)
                for name, backward, _ in rules:
                    found = backward(grad, **arguments)
                    results[names.index(name)] = found.to(arguments[name].dtype)
            return tuple(results)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
            rules, arguments = rules_and_arguments(ctx, [x is not None for x in tangents])
            with internals.set_forward_mode(True):
                for name, _, _ in rules:  # Only outer levels may differentiate a tangent.
                    arguments[name] = forward_ad.unpack_dual(arguments[name], level=0).primal
                first, *others = (
                    jvp(tangents[names.index(name)], **arguments)
                    if jvp
                    else _refuse(f"forward-mode derivative (jvp) in the {name}")
                    for name, _, jvp in rules
                )
                return sum(others, first)

    def autograd_kernel(keys: Any, *arguments: Any) -> Tensor:
        """Runs the op, through `Fused` only if some argument is tracked."""
        keys = keys & internals.KEYS_BELOW_AUTOGRAD
        for i in tensors:
            if _is_tracked(arguments[i]):
                with internals.allow_single_level():
                    return Fused.apply(*arguments, (keys, torch.is_grad_enabled()))
        with internals.below_autograd():
            return op.redispatch(keys, *arguments)

    Fused.__name__ = op.name().rpartition(":")[2]
    return autograd_kernel
