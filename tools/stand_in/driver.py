"""Triton's real driver and launcher over libcuda.cpp, on CPU tensors. No kernel runs.

That shows what a call costs the host, and what it hands to the driver.
"""

import ctypes
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from . import DRIVER_LIBRARY

CAPABILITY = 9, 0


def activate_for_cpu_tensors() -> tuple[Any, ctypes.CDLL]:
    """Returns Triton's driver, on device 0 and stream 0, and the library under it."""
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device=0: 0
    driver.get_device_capability = lambda device: CAPABILITY
    driver.get_active_torch_device = lambda: torch.device("cpu")
    driver.runs_kernels = False
    triton.runtime.driver.set_active(driver)
    return driver, ctypes.CDLL(DRIVER_LIBRARY)
