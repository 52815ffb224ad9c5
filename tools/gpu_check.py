"""Everything that needs a GPU, offline and within 9 minutes, in the Python that runs this.

Stages come in order of value, and each has a deadline. A step that fails or runs out of time is
recorded, and the rest still run. Output is kept line by line, so a killed step loses none of it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TextIO

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
PYTEST = [
    PYTHON,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "--failures-at-once",
    # These import packages that a GPU machine need not have, and run no GPU code of their own.
    "--ignore=python_tests/integrations",
    *(
        f"--ignore=python_tests/test_{name}.py"
        for name in ("docstrings", "evaluation", "examples", "experiments", "preview")
    ),
]
FAILURE = "FAILURE:"  # Starts each line of a failed test's report.


class Stage(NamedTuple):
    log: str
    deadline: int  # Seconds from the start.
    commands: dict[str, list[str]]  # They run side by side.
    is_shown: bool = True  # Otherwise only its failures are.


def _shards(name: str, command: list[str], count: int) -> dict[str, list[str]]:
    return {f"{name} {i}": [*command, f"--shard={i}/{count}"] for i in range(count)}


def _stages(device: str, out: Path) -> list[Stage]:
    is_rehearsal = device == "cpu"
    self_check, bench = [PYTHON, "-m", "tailrl_kernels"], [PYTHON, "-m", "bench.gpu"]
    tests, sanitizer = [*PYTEST, "-k", "cuda"], ["compute-sanitizer", "--error-exitcode=1"]
    shards = max(len(os.sched_getaffinity(0)) - 2, 2)
    size: list[str] = []
    if is_rehearsal:
        chosen = "triton and not listed and (known_case or ties_at_the_top or bad_entropies)"
        tests, sanitizer, shards = [*PYTEST, "-k", chosen], [], 2
        size = ["--device=cpu", "--log2-size=12", "--most=1"]
    racecheck = [*sanitizer, "--tool=racecheck"] if sanitizer else []
    memcheck = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *tests, "-m", "compiled"]

    headline = {
        "timings": [*bench, "headline", *size, f"--out={out / 'headline.json'}"],
    }
    # Compiling takes most of the time, so the other timings' kernels are compiled beside the tests.
    testing = _shards("tests", tests, shards) | {
        "self-check": self_check,
        "warm-up": [*bench, "rest", *(size or ["--log2-size=16"])],
    }
    if not is_rehearsal:
        testing["main job"] = [PYTHON, "-m", "tools.main_job"]
    sanitizing = _shards("memcheck", memcheck, min(shards, 8)) | {
        "racecheck": [*racecheck, *self_check]
    }
    stages = [
        Stage("headline", 90, {"build": [PYTHON, "setup.py", "build_ext", "--inplace"]}, False),
        Stage("headline", 120, headline),
        Stage(
            "headline",
            150,
            {
                "host's cost": [
                    PYTHON,
                    "-m",
                    "bench.host",
                    f"--device={device}",
                    f"--out={out / 'host.json'}",
                ]
            },
        ),
        Stage("tests", 360, testing, False),
        Stage("sanitizers", 470, sanitizing, False),
        Stage(
            "timings",
            530,
            {"other timings": [*bench, "rest", *size, f"--out={out / 'timings.json'}"]},
        ),
    ]
    return (
        [stage._replace(deadline=10 * stage.deadline) for stage in stages]
        if is_rehearsal
        else stages
    )


def run_step(
    name: str, command: list[str], log: TextIO, deadline: float, is_shown: bool
) -> dict[str, Any]:
    start = time.monotonic()
    last_lines: list[str] = []
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    timer = threading.Timer(max(deadline - start, 1), os.killpg, [process.pid, signal.SIGKILL])
    timer.start()
    assert process.stdout is not None
    for line in process.stdout:
        text = f"[{name}] {line.rstrip()}\n"
        log.write(text)
        last_lines = [*last_lines[-19:], text]
        if is_shown or line.startswith((FAILURE, "========= Invalid", "========= Error")):
            print(text, end="", flush=True)
    outcome = {0: "passed", -signal.SIGKILL: "timed out"}.get(process.wait(), "failed")
    timer.cancel()
    seconds = round(time.monotonic() - start)
    ending = [] if is_shown or outcome == "passed" else last_lines
    print(*ending, f"{name}: {outcome} ({seconds} s)\n", sep="", end="", flush=True)
    return {"outcome": outcome, "seconds": seconds, "last_line": "".join(last_lines[-1:]).strip()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    start, stages = time.monotonic(), _stages(arguments.device, out)
    for stage in stages:
        (out / f"{stage.log}.log").write_text("")
    steps: dict[str, dict[str, Any]] = {}
    for name, deadline, commands, is_shown in stages:
        with (
            (out / f"{name}.log").open("a", buffering=1) as log,
            ThreadPoolExecutor(len(commands)) as pool,
        ):
            running = {
                step: pool.submit(run_step, step, command, log, start + deadline, is_shown)
                for step, command in commands.items()
            }
        steps |= {step: result.result() for step, result in running.items()}
        summary = {"device": arguments.device, "steps": steps}
        (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    failed = [name for name, step in steps.items() if step["outcome"] != "passed"]
    print(f"Did not pass: {', '.join(failed)}." if failed else "Every step passed.", f"See {out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
