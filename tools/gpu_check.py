"""Everything that needs a GPU, offline and within 8 minutes, in the Python that runs this.

A step that fails or runs out of time is recorded, and the rest still run. The folder gets a log per
step, the benchmark's data, and summary.json.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "--ignore=python_tests/integrations"]
SECTIONS = ["dense", "rlcpr", "estimators", "layouts", "backward", "tokens", "cliffs", "scaling"]

Commands = dict[str, list[str]]


def _shards(name: str, command: list[str], count: int) -> Commands:
    return {f"{name}-{i}": [*command, f"--shard={i}/{count}"] for i in range(count)}


def _stages(device: str, out: Path, scratch: str) -> list[tuple[int, Commands]]:
    """The second by which each stage must end, and its commands, which run side by side."""
    build = {"build": [PYTHON, "setup.py", "build_ext", "--inplace"]}
    self_check = [PYTHON, "-m", "tailrl_kernels"]
    bench = [PYTHON, "-m", "bench", f"--device={device}"]
    if device == "cpu":  # A rehearsal of this script.
        tests = _shards("tests", [*PYTEST, "-m", "smoke", "-k", "triton and bad_offsets"], 2)
        tiny = [*bench, "--log2-size=9", "--rounds=1", f"--out={out}", "--only", *SECTIONS]
        return [(600, build), (1200, {"self-check": self_check, **tests}), (1800, {"bench": tiny})]

    # Compiling takes most of the time. So tests are spread over the cores, and a first run of the
    # benchmark beside them fills the caches for the one that counts.
    shards = max(len(os.sched_getaffinity(0)) - 3, 1)
    tests = _shards("tests", [*PYTEST, "-k", "cuda"], shards)
    for index in range(2):
        only = ["--only", *SECTIONS[index:-1:2]]
        tests[f"warm-up-{index}"] = [*bench, "--rounds=1", f"--out={scratch}/{index}", *only]
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode=1",
    ]
    sanitizers = _shards(
        "memcheck", [*sanitizer, *PYTEST, "-m", "smoke", "-k", "cuda"], min(shards, 8)
    )
    sanitizers["racecheck"] = [*sanitizer, "--tool=racecheck", *self_check]
    return [
        (100, build),
        (290, {"self-check": self_check, **tests}),
        (360, sanitizers),
        (470, {"bench": [*bench, f"--out={out}", "--only", *SECTIONS]}),
    ]


def run_step(command: list[str], log: Path, deadline: float) -> dict[str, Any]:
    start = time.monotonic()
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(max(deadline - start, 1)) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            outcome = "timed out"
    seconds = round(time.monotonic() - start)
    print(f"{log.stem}: {outcome} ({seconds} s)", flush=True)
    last_lines = log.read_text(errors="replace").splitlines()[-3:]
    return {"outcome": outcome, "seconds": seconds, "last_lines": last_lines}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    steps: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for limit, commands in _stages(arguments.device, out, scratch):
            with ThreadPoolExecutor(len(commands)) as pool:
                running = {
                    name: pool.submit(run_step, command, out / f"{name}.log", start + limit)
                    for name, command in commands.items()
                }
            steps |= {name: step.result() for name, step in running.items()}
            summary = {"device": arguments.device, "steps": steps}
            (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    failed = [name for name, step in steps.items() if step["outcome"] != "passed"]
    print(f"Did not pass: {', '.join(failed)}." if failed else "Every step passed.", f"See {out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
