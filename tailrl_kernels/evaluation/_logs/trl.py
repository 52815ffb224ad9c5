"""Reads the completions that TRL's own GRPOTrainer saves. It records no totals and no groups."""

import json
import math
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ..._reward_log import prompt_hash, prompt_text
from . import database, files, functions, problems
from .database import Table
from .reading import Groups, Reading, Request

_NUMERIC = ("INT", "FLOAT", "DOUBLE", "BOOLEAN", "NULL")  # NULL is a column of None alone.
_ROUNDING = 1e-4


def _function_names(table: Table) -> list[str]:
    """Returns the columns that may be reward functions. A user's extra columns look the same."""
    return [
        name
        for name, kind in zip(table.columns, table.types, strict=True)
        if name not in ("step", "advantage")
        and not table.is_nested(name)
        and any(numeric in kind for numeric in _NUMERIC)
    ]


def _weights(names: list[str], request: Request) -> list[float]:
    """Returns the weight of each function, which only a run with one function need not be told."""
    if request.weights or request.reward:
        return functions.chosen_weights(names, request)
    if len(names) != 1:
        example = " ".join(f"{name}=1" for name in names)
        raise ValueError(
            f"TRL's log has the columns {names}, and does not record how they add up. "
            f"Give the run's reward_weights, as in --weights {example}"
        )
    return [1.0]


def _could_be_groups(scores: np.ndarray, advantages: np.ndarray, size: int) -> bool:
    """Whether TRL can have given these advantages to groups of this size.

    A group's advantages add up to 0, and are equal where its scores are. With one function, they
    are all 0 only if its scores are all equal.
    """
    by_group = scores.reshape(-1, size, scores.shape[1])
    for rows, of_group in zip(by_group, advantages.reshape(-1, size), strict=True):
        if not abs(of_group.sum()) <= _ROUNDING * (1 + abs(of_group).sum()):
            return False
        keys = [row.tobytes() for row in rows]
        if len(set(zip(keys, of_group.tolist(), strict=True))) > len(set(keys)):
            return False
        is_flat = len(np.unique(rows[~np.isnan(rows)])) <= 1
        if scores.shape[1] == 1 and not of_group.any() and not is_flat:
            return False
    return True


def _group_sizes(runs: list[int], scores: np.ndarray, advantages: np.ndarray) -> list[int]:
    """Splits runs of rows with one prompt into TRL's groups, which all have one size.

    That size divides every run. It is the largest that the advantages bear out. If none does, as
    where an evaluation has overwritten part of a batch, each run is a group.
    """
    if 1 in runs and not advantages.any():  # As groups of one rollout have.
        return [1] * len(scores)
    common = math.gcd(*runs)
    for size in range(common, 1, -1):
        if common % size == 0 and _could_be_groups(scores, advantages, size):
            return [size] * (len(scores) // size)
    return runs


def read(dumps: files.Dumps, request: Request) -> Reading:
    """Reads the completions, with the totals that TRL would have made of the chosen functions."""
    earlier: list[Any] = []
    sums: list[str] = []

    def read_file(step: int, path: Path, notes: list[str]) -> Groups | None:
        table = Table(connection, path, required=["prompt", "completion"])
        names = _function_names(table)
        weights = _weights(names, request)
        sums.append(functions.in_words(names, weights))
        numbers = {f"number{i}": name for i, name in enumerate(["advantage", *names])}
        cells = ", ".join(f"as_number({alias}, '')" for alias in numbers)
        rows = table.run(
            {"prompt": "prompt", "completion": "completion", **numbers},
            f"select prompt, hash(completion), {cells} from cells",
        )
        if not rows:
            raise database.UnreadableError("it is empty")
        if rows == earlier:  # TRL logs a batch again at each step that reuses it.
            return None
        earlier[:] = rows

        values = np.array([row[2:] for row in rows], dtype=float)
        texts = [row[0] for row in rows]
        runs = [len(list(run)) for _, run in groupby(texts)]
        sizes = _group_sizes(runs, scores=values[:, 1:], advantages=values[:, 0])
        prompts = [texts[first] for first in np.cumsum([0, *sizes[:-1]])]
        if table.is_nested("prompt"):
            prompts = [*map(json.loads, prompts)]
        name = (lambda prompt: str(prompt_text(prompt))) if request.keeps_text else prompt_hash
        groups = Groups.of_sizes((), sizes, step, [*map(name, prompts)])
        totals = functions.totals(values[:, 1:], weights, groups.numbers)
        return problems.identified(groups._replace(rewards=totals), notes)

    def read_step(step: int, paths: list[Path], notes: list[str]) -> Groups | None:
        with files.in_file(paths[0], dumps.root):
            return read_file(step, paths[0], notes)

    with database.connect() as connection:
        reading = files.read(dumps, request, "TRL's completions", read_step)
    lossy = "it keeps only some batches, and marks none as evaluation"
    return replace(reading, source=f"{reading.source}, as {sums[-1]} ({lossy})", is_partial=True)
