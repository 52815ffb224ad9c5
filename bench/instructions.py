"""Counts machine instructions in each Triton configuration, for sm_90. These are not timings."""

import json
from pathlib import Path
from typing import Any

import triton

from . import configurations
from .offline import Compiled, compiling
from .report import markdown


def _describe(call: str, compiled: Compiled) -> dict[str, Any]:
    opcodes, (registers, spills) = compiled.opcodes(), compiled.resources()
    constants, threads = compiled.constants, 32 * compiled.kernel.metadata.num_warps
    tile = constants.get("GROUPS", 1) * constants.get("WIDTH", constants.get("BLOCK", threads))
    return {
        "call": call,
        "kernel": compiled.kernel.name,
        "width": constants.get("WIDTH", ""),
        "instructions": round(len(opcodes) * threads / tile, 1),
        "shuffles": round(sum(op.startswith("SHFL") for op in opcodes) * threads / tile, 1),
        "registers": registers,
        "spilled bytes": spills,
        "compile seconds": round(compiled.seconds, 1),
    }


def report(folder: Path) -> None:
    """Counts are per slot of a full tile, and count a loop's body once."""
    rows: list[dict[str, Any]] = []
    with triton.knobs.compilation.scope(), compiling(90) as compiled:
        triton.knobs.compilation.always_compile = True  # For a true compile time.
        for name, call in configurations.calls().items():
            call()
            rows += [_describe(name, kernel) for kernel in list(compiled.values())[len(rows) :]]
    print(f"\nPer reward, on sm_90 with Triton {triton.__version__}:\n")
    print(markdown(list(rows[0]), [[str(value) for value in row.values()] for row in rows]))
    lines = ",\n".join(json.dumps(row) for row in rows)
    (folder / f"instructions-triton-{triton.__version__}.json").write_text(f"[\n{lines}\n]\n")
