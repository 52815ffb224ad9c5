"""What is kept for each GPU, and the wrappers that take a call to the GPU of its tensors."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime import driver

path = os.environ.get("TAILRL_KERNELS_GPU") or None
if path not in (None, "portable"):
    raise ValueError(f"TAILRL_KERNELS_GPU must be portable or unset, got {path!r}")

IS_INTERPRETED = triton.knobs.runtime.interpret  # As it was when the kernels were defined.

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


class Device:
    """A GPU, as Triton's driver numbers it. The interpreter is one too, without a target."""

    def __init__(self, index: Any) -> None:
        self.index, self.multiprocessors = index, 1
        self.target: Any = None
        self.tensor_index = -1  # What `get_device` gives for its tensors.
        if not IS_INTERPRETED:
            self.target = driver.active.get_current_target()
            properties = driver.active.utils.get_device_properties(index)
            self.multiprocessors = properties["multiprocessor_count"]
            if driver.active.get_active_torch_device().type != "cpu":
                self.tensor_index = index
        self.is_nvidia = self.target is not None and self.target.backend == "cuda"
        # Whether the kernels that are built on ptx.py may run. Its min.NaN came with sm_80.
        self.uses_ptx = path is None and self.is_nvidia and self.target.arch >= 80
        self.clear_flags: list[Tensor] = []  # Lent by a Schedule.


_devices: dict[Any, Device] = {}


def current() -> Device:
    index = None if IS_INTERPRETED else driver.active.get_current_device()
    return _devices.get(index) or _devices.setdefault(index, Device(index))


def _device_of(values: Tensor) -> Device | None:
    """None for a GPU that is not the current one, which is where Triton would launch."""
    if IS_INTERPRETED:
        return current()
    if values.is_cuda:
        device = current()
        return device if device.tensor_index == values.get_device() else None
    try:
        if (device := current()).tensor_index == -1:
            return device
    except RuntimeError:  # There is no driver at all.
        pass
    raise RuntimeError(
        f"TAILRL_KERNELS_BACKEND=triton needs TRITON_INTERPRET=1 for {values.device.type} tensors"
    )


def on_own_device(
    launcher: Callable[Concatenate[Device, Tensor, _Options], _Result],
) -> Callable[Concatenate[Tensor, _Options], _Result]:
    """Calls ``launcher(device, values, ...)`` while the device of the values is current."""

    @wraps(launcher)
    def run(values: Tensor, /, *arguments: _Options.args, **named: _Options.kwargs) -> _Result:
        if (device := _device_of(values)) is not None:
            return launcher(device, values, *arguments, **named)
        with torch.cuda.device(values.get_device()):
            return launcher(current(), values, *arguments, **named)

    return run
