"""An ESTIMATE of a launch's time on an H100, from the throughput of each resource alone.

Latency, occupancy and launch cost are left out, so a real GPU is slower than this.
"""

import re
import subprocess
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import triton

from .hook import Launch
from .parse import parse

SM_CLOCKS = 132 * 1.7e9  # Per second, over all SMs.
L2_BANDWIDTH, HBM_BANDWIDTH = 5.5e12, 3e12

# Pipe: (warp instructions per clock per SM, its opcodes). The schedulers issue 4 in all.
_PIPES = {
    "ALU": (
        2.0,
        "IADD3 VIADD LOP3 PLOP3 SEL FSEL FMNMX IMNMX VIMNMX VIADDMNMX ISETP FSETP FSET SHF PRMT "
        "LEA MOV IABS SGXT P2R R2P I2FP F2FP",
    ),
    "FP64": (2.0, "DADD DMUL DFMA DSETP"),
    "XU": (0.5, "MUFU F2I I2F F2F FRND POPC FLO"),
}


def _dump(cubin: bytes, option: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = {"PATH": str(tool.parent)}  # It calls nvdisasm, which lies beside it.
        return subprocess.check_output([tool, option, file.name], text=True, env=environment)


@cache
def resources(cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack, which hold spills."""
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage"))
    return int(registers), int(stack)


@cache
def _opcodes(cubin: bytes) -> Counter[str]:
    """The machine code up to the last EXIT. Only rarely called subroutines follow that."""
    text = _dump(cubin, "-sass")
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)", text)
    return Counter(found[: len(found) - found[::-1].index("EXIT")])


def machine_instructions(launch: Launch) -> dict[str, float]:
    """Warp instructions by opcode: the static machine code, times how often the PTX ran through.

    That is exact for a kernel without branches, and rough for any other.
    """
    asm = launch.kernel.asm
    passes = launch.counts.instructions / len(parse(asm["ptx"]).instructions)
    return {opcode: count * passes for opcode, count in _opcodes(asm["cubin"]).items()}


def seconds_by_resource(launch: Launch) -> dict[str, float]:
    """The launch takes at least the largest of these."""
    c, mix = launch.counts, machine_instructions(launch)
    clocks = {"issue": sum(mix.values()) / 4}
    for pipe, (rate, opcodes) in _PIPES.items():
        clocks[pipe] = sum(mix.get(opcode, 0) for opcode in opcodes.split()) / rate
    # Lines, shared wavefronts and shuffles take turns in one pipe. L1 writes through to L2.
    clocks["L1"] = c.load_lines + c.store_lines + c.atomic_lines + c.shared_wavefronts + c.shuffles
    return {name: amount / SM_CLOCKS for name, amount in clocks.items()} | {
        "L2": 32 * (c.block_load_sectors + c.store_sectors + c.atomic_sectors) / L2_BANDWIDTH,
        "HBM": 32 * (c.read_footprint + c.write_footprint) / HBM_BANDWIDTH,
    }
