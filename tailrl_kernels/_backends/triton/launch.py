"""What all launchers share: kernel definition, and the choice of device and of code path."""

import linecache
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048  # Elements per program, or per step, in kernels that ignore groups.
MOST_STRIDING_PROGRAMS = 1024

path = os.environ.get("TAILRL_KERNELS_GPU") or None
if path not in (None, "portable"):
    raise ValueError(f"TAILRL_KERNELS_GPU must be portable or unset, got {path!r}")

# The scalars of a record, since NamedTuple refuses tl.int64. Its pointers are tl.tensor.
Int64 = Annotated[Any, "int64"]
Float64 = Annotated[Any, "float64"]
_ANNOTATIONS = {
    tl.tensor: "tensor",
    tl.constexpr: "constexpr",
    tl.int64: "int64",
    Int64: "int64",
    Float64: "float64",
}

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")
_targets: dict[tuple[Any, int], Any] = {}


def _target() -> Any:
    """The current device's GPUTarget, or None in the interpreter."""
    if triton.knobs.runtime.interpret:
        return None
    driver = triton.runtime.driver.active
    key = type(driver), driver.get_current_device()
    if key not in _targets:
        _targets[key] = driver.get_current_target()
    return _targets[key]


def uses_ptx() -> bool:
    """Whether the kernels that are built on ptx.py may run. Its min.NaN came with sm_80."""
    target = _target()
    return path is None and target is not None and target.backend == "cuda" and target.arch >= 80


def _entry_source(function: Callable[..., None]) -> str:
    """A function that takes the fields of `function`'s records one by one, and calls it."""
    parameters: list[str] = []
    arguments: list[str] = []
    for name, kind in function.__annotations__.items():
        if hasattr(kind, "_fields"):
            hints = get_type_hints(kind, include_extras=True)
            fields = {f"{name}_{field}": hint for field, hint in hints.items()}
            arguments.append(f"{kind.__name__}({', '.join(fields)})")
        else:
            fields = {} if name == "return" else {name: kind}
            arguments += fields
        parameters += (f"{field}: tl.{_ANNOTATIONS[kind]}" for field, kind in fields.items())
    header = f"def {function.__name__}({', '.join(parameters)}):"
    return f"{header}\n    body({', '.join(arguments)})\n"


class kernel:
    """triton.jit, for functions that are launched. A parameter may be a NamedTuple, a record.

    Only types and constexpr arguments choose the compiled code. The value of a size and the
    alignment of a pointer never do, so no batch can stall a training run with a compilation. Triton
    cannot be told that about a tuple's fields, so a generated entry point takes them one by one.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        source, name = _entry_source(function), function.__name__
        file = f"<entry of {function.__module__}.{name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        records = {
            k.__name__: k for k in function.__annotations__.values() if hasattr(k, "_fields")
        }
        scope = {"__name__": function.__module__, "tl": tl, "body": triton.jit(function), **records}
        exec(compile(source, file, "exec"), scope)
        variables = [
            p for p, kind in scope[name].__annotations__.items() if kind is not tl.constexpr
        ]
        self._jit = triton.jit(scope[name], do_not_specialize=variables)

    def launch(
        self,
        programs: int | tuple[int, int],
        *arguments: Any,
        threads: int = 128,
        registers: int = 255,
        **named: Any,
    ) -> None:
        """With no programs the kernel is only compiled, ready for a batch that needs it.

        `registers` is a thread's limit on NVIDIA GPUs. Given none, ptxas picks one and may spill.
        """
        target = _target()
        if target is not None:
            named["num_warps"] = max(threads // target.warp_size, 1)
            # Multiplies and adds are never fused unasked, so that all releases round alike.
            # Integers wrap round on purpose, which TRITON_DEBUG=1 would otherwise assert on.
            named.update(enable_fp_fusion=False, sanitize_overflow=False)
            if target.backend == "cuda":
                named["maxnreg"] = registers
        fields = [
            x for given in arguments for x in (given if hasattr(given, "_fields") else [given])
        ]
        self._jit[programs if isinstance(programs, tuple) else (programs,)](*fields, **named)


def _require_a_way_to_run(device: torch.device) -> None:
    """Triton takes CPU tensors only in its interpreter, or with a driver that runs them."""
    if triton.knobs.runtime.interpret:
        return
    with suppress(RuntimeError):  # There is no driver at all.
        if triton.runtime.driver.active.get_active_torch_device().type == device.type:
            return
    raise RuntimeError(
        f"TAILRL_KERNELS_BACKEND=triton needs TRITON_INTERPRET=1 for {device.type} tensors"
    )


def on_own_device(
    launcher: Callable[Concatenate[Tensor, _Options], _Result],
) -> Callable[Concatenate[Tensor, _Options], _Result]:
    """Triton launches on the current device, so make that the device of the first argument."""

    @wraps(launcher)
    def run(values: Tensor, /, *arguments: _Options.args, **named: _Options.kwargs) -> _Result:
        if not values.is_cuda:
            _require_a_way_to_run(values.device)
        with torch.cuda.device(values.get_device()):  # -1, for a CPU tensor, changes nothing.
            return launcher(values, *arguments, **named)

    return run


def flat(values: Any) -> Any:
    """A tensor as contiguous memory that Triton can load; None stays None."""
    if values is None:
        return None
    values = values.contiguous()
    return values.view(torch.uint8) if values.dtype is torch.bool else values


def filled(numbers: Sequence[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    """A small tensor made on the device, since a copy from the host would wait."""
    result = like.new_empty(len(numbers), dtype=dtype)
    for entry, number in zip(result, numbers, strict=True):
        entry.fill_(number)
    return result


def striding_programs(size: int, each: int = BLOCK) -> int:
    return max(1, min(triton.cdiv(size, each), MOST_STRIDING_PROGRAMS))


@triton.jit
def fill(results: tl.tensor, size: tl.tensor, value: tl.constexpr) -> None:
    """All programs together. This is for spoilt results, so it is short in place of fast."""
    start = tl.program_id(0).to(tl.int64) * 128
    while start < size:
        at = start + tl.arange(0, 128)
        tl.store(results + at, value, at < size)
        start += tl.num_programs(0).to(tl.int64) * 128
