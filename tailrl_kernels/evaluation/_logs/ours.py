"""Reads the log that this library's TRL trainers keep."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ..._reward_log import FILE
from . import bounds, choices, functions, problems, records
from .reading import Groups, Reading, Request, listed

_COLUMNS = ("rewards", "exact_matches")


def find(path: Path) -> Path | None:
    """Returns the log at a path or in its folder, if there is one."""
    path = path / FILE if path.is_dir() else path
    return path if path.name == FILE and path.exists() else None


def _rewards(line: dict[str, Any], request: Request) -> tuple[str, np.ndarray | None]:
    """Returns the name of the column that is asked for, and its ``[groups, N]`` in one line.

    An RLCPR run is measured by its exact matches, and previewed by its rewards.
    """
    if not request.weights and request.reward in (None, *_COLUMNS):
        is_measured = request.step is not None and "exact_matches" in line
        column = request.reward or ("exact_matches" if is_measured else "rewards")
        values = np.array(line[column], dtype=float) if column in line else None
        if values is not None or "functions" not in line:
            return column.replace("_", " "), values
    if "functions" not in line:
        return "each function's reward", None
    names = [function["name"] for function in line["functions"]]
    weights = functions.chosen_weights(names, request)
    scores = np.array([function["scores"] for function in line["functions"]], dtype=float)
    _, groups, size = scores.shape
    numbers = np.arange(groups).repeat(size)
    totals = functions.totals(scores.reshape(len(names), -1).T, weights, numbers)
    return functions.in_words(names, weights), totals.reshape(groups, size)


def _groups(
    step: int, lines: Iterable[dict[str, Any]], request: Request, notes: list[str]
) -> tuple[str, Groups | None]:
    """Returns the name of the column, and the groups of one step's lines, if they have it."""
    parts = []
    rows: list[Any] = []
    contents = []
    for line in lines:
        column, values = _rewards(line, request)
        if values is None:
            return column, None
        count, size = values.shape
        parts.append(Groups.of_sizes(values.ravel(), [size] * count, step, line["prompts"]))
        rows += line.get("rows", [None] * count)
        contents += line.get("contents", [])
    rows = [*range(len(rows))] if None in rows else rows
    order = list(zip(contents, rows, strict=True)) if contents else rows
    return column, problems.identified(Groups.joined(parts), notes, order, contents)


def _bounds(lines: Iterable[dict[str, Any]], column: str, request: Request) -> bounds.Bounds | None:
    """Returns the range of the column that is read from one step's lines, if they tell it."""
    if column == "exact matches":
        return None
    terms: dict[tuple[Any, ...], list[np.ndarray]] = {}
    for line in lines:
        logged = line.get("functions", [])
        weights = [function["weight"] for function in logged]
        if column != "rewards":
            weights = functions.chosen_weights([function["name"] for function in logged], request)
        for i, (function, weight) in enumerate(zip(logged, weights, strict=True)):
            key = i, function["name"], weight, tuple(function.get("bounds", ())) or None
            terms.setdefault(key, []).append(np.array(function["scores"], dtype=float).ravel())
    return bounds.of_sum(
        [
            bounds.Term(name, weight, declared, np.concatenate(scores))
            for (_, name, weight, declared), scores in terms.items()
        ]
    )


def read(path: Path, request: Request) -> Reading:
    """Reads one split of the log. For an evaluation, that is one dataset and one model a step."""
    every, damaged = records.scan(path)
    notes = [f"Not read, as they are damaged: lines {listed(damaged, 8)}."] if damaged else []
    try:
        chosen = choices.choose(every, request, notes)
    except ValueError as error:
        raise ValueError(". ".join([str(error), *(x.rstrip(".") for x in notes)])) from None

    found = {}
    for step, of_step in groupby(chosen, lambda record: record.step):
        found[step] = _groups(step, records.load(path, list(of_step)), request, notes)
    column, last = found[chosen[-1].step]
    if last is None:
        raise ValueError(
            f"step {chosen[-1].step} has no record of {column}, as it is in version 1 of the log. "
            "Leave out --reward and --weights for its totals"
        )
    parts = [groups for name, groups in found.values() if groups is not None and name == column]
    if len(parts) < len(found):
        notes.append(
            f"Not read, as they have no record of {column}: {len(found) - len(parts)} steps."
        )
    latest = chosen[-1]
    of_last_step = records.load(path, [x for x in chosen if x.step == latest.step])
    model = f" of {latest.model!r}" if latest.model and request.wants_one_step else ""
    return Reading(
        f"the trainer's log of {column}{model}, split {latest.split!r}",
        Groups.joined(parts),
        files=[path],
        notes=list(dict.fromkeys(notes)),
        has_text=False,
        dataset=latest.dataset if latest.kind == "evaluation" and latest.version > 1 else None,
        bounds=_bounds(of_last_step, column, request) if request.wants_one_step else None,
    )
