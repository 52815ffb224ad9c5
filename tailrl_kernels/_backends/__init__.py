"""The one place that chooses among the back ends."""

import os
from functools import cache

from torch import Tensor

from . import cpu, reference
from .protocol import Backend

_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}

forced = os.environ.get("TAILRL_KERNELS_BACKEND") or None
if forced not in (None, "reference", "triton"):
    raise ValueError(f"TAILRL_KERNELS_BACKEND must be reference or triton, got {forced!r}")


def name_for(device_type: str) -> str:
    return forced or _BY_DEVICE.get(device_type, "reference")


def lacks_kernels(values: Tensor) -> bool:
    """Such a device may have no float64, so composed functions run the reference there too."""
    return values.device.type not in _BY_DEVICE and not values.is_meta


@cache
def _triton() -> Backend:
    try:
        from . import triton
    except ImportError as error:
        raise RuntimeError("tailrl_kernels needs Triton here, and cannot import it") from error
    return triton


def backend_for(values: Tensor) -> Backend:
    if forced is None and values.is_cpu:
        return cpu
    # Not by values.device.type, since making a torch.device slows a small call.
    return _triton() if name_for("cuda" if values.is_cuda else "other") == "triton" else reference
