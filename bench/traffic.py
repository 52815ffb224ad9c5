"""Counts what the compiled GPU kernels do, with tools/ptxsim, and ESTIMATES their speed on an H100.

Run it with TAILRL_KERNELS_BACKEND=triton. Figures per reward are the difference between two batch
sizes, so fixed costs drop out. They cover the Triton kernels only: PyTorch's own ops, such as the
sort of ids, are counted but not costed.
"""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from tools import ptxsim
from tools.ptxsim import roofline

from .gpu_cases import CASES, GpuCase
from .report import markdown

SIZE = 2**14
RESULTS = Path(__file__).parent / "results"
# Lower is better in each, and `--check` allows it 10% more, and this much for the sake of zeros.
COUNTS = (
    *("launches", "instructions", "load sectors", "store sectors", "bank conflicts"),
    *("registers", "time over a copy's"),
)
_SLACK = 0.005


def committed(version: str) -> dict[str, dict[str, Any]]:
    """The figures for a Triton release or, for one that has none yet, for the latest that has."""
    own = RESULTS / f"traffic-triton-{version}.json"
    files = RESULTS.glob("traffic-triton-*.json")
    latest = max(files, key=lambda file: [*map(int, file.stem.split("-")[-1].split("."))])
    return json.loads((own if own.exists() else latest).read_text())


def _totals(case: GpuCase, size: int, verbose: bool) -> dict[str, float]:
    with ptxsim.simulate() as launches:
        call = case.make(size, "cpu")
        launches.clear()
        call()
    if not launches:
        raise RuntimeError("no kernel ran: set TAILRL_KERNELS_BACKEND=triton")
    total: Any = Counter(launches=len(launches))
    for launch in launches:
        if launch.hazards:
            raise RuntimeError("\n".join(launch.hazards))
        times, mix = roofline.seconds_by_resource(launch), roofline.machine_instructions(launch)
        binding = max(times, key=times.__getitem__)
        total.update(asdict(launch.counts) | {"machine": sum(mix.values())})
        total.update({"seconds": times[binding], f"bound by {binding}": times[binding]})
        registers = roofline.resources(launch.kernel.asm["cubin"])[0]
        total["registers"] = max(total["registers"], registers)
        if verbose:
            copy = 8 * size / roofline.HBM_BANDWIDTH
            shown = " ".join(f"{name} {time / copy:.2f}" for name, time in times.items())
            common = Counter(mix).most_common(12)
            print(f"  {launch.kernel.name}{launch.grid}, {registers} registers: {shown}")
            print("   ", *(f"{opcode} {32 * count / size:.1f}" for opcode, count in common))
    return total


def measure(case: GpuCase, verbose: bool = False) -> dict[str, Any]:
    torch.manual_seed(0)
    small, large = _totals(case, SIZE, False), _totals(case, 2 * SIZE, verbose)
    each: Any = Counter({key: (large[key] - small[key]) / SIZE for key in large})
    over_copy = each["seconds"] / (case.bytes_per_reward / roofline.HBM_BANDWIDTH)
    figures = {
        "launches": large["launches"],
        "instructions": round(32 * each["machine"], 1),
        "load sectors": round(each["load_sectors"], 3),
        "store sectors": round(each["store_sectors"], 3),
        "bank conflicts": round(each["bank_conflicts"], 3),
        "registers": large["registers"],
        "time over a copy's": round(over_copy, 3),
    }
    return figures | {
        "bound by": max((key for key in each if "bound by" in key), key=each.get).split()[-1],
        "share of a copy's speed": f"{1 / over_copy:.0%}",
        "G rewards/s": round(1e-9 / each["seconds"]),
    }


def regressions(rows: dict[str, dict[str, Any]], before: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f"{name}: {count} went from {before[name][count]} to {row[count]}"
        for name, row in rows.items()
        for count in COUNTS
        if row[count] > 1.1 * before[name][count] + _SLACK
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.traffic", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose name starts so")
    parser.add_argument("--verbose", action="store_true", help="also describe every launch")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--save", action="store_true", help="make these the committed figures")
    action.add_argument("--check", action="store_true", help="fail if one is over 10%% worse")
    options = parser.parse_args()
    if options.save and options.only != [""]:
        parser.error("--save needs all the cases")
    chosen = [name for name in CASES if name.startswith(tuple(options.only))]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1 if options.verbose else None, spawn) as pool:
        measured = pool.map(partial(measure, verbose=options.verbose), [CASES[n] for n in chosen])
        rows = dict(zip(chosen, measured, strict=True))
    print(f"Counts per reward for sm_90, and estimates, with Triton {triton.__version__}:\n")
    cells = [[name, *map(str, row.values())] for name, row in rows.items()]
    print(markdown(["case", *rows[chosen[0]]], cells))
    if options.save:
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
        (RESULTS / f"traffic-triton-{triton.__version__}.json").write_text(f"{{\n{lines}\n}}\n")
    worse = regressions(rows, committed(triton.__version__)) if options.check else []
    print(*worse, sep="\n")
    return 1 if worse else 0


if __name__ == "__main__":
    sys.exit(main())
