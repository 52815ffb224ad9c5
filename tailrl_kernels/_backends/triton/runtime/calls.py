"""What happens around every launcher: its device is made current, and new kernels are checked."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from .devices import Device, current
from .first_use import Check, check_first_use
from .forecast import WrongForecast
from .internals import IS_INTERPRETED
from .variants import launched, take_launched

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


def _device_of(values: Tensor) -> Device | None:
    """Returns the values' device if it is the current one, where Triton would launch, and else
    None.
    """
    if IS_INTERPRETED:
        return current()
    if values.is_cuda:
        device = current()
        return device if device.tensor_index == values.get_device() else None
    try:
        device = current()
        if device.tensor_index == -1:
            return device
    except RuntimeError:  # There is no driver at all.
        pass
    raise RuntimeError(
        f"TAILRL_KERNELS_BACKEND=triton needs TRITON_INTERPRET=1 for {values.device.type} tensors"
    )


def _repeat(launcher: Callable[..., _Result], device: Device, *arguments: Any) -> _Result:
    """Calls until the forecast is right. Only the kernels of that attempt count as launched."""
    while True:
        take_launched()
        with suppress(WrongForecast):
            return launcher(device, *arguments)


def on_own_device(
    check: Check,
) -> Callable[
    [Callable[Concatenate[Device, Tensor, _Options], _Result]],
    Callable[Concatenate[Tensor, _Options], _Result],
]:
    """Decorates ``launcher(device, values, ...)``, to call it while the values' device is current.

    `check` says how its kernels are checked when they are first used. All arguments go by position.
    """

    def decorate(launcher: Callable[..., _Result]) -> Callable[..., _Result]:
        @wraps(launcher)
        def run(*arguments: Any) -> _Result:
            device = _device_of(arguments[0])
            if device is None:
                with torch.cuda.device(arguments[0].get_device()):
                    return run(*arguments)
            try:
                try:
                    result = launcher(device, *arguments)
                except WrongForecast:
                    result = _repeat(launcher, device, *arguments)
                if launched:
                    check_first_use(check, launcher, device, arguments, outcome=result)
                return result
            finally:
                if launched:
                    take_launched()

        cast(Any, run).check = check
        return run

    return decorate
