"""Compiles what the Triton launchers would launch, for a GPU that need not be there.

The real launchers run on CPU tensors, and Triton's own argument binding decides each kernel's
signature, so what is compiled here is what a GPU would be given.
"""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@dataclass
class Compiled:
    kernel: Any
    constants: dict[str, Any]
    seconds: float

    def _dump(self, option: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(self.kernel.asm["cubin"])
            tool = Path(triton.knobs.nvidia.cuobjdump.path)
            environment = {"PATH": str(tool.parent)}  # It calls nvdisasm, which lies beside it.
            return subprocess.check_output([tool, option, cubin], text=True, env=environment)

    def opcodes(self) -> list[str]:
        """The machine instructions of one thread, without the padding at the end."""
        found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", self._dump("-sass"))
        return [opcode for opcode in found if opcode != "NOP"]

    def resources(self) -> tuple[int, int]:
        """Registers, and bytes of stack, which hold spills."""
        match = re.search(r"REG:(\d+) STACK:(\d+)", self._dump("-res-usage"))
        assert match is not None
        return int(match[1]), int(match[2])


class _Driver:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one kernel cache per device.

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling(capability: int) -> Iterator[dict[str, Compiled]]:
    """Within this, a launch only compiles. Yields the distinct kernels, by hash."""
    compiled: dict[str, Compiled] = {}
    launch = JITFunction.run

    def compile_only(function: JITFunction, *arguments: Any, warmup: bool, **options: Any) -> None:
        start = time.process_time() + _children()
        kernel = launch(function, *arguments, warmup=True, **options)
        seconds = time.process_time() + _children() - start
        constants = dict(zip(function.arg_names, arguments, strict=False)) | options
        compiled.setdefault(kernel.hash, Compiled(kernel, constants, seconds))

    driver = mock.patch.object(triton.runtime.driver, "_active", _Driver(capability))
    with driver, mock.patch.object(JITFunction, "run", compile_only):
        yield compiled


def _children() -> float:
    return sum(os.times()[2:4])
