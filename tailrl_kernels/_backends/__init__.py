"""Chooses the back end for a tensor.

A back end is a module with the functions rank, best_of_k, moments, rlcpr, entropy_bins, retention
and broadcast. Each returns its results and a flag for bad values, and raises nothing.
"""

import importlib
import os
from functools import cache
from types import ModuleType

from torch import Tensor

from . import cpu

forced = os.environ.get("TAILRL_KERNELS_BACKEND") or None
if forced not in (None, "reference", "triton"):
    raise ValueError(f"TAILRL_KERNELS_BACKEND must be reference or triton, got {forced!r}")


def name_for(device_type: str) -> str:
    return forced or {"cpu": "cpu", "cuda": "triton"}.get(device_type, "reference")


@cache
def _load(name: str, device_type: str) -> ModuleType:
    if name == "reference":
        return importlib.import_module(".reference", __package__)
    try:
        import triton
    except ImportError as error:
        raise RuntimeError(
            f"tailrl_kernels needs Triton for these {device_type} tensors and cannot import it"
        ) from error
    if device_type != "cuda" and not triton.knobs.runtime.interpret:
        raise RuntimeError(
            f"TAILRL_KERNELS_BACKEND=triton needs TRITON_INTERPRET=1 for {device_type} tensors"
        )
    return importlib.import_module(".triton", __package__)


def backend_for(values: Tensor) -> ModuleType:
    if values.is_cpu and forced is None:
        return cpu
    device_type = values.device.type
    return _load(name_for(device_type), device_type)
