"""Stands in for Triton's driver: it compiles for a GPU that is not there, and runs the executor.

Only the loading of a module and the launcher are replaced. So any way of launching a compiled
kernel ends here, with the arguments that the C launcher would get.
"""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler.code_generator import CodeGenerator

from .machine import Job, Machine
from .memory import GlobalMemory
from .parse import parse
from .report import Counts, Fault, Profile, Unsupported

_MOST_THREADS = 16384  # In lock step at once. A larger grid runs in waves.
_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d", "u1": "B"}
_POINTEES = {"bf16": "bfloat16", "fp": "float", "u1": "bool", "i1": "bool", "u": "uint", "i": "int"}
MULTIPROCESSORS = 132  # An H100's.

_Launcher = Callable[[Any, tuple[int, ...], dict[str, Any]], None]
_call = CodeGenerator.call_JitFunction
_launchers: list[_Launcher] = []  # The innermost is last.


@dataclass
class Launch:
    kernel: Any  # Triton's CompiledKernel.
    grid: tuple[int, ...]
    counts: Counts
    hazards: list[str]  # Races and uninitialised reads.
    profile: Profile


def _check_type(name: str, kind: str, value: Any) -> None:
    """A cache of compiled kernels that forgets part of its key would read bytes as another type."""
    if kind == "constexpr":
        is_right = not isinstance(value, torch.Tensor)
    elif kind[0] == "*":
        short = kind[1:] if kind[1:] in _POINTEES else kind[1:].rstrip("0123456789")
        is_right = getattr(value, "dtype", None) is getattr(
            torch, _POINTEES[short] + kind[1 + len(short) :]
        )
    elif kind in _FORMATS:
        is_right = isinstance(value, int | float)
    else:
        raise Unsupported(f"the type {kind} of {name}")
    if not is_right:
        raise Fault(f"{name} was compiled as {kind}, but is {value!r}")


def execute(kernel: Any, ptx: str, grid: tuple[int, ...], arguments: dict[str, Any]) -> Launch:
    for name, kind in kernel.src.signature.items():
        _check_type(name, kind, arguments[name])
    kinds = {name: kind for name, kind in kernel.src.signature.items() if kind != "constexpr"}
    program, counts = parse(ptx), Counts()
    memory = GlobalMemory({n: arguments[n] for n, kind in kinds.items() if kind[0] == "*"}, counts)
    values = [
        struct.pack(_FORMATS.get(kind, "Q"), memory.pointers.get(name, arguments[name]))
        for name, kind in kinds.items()
    ]
    values += [bytes(8)] * (len(program.parameters) - len(values))  # Null scratch pointers.
    parameters = dict(zip(program.parameters, values, strict=True))
    threads = 32 * kernel.metadata.num_warps
    shared = program.static_shared + kernel.metadata.shared
    job = Job(program, grid, threads, shared, parameters, memory, counts)
    blocks, wave = range(math.prod(grid)), _MOST_THREADS // threads
    with np.errstate(all="ignore"):
        for first in blocks[::wave]:
            Machine(job, blocks[first : first + wave]).run()
    memory.finish(job.profile)
    hazards = sorted(f"{kernel.name}: {hazard}" for hazard in job.hazards)
    return Launch(kernel, grid, counts, hazards, job.profile)


class _Driver:
    """As much of a Triton driver as compiling and launching need. Its tensors live on the CPU."""

    def __init__(self, target: GPUTarget, multiprocessors: int, runs_kernels: bool = True) -> None:
        self.target, self.multiprocessors, self.utils = target, multiprocessors, self
        self.runs_kernels = runs_kernels

    def get_current_device(self) -> Any:
        """Whatever is cached is cached by device."""
        return self.target.arch, self.multiprocessors, self.runs_kernels

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"multiprocessor_count": self.multiprocessors}

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


def _load(kernel: CompiledKernel) -> None:
    def run(x: int, y: int, z: int, stream: int, function: Any, *rest: Any) -> None:
        arguments = dict(zip(kernel.src.signature, rest[4:], strict=True))  # After the metadata.
        _launchers[-1](kernel, (x, y, z), arguments)

    kernel._run = run


def _has_nested_constant(value: Any, depth: int = 0) -> bool:
    if isinstance(value, tl.tuple | tuple):
        return any(_has_nested_constant(item, depth + 1) for item in value)
    value = value.value if isinstance(value, tl.constexpr) else value
    return depth > 1 and value is not None and not isinstance(value, tl.tensor)


def _call_checked(
    generator: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **more: Any
) -> Any:
    """Triton 3.6 rebuilds a nested tuple from a stale type, in which every constant is None."""
    if any(map(_has_nested_constant, [*args, *kwargs.values()])):
        raise Fault(
            f"{function.__name__} gets a constant in a nested tuple, which Triton 3.6 loses"
        )
    return _call(generator, function, args, kwargs, *rest, **more)


def target_of(name: int | str) -> GPUTarget:
    """An NVIDIA capability such as 90, or an AMD architecture such as "gfx942"."""
    return GPUTarget("cuda", int(name), 32) if str(name).isdigit() else GPUTarget("hip", name, 64)


@contextmanager
def _intercept(driver: _Driver, launcher: _Launcher) -> Iterator[None]:
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: it leaves nothing to compile")
    _launchers.append(launcher)
    try:
        with (
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.object(CompiledKernel, "_init_handles", _load),
            mock.patch.object(CodeGenerator, "call_JitFunction", _call_checked),
        ):
            yield
    finally:
        _launchers.pop()


@contextmanager
def compiling(target: int | str = 90) -> Iterator[list[tuple[Any, tuple[int, ...]]]]:
    """Within this, kernels are compiled and not run. Yields each launch's kernel and grid."""
    launches: list[tuple[Any, tuple[int, ...]]] = []
    driver = _Driver(target_of(target), MULTIPROCESSORS, runs_kernels=False)
    with _intercept(driver, lambda kernel, grid, _: launches.append((kernel, grid))):
        yield launches


@contextmanager
def simulate(
    capability: int = 90, edit: Callable[[str], str] = str, multiprocessors: int = MULTIPROCESSORS
) -> Iterator[list[Launch]]:
    """Within this, kernels run on CPU tensors. Yields the launches, as they happen.

    `edit` may change the PTX before it runs, to show that a test notices.
    """
    launches: list[Launch] = []

    def launch(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        if math.prod(grid) == 0:
            raise Fault(f"{kernel.name} has an empty grid")
        launches.append(execute(kernel, edit(kernel.asm["ptx"]), grid, arguments))

    with _intercept(_Driver(target_of(capability), multiprocessors), launch):
        yield launches
