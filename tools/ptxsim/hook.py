"""Makes Triton compile for a GPU that is not there, and hands each launch to the executor."""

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
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from .machine import Job, Machine
from .memory import GlobalMemory
from .parse import parse
from .report import Counts, Unsupported

_MOST_THREADS = 16384  # In lock step at once. A larger grid runs in waves.
_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d", "u1": "B"}


@dataclass
class Launch:
    kernel: Any  # Triton's CompiledKernel.
    grid: tuple[int, ...]
    counts: Counts
    hazards: list[str]  # Races and uninitialised reads.


def execute(kernel: Any, ptx: str, grid: tuple[int, ...], arguments: dict[str, Any]) -> Launch:
    kinds = {name: kind for name, kind in kernel.src.signature.items() if kind != "constexpr"}
    program, counts = parse(ptx), Counts()
    if any(kind not in _FORMATS and kind[0] != "*" for kind in kinds.values()):
        raise Unsupported(f"an argument type among {kinds}")
    memory = GlobalMemory({n: arguments[n] for n, kind in kinds.items() if kind[0] == "*"}, counts)
    values = [
        struct.pack(_FORMATS.get(kind, "Q"), memory.pointers.get(name, arguments[name]))
        for name, kind in kinds.items()
    ]
    values += [bytes(8)] * (len(program.parameters) - len(values))  # Null scratch pointers.
    parameters = dict(zip(program.parameters, values, strict=True))
    threads, grid = 32 * kernel.metadata.num_warps, (*grid, 1, 1)[:3]
    shared = program.static_shared + kernel.metadata.shared
    job = Job(program, grid, threads, shared, parameters, memory, counts)
    blocks, wave = range(math.prod(grid)), _MOST_THREADS // threads
    with np.errstate(all="ignore"):
        for first in blocks[::wave]:
            Machine(job, blocks[first : first + wave]).run()
    memory.finish()
    return Launch(kernel, grid, counts, sorted(f"{kernel.name}: {h}" for h in job.hazards))


class _Driver:
    """As much of a Triton driver as compiling needs. Its tensors live on the CPU."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_device(self) -> Any:
        return self.target.arch  # Triton keeps one kernel cache per device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")


def target_of(name: int | str) -> GPUTarget:
    """An NVIDIA capability such as 90, or an AMD architecture such as "gfx942"."""
    return GPUTarget("cuda", int(name), 32) if str(name).isdigit() else GPUTarget("hip", name, 64)


@contextmanager
def _intercept(target: GPUTarget, launch: Callable[..., None]) -> Iterator[None]:
    """Launches only compile, and then call `launch(kernel, grid, arguments)`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: it leaves nothing to compile")
    compile_and_run = JITFunction.run

    def run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        kernel = compile_and_run(function, *args, grid=grid, warmup=True, **options)
        if not warmup:
            defaults = {p.name: p.default for p in function.params if p.has_default}
            arguments = defaults | dict(zip(function.arg_names, args, strict=False)) | options
            launch(kernel, tuple(grid(arguments) if callable(grid) else grid), arguments)
        return kernel

    driver = mock.patch.object(triton.runtime.driver, "_active", _Driver(target))
    with driver, mock.patch.object(JITFunction, "run", run):
        yield


@contextmanager
def compiling(target: int | str = 90) -> Iterator[dict[str, Any]]:
    """Within this, kernels are compiled and not run. Yields the distinct ones, by hash."""
    kernels: dict[str, Any] = {}
    with _intercept(target_of(target), lambda kernel, *_: kernels.update({kernel.hash: kernel})):
        yield kernels


@contextmanager
def simulate(capability: int = 90, edit: Callable[[str], str] = str) -> Iterator[list[Launch]]:
    """Within this, kernels run on CPU tensors. Yields the launches, as they happen.

    `edit` may change the PTX before it runs, to show that a test notices.
    """
    launches: list[Launch] = []

    def launch(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        if math.prod(grid) > 0:  # Triton's own launcher skips an empty grid too.
            launches.append(execute(kernel, edit(kernel.asm["ptx"]), grid, arguments))

    with _intercept(target_of(capability), launch):
        yield launches
