"""Times the library beside its peers, prints tables, and saves the data and a chart."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch

from . import report
from .case import Case
from .cases import SECTIONS
from .timing import peak_bytes, time_in_turn


def _measure(case: Case, device: str, rounds: int) -> dict[str, Any]:
    subject, *others = case.calls
    expected = case.calls[subject]()
    for name in others:
        result = case.calls[name]()  # Also the warm-up.
        if name not in case.unchecked:
            result = torch.as_tensor(result)
            error = (result - expected[: len(result)]).abs().max() / expected.abs().max()
            if not error < 1e-3:
                raise RuntimeError(f"{case.name}: {name} differs from {subject} by {error:.1e}")
        del result
    del expected
    return {
        "seconds": time_in_turn(case.calls, device, rounds * (3 if case.extra_rounds else 1)),
        "work": case.work,
        "bytes": {
            n: peak_bytes(call, device) for n, call in case.calls.items() if case.with_memory
        },
    }


def main() -> None:
    names = list(SECTIONS)
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: the GPU if there is one"
    )
    parser.add_argument("--log2-size", type=int, help="default: 24 on the CPU, 26 on the GPU")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, help="default: all that are installed")
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    size = 1 << (arguments.log2_size or (26 if device == "cuda" else 24))
    if arguments.only is None and importlib.util.find_spec("verl") is None:
        print("Leaving out the verl section: verl is not installed.")
        names.remove("verl")
    chosen = arguments.only or names
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)

    results: dict[str, Any] = {"hardware": report.hardware(device), "size": size, "rows": []}
    print(f"{size:,} rewards on {results['hardware']}", flush=True)
    for section in chosen:
        torch.manual_seed(0)
        rows = [
            {"section": section, "case": case.name, **_measure(case, device, arguments.rounds)}
            for case in SECTIONS[section](size, device)
        ]
        results["rows"] += rows
        print(f"\n{report.tables({'rows': rows})}", flush=True)
        # Saved as it goes, so that a run that is cut short keeps what it has.
        (arguments.out / f"{device}.json").write_text(json.dumps(results, indent=1) + "\n")
        if section == "dense" and rows:
            report.chart(results, arguments.out / f"{device}.png")


if __name__ == "__main__":
    main()
