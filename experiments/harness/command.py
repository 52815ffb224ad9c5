"""Runs an experiment, saves its data and its figure, and prints its tables."""

import argparse
import importlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .journal import read_json, read_trials, write_json
from .lab import Lab, open_lab, trials_of

# Each is a module with STEPS, study(lab), draw(results) and tables(results).
EXPERIMENTS = ("pretrained", "maze", "grounding", "localization", "rlcpr", "preview")
_EXTENSIBLE = ("pretrained", "maze", "localization")
RESULTS = Path(__file__).parent.parent / "results"
_QUICK_STEPS = 2
_ANEW = "anew"  # In a journal: its run replaces the saved data, so it takes no trial from there.


def load(name: str) -> Any:
    return importlib.import_module(f"experiments.{name}")


def read(name: str, folder: Path = RESULTS) -> dict[str, Any]:
    return read_json(folder / f"{name}.json")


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
        help=f"run only the trials that are not saved, as after a break ({', '.join(_EXTENSIBLE)})",
    )
    arguments = parser.parse_args(words)
    if arguments.extend and (others := set(arguments.names) - set(_EXTENSIBLE)):
        parser.error(f"the saved data of {' and '.join(sorted(others))} is not by trial")
    return arguments


def _resume(lab: Lab, path: Path, journal: Path) -> float:
    """Tells `lab` of the saved trials. Returns the processor time that they took."""
    known, seconds = read_trials(journal, lab.steps, lab.quick)
    if path.exists() and not (journal / _ANEW).exists():
        saved = read_json(path)
        if saved["steps"] != lab.steps:
            raise ValueError(f"the runs in {path} have {saved['steps']} steps, not {lab.steps}")
        known = trials_of(saved["rows"]) | known
        seconds += saved["seconds"] * saved["workers"]
    lab.known = known
    return seconds


def _run(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    experiment, quick = load(name), arguments.quick
    path, journal = folder / f"{name}.json", folder / f"{name}.trials"
    if any(journal.glob("*.json")) and not arguments.extend:
        raise ValueError(f"{journal} has an unfinished run: go on with --extend, or delete it")
    start = os.times().children_user + os.times().children_system
    steps = arguments.steps or (_QUICK_STEPS if quick else experiment.STEPS)
    seeds = arguments.seeds or (1 if quick else 3)
    with open_lab(steps, seeds, arguments.workers, quick) as lab:
        if name in _EXTENSIBLE:
            journal.mkdir(exist_ok=True)
            lab.journal = journal
            if arguments.extend:
                start -= _resume(lab, path, journal)
            else:
                (journal / _ANEW).touch()
        results = experiment.study(lab)
    # Each worker's processor time, which other jobs on the machine do not inflate.
    seconds = (os.times().children_user + os.times().children_system - start) / arguments.workers
    record = {"steps": steps, "torch": torch.__version__}
    record |= {"workers": arguments.workers, "seconds": round(seconds)}
    rounded = json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}"))
    write_json(path, record | rounded)
    if lab.journal:
        shutil.rmtree(journal)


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
