"""Finds the calls that PyTorch's dispatcher would only pass on. It is half of a small call's time.

Anything that could want a say leaves a mark on a tensor's or the thread's dispatch keys: a
subclass, a mode, a tracer, a transform, a lazy negation. So those are compared with the plain ones.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function_unary

from .._core.types import PLAIN_ROWS, Layout
from .internals import dispatcher


def is_plain(arguments: Sequence[Any], indices: Sequence[int]) -> bool:
    """Whether an op may run without the dispatcher. `indices` are of its tensors and layouts."""
    if dispatcher is None:
        return False
    keys_of, keys_of_thread, is_profiling, unpack_dual, plain_tensors, plain_thread = dispatcher
    if keys_of_thread().raw_repr() != plain_thread or is_profiling():
        return False
    for index in indices:
        argument = arguments[index]
        if argument is PLAIN_ROWS:
            continue
        for value in argument[:3] if type(argument) is Layout else (argument,):
            if value is not None and (
                type(value) is not Tensor
                or value.requires_grad
                or has_torch_function_unary(value)
                or keys_of(value).raw_repr() not in plain_tensors
                or unpack_dual(value, 0)[1] is not None
            ):
                return False
    return True
