"""What a small call costs the host, beside one bare Triton launch, and what its first call costs.

Both go through Triton's real launcher. Without a GPU, that talks to tools/stand_in, so the driver's
own time is left out of both. On a GPU, calls that validate also wait for their kernel.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import tailrl_kernels as tk
from tailrl_kernels._backends.triton.runtime import devices
from tailrl_kernels._backends.triton.runtime.launch import kernel
from tools import stand_in
from tools.stand_in.driver import activate_for_cpu_tensors

from .report import markdown

_BARE, _ROUNDS, _REPEATS = "a bare launch", 300, 4


@triton.jit
def _nothing(a: tl.tensor, b: tl.tensor, n: tl.tensor) -> None:
    pass


def _calls(device: str) -> dict[str, Callable[..., Any]]:
    flat, ids = torch.rand(512, device=device), torch.arange(512, device=device) // 16
    dense, offsets = flat.view(-1, 16), torch.arange(0, 513, 16, device=device)
    return {
        _BARE: lambda validate=True: _nothing[(1,)](flat, flat, 32),
        "TailRL, dense": partial(tk.tailrl_advantage, dense),
        "TailRL, offsets": partial(tk.tailrl_advantage, flat, offsets=offsets),
        "TailRL, group_ids": partial(tk.tailrl_advantage, flat, group_ids=ids),
        "an objective, dense": partial(tk.rank_advantage, dense, tk.objectives.top_mean(2, 8)),
        "GRPO, dense": partial(tk.grpo_advantage, dense),
        "RLCPR, dense": partial(tk.rlcpr_rewards, dense, ids.view(-1, 16) + 5),
        "RLCPR, group_ids": partial(tk.rlcpr_rewards, flat, ids + 5, group_ids=ids),
    }


def _first_call(call: Callable[..., Any]) -> tuple[float, int]:
    """Its seconds of processor time, the compiler's processes included, and its launches."""
    launches: list[Any] = []
    hooks, start = triton.knobs.runtime.launch_enter_hook, sum(os.times()[:4])
    hooks.add(launches.append)
    call()
    hooks.remove(launches.append)
    return sum(os.times()[:4]) - start, len(launches)


def _large_first_calls(device: str) -> dict[str, float]:
    """With no `max_group_size`. Each is in a cache of its own, since they share kernels."""
    size = 2**14
    flat, ids = torch.rand(size, device=device), torch.arange(size, device=device) // 16
    layouts: dict[str, dict[str, Any]] = {
        "offsets": {"offsets": torch.arange(0, size + 1, 16, device=device)},
        "ascending group_ids": {"group_ids": ids},
        "shuffled group_ids": {"group_ids": ids[torch.randperm(size)]},
    }
    seconds = {}
    for name, layout in layouts.items():
        with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
            triton.knobs.cache.dir = cache
            _forget_kernels()
            seconds[name] = round(_first_call(partial(tk.tailrl_advantage, flat, **layout))[0], 2)
    return seconds


def _forget_kernels() -> None:
    devices.current().recent_traits.clear()
    for each in gc.get_objects():
        if type(each) is kernel:
            each._plans.clear()
            each._variants.clear()
            each._jit.device_caches.clear()


def _measure(device: str) -> dict[str, dict[str, float]]:
    calls, rows = _calls(device), dict[str, dict[str, float]]()
    calls[_BARE]()  # Triton starts up.
    tk.tailrl_advantage(torch.rand(2, 4, device=device))  # And so does the back end.
    for name, call in calls.items():
        seconds, launches = _first_call(call)
        rows[name] = {"launches": launches, "first call": round(seconds, 2), "on": 1.0, "off": 1.0}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            for key, validate in (("on", True), ("off", False)):
                call(validate=validate)
                if device == "cuda":
                    torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(_REPEATS):
                    call(validate=validate)
                rows[name][key] = min(rows[name][key], (time.perf_counter() - start) / _REPEATS)
    return rows


def table(rows: dict[str, dict[str, float]]) -> str:
    def cell(row: dict[str, float], key: str) -> str:
        ratio = row[key] / rows[_BARE][key]
        return f"{row[key] * 1e6:.1f} µs, **{ratio:.1f}\N{MULTIPLICATION SIGN}**"

    cells = [
        [
            name,
            str(row["launches"]),
            cell(row, "on"),
            cell(row, "off"),
            f"{row['first call']:.1f} s" * (name != _BARE),
        ]
        for name, row in rows.items()
    ]
    return markdown(
        ["512 rewards", "launches", "host time", "with validate=False", "first call"], cells
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=default)
    parser.add_argument("--out", type=Path, help="default: in bench/results")
    parser.add_argument("--in-child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_child:  # With an empty cache, so that first calls compile.
        command = [
            sys.executable,
            "-m",
            "bench.host",
            *sys.argv[1:],
            f"--device={options.device}",
            "--in-child",
        ]
        with stand_in.driver_variables() as variables, tempfile.TemporaryDirectory() as cache:
            own = variables if options.device == "cpu" else {"TRITON_CACHE_DIR": cache}
            return subprocess.call(command, env=os.environ | own)

    if options.device == "cpu":
        activate_for_cpu_tensors()
    torch.set_num_threads(1)
    where = torch.cuda.get_device_name() if options.device == "cuda" else "a stand-in driver"
    rows = _measure(options.device)
    print(f"Triton {triton.__version__} on {where}:\n\n{table(rows)}\n")
    large = _large_first_calls(options.device)
    cells = [["first call", *(f"{seconds:.1f} s" for seconds in large.values())]]
    print(markdown(["16,384 rewards in groups of 16", *large], cells))
    name = f"host-{options.device}-triton-{triton.__version__}.json"
    results = {
        "device": where,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "rows": rows,
        "large first calls": large,
    }
    out = options.out or Path(__file__).parent / "results" / name
    out.write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
