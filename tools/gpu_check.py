"""Everything that needs a GPU, offline and within 9 minutes, in the Python that runs this.

Stages come in order of value, and each has a deadline. A step that fails or runs out of time is
recorded, and the rest still run. Output is kept line by line, so a killed step loses none of it.
Another run into the same folder goes on with what is left, unless the code or the GPU has changed.

Running out of time is no failure. But whatever hangs is one, and so is a run that tested nothing.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch

from . import case_queue

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
PYTEST = [
    *(PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "tools.case_queue"),
    # These import packages that a GPU machine need not have, and run no GPU code of their own.
    *(
        f"--ignore=python_tests/{name}"
        for name in (
            "integrations",
            "lm",
            "evaluation",
            "experiments",
            "test_docstrings.py",
            "test_stored.py",
        )
    ),
]
_LAST_CASE = 20  # Seconds before its stage's deadline, a worker starts no more cases.
_LONGEST_SILENCE = 120  # Seconds. A step that has printed nothing for so long when killed has hung.
_QUEUES = "tests", "memcheck"


class Stage(NamedTuple):
    name: str
    deadline: int  # Seconds from the start.
    commands: dict[str, list[str]]  # They run side by side.
    is_shown: bool = True  # Otherwise only its failures are.
    needs: str = PYTHON  # A program.


def stages(out: Path, cores: int, sanitizer: str = "compute-sanitizer") -> list[Stage]:
    self_check, bench = [PYTHON, "-m", "tailrl_kernels"], [PYTHON, "-m", "bench.gpu"]
    workers = max(cores - 2, 2)
    tests = [*PYTEST, "-m", "triton and not slow", f"--queue={out / 'tests'}"]
    testing = {f"tests {i}": tests for i in range(workers)}
    # Compiling takes most of the time, so the other timings' kernels are compiled beside the tests.
    testing |= {
        "self-check": self_check,
        "warm-up": [*bench, "rest", "--log2-size=16"],
        "main job": [PYTHON, "-m", "tools.main_job"],
    }

    # Only without PyTorch's cache does each tensor have bounds of its own. No graph can then be
    # captured, since that allows no cudaMalloc.
    sanitize = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    chosen = "triton and compiled and not (captures or slow)"
    memcheck = [*sanitize, *PYTEST, "-m", chosen, f"--queue={out / 'memcheck'}"]
    sanitizing = {f"memcheck {i}": memcheck for i in range(min(workers, 8))}
    sanitizing["racecheck"] = [*sanitize, "--tool=racecheck", *self_check]

    headline = [*bench, "headline", f"--out={out / 'headline.json'}"]
    host = [PYTHON, "-m", "bench.host", "--device=cuda", f"--out={out / 'host.json'}"]
    rest = [*bench, "rest", f"--out={out / 'timings.json'}"]
    return [
        Stage("build", 180, {"build": [PYTHON, "setup.py", "build_ext", "--inplace"]}, False),
        Stage("headline", 230, {"timings": headline}),
        Stage("host", 270, {"host's cost": host}),
        Stage("tests", 410 if shutil.which(sanitizer) else 480, testing, False),
        Stage("sanitizers", 480, sanitizing, False, sanitizer),
        Stage("timings", 535, {"other timings": rest}),
    ]


def is_worker(command: list[str]) -> bool:
    """Whether the command takes its cases from a queue."""
    return any(word.startswith("--queue") for word in command)


def run_step(
    name: str, command: list[str], log: TextIO, deadline: float, is_shown: bool
) -> dict[str, Any]:
    """Its outcome is "passed", "failed", "hung", or "cut off" if it was only short of time."""
    start = last_output = time.time()
    last_lines: list[str] = []
    if has_queue := is_worker(command):
        command = [*command, f"--until={deadline - _LAST_CASE}"]
        deadline += case_queue.KILLED_AFTER - _LAST_CASE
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
    has_failed = False
    for line in process.stdout:
        text, last_output = f"[{name}] {line.rstrip()}\n", time.time()
        log.write(text)
        last_lines = [*last_lines[-19:], text]
        is_fault = line.startswith((case_queue.FAILURE, "========= Invalid", "========= Error"))
        has_failed |= is_fault
        if is_shown or is_fault:
            print(text, end="", flush=True)
    code, end = process.wait(), time.time()
    timer.cancel()
    if code == 0:
        outcome = "passed"
    elif has_failed or code != -signal.SIGKILL or end < deadline:
        outcome = "failed"
    elif end - last_output >= _LONGEST_SILENCE and not has_queue:  # A queue names what hung.
        outcome = "hung"
    else:
        outcome = "cut off"
    seconds = round(end - start)
    ending = last_lines if outcome in ("failed", "hung") and not is_shown else []
    print(*ending, f"{name}: {outcome} ({seconds} s)\n", sep="", end="", flush=True)
    return {"outcome": outcome, "seconds": seconds, "is_worker": has_queue}


def _run_stage(stage: Stage, out: Path, start: float, before: dict[str, Any]) -> dict[str, Any]:
    """Each step's record. One that passed before is not repeated, unless it serves a queue."""
    if not shutil.which(stage.needs):
        print(f"{stage.name}: not run, since {stage.needs} is not on the path")
        return {stage.name: {"outcome": "not run", "seconds": 0}}
    done = {s for s, old in before.items() if old["outcome"] == "passed" and not old["is_worker"]}
    due = {step: line for step, line in stage.commands.items() if step not in done - {"build"}}
    with (
        (out / f"{stage.name}.log").open("a", buffering=1) as log,
        ThreadPoolExecutor(len(stage.commands)) as pool,
    ):
        running = {
            step: pool.submit(run_step, step, command, log, start + stage.deadline, stage.is_shown)
            for step, command in due.items()
        }
    return {s: running[s].result() if s in running else before[s] for s in stage.commands}


def _fingerprint() -> str:
    folders = "tailrl_kernels", "csrc", "python_tests", "bench"
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.*"))
    code = [file.read_text() for file in files if file.suffix in (".py", ".h", ".cpp")]
    setting = [code, torch.cuda.get_device_name(), torch.__version__, version("triton")]
    return hashlib.sha256(json.dumps(setting).encode()).hexdigest()


def _named(out: Path, *outcomes: str) -> list[str]:
    """The cases of both queues that have one of these outcomes."""
    return [
        f"{queue}, {case.outcome}: {case.name}"
        for queue in _QUEUES
        for case in case_queue.read(out / queue)
        if case.outcome in outcomes
    ]


def check(plan: list[Stage], out: Path, fingerprint: str) -> dict[str, Any]:
    """Runs what the folder's earlier runs left, and returns the summary that it saves there."""
    file, start = out / "summary.json", time.time()
    before = json.loads(file.read_text()) if file.exists() else {}
    for queue in _QUEUES:
        if before.get("fingerprint") != fingerprint and (out / queue).exists():
            shutil.rmtree(out / queue)
        case_queue.reopen(out / queue)
    passed_before = len(_named(out, "passed"))
    steps = before["steps"] if before.get("fingerprint") == fingerprint else {}
    summary: dict[str, Any] = {"fingerprint": fingerprint, "steps": {}}
    for stage in plan:
        summary["steps"] |= _run_stage(stage, out, start, steps)
        summary["cases"] = {q: case_queue.count(case_queue.read(out / q)) for q in _QUEUES}
        summary["bad cases"] = _named(out, "failed", "never ended")
        summary["passed in this run"] = len(_named(out, "passed")) - passed_before
        is_over = stage is plan[-1]
        saved = summary if is_over else summary | {"steps": steps | summary["steps"]}
        file.write_text(json.dumps(saved, indent=1) + "\n")
    (out / "not-run.txt").write_text("".join(f"{case}\n" for case in _named(out, "not run")))
    return summary


def report(summary: dict[str, Any]) -> int:
    """Prints the verdict, and returns the exit status."""
    for queue, counts in summary["cases"].items():
        print(f"{queue}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "none")
    steps = {
        outcome: ", ".join(n for n, step in summary["steps"].items() if step["outcome"] == outcome)
        for outcome in ("failed", "hung", "cut off", "not run")
    }
    lines = [f"Steps {outcome}: {names}." for outcome, names in steps.items() if names]
    print(*summary["bad cases"], *lines, sep="\n")
    has_cases_left = any("not run" in counts for counts in summary["cases"].values())
    if steps["cut off"] or has_cases_left:
        print("Time ran out. not-run.txt lists the cases that are left. Run again to go on.")

    if summary["bad cases"] or steps["failed"] or steps["hung"]:
        print("Something FAILED.")
        return 1
    has_stalled = has_cases_left and not summary["passed in this run"]
    if has_stalled or "passed" not in summary["cases"]["tests"]:
        print("FAILED: no case ran.")
        return 1
    print("Nothing failed" + (" so far." if steps["cut off"] or has_cases_left else "."))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    out = parser.parse_args().out.resolve()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; `make test-stand-in` needs none")
    print(f"Results go to {out}.")
    return report(check(stages(out, len(os.sched_getaffinity(0))), out, _fingerprint()))


if __name__ == "__main__":
    sys.exit(main())
