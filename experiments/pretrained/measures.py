"""Writes the test samples as tables, and judges them as `curve` and `compare` do."""

import tempfile
from pathlib import Path
from typing import Any

from tailrl_kernels.evaluation import evaluate_logs

from ..harness.lab import Lab
from ..harness.report import Row, plain, select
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


def _judge(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns a curve or a comparison as JSON's values, with the steps to reach any levels."""
    report = evaluate_logs(**arguments, reward="right", group="problem", bounds=(0, 1))
    reached = {"reach": report.reach, "steps": report.steps} if report.reach else {}
    return plain(report.result) | reached


def _questions(folder: Path, task: str, rows: list[Row]) -> dict[tuple[str, str], dict[str, Any]]:
    """Saves a task's runs, and returns the arguments of `evaluate_logs` for each result."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    files = {
        row["method"]: [
            _save(folder / f"{row['method']} {seed}.csv", run["evaluations"])
            for seed, run in enumerate(row["runs"])
        ]
        for row in rows
    }
    questions: dict[tuple[str, str], dict[str, Any]] = {
        ("curves", method): {"runs": seeds, "reach": LEVELS[task]}
        for method, seeds in files.items()
    }
    start = _save(folder / f"{UNTRAINED}.csv", rows[0]["runs"][0]["evaluations"][:1])
    questions["curves", UNTRAINED] = {"runs": start}
    ours = files.pop("TailRL")
    return questions | {
        ("leads", other): {"runs": ours, "against": seeds} for other, seeds in files.items()
    }


def measure(lab: Lab, rows: list[Row]) -> dict[str, Any]:
    """Beside the rows, by task and method: its Pass@k curve, and TailRL's lead over it."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            (kind, task, method): [arguments]
            for task in LEVELS
            for (kind, method), arguments in _questions(
                Path(folder), task, select(rows, condition=task)
            ).items()
        }
        answers = lab.map("Comparing", _judge, jobs)
    results: dict[str, Any] = {"curves": {}, "leads": {}, "rows": rows}
    for (kind, task, method), (answer,) in answers.items():
        results[kind].setdefault(task, {})[method] = answer
    return results
