"""Turns options that are Python's numbers into float64 or int64 tensors on the values' device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .types import float64_device

_IN_NUMPY = {torch.float64: np.float64, torch.int64: np.int64}
_SHORT_LIST = 64


def _is_on_the_host(like: Tensor) -> bool:
    """Whether a tensor is a real one on the CPU, and is not being traced."""
    return not is_compiling() and type(like) is Tensor and like.is_cpu


def marked(made: Tensor) -> Tensor:
    """Marks a tensor that was made of Python's numbers alone, if it is on the host."""
    if _is_on_the_host(made):
        vars(made)["is_constant"] = True
    return made


def is_constant(value: Tensor) -> bool:
    """Whether a tensor has that mark, and so may serve every call with the same numbers."""
    return "is_constant" in vars(value)


def _from_numpy(numbers: Any, dtype: torch.dtype) -> Tensor:
    """Makes a CPU tensor, in a fraction of the time that PyTorch's own ways take."""
    return marked(torch.from_numpy(np.array(numbers, _IN_NUMPY[dtype])))


def scalar(value: float, like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns a number as a scalar tensor on the device of `like`.

    It is made there, since a copy from the host could not be captured in a CUDA graph. It is a
    product because torch.compile would recompile `torch.full` for every value.
    """
    if _is_on_the_host(like):
        return _from_numpy(value, dtype)
    return torch.ones((), dtype=dtype, device=float64_device(like)) * value


def vector(numbers: list[Any], like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns numbers as a tensor on the device of `like`.

    A short one is made there, as a scalar is. A long one is copied.
    """
    if _is_on_the_host(like):
        return _from_numpy(numbers, dtype)
    if 0 < len(numbers) <= _SHORT_LIST:
        return torch.stack([scalar(value, like, dtype) for value in numbers])
    return torch.tensor(numbers, dtype=dtype, device=float64_device(like))
