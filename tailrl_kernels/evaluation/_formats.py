"""What each trainer's files mean. A reader yields rollouts, and keeps none of their text."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._pipeline.batch import Batch
from . import _files
from ._files import Progress

_WORDS = {"true": 1.0, "false": 0.0}


class LoggedRollout(NamedTuple):
    """A rollout as a log has it."""

    step: int
    group: Any  # Within its step.
    problem: str  # The same in every run.
    reward: float


def name_of(*parts: Any) -> str:
    """Returns an id as text, whatever type a file gave it. Long text is hashed."""
    whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in parts)
    text = " | ".join(
        x if isinstance(x, str) else json.dumps(x, sort_keys=True, default=str) for x in whole
    )
    if len(text) <= 48:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{text[:20]}... {digest[:24]}"


def _number(place: str, row: dict[str, Any], column: str) -> float:
    """Returns a cell as a finite number. `place` says where its row is, for the error."""
    value = row[column]
    try:
        number = (
            _WORDS[value.lower()]
            if isinstance(value, str) and value.lower() in _WORDS
            else float(value)
        )
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(
            f"{place} has {value!r:.60} as its {column!r}; expected a finite number such as 0.5, "
            "or true or false. Remove a sample that is missing, and give a failure its reward"
        )
    return number


def _step(place: str, row: dict[str, Any]) -> int:
    """Returns a row's step of training."""
    step = _number(place, row, "step")
    if not step.is_integer():
        raise ValueError(f"{place} has {row['step']!r} as its 'step'; expected a whole number")
    return int(step)


def table(
    path: Path, progress: Progress, reward: str, group: Sequence[str]
) -> Iterator[LoggedRollout]:
    """Yields the rollouts of a user's table. A column named `step` is the step of training."""
    ids = [name for name in group if name != "step"]
    for place, row in _files.rows(path, [reward, *group], ["step"], progress):
        empty = [name for name in group if row[name] in (None, "") or row[name] != row[name]]
        if empty:
            raise ValueError(f"{place} has no value for {empty[0]!r}")
        problem = name_of(*(row[name] for name in ids))
        step = _step(place, row) if "step" in row else 0
        yield LoggedRollout(step, problem, problem, _number(place, row, reward))


def verl(path: Path, progress: Progress, reward: str) -> Iterator[LoggedRollout]:
    """Yields the rollouts of one of verl's dumps.

    A `uid` is ``<group>_<rollout>_<row>``. A rollout's last row has its reward.
    """
    rollouts: dict[Any, dict[int, LoggedRollout]] = {}
    for place, row in _files.rows(path, ["input", reward, "step"], (), progress):
        problem = name_of(row["input"], row.get("gts"))
        key = re.fullmatch(r"(.+)_(\d+)_(\d+)", str(row.get("uid")))
        if key and re.fullmatch("pad[0-9a-f]{32}", key[1]):
            continue
        rollout = LoggedRollout(
            _step(place, row), key[1] if key else problem, problem, _number(place, row, reward)
        )
        rollouts.setdefault((key[1], key[2]) if key else place, {})[int(key[3]) if key else 0] = (
            rollout
        )
    for rows in rollouts.values():
        yield rows[max(rows)]._replace(problem=rows[min(rows)].problem)


def skyrl(path: Path, progress: Progress, step: int, reward: str) -> Iterator[LoggedRollout]:
    """Yields the rollouts of one of SkyRL's evaluation dumps."""
    for place, row in _files.rows(path, ["input_prompt", reward], (), progress):
        problem = name_of(row["input_prompt"], row.get("data_source"), row.get("env_extras"))
        scores = row[reward] if isinstance(row[reward], list) else [row[reward]]  # One per token.
        total = math.fsum(_number(place, {reward: score}, reward) for score in scores)
        yield LoggedRollout(step, problem, problem, total)


def trl_weights(
    path: Path, reward: str | None, weights: Mapping[str, float] | None
) -> dict[str, float]:
    """Returns the weight of each column that is to be read.

    TRL logs each function's reward beside any extra columns, and no total or weights.
    """
    known = [name for name in _files.numeric_columns(path) if name not in ("step", "advantage")]
    given = dict(weights or ({reward: 1.0} if reward else {}))
    unknown = [name for name in given if name not in known]
    if unknown:
        raise ValueError(f"{unknown[0]!r} is not a reward function; TRL has logged {known}")
    if not given and len(known) != 1:
        example = " ".join(f"{name}=1" for name in known)
        raise ValueError(
            f"TRL's log has the columns {known}, and does not record how they add up. "
            f"Give the run's reward_weights, as in --weights {example}"
        )
    if weights:
        return given
    # Where another function scored a rollout, TRL counts a None of the chosen one as 0.
    return dict.fromkeys(known, 0.0) | (given or {known[0]: 1.0})


def trl(path: Path, progress: Progress, weights: dict[str, float]) -> Iterator[LoggedRollout]:
    """Yields the rollouts of one of TRL's files, with TRL's totals.

    A group's rows follow each other.
    """
    groups: list[tuple[int, str, list[list[float]]]] = []
    for place, row in _files.rows(path, ["step", "prompt", *weights], (), progress):
        if not groups or groups[-1][1] != name_of(row["prompt"]):
            groups.append((_step(place, row), name_of(row["prompt"]), []))
        groups[-1][2].append([math.nan if row[name] is None else row[name] for name in weights])
    factors = torch.tensor([*weights.values()], dtype=torch.float64)
    for number, (step, problem, scores) in enumerate(groups):
        by_function = torch.tensor([scores], dtype=torch.float64)
        if by_function[..., factors != 0].isnan().all():  # It is of another task.
            continue
        batch = Batch.of_functions(by_function, factors)
        totals = batch.rewards if batch.mask is None else batch.rewards[batch.mask]
        for total in totals.flatten().tolist():
            yield LoggedRollout(step, number, problem, total)


def completions_digest(path: Path) -> str:
    """Returns a hash of the completions in one of TRL's files."""
    digest = hashlib.sha256()
    for _, row in _files.rows(path, ["completion"]):
        digest.update(name_of(row["completion"]).encode(errors="surrogatepass"))
    return digest.hexdigest()
