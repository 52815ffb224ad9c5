"""A kernel's machine code, and the way that a typical warp of a launch takes through it.

The executor runs PTX. ptxas records the line of PTX behind each machine instruction, so the
executor's counts for those lines tell how often each block of machine code runs.
"""

import re
import subprocess
import tempfile
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import triton

from .hook import Launch
from .parse import parse

# ptxas hoists other instructions out of their loops and branches, but these stay where they were.
_ANCHORS = {"LDG", "STG", "LDS", "STS", "ATOMG", "ATOMS", "REDG", "BAR", "SHFL"}
_MOST_TRACES = 8
_ITEM = re.compile(
    r"^(?P<label>\.L_x_\d+):|nv_debug_ptx_txt\S*, line (?P<line>\d+)"
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(?P<opcode>[A-Z]\w*)(?P<rest>.*?);"
    r"\s*/\* 0x\w+ \*/\s*/\* (?P<high>0x\w+) \*/",
    re.M,
)


class Resources(NamedTuple):
    registers: int
    stack: int  # Bytes per thread, which hold spills.
    shared: int  # Static bytes per block.


class Instruction(NamedTuple):
    """With what ptxas tells the scheduler. A scoreboard of 7 is none."""

    opcode: str
    line: int = 0  # Of the PTX.
    stall: int = 1  # Cycles until the warp's next instruction.
    written: int = 7  # The scoreboard that is released when the result is there,
    read: int = 7  # the one when the operands have been read,
    awaited: int = 0  # and a mask of those that it waits for.


def _dump(tool: str, cubin: bytes, *options: str) -> str:
    path = Path(getattr(triton.knobs.nvidia, tool).path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([path, *options, file.name], text=True)


@cache
def resources(cubin: bytes) -> Resources:
    text = _dump("cuobjdump", cubin, "-res-usage")
    (found,) = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", text)
    return Resources(*map(int, found))


@cache
def disassemble(cubin: bytes) -> tuple[list[Instruction], dict[int, int]]:
    """The code up to the last EXIT, and each branch's target. Only subroutines follow that."""
    code: list[Instruction] = []
    labels, branches, line = {}, {}, 0
    for item in _ITEM.finditer(_dump("nvdisasm", cubin, "-c", "-hex", "-gp")):
        if item["label"]:
            labels[item["label"]] = len(code)
        elif item["line"]:
            line = int(item["line"])
        else:
            if item["opcode"] == "BRA":
                branches[len(code)] = re.findall(r"\.L_x_\d+", item["rest"])[0]
            bits = int(item["high"], 16) >> 41
            fields = bits & 15, bits >> 5 & 7, bits >> 8 & 7, bits >> 11 & 63
            code.append(Instruction(item["opcode"], line, *fields))
    end = max(i for i, instruction in enumerate(code) if instruction.opcode == "EXIT") + 1
    return code[:end], {at: min(labels[label], end) for at, label in branches.items() if at < end}


def traces(launch: Launch) -> list[list[Instruction]]:
    """The ways of a few warps, with loops written out. Together they do the mean warp's work.

    That takes more than one where programs take different branches.
    """
    code, branches = disassemble(launch.kernel.asm["cubin"])
    per_line = Counter(i.line for i in parse(launch.kernel.asm["ptx"]).instructions)
    runs = {
        n: launch.profile.runs[n] / count / launch.counts.warps for n, count in per_line.items()
    }
    copies = Counter(i[:2] for i in code)  # Where ptxas unrolls a loop, they share its runs.
    exits = [at for at, instruction in enumerate(code) if instruction.opcode == "EXIT"]
    edges = sorted({0, *branches.values(), *(at + 1 for at in [*branches, *exits])})
    ends, frequency = dict(pairwise(edges)), {}
    for start, end in ends.items():
        known = [i for i in code[start:end] if i.line in runs]
        anchors = [i for i in known if i.opcode in _ANCHORS]
        found = [runs[i.line] / max(copies[i[:2]] / per_line[i.line], 1) for i in anchors]
        leaving = [runs[i.line] for i in known if i.opcode == "BRA"]
        frequency[start] = median_low(found or leaving or [runs[i.line] for i in known] or [0])
    loops = {target: at + 1 for at, target in sorted(branches.items()) if target <= at}
    if 0 not in loops:
        frequency[0] = 1
    credit: dict[tuple[int, bool], float] = {}
    result: list[list[Instruction]] = []

    def times(key: tuple[int, bool], mean: float) -> int:
        """Rounds, and carries the rest over to the next pass."""
        whole, credit[key] = divmod(credit.get(key, 0.5) + mean, 1)
        return int(whole)

    def walk(at: int, end: int, passes: float, entered: int | None) -> None:
        while at < end:
            if at in loops and at != entered:
                for _ in range(times((at, True), frequency[at] / passes)):
                    walk(at, loops[at], frequency[at], at)
                at = loops[at]
            else:
                result[-1].extend(code[at : ends[at]] * times((at, False), frequency[at] / passes))
                at = ends[at]

    mean = sum(frequency[start] * (end - start) for start, end in ends.items())
    while not result or abs(sum(map(len, result)) / len(result) - mean) > mean / 20:
        result.append([])
        walk(0, len(code), 1, None)
        if len(result) == _MOST_TRACES:
            break
    return result


def round_trips(code: list[Instruction]) -> int:
    """A load that issues after a wait for an earlier load is a further trip to memory."""
    depth, deepest, boards = 0, 0, dict[int, int]()
    for instruction in code:
        depth = max(
            [depth, *(d for board, d in boards.items() if instruction.awaited >> board & 1)]
        )
        if instruction.opcode in ("LDG", "ATOMG"):
            boards[instruction.written] = deepest = depth + 1
    return deepest
