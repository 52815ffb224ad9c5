"""Writes the test samples as tables, and has `python -m tailrl_kernels` judge them."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from tailrl_kernels.evaluation._command import main

from ..harness.lab import Lab
from ..harness.report import Row, select
from .protocol import LEVELS

UNTRAINED = "untrained"


def _save(path: Path, evaluations: list[dict[str, Any]]) -> str:
    lines = ["step,problem,right\n"]
    for own in evaluations:
        for problem, count in enumerate(own["successes"]):
            right, wrong = (f"{own['step']},{problem},{reward}\n" for reward in (1, 0))
            lines += [right * count, wrong * (own["samples"] - count)]
    path.write_text("".join(lines))
    return str(path)


def _command(words: list[str]) -> dict[str, Any]:
    flags = ["--reward", "right", "--group", "problem", "--bounds", "0", "1", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main([*words, *flags]):
            raise RuntimeError(f"python -m tailrl_kernels {words[0]} failed")
    return {key: value for key, value in json.loads(output.getvalue()).items() if key != "read"}


def _commands(folder: Path, task: str, rows: list[Row]) -> dict[tuple[str, str], list[str]]:
    files = {
        row["method"]: [
            _save(folder / f"{task} {row['method']} {seed}.csv", run["evaluations"])
            for seed, run in enumerate(row["runs"])
        ]
        for row in rows
    }
    reach = ["--reach", *map(str, LEVELS[task])]
    commands = {("curves", method): ["curve", *own, *reach] for method, own in files.items()}
    start = _save(folder / f"{task}.csv", rows[0]["runs"][0]["evaluations"][:1])
    commands["curves", UNTRAINED] = ["curve", start]
    ours = files.pop("TailRL")
    return commands | {
        ("leads", other): ["compare", *ours, "--against", *own] for other, own in files.items()
    }


def measure(lab: Lab, rows: list[Row]) -> dict[str, Any]:
    """Beside the rows, by task and method: its Pass@k curve, and TailRL's lead over it."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            (kind, task, method): [words]
            for task in LEVELS
            for (kind, method), words in _commands(
                Path(folder), task, select(rows, condition=task)
            ).items()
        }
        answers = lab.map("Comparing", _command, jobs)
    results: dict[str, Any] = {"curves": {}, "leads": {}, "rows": rows}
    for (kind, task, method), (answer,) in answers.items():
        results[kind].setdefault(task, {})[method] = answer
    return results
