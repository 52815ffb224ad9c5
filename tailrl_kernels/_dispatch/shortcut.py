"""Finds the calls that PyTorch's dispatcher would only pass on. It is half of a small call's time.

Anything that could want a say leaves a mark on a tensor's or the thread's dispatch keys: a
subclass, a mode, a tracer, a transform, a lazy negation. So those are compared with the plain ones.
A forward-mode tangent leaves none, and is slow to look for, so that is done only where one may be.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.cpu.extension import native
from .._core import forks
from .internals import dispatcher


def _never_plain(*arguments: Any) -> None:
    """Stands in for both functions below, under a release of torch that lacks what they need."""


# csrc/inspector.h describes these two. Each returns None for a call that is not plain.
_is_tracked: Callable[[tuple[Tensor | None, ...]], bool | None]
signature_of: Callable[[tuple[Any, ...], dict[str, Any]], Any]
_is_tracked, signature_of = native.inspect_by(dispatcher) if dispatcher else [_never_plain] * 2


class Route(Enum):
    """How a call reaches its op's body."""

    DIRECT = auto()
    TRACKED = auto()  # Directly too, but autograd must record it.
    DISPATCHED = auto()


DIRECT, TRACKED, DISPATCHED = Route

# An entry for each call through torch.ops that is running. Its caller may be a compiled graph,
# which enters forward mode without telling Python.
op_calls: list[None] = []


def has_tangent(arguments: Sequence[Any]) -> bool:
    """Whether any of a plain call's arguments is a tensor with a forward-mode tangent."""
    assert dispatcher is not None
    for value in arguments:
        is_float = type(value) is Tensor and value.is_floating_point()
        if is_float and dispatcher.unpack_dual(value, 0)[1] is not None:
            return True
    return False


def route_of(tensors: tuple[Tensor | None, ...], is_differentiable: bool) -> Route:
    """Returns the shortest route that a call on these tensors may take. Dynamo cannot trace it."""
    is_tracked = _is_tracked(tensors)
    if is_tracked is None or forks.is_forked:
        return DISPATCHED
    if op_calls and is_differentiable and has_tangent(tensors):
        return DISPATCHED
    return TRACKED if is_tracked else DIRECT


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing but autograd traces or watches what is done with these."""
    return not is_dynamo_compiling() and route_of(tensors, False) is not DISPATCHED


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether nothing does, not even autograd."""
    return not is_dynamo_compiling() and route_of(tensors, True) is DIRECT
