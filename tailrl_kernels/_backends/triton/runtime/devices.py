"""What is kept for each GPU, and the wrappers that take a call to the GPU of its tensors."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from threading import get_ident
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from . import first_use
from .internals import IS_INTERPRETED, describe, driver

path = os.environ.get("TAILRL_KERNELS_GPU") or None
if path not in (None, "portable"):
    raise ValueError(f"TAILRL_KERNELS_GPU must be portable or unset, got {path!r}")

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


class Device:
    """A GPU, as Triton's driver numbers it. The interpreter is one too, without a target."""

    def __init__(self, index: Any) -> None:
        self.index, self.multiprocessors = index, 1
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


class WrongForecast(Exception):
    """A call launched too few kernels for its batch. It is made again."""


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


def _repeat(launcher: Callable[..., _Result], device: Device, *arguments: Any) -> _Result:
    """Until the forecast is right. Only the kernels of that attempt count as launched."""
    while True:
        first_use.launched.pop(get_ident(), None)
        with suppress(WrongForecast):
            return launcher(device, *arguments)


def on_own_device(
    launcher: Callable[Concatenate[Device, Tensor, _Options], _Result],
) -> Callable[Concatenate[Tensor, _Options], _Result]:
    """Calls ``launcher(device, values, ...)`` while the device of the values is current.

    The result is checked if a kernel is new. All arguments go by position.
    """

    call: Callable[..., _Result] = launcher

    @wraps(launcher)
    def run(*arguments: Any) -> _Result:
        if (device := _device_of(arguments[0])) is None:
            with torch.cuda.device(arguments[0].get_device()):
                return run(*arguments)
        try:
            try:
                result = call(device, *arguments)
            except WrongForecast:
                result = _repeat(launcher, device, *arguments)
            if first_use.launched:
                again = partial(_repeat, launcher, device)
                first_use.check(launcher.__name__, again, arguments, result)
            return result
        finally:
            if first_use.launched:
                first_use.launched.pop(get_ident(), None)

    return cast(Any, run)
