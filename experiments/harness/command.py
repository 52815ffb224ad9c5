"""Runs an experiment, saves its data and its figure, and prints its tables."""

import argparse
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .lab import open_lab, trials_of

# Each is a module with STEPS, study(lab), draw(results) and tables(results).
EXPERIMENTS = ("maze", "shortcut", "grounding", "localization", "rlcpr")
_EXTENSIBLE = ("maze", "shortcut", "localization")
RESULTS = Path(__file__).parent.parent / "results"
_VERSION = 1
_QUICK_STEPS = 2


def load(name: str) -> Any:
    return importlib.import_module(f"experiments.{name}")


def read(name: str, folder: Path = RESULTS) -> dict[str, Any]:
    path = folder / f"{name}.json"
    results = json.loads(path.read_text())
    if results.get("version") != _VERSION:
        raise ValueError(f"{path} has version {results.get('version')!r}, not {_VERSION}")
    return results


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--steps", type=_count, help="of each training run")
    parser.add_argument("--seeds", type=_count, help="of the final runs (default: 3)")
    parser.add_argument("--workers", type=_count, default=torch.get_num_threads())
    parser.add_argument(
        "--out",
        type=Path,
        help="default: experiments/results, or build/experiments if the size is changed",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="a few steps, to see that it runs")
    mode.add_argument("--report", action="store_true", help="only report on the saved data")
    mode.add_argument(
        "--extend",
        action="store_true",
        help=f"run only the trials that the saved data lacks ({', '.join(_EXTENSIBLE)})",
    )
    arguments = parser.parse_args(words)
    if arguments.extend and (others := set(arguments.names) - set(_EXTENSIBLE)):
        parser.error(f"the saved data of {' and '.join(sorted(others))} is not by trial")
    return arguments


def _run(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    experiment, quick = load(name), arguments.quick
    start = os.times().children_user + os.times().children_system
    steps = arguments.steps or (_QUICK_STEPS if quick else experiment.STEPS)
    seeds = arguments.seeds or (1 if quick else 3)
    with open_lab(steps, seeds, arguments.workers, quick) as lab:
        if arguments.extend:
            saved = read(name, folder)
            if saved["steps"] != steps:
                raise ValueError(
                    f"the saved runs of {name} have {saved['steps']} steps, not {steps}"
                )
            lab.known, start = trials_of(saved["rows"]), start - saved["seconds"] * saved["workers"]
        results = experiment.study(lab)
    record = {"version": _VERSION, "steps": steps, "torch": torch.__version__}
    # Each worker's processor time, which other jobs on the machine do not inflate.
    seconds = (os.times().children_user + os.times().children_system - start) / arguments.workers
    record |= {"workers": arguments.workers, "seconds": round(seconds)}
    rounded = json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}"))
    (folder / f"{name}.json").write_text(json.dumps(record | rounded) + "\n")


def main(words: Sequence[str] | None = None) -> None:
    arguments = _parse(words)
    is_resized = arguments.quick or arguments.steps or arguments.seeds
    folder = arguments.out or (Path("build/experiments") if is_resized else RESULTS)
    folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        if not arguments.report:
            _run(name, arguments, folder)
        results = read(name, folder)
        load(name).draw(results).savefig(folder / f"{name}.png", dpi=110)
        print("", *load(name).tables(results), f"Saved in {folder}: {name}.json, .png", sep="\n\n")
