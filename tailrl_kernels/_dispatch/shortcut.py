"""Finds the calls that PyTorch's dispatcher would only pass on. It is half of a small call's time.

Anything that could want a say leaves a mark on a tensor's or the thread's dispatch keys: a
subclass, a mode, a tracer, a transform, a lazy negation. So those are compared with the plain ones.
A forward-mode tangent leaves none, and is slow to look for, so that is done only where one may be.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._core import forks
from .._core.types import PLAIN_ROWS, Layout
from .internals import dispatcher


class Route(Enum):
    """How a call reaches its op's body."""

    DIRECT = auto()
    TRACKED = auto()  # Directly too, but autograd must record it.
    DISPATCHED = auto()


DIRECT, TRACKED, DISPATCHED = Route

# An entry for each call through torch.ops that is running. Its caller may be a compiled graph,
# which enters forward mode without telling Python.
op_calls: list[None] = []


def route_of(arguments: Sequence[Any], indices: Sequence[int], is_differentiable: bool) -> Route:
    """Returns the shortest route that a call may take. `indices` are of its tensors and layouts."""
    if is_dynamo_compiling() or dispatcher is None or forks.is_forked:
        return DISPATCHED
    keys_of, keys_of_thread, is_profiling, is_in_forward_mode, unpack_dual, plain = dispatcher
    if keys_of_thread().raw_repr() not in plain or is_profiling() or is_in_forward_mode():
        return DISPATCHED
    route = DIRECT
    for index in indices:
        argument = arguments[index]
        if argument is PLAIN_ROWS:
            continue
        for value in argument[:3] if type(argument) is Layout else (argument,):
            if value is None:
                continue
            if (
                type(value) is not Tensor
                or has_torch_function_unary(value)
                or keys_of(value).raw_repr() not in plain
            ):
                return DISPATCHED
            if value.requires_grad and is_grad_enabled():
                route = TRACKED
            may_have_tangent = op_calls and is_differentiable and value.is_floating_point()
            if may_have_tangent and unpack_dual(value, 0)[1] is not None:
                return DISPATCHED
    return route


def is_eager(*arguments: Tensor | Layout | None) -> bool:
    """Whether nothing but autograd traces or watches what is done with these."""
    return route_of(arguments, range(len(arguments)), False) is not DISPATCHED


def is_direct(*arguments: Tensor | Layout | None) -> bool:
    """Whether nothing does, not even autograd."""
    return route_of(arguments, range(len(arguments)), True) is DIRECT
