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
def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f".{name}", __package__)
    except ImportError as error:
        raise RuntimeError(
            f"the {name} back end of tailrl_kernels did not load: {error}"
        ) from error


def backend_for(values: Tensor) -> ModuleType:
    if values.is_cpu and forced is None:
        return cpu
    return _load(name_for(values.device.type))
