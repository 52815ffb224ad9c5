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
from .shortcut import is_direct

# Takes a function that runs a call, and the call's flat arguments. Returns the tracked result.
Recorder = Callable[[Callable[[], Tensor], Sequence[Any]], Tensor]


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


def recorder(
    gradient: list[Gradient] | Refusal, op_name: str, schema: Schema, tensors: Sequence[int]
) -> Recorder:
    """Returns what runs a call of an op, and records it for autograd.

    `tensors` index the flat arguments that may be one.
    """
    names = [schema.flat_names[i] for i in tensors]
    scheduled = [i for i in tensors if i in schema.floats]
    rules = {} if isinstance(gradient, Refusal) else {rule.of: rule for rule in gradient}

    def rule_for(name: str) -> Gradient:
        """Returns the derivatives in an argument, or raises if the op has none."""
        if name not in rules:
            _refuse(gradient.lacking if isinstance(gradient, Refusal) else f"derivative in {name}")
        return rules[name]

    def arguments_of(ctx: Any) -> dict[str, Any]:
        """Returns all arguments of the recorded call, by name."""
        flat = ctx.constants.copy()
        for i, saved in zip(tensors, ctx.saved_tensors):  # noqa: B905 (strict is slow)
            flat[i] = saved
        for i in scheduled:  # A call that skips the dispatcher needs its floats as numbers.
            if is_direct(flat[i]):
                flat[i] = flat[i].tolist()
        return schema.by_name(flat)

    class Fused(internals.SingleLevelFunction):
        """Takes the tensors, and then the call with its other arguments."""

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            run, ctx.constants = arguments[-1]
            saved = arguments[:-1]
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
            return run()

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            results: list[Tensor | None] = [None] * (len(names) + 1)
            if grad is not None:
                arguments = arguments_of(ctx)
                for i, is_needed in enumerate(ctx.needs_input_grad):
                    if is_needed:  # Autograd converts a gradient to its input's type.
                        results[i] = rule_for(names[i]).backward(grad, **arguments)
            return tuple(results)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
            arguments = arguments_of(ctx)
            moving = [(rule_for(names[i]), x) for i, x in enumerate(tangents) if x is not None]
            with internals.set_forward_mode(True):
                for (name, _, _), _ in moving:  # Only outer levels may differentiate a tangent.
                    arguments[name] = forward_ad.unpack_dual(arguments[name], level=0).primal
                first, *others = (
                    jvp(tangent, **arguments)
                    if jvp
                    else _refuse(f"forward-mode derivative (jvp) in the {name}")
                    for (name, _, jvp), tangent in moving
                )
                return sum(others, first)

    def record(run: Callable[[], Tensor], flat: Sequence[Any]) -> Tensor:
        constants = list(flat)
        given = []
        for i in tensors:
            given.append(constants[i])
            constants[i] = None  # Only as a saved tensor is it freed after the backward pass.
        return Fused.apply(*given, (run, constants))

    Fused.__name__ = op_name
    return record


def kernel(record: Recorder, op: Any, tensors: Sequence[int]) -> Callable[..., Tensor]:
    """Returns the op's kernel for the Autograd key. It records a call if a tensor is tracked."""

    def autograd_kernel(keys: Any, *flat: Any) -> Tensor:
        keys = keys & internals.KEYS_BELOW_AUTOGRAD
        has_grad_mode = torch.is_grad_enabled()

        def run() -> Tensor:
            # A Function turns both modes off, but outer levels of torch.func still need them.
            with (
                torch.set_grad_enabled(has_grad_mode),
                internals.set_forward_mode(True),
                internals.below_autograd(),
            ):
                return op.redispatch(keys, *flat)

        if any(_is_tracked(flat[i]) for i in tensors):
            with internals.allow_single_level():
                return record(run, flat)
        with internals.below_autograd():
            return op.redispatch(keys, *flat)

    return autograd_kernel
