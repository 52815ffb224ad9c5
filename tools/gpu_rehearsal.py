"""Runs the commands of gpu_check.py on tools/stand_in, to find what would fail on a perfect GPU.

Each tier of tests gets workers of its own, so that no case leans on what an earlier tier warmed up.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from . import case_queue, gpu_check, gpu_check_times, stand_in
from .gpu_check import Stage

_OUT = gpu_check.ROOT / "build/gpu-rehearsal"
_DEADLINE = 1800


def _smaller(command: list[str], is_simulated: bool) -> list[str]:
    """The command, with as little work as the stand-in has time for."""
    if "setup.py" in command:  # The stand-in would load the extension that is being replaced.
        return ["env", "CUDA_VISIBLE_DEVICES=", *command]
    if "bench.gpu" in command:
        size = ["--log2-size=12", "--most=1"] if is_simulated else ["--log2-size=14"]
        return [*command, *size]
    if "bench.host" in command and is_simulated:
        return [*command, "--device=cpu"]
    if gpu_check.is_worker(command) and is_simulated:
        return [*command, "--sample=10", "-k", "not gpu_only"]
    return command


def _tier_by_tier(stage: Stage) -> list[Stage]:
    workers = {step: line for step, line in stage.commands.items() if gpu_check.is_worker(line)}
    others = {step: line for step, line in stage.commands.items() if step not in workers}
    by_tier = [
        {f"{step}, {tier}": [*line, f"--tier={tier}"] for step, line in workers.items()}
        for tier in case_queue.TIERS
    ]
    return [stage._replace(commands=commands) for commands in (*by_tier, others) if commands]


def _plan(out: Path, is_simulated: bool) -> list[Stage]:
    plan = []
    for stage in gpu_check.stages(out, len(os.sched_getaffinity(0)), stand_in.SANITIZER):
        commands = {step: _smaller(line, is_simulated) for step, line in stage.commands.items()}
        # Nothing is shown, since the timings are only those of the stand-in.
        plan += _tier_by_tier(stage._replace(commands=commands, deadline=_DEADLINE, is_shown=False))
    return plan


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_rehearsal", description=__doc__)
    parser.add_argument(
        "kernels",
        choices=["cpu", "ptxsim"],
        help="cpu runs every case, and compiles nothing. ptxsim runs a sample from an empty cache, "
        "and predicts each stage's time on a GPU machine",
    )
    kernels = parser.parse_args().kernels
    is_simulated = kernels == "ptxsim"
    os.environ.update(stand_in.machine_variables(kernels))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        summary = gpu_check.check(_plan(_OUT, is_simulated), _OUT, cache)  # A new fingerprint.
        if is_simulated:
            real = gpu_check.stages(_OUT, gpu_check_times.CORES, stand_in.SANITIZER)
            print(gpu_check_times.table(real, _OUT))
    status = gpu_check.report(summary)
    has_cases_left = not is_simulated and (_OUT / "not-run.txt").read_text() != ""
    is_cut_off = any(step["outcome"] != "passed" for step in summary["steps"].values())
    return status or int(has_cases_left or is_cut_off)


if __name__ == "__main__":
    sys.exit(main())
