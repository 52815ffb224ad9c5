"""Finds the calls that PyTorch's dispatcher would only pass on. It is half of a small call's time.

Anything that could want a say leaves a mark on a tensor's or the thread's dispatch keys: a
subclass, a mode, a tracer, a transform, a lazy negation. So those are compared with the plain ones.
A forward-mode tangent leaves none, and is slow to look for, so that is done only where one may be.
"""

from collections.abc import Sequence
from enum import Enum, auto

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._core import forks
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


def route_of(tensors: Sequence[Tensor | None], is_differentiable: bool) -> Route:
    """Returns the shortest route that a call on these tensors may take. Dynamo cannot trace it."""
    if (
        dispatcher is None
        or forks.is_forked
        or dispatcher.keys_of_thread().raw_repr() not in dispatcher.plain
        or dispatcher.is_profiling()
        or dispatcher.is_in_forward_mode()
    ):
        return DISPATCHED
    route = DIRECT
    for value in tensors:
        if value is None:
            continue
        if (
            type(value) is not Tensor
            or has_torch_function_unary(value)
            or dispatcher.keys_of_tensor(value).raw_repr() not in dispatcher.plain
        ):
            return DISPATCHED
        if value.requires_grad and is_grad_enabled():
            route = TRACKED
        may_have_tangent = op_calls and is_differentiable and value.is_floating_point()
        if may_have_tangent and dispatcher.unpack_dual(value, 0)[1] is not None:
            return DISPATCHED
    return route


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing but autograd traces or watches what is done with these."""
    return not is_dynamo_compiling() and route_of(tensors, False) is not DISPATCHED


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether nothing does, not even autograd."""
    return not is_dynamo_compiling() and route_of(tensors, True) is DIRECT
