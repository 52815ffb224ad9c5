"""Runs Triton's real driver and launcher without a GPU, over libcuda.cpp. No kernel runs.

That shows what a call costs the host, and what it hands to the driver. Tensors stay on the CPU.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

_LIBRARY = "libcuda.so.1"


@contextmanager
def variables() -> Iterator[dict[str, str]]:
    """The environment for a new process, since the loader reads its path at start-up.

    Triton gets an empty cache, so that no launcher that was linked to the stand-in is kept.
    """
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("libcuda.cpp")
        options = [
            "-O2",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{_LIBRARY}",
        ]
        subprocess.check_call(["g++", *options, source, "-o", f"{folder}/{_LIBRARY}"])
        paths = dict.fromkeys(("TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), folder)
        search = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        modes = {
            "TAILRL_KERNELS_BACKEND": "triton",
            "TRITON_INTERPRET": "0",
            "CUDA_VISIBLE_DEVICES": "",
        }
        yield paths | modes | {"LD_LIBRARY_PATH": search}


def activate() -> tuple[Any, ctypes.CDLL]:
    """In that process. Returns Triton's driver, on device 0 and stream 0, and the library."""
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device=0: 0
    driver.get_device_capability = lambda device: (9, 0)
    driver.get_active_torch_device = lambda: torch.device("cpu")
    driver.runs_kernels = False
    triton.runtime.driver.set_active(driver)
    return driver, ctypes.CDLL(_LIBRARY)
