"""PREDICTS how long the stages of gpu_check.py take, from the compile times of its rehearsal.

Compiling is nearly all of a first run. A sample shares fewer kernels than all the cases do, so the
tests' times are too high. The GPU's own time, the sanitizer's and torch.compile's are left out.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

from . import case_queue

CORES = 16
_SAMPLED = 6  # One in this many of the other timings.


def _compile_timings() -> dict[str, float]:
    from bench.gpu import HEADLINE
    from bench.gpu_cases import CASES

    from . import ptxsim

    def seconds(name: str) -> float:
        start = time.perf_counter()
        with ptxsim.compiling():
            call = CASES[name].make(2**15, "cpu")
            call(validate=False)
        return time.perf_counter() - start

    rest = [name for name in CASES if name not in HEADLINE]
    return {
        "headline": sum(map(seconds, HEADLINE)),
        "rest": len(rest) * mean(map(seconds, rest[_SAMPLED // 2 :: _SAMPLED])),
    }


def _longest_unit() -> float:
    """The extension has fewer files than there are cores. Ninja logs the start and end of each."""
    log = Path(__file__).parent.parent / "build/cmake/.ninja_log"
    lines = [line.split("\t") for line in log.read_text().splitlines()[1:]]
    return max({name: (int(end) - int(start)) / 1e3 for start, end, _, name, _ in lines}.values())


def table(plan: list[Any], out: Path) -> str:
    """`plan` has the stages of a real run, and `out` the results of the rehearsal."""
    from bench.report import markdown

    on_triton = os.environ | {"TAILRL_KERNELS_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    timings = json.loads(subprocess.check_output([sys.executable, "-m", __name__], env=on_triton))
    host = json.loads((out / "host.json").read_text())
    first_calls = [row["first call"] for row in host["rows"].values()]
    first_calls += host["large first calls"].values()
    cases = case_queue.read(out / "tests")
    parts = {
        "build": {"the extension's slowest file": _longest_unit()},
        "headline": {"its kernels": timings["headline"]},
        "host": {"its first calls": sum(first_calls)},
        "tests": {},
        "sanitizers": {"nothing new": 0},
        "timings": {f"nothing new, after a warm-up of {timings['rest']:.0f} s beside the tests": 0},
    }
    workers = sum(step.startswith("tests") for stage in plan for step in stage.commands)
    for tier in case_queue.TIERS:
        own = [case for case in cases if case.tier == tier]
        each = mean(case.compile_seconds for case in own if case.outcome != "not run")
        label = f"{len(own)} {tier} cases at {each:.1f} s, on {workers} workers"
        parts["tests"][label] = len(own) * each / workers
    rows, clock = [], 0.0
    for stage in plan:
        for label, seconds in parts[stage.name].items():
            left = max(stage.deadline - clock, 0)
            share = "all" if seconds <= left else f"{left / seconds:.0%}"
            clock += min(seconds, left)
            rows.append([stage.name, label, f"{seconds:.0f} s", f"{stage.deadline} s", share])
    header = ["stage", "what it compiles", "time", "deadline", "reached in the first run"]
    return f"\nPredicted for {CORES} cores like these:\n\n{markdown(header, rows)}\n"


if __name__ == "__main__":
    print(json.dumps(_compile_timings()))
