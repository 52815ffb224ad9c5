"""The state that the library holds for each GPU."""

import copy
import os
from collections import deque
from typing import Any

from torch import Tensor

from .internals import IS_INTERPRETED, describe, driver

path = os.environ.get("TAILRL_KERNELS_GPU") or None
if path not in (None, "portable"):
    raise ValueError(f"TAILRL_KERNELS_GPU must be portable or unset, got {path!r}")


class Device:
    """A GPU, as Triton's driver numbers it. The interpreter is one too, without a target."""

    def __init__(self, index: Any) -> None:
        self.index = index
        self.multiprocessors = 1
        self.target: Any = None
        self.tensor_index = -1  # What `get_device` gives for its tensors.
        if not IS_INTERPRETED:
            self.target, self.multiprocessors, is_gpu = describe(index)
            self.tensor_index = index if is_gpu else -1
        self.is_nvidia = self.target is not None and self.target.backend == "cuda"
        # Whether the kernels that are built on ptx.py may run. Its min.NaN came with sm_80.
        self.uses_ptx = path is None and self.is_nvidia and self.target.arch >= 80
        # The stand-ins for a driver in tools/ say if they only pretend to run kernels.
        self.is_checked = not IS_INTERPRETED and getattr(driver.active, "runs_kernels", True)
        self.clear_flags: list[Tensor] = []  # Lent by a Schedule.
        self.recent_traits: deque[int] = deque(maxlen=16)  # See forecast.py.

    def with_forecast(self, traits: int) -> "Device":
        """Returns a copy of the same GPU and kernels that expects these traits, and has its own
        flags.
        """
        other = copy.copy(self)
        other.clear_flags = []
        other.recent_traits = deque([traits])
        return other


_devices: dict[Any, Device] = {}


def current() -> Device:
    """Returns the Device on which Triton would launch now."""
    index = None if IS_INTERPRETED else driver.active.get_current_device()
    return _devices.get(index) or _devices.setdefault(index, Device(index))
