"""Times every function at a training step's size on the CPU, beside plain, unchecked PyTorch."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tailrl_kernels as tk

from . import report
from .case import PYTORCH
from .small_cases import DENSE, IDS, MASK, SmallCase, small_cases
from .timing import time_in_turn

FUNCTION, OP = "function", "torch.ops"
FORWARD, BOTH = "forward", "forward and backward"


def _both_passes(function: Callable[..., Tensor], grad: Tensor, *arguments: Any) -> Tensor:
    return torch.autograd.grad(function(*arguments), arguments[0], grad)[0]


def calls_of(case: SmallCase) -> Iterator[tuple[str, dict[str, Callable[[], Any]]]]:
    """Yields the passes that a case has, each with the peer's call and ours."""
    ways: dict[str, Callable[..., Any]] = {PYTORCH: case.peer}
    ways[FUNCTION] = partial(getattr(tk, case.function), **case.keywords)
    if case.overload is not None:
        op = getattr(torch.ops.tailrl_kernels, case.function)
        op = op if case.overload == "default" else getattr(op, case.overload)
        ways[OP] = partial(op, **case.keywords)
    yield FORWARD, {name: partial(way, *case.arguments) for name, way in ways.items()}
    if case.is_differentiable:
        first, *others = case.arguments
        grad = torch.randn_like(case.peer(*case.arguments))
        given = grad, first.clone().requires_grad_(), *others
        yield BOTH, {name: partial(_both_passes, way, *given) for name, way in ways.items()}


def check_agreement(case: SmallCase, calls: dict[str, Callable[[], Any]]) -> None:
    """Raises unless each of our calls gives the peer's result."""
    expected = calls[PYTORCH]()
    for name in calls.keys() - {PYTORCH}:
        result = calls[name]()
        if case.function == "diagnostics":
            result = torch.stack(result[:3])
        elif case.function == "rlcpr_rewards":
            result = result[0]
        error = (result - expected).abs().max() / expected.abs().max()
        if result.shape != expected.shape or not error < 1e-3:
            raise RuntimeError(f"{case.name}, {case.layout}: {name} differs by {error:.1e}")


def _measure(groups: int, size: int, only: list[str] | None) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    for case in small_cases(groups, size):
        if only and not any(part in case.name for part in only):
            continue
        for passes, calls in calls_of(case):
            check_agreement(case, calls)
            seconds = time_in_turn(calls, "cpu", rounds=3)
            row = {"case": case.name, "layout": case.layout, "passes": passes}
            yield row | {"shape": [groups, size], "seconds": seconds}


def _speed(row: dict[str, Any], way: str) -> float:
    return row["seconds"][PYTORCH] / row["seconds"][way]


def _line(row: dict[str, Any]) -> str:
    times = (
        f"{way} {seconds * 1e6:.1f} µs" + (f" ({_speed(row, way):.2f})" if way != PYTORCH else "")
        for way, seconds in row["seconds"].items()
    )
    return f"{row['shape']} {row['case']}, {row['layout']}, {row['passes']}: {', '.join(times)}"


def table(rows: list[dict[str, Any]]) -> str:
    """Each cell is the least multiple of the peer's speed over the shapes: function / torch.ops."""

    def cell(*key: str) -> str:
        found = [row for row in rows if (row["case"], row["passes"], row["layout"]) == key]
        ways = [way for way in (FUNCTION, OP) if found and way in found[0]["seconds"]]
        return " / ".join(f"{min(_speed(row, way) for row in found):.1f}" for way in ways)

    columns = [(passes, layout) for passes in (FORWARD, BOTH) for layout in (DENSE, MASK, IDS)]
    header = [
        layout if passes == FORWARD else f"{layout}, both passes" for passes, layout in columns
    ]
    names = dict.fromkeys(row["case"] for row in rows)
    cells = [[name, *(cell(name, *column) for column in columns)] for name in names]
    return report.markdown(["small calls", *header], cells)


def _shape(text: str) -> tuple[int, int]:
    groups, size = text.split("x")
    return int(groups), int(size)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.small", description=__doc__)
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=_shape,
        default=[(50, 8), (375, 16)],
        help="each as GROUPSxSIZE; default: 50x8 375x16",
    )
    parser.add_argument("--only", nargs="+", help="parts of the names of the rows to time")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("bench/results/small.json"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = []
    for groups, size in options.shapes:
        for row in _measure(groups, size, options.only):
            print(_line(row), flush=True)
            rows.append(row)
    print(f"\n{table(rows)}")
    results = {"hardware": report.hardware("cpu"), "rows": rows}
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
