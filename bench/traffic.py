"""Counts what the compiled GPU kernels do, with tools/ptxsim, and ESTIMATES their speed on an H100.

Run it with TAILRL_KERNELS_BACKEND=triton. A call is executed at two small sizes. Each launch whose
work grows from one to the other is scaled to a large batch, and every launch has a fixed cost.
PyTorch's own ops count too, at the speed of a copy.
"""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from tailrl_kernels._backends.triton.runtime import devices
from tools import ptxsim
from tools.ptxsim import latency, sass

from .gpu_cases import CASES, GpuCase
from .report import markdown
from .torch_ops import TorchOps

SIZE, SCALED_SIZE = 2**15, 2**26
RESULTS = Path(__file__).parent / "results"
# Lower is better in each, and `--check` allows it 10% more, and this much for the sake of zeros.
COUNTS = (
    *(
        "launches",
        "PyTorch's launches",
        "instructions",
        "load sectors",
        "store sectors",
        "bank conflicts",
    ),
    *("registers", "round trips", "time over a copy's"),
)
_SLACK = 0.005


def committed(version: str) -> dict[str, dict[str, Any]]:
    """The figures for a Triton release or, for one that has none yet, for the latest that has."""
    own = RESULTS / f"traffic-triton-{version}.json"
    files = RESULTS.glob("traffic-triton-*.json")
    latest = max(files, key=lambda file: [*map(int, file.stem.split("-")[-1].split("."))])
    return json.loads((own if own.exists() else latest).read_text())


def _warm_up(case: GpuCase) -> None:
    """A first call checks its kernels, and shows the device what batches to expect."""
    with ptxsim.simulate(multiprocessors=1):
        devices.current().recent_traits.clear()
        case.make(SIZE // 2, "cpu")()


def _execute(case: GpuCase, size: int) -> tuple[list[ptxsim.Launch], TorchOps]:
    """On one multiprocessor, the small batch is laid out as a large one is on all of them."""
    with ptxsim.simulate(multiprocessors=1) as launches:
        call = case.make(size, "cpu")
        launches.clear()
        with TorchOps() as ops:
            call()
    if not launches:
        raise RuntimeError("no kernel ran: set TAILRL_KERNELS_BACKEND=triton")
    if hazards := [hazard for launch in launches for hazard in launch.hazards]:
        raise RuntimeError("\n".join(hazards))
    return launches, ops


def _footprint(launch: ptxsim.Launch) -> int:
    return launch.counts.read_footprint + launch.counts.write_footprint


def measure(case: GpuCase, verbose: bool = False) -> dict[str, Any]:
    _warm_up(case)
    torch.manual_seed(0)
    (fewer, fewer_ops), (launches, ops) = _execute(case, SIZE // 2), _execute(case, SIZE)
    # A launch that touches little, or as much as in the smaller call, has only its fixed cost.
    fixed = {(launch.kernel.name, _footprint(launch)) for launch in fewer}
    working = [
        launch
        for launch in launches
        if _footprint(launch) > SIZE // 128
        and (launch.kernel.name, _footprint(launch)) not in fixed
    ]
    estimates = [latency.estimate(launch) for launch in working]
    copy = SIZE * case.bytes_per_reward / latency.COPY_BANDWIDTH
    in_torch = 2 * (ops.bytes - fewer_ops.bytes) / latency.COPY_BANDWIDTH
    if verbose:
        for launch, estimate in zip(working, estimates, strict=True):
            mix = Counter(
                instruction.opcode for instruction in max(sass.traces(launch), key=len)
            ).most_common(12)
            print(
                f"  {launch.kernel.name}: {estimate.seconds / copy:.2f} of a copy's time,", estimate
            )
            print("   ", *(f"{name} {32 * n * launch.counts.warps / SIZE:.1f}" for name, n in mix))
        print(f"  PyTorch: {in_torch / copy:.2f} of a copy's time")

    scale, seconds = SCALED_SIZE / SIZE, in_torch + sum(e.seconds for e in estimates)
    seconds = seconds * scale + (len(launches) + ops.launches) * latency.LAUNCH_SECONDS
    over_copy = seconds / (copy * scale + latency.LAUNCH_SECONDS)
    counts = sum((launch.counts for launch in working), ptxsim.Counts())
    main, estimate = max(zip(working, estimates, strict=True), key=lambda pair: pair[1].seconds)
    return {
        "launches": len(launches),
        "PyTorch's launches": ops.launches,
        "instructions": round(32 * sum(e.instructions for e in estimates) / SIZE, 1),
        "load sectors": round(counts.load_sectors / SIZE, 3),
        "store sectors": round(counts.store_sectors / SIZE, 3),
        "bank conflicts": round(counts.bank_conflicts / SIZE, 3),
        "registers": sass.resources(main.kernel.asm["cubin"]).registers,
        "warps": estimate.warps,
        "round trips": estimate.round_trips,
        "time over a copy's": round(over_copy, 3),
        "share of a copy's speed": f"{1 / over_copy:.0%}",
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
