"""Everything that needs a GPU, offline and within 9 minutes, in the Python that runs this.

Stages come in order of value, and each has a deadline. A step that fails or runs out of time is
recorded, and the rest still run. Output is kept line by line, so a killed step loses none of it.
Another run into the same folder goes on with what is left, unless the code or the GPU has changed.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch

from . import case_queue, gpu_check_times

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
_LAST_CASE = 20  # Seconds that a case has, at least, before its stage's deadline.


class Stage(NamedTuple):
    name: str
    deadline: int  # Seconds from the start.
    commands: dict[str, list[str]]  # They run side by side.
    is_shown: bool = True  # Otherwise only its failures are.
    needs: str = PYTHON  # A program.


def stages(device: str, out: Path, cores: int, sanitizer: str) -> list[Stage]:
    self_check, bench = [PYTHON, "-m", "tailrl_kernels"], [PYTHON, "-m", "bench.gpu"]
    tests, size = [*PYTEST, "-m", "triton and not slow"], list[str]()
    if device == "cpu":
        tests = ["env", "TRITON_INTERPRET=0", *tests, "--sample=10"]
        size = ["--device=cpu", "--log2-size=12", "--most=1"]
    sanitize = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1"]
    workers = max(cores - 2, 2)

    testing = {f"tests {i}": [*tests, f"--queue={out / 'tests'}"] for i in range(workers)}
    # Compiling takes most of the time, so the other timings' kernels are compiled beside the tests.
    testing |= {
        "self-check": self_check,
        "warm-up": [*bench, "rest", *(size or ["--log2-size=16"])],
    }
    if device == "cuda":
        testing["main job"] = [PYTHON, "-m", "tools.main_job"]
    memcheck = [*sanitize, *tests, "-m", "triton and compiled", f"--queue={out / 'memcheck'}"]
    sanitizing = {f"memcheck {i}": memcheck for i in range(min(workers, 8))}
    sanitizing["racecheck"] = [*sanitize, "--tool=racecheck", *self_check]
    headline = [*bench, "headline", *size, f"--out={out / 'headline.json'}"]
    host = [PYTHON, "-m", "bench.host", f"--device={device}", f"--out={out / 'host.json'}"]
    rest = [*bench, "rest", *size, f"--out={out / 'timings.json'}"]
    return [
        Stage("build", 180, {"build": [PYTHON, "setup.py", "build_ext", "--inplace"]}, False),
        Stage("headline", 230, {"timings": headline}),
        Stage("host", 270, {"host's cost": host}),
        Stage("tests", 410 if shutil.which(sanitizer) else 480, testing, False),
        Stage("sanitizers", 480, sanitizing, False, sanitizer),
        Stage("timings", 535, {"other timings": rest}),
    ]


def run_step(
    name: str, command: list[str], log: TextIO, deadline: float, is_shown: bool
) -> dict[str, Any]:
    start = time.time()
    last_lines: list[str] = []
    is_worker = any(word.startswith("--queue") for word in command)
    process = subprocess.Popen(
        command + [f"--until={deadline - _LAST_CASE}"] * is_worker,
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
        text = f"[{name}] {line.rstrip()}\n"
        log.write(text)
        last_lines = [*last_lines[-19:], text]
        is_fault = line.startswith((case_queue.FAILURE, "========= Invalid", "========= Error"))
        has_failed |= is_fault
        if is_shown or is_fault:
            print(text, end="", flush=True)
    code = process.wait()
    timer.cancel()
    is_late = code == -signal.SIGKILL and time.time() >= deadline and not has_failed
    outcome = "passed" if code == 0 else "cut off" if is_late else "failed"
    seconds = round(time.time() - start)
    ending = last_lines if outcome == "failed" and not is_shown else []
    print(*ending, f"{name}: {outcome} ({seconds} s)\n", sep="", end="", flush=True)
    return {"outcome": outcome, "seconds": seconds, "is_worker": is_worker}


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


def _fingerprint(device: str) -> str:
    folders = "tailrl_kernels", "csrc", "python_tests", "bench"
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.*"))
    code = [file.read_text() for file in files if file.suffix in (".py", ".h", ".cpp")]
    gpu = torch.cuda.get_device_name() if device == "cuda" else device
    setting = [code, gpu, torch.__version__, version("triton")]
    return hashlib.sha256(json.dumps(setting).encode()).hexdigest()


def check(plan: list[Stage], out: Path, fingerprint: str) -> dict[str, Any]:
    """Runs what the folder's earlier runs left, and returns the summary that it saves there."""
    file, start = out / "summary.json", time.time()
    before = json.loads(file.read_text()) if file.exists() else {}
    for queue in (out / "tests", out / "memcheck"):
        if before.get("fingerprint") != fingerprint and queue.exists():
            shutil.rmtree(queue)
        case_queue.reopen(queue)
    steps = before["steps"] if before.get("fingerprint") == fingerprint else {}
    summary: dict[str, Any] = {"fingerprint": fingerprint, "steps": {}}
    for stage in plan:
        summary["steps"] |= _run_stage(stage, out, start, steps)
        cases = {queue: case_queue.read(out / queue) for queue in ("tests", "memcheck")}
        summary["cases"] = {queue: case_queue.count(own) for queue, own in cases.items()}
        is_over = stage is plan[-1]
        saved = summary if is_over else summary | {"steps": steps | summary["steps"]}
        file.write_text(json.dumps(saved, indent=1) + "\n")
    left = [
        f"{queue}, {case.outcome}: {case.name}\n"
        for queue, own in cases.items()
        for case in own
        if case.outcome in ("not run", "cut off")
    ]
    (out / "not-run.txt").write_text("".join(left))
    return summary


def report(summary: dict[str, Any]) -> int:
    """Prints the verdict, and returns the exit status. Only a failure fails."""
    for queue, counts in summary["cases"].items():
        print(f"{queue}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "none")
    steps = {
        outcome: ", ".join(n for n, step in summary["steps"].items() if step["outcome"] == outcome)
        for outcome in ("failed", "cut off", "not run")
    }
    print(*(f"Steps {outcome}: {names}." for outcome, names in steps.items() if names), sep="\n")
    if steps["cut off"] or any({"not run", "cut off"} & set(c) for c in summary["cases"].values()):
        print("Time ran out. not-run.txt lists the cases that are left. Run again to go on.")
    print("Something FAILED." if steps["failed"] else "Nothing failed.")
    return 1 if steps["failed"] else 0


def _rehearse(out: Path) -> int:
    """From an empty cache, in ptxsim, on a sample of the cases and without the sanitizer."""
    plan = stages("cpu", out, len(os.sched_getaffinity(0)), "a-missing-compute-sanitizer")
    plan = [stage._replace(deadline=10 * stage.deadline) for stage in plan]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        summary = check(plan, out, cache)  # As a fingerprint, it is new.
        real = stages("cuda", out, gpu_check_times.CORES, PYTHON)
        print(gpu_check_times.table(real, out))
    return report(summary) or int(not summary["cases"]["tests"].get("passed"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    print(f"Results go to {out}.")
    if arguments.device == "cpu":
        return _rehearse(out)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; `make rehearse` needs none")
    plan = stages("cuda", out, len(os.sched_getaffinity(0)), "compute-sanitizer")
    return report(check(plan, out, _fingerprint("cuda")))


if __name__ == "__main__":
    sys.exit(main())
