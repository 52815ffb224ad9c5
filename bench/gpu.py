"""Times the cases of bench.traffic on a GPU, and puts each estimate beside its timing."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from tailrl_kernels._backends.triton.runtime import devices

from . import peers
from .gpu_cases import CASES
from .report import markdown
from .timing import time_in_turn
from .traffic import committed

HEADLINE = ["N = 16", "N = 64", "N = 1024", "N = 256"]


def _row(name: str, size: int, estimate: dict[str, Any]) -> dict[str, str]:
    devices.current().recent_traits.clear()  # Those of the cases before.
    case = CASES[name]
    first_use = case.make(min(size, 2**16), "cuda")  # Small, since the CPU repeats it to check it.
    for validate in (True, False):
        first_use(validate=validate)
    call: Any = case.make(size, "cuda")
    source = torch.rand(size, device="cuda")
    calls: dict[str, Any] = {
        "ours": partial(call, validate=False),
        "validating": call,
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    if name in HEADLINE:
        torch.compiler.reset()
        calls["PyTorch"] = partial(peers.tailrl, *call.args)
        calls["torch.compile"] = partial(torch.compile(peers.tailrl, dynamic=False), *call.args)
        for peer in ("PyTorch", "torch.compile"):
            torch.testing.assert_close(calls[peer](), call(), rtol=0, atol=1e-3)
    for warm_up in calls.values():
        warm_up()
    seconds = time_in_turn(calls, "cuda", 9)
    share = seconds["copy"] * case.bytes_per_reward / 8 / seconds["ours"]
    return {
        "case": name,
        **{f"{key}, ms": f"{1e3 * time:.3f}" for key, time in seconds.items()},
        "measured share of a copy's speed": f"{share:.0%}",
        "estimated for an H100": estimate["share of a copy's speed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("part", choices=["headline", "rest"])
    parser.add_argument("--log2-size", type=int, default=26)
    parser.add_argument("--most", type=int, help="stop after this many cases")
    parser.add_argument("--out", type=Path, help="a JSON file, rewritten after each case")
    options = parser.parse_args()
    names = HEADLINE if options.part == "headline" else [n for n in CASES if n not in HEADLINE]
    size, estimates = 2**options.log2_size, committed(triton.__version__)
    hardware = torch.cuda.get_device_name()
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    results: dict[str, Any] = {"device": hardware, **versions, "rewards": size, "rows": []}
    print(f"{size:,} rewards on {hardware}, with {versions}")
    for name in names[: options.most]:
        row = _row(name, size, estimates[name])
        table = markdown(list(row), [list(row.values())])
        print(table.splitlines()[-1] if results["rows"] else table, flush=True)
        results["rows"].append(row)
        if options.out:
            options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
