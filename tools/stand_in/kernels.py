"""What a Triton launch does on the stand-in device.

"ptxsim": the kernel is compiled, goes through Triton's real launcher, and is executed by ptxsim.

"cpu": nothing is compiled, and a launch only checks where its tensors are. All of the library's
Python runs, and the result of each launcher is then replaced by that of the CPU kernels.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import _stand_in_device as native
import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.compiler import CompiledKernel

from ..ptxsim import Fault, hook
from .device import on_host

_BEFORE_THE_ARGUMENTS = 9  # Of a launcher: the grid, the stream, the function, metadata and hooks.


def _check_pointers(arguments: Iterable[Any]) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    for position, value in enumerate(arguments):
        if isinstance(value, Tensor) and value.data_ptr() and value.device != device:
            raise ValueError(f"argument {position} of a kernel on {device} is on {value.device}")


@contextmanager
def _on_the_gpu() -> Iterator[None]:
    """Hides a kernel's work from PyTorch's modes, and keeps the host's flush-to-zero out of it."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        torch.set_flush_denormal(was_flushing)


def _simulate(kernel: CompiledKernel, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    with _on_the_gpu():
        values = (on_host(value) if isinstance(value, Tensor) else value for value in arguments)
        named = dict(zip(kernel.src.signature, values, strict=True))
        hazards = hook.execute(kernel, kernel.asm["ptx"], grid, named).hazards
    if hazards:
        raise Fault("\n".join(hazards))


def _run_kernels_in_ptxsim() -> None:
    load = CompiledKernel._init_handles

    def load_with_simulator(kernel: CompiledKernel) -> None:
        if kernel.module is not None:
            return
        load(kernel)
        real_launcher = kernel._run

        def launch(*given: Any) -> None:
            arguments = given[_BEFORE_THE_ARGUMENTS:]
            _check_pointers(arguments)
            real_launcher(*given)
            native.enqueue(partial(_simulate, kernel, given[:3], arguments))

        kernel._run = launch

    CompiledKernel._init_handles = load_with_simulator


def _launch_nothing(function: Any, *arguments: Any, **options: Any) -> Any:
    """In place of `JITFunction.run`. Returns as much of a compiled kernel as launching needs."""
    if not function.__module__.startswith(("tailrl_kernels.", "bench.", "__main__")):
        raise RuntimeError(f"no CPU kernel stands for {function.__module__}.{function.__name__}")
    _check_pointers(arguments)

    def launch(*given: Any) -> None:
        _check_pointers(given[_BEFORE_THE_ARGUMENTS:])

    return SimpleNamespace(run=launch, function=None, packed_metadata=None)


def _with_cpu_results(launcher: Callable[..., Any], on_cpu: Callable[..., Any]) -> Any:
    @wraps(launcher)
    def launch(device: Any, *arguments: Any) -> Any:
        own, own_flag = launcher(device, *arguments)
        tensors: list[Tensor] = []
        is_bad = False

        def compute() -> None:
            """A graph's replay comes here again, and writes the same tensors."""
            nonlocal is_bad
            result, is_bad = on_cpu(*tree_map_only(Tensor, on_host, arguments))
            for i, (like, leaf) in enumerate(zip(*map(tree_leaves, (own, result)), strict=True)):
                values = torch.as_tensor(leaf, dtype=like.dtype, device="cpu")
                if i == len(tensors):  # No kernel counted the ids, so `like` may lack rows.
                    tensors.append(like.new_empty(values.shape))
                on_host(tensors[i]).copy_(values)

        with _on_the_gpu():
            native.enqueue(compute)
        result = tensors[0] if isinstance(own, Tensor) else type(own)(*tensors)
        if isinstance(own_flag, Tensor):  # Then the op waits for it, and not the launcher.
            return result, own_flag.fill_(is_bad)
        return result, is_bad and arguments[-1]

    return launch


def _take_results_from_the_cpu() -> None:
    from tailrl_kernels._backends import cpu
    from tailrl_kernels._backends import triton as gpu
    from tailrl_kernels._backends.triton.runtime.calls import on_own_device

    triton.JITFunction.run = _launch_nothing
    for name, function in inspect.getmembers(gpu, lambda member: hasattr(member, "check")):
        launcher = _with_cpu_results(function.__wrapped__, getattr(cpu, name))
        setattr(gpu, name, on_own_device(function.check)(launcher))


def install(source: str) -> None:
    {"ptxsim": _run_kernels_in_ptxsim, "cpu": _take_results_from_the_cpu}[source]()
