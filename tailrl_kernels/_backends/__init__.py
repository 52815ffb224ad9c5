"""The one place that chooses among the back ends: `cpu`, `triton` and `reference`.

Each is a module with the same functions, and knows nothing of ops or trainers. Shapes, types and
options have been checked, but not the contents of tensors. No function raises for those: it gives a
bad group NaN, and returns a flag beside its result. With `grad`, the result is the gradient in the
rewards. The last argument is `validate`; without it, the flag is not read and the device must not
be waited for. All arguments go by position.
"""

import importlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from packaging.version import Version
from torch import Tensor

from . import reference

Function = TypeVar("Function", bound=Callable[..., Any])
_OLDEST_TRITON = (3, 6)
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}

forced = os.environ.get("TAILRL_KERNELS_BACKEND") or None
if forced not in (None, "reference", "triton"):
    raise ValueError(f"TAILRL_KERNELS_BACKEND must be reference or triton, got {forced!r}")


def name_for(device_type: str) -> str:
    """Returns the name of the back end that serves this kind of device."""
    return forced or _BY_DEVICE.get(device_type, "reference")


def lacks_kernels(values: Tensor) -> bool:
    """Whether the values are on a device without kernels.

    Such a device may have no float64, so functions of several ops run the reference whole there.
    """
    return not (values.is_cpu or values.is_cuda or values.is_meta)


def has_cpu_kernels(values: Tensor) -> bool:
    """Whether `cpu` serves these values. It does some functions in fewer steps than the others."""
    return forced is None and values.is_cpu


@cache
def _triton() -> Any:
    """Imports the GPU back end, on its first use."""
    try:
        version = importlib.import_module("triton").__version__
        if Version(version).release < _OLDEST_TRITON:
            raise ImportError(f"this is Triton {version}")
        from . import triton
    except ImportError as error:
        raise RuntimeError(
            f"the GPU kernels of tailrl_kernels need Triton 3.6 or later ({error}). Pass CPU "
            "tensors, as in `rewards.cpu()`, or install torch 2.10 or later, whose GPU builds "
            "bring such a Triton. TAILRL_KERNELS_BACKEND=reference runs plain PyTorch instead"
        ) from error
    return triton


def on_backend(function: Function, values: Tensor) -> Function:
    """Returns the counterpart of a function of `cpu` in the back end that serves these values."""
    if forced is None and values.is_cpu:
        return function
    # Not by values.device.type, since making a torch.device slows a small call.
    is_triton = forced == "triton" if forced else values.is_cuda
    return getattr(_triton() if is_triton else reference, function.__name__)
