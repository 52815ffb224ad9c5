"""Holds each compiled variant against the CPU kernels when it is first used on a device.

Nothing else sees what ptxas and the driver made of a kernel, and a wrong advantage raises nothing.
Two things are compared. One is the whole result that the caller gets. That certifies nothing, since
its batch may leave a branch, or a whole kernel, without work. The other is a few probes: made-up
calls that reach the same variants, and all their branches. A variant passes only by those.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ...._core.notices import warn_once
from ... import cpu
from . import forecast
from .comparison import Ignored, agree, moved
from .devices import Device
from .probes import Probe
from .variants import Variant, take_launched


def _each_field(result: Any) -> Sequence[Any]:
    """Returns a result's fields, or the result itself as the only one."""
    return result if isinstance(result, tuple) else [result]


class Check(NamedTuple):
    """How a launcher is checked. "Its arguments" are those between the device and `validate`.

    Attributes:
        name: What users call it, or a function of its arguments that returns that.
        probes: From its arguments, yields calls that have their types and their kind of layout.
        fields: From a result on the CPU, the parts to compare. Each has a tolerance of its own.
        term_size: From its arguments on the CPU, the magnitude of the terms that are summed into
            the result. If those cancel, it sets the tolerance for the caller's result.
        is_gradient: From its arguments, whether the call is a backward pass.
    """

    name: str | Callable[..., str]
    probes: Callable[..., Iterator[Probe]]
    fields: Callable[[Any], Sequence[Any]] = _each_field
    term_size: Callable[..., float] | None = None
    is_gradient: Callable[..., bool] = lambda *arguments: False


def _is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing may be read back."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # PyTorch has no GPU, so the kernels are being simulated.
        return False


def _tolerance(values: Tensor) -> float:
    """Returns the allowed error: more than both back ends' together, since a false alarm stops a
    run.
    """
    return 1e-10 if values.dtype is torch.float64 else 1e-4


def _caller_got_the_right_result(
    check: Check, on_cpu: Callable[..., Any], arguments: Sequence[Any], outcome: Any
) -> bool:
    """Whether the result and the flag that the caller got agree with the CPU kernels'."""
    *given, validate = moved(tuple(arguments), "cpu")
    (got, is_flagged) = moved(outcome, "cpu")
    (want, is_bad) = on_cpu(*given, validate)
    if validate and (is_flagged or is_bad):  # The caller gets an error, and no result.
        return bool(is_flagged) == is_bad
    fields = (check.fields(got), check.fields(want))
    tolerance = _tolerance(given[0])
    # A bad batch may leave the GPU's result undefined where the CPU's is NaN. A gradient may also
    # be infinite, as under a loss scaler, and how far that spreads is not defined.
    is_gradient = check.is_gradient(*given)
    ignored = Ignored.NOT_FINITE_ON_EITHER if is_gradient else Ignored.NOT_FINITE_ON_CPU
    if agree(*fields, tolerance, ignored=ignored):
        return True
    return check.term_size is not None and agree(
        *fields, tolerance, ignored=ignored, term_size=check.term_size(*given)
    )


def _passes(
    check: Check, launcher: Callable[..., Any], device: Device, where: torch.device, probe: Probe
) -> bool:
    """Runs a probe on the GPU and on the CPU, and returns whether the two agree."""
    # A forecast and flags of its own leave no trace on the device, nor in a CUDA graph's memory.
    device = device.with_forecast(probe.forecast)
    try:
        got, is_flagged = moved(launcher(device, *moved(probe.arguments, where), True), "cpu")
    except forecast.WrongForecast:
        return probe.surprises != 0 and not probe.surprises & ~device.recent_traits[-1]
    want, is_bad = getattr(cpu, launcher.__name__)(*probe.arguments, True)
    if bool(is_flagged) != is_bad:
        return False
    fields = (check.fields(got), check.fields(want))
    tolerance = _tolerance(probe.arguments[0])
    return not probe.has_result or agree(*fields, tolerance, ignored=Ignored.NONE)


def _condemn(variants: set[Variant], name: str, values: Tensor) -> RuntimeError:
    """Bars the variants from running again, and returns the error to raise."""
    gpu = torch.cuda.get_device_name(values.device) if values.is_cuda else "a simulated GPU"
    fault = (
        f"{name} gave a wrong result on {gpu} under Triton {triton.__version__}: its compiled "
        "kernel disagrees with the CPU kernels, and will not run again. Restart with another "
        "release of Triton, with TAILRL_KERNELS_GPU=portable (other kernels) or with "
        "TAILRL_KERNELS_BACKEND=reference (plain PyTorch), or pass CPU tensors"
    )
    for variant in variants:
        variant.fault = fault
        variant.is_unchecked = True
    return RuntimeError(fault)


def check_first_use(
    check: Check,
    launcher: Callable[..., Any],
    device: Device,
    arguments: Sequence[Any],
    outcome: Any,
) -> None:
    """Checks the new variants of ``outcome = launcher(device, *arguments)``, or raises."""
    unchecked = take_launched()
    values = arguments[0]
    if not unchecked or not values.numel():
        return
    name = check.name if isinstance(check.name, str) else check.name(*arguments[:-1])
    if check.is_gradient(*arguments[:-1]):
        name = f"the gradient of {name}"
    if _is_capturing():
        warn_once(f"{name} was captured in a CUDA graph unchecked: call it once before")
        return
    if not _caller_got_the_right_result(check, getattr(cpu, launcher.__name__), arguments, outcome):
        raise _condemn(unchecked, name, values)

    with torch.device("cpu"):
        probes = list(check.probes(*arguments[:-1]))
    probed: set[Variant] = set()
    for probe in probes:
        has_passed = _passes(check, launcher, device, where=values.device, probe=probe)
        probed |= take_launched()
        if not has_passed:
            raise _condemn(unchecked | probed, name, values)
    for variant in unchecked & probed:
        variant.is_unchecked = bool(variant.fault)  # Another thread may have found one.
    if any(variant.is_unchecked for variant in unchecked):
        warn_once(f"no probe reached a kernel of {name}, so every call is checked, which is slow")
