"""Finds the calls that PyTorch's dispatcher would only pass on. It is half of a small call's time.

Anything that could want a say leaves a mark on a tensor's or the thread's dispatch keys: a
subclass, a mode, a tracer, a transform, a lazy negation. So those are compared with the plain ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.overrides import has_torch_function_unary

_keys_of, _keys_of_thread = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set


def _bits(*names: str) -> int:
    keys = DispatchKeySet(getattr(DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(DispatchKey, name))
    return keys.raw_repr()


_PLAIN_THREAD = _bits("BackendSelect", "ADInplaceOrView")
_PLAIN_TENSORS = {
    _bits(device, "ADInplaceOrView", f"Autograd{device}", f"Autocast{device}")
    for device in ("CPU", "CUDA")
}


def is_plain(arguments: Sequence[Any], tensors: Sequence[int]) -> bool:
    """Whether an op may run without the dispatcher. `tensors` are the places that may hold one."""
    if _keys_of_thread().raw_repr() != _PLAIN_THREAD or torch.autograd._profiler_enabled():
        return False
    for place in tensors:
        value = arguments[place]
        if value is not None and (
            type(value) is not Tensor
            or value.requires_grad
            or has_torch_function_unary(value)
            or _keys_of(value).raw_repr() not in _PLAIN_TENSORS
            or torch._unpack_dual(value, 0)[1] is not None
        ):
            return False
    return True
