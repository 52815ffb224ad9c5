"""An ESTIMATE of a launch's time on an H100, were its grid large enough to fill the GPU for long.

sm.cpp replays the machine code on one multiprocessor, with as many blocks as fit on it. DRAM
answers later the busier it is, so the estimate is the load at which the two agree.

Only real timings may change the constants here and in sm.cpp. The memory side is fitted to
published timings. The compute side is not calibrated, so allow ten points either way.
"""

import ctypes
import subprocess
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import sass
from .hook import MULTIPROCESSORS, Launch

CLOCK, PINS, L2_BANDWIDTH = 1.98e9, 3352e9, 5.5e12  # Per second.
# The share of the pins' bandwidth that a streaming kernel reaches, and how many nanoseconds a block
# then lives. From te42kyfo/gpu-benches: its SCALE kernel on a GH200 and, above 0.79, an H100 PCIe.
_LOAD, _LATENCY = zip(
    *((0.06, 563), (0.115, 584), (0.163, 620), (0.212, 635), (0.278, 724), (0.347, 775)),
    *((0.406, 828), (0.463, 870), (0.513, 917), (0.563, 956), (0.601, 1007), (0.639, 1051)),
    *((0.675, 1095), (0.707, 1141), (0.733, 1192), (0.756, 1244), (0.774, 1303), (0.787, 1367)),
    *((0.804, 1424), (0.81, 1626), (0.821, 1884), (0.828, 2075), (0.836, 2192)),
    strict=True,
)
COPY_BANDWIDTH = _LOAD[-1] * PINS
LAUNCH_SECONDS = 2e-6  # Between dependent launches. Assumed.
_L2_CYCLES, _OTHER_CYCLES = 260, 28  # Assumed: any load that is not DRAM's, and any other result.

_PIPES = {  # In the order of sm.cpp, from 1.
    opcode: number
    for number, opcodes in enumerate(
        [
            "IADD3 VIADD LOP3 PLOP3 SEL FSEL FMNMX IMNMX VIMNMX VIADDMNMX ISETP FSETP FSET SHF "
            "PRMT LEA MOV IABS SGXT P2R R2P I2FP F2FP",
            "IMAD",
            "DADD DMUL DFMA DSETP",
            "MUFU F2I I2F F2F FRND POPC FLO",
        ],
        1,
    )
    for opcode in opcodes.split()
}
# These and shuffles take turns in one pipe, for a cycle per line or wavefront.
_MEMORY_OPCODES = {
    "load_lines": ("LDG",),
    "store_lines": ("STG",),
    "atomic_lines": ("ATOMG", "REDG"),
    "shared_wavefronts": ("LDS", "STS", "LDSM", "STSM", "ATOMS"),
}


class _Instruction(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("stall", "written", "read", "awaited", "pipe")),
        *((name, ctypes.c_int) for name in ("is_barrier", "is_far")),
        *((name, ctypes.c_float) for name in ("memory_cycles", "latency")),
    )


class Step(NamedTuple):
    """An instruction of a trace, with what the executor saw it do."""

    instruction: sass.Instruction
    memory_cycles: float = 0
    is_far: bool = False  # It waits for DRAM.


class Estimate(NamedTuple):
    seconds: float
    warps: int  # Resident on a multiprocessor.
    round_trips: int
    instructions: float  # Of machine code, once per warp.


@cache
def _simulator() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("sm.cpp"), f"{folder}/sm.so"
        options = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.check_call(["g++", *options, source, "-o", library])
        function = ctypes.CDLL(library).cycles_per_block
    function.restype = ctypes.c_double
    return function


def resident_blocks(registers: int, warps: int, shared: int) -> int:
    """Registers come by eights from four files, and shared memory by 128 bytes."""
    by_registers = 4 * (16384 // (-(-registers // 8) * 8 * 32)) // warps
    return min(by_registers, 233472 // (-(-shared // 128) * 128), 32, 64 // warps)


def cycles_per_block(steps: list[Step], blocks: int, warps: int, dram_seconds: float) -> float:
    code = (_Instruction * len(steps))()
    for entry, (step, memory_cycles, is_far) in zip(code, steps, strict=True):
        entry.stall, entry.written, entry.read, entry.awaited = step[2:]
        entry.pipe, entry.is_barrier = _PIPES.get(step.opcode, 0), step.opcode == "BAR"
        entry.memory_cycles, entry.is_far = memory_cycles, is_far
        entry.latency = _L2_CYCLES if step.opcode in ("LDG", "ATOMG") else _OTHER_CYCLES
    return _simulator()(code, len(code), blocks, warps, ctypes.c_double(dram_seconds * CLOCK))


def seconds_per_block(steps: list[Step], blocks: int, warps: int, dram_bytes: float) -> float:
    """Over the whole GPU, for blocks that each move so many bytes."""

    def seconds(load: float) -> float:
        latency = np.interp(load, _LOAD, _LATENCY) * 1e-9
        return cycles_per_block(steps, blocks, warps, latency) / CLOCK / MULTIPROCESSORS

    low, high = 0.0, _LOAD[-1]
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if dram_bytes / seconds(middle) > middle * PINS else (low, middle)
        )
    return dram_bytes / (low * PINS) if low > _LOAD[0] else seconds(low)


def estimate(launch: Launch) -> Estimate:
    traces, counts, metadata = sass.traces(launch), launch.counts, launch.kernel.metadata
    code = [instruction for trace in traces for instruction in trace]  # As if one block ran all.
    runs = counts.warps / len(traces)
    mix, cycles = Counter(instruction.opcode for instruction in code), {"SHFL": 1.0}
    for name, opcodes in _MEMORY_OPCODES.items():
        each = getattr(counts, name) / runs / max(sum(mix[o] for o in opcodes), 1)
        cycles |= dict.fromkeys(opcodes, max(each, 1))
    far = launch.profile.far
    steps = [Step(i, cycles.get(i.opcode, 0), i.opcode == "LDG" and i.line in far) for i in code]

    registers, _, static = sass.resources(launch.kernel.asm["cubin"])
    warps = metadata.num_warps
    blocks = resident_blocks(registers, warps, max(static, 1024) + metadata.shared)
    grid = runs / warps
    seconds = grid * seconds_per_block(
        steps, blocks, warps, 32 * launch.profile.dram_sectors / grid
    )
    through_l2 = 32 * (counts.block_load_sectors + counts.store_sectors + counts.atomic_sectors)
    seconds = max(seconds, through_l2 / L2_BANDWIDTH)
    return Estimate(seconds, blocks * warps, max(map(sass.round_trips, traces)), len(code) * runs)
