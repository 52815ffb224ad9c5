"""Reads SkyRL's dumps of evaluations. They have no ids, but a problem's rollouts are adjacent."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from . import database, files, problems, samples
from .database import Table, UnreadableError
from .reading import Groups, Reading, Request

_SUMMARY = "aggregated_results.jsonl"  # SkyRL writes it after the sources' files.
# A reward is a number, or a list with one for each token.
_REWARD = """case when starts_with(reward, '[')
    then list_sum(try_cast(reward as double[])) else as_number(reward, '') end"""
_NO_SUMMARY = f"There is no {_SUMMARY!r}, so equal prompts that follow each other are one problem."


class _Rollout(NamedTuple):
    problem: str
    reward: float


class _Summary(NamedTuple):
    """What SkyRL itself found for one source."""

    samples: int  # Of each problem.
    mean: float


def _is_next_turn(prompt: str, earlier: str) -> bool:
    """Whether a prompt continues the chat of the row before.

    A template may open the reply with a tag for its reasoning, and drop that from past turns.
    """
    return len(prompt) > len(earlier) and prompt.startswith(re.sub(r"<think>\s*$", "", earlier))


def _rollouts(table: Table, column: str, keeps_text: bool) -> Iterator[_Rollout]:
    """Yields a file's rollouts. A step-wise dump has a row for each turn, and the last counts."""
    columns = {
        "prompt": "input_prompt",
        "source": "data_source",
        "extras": "env_extras",
        "reward": column,
    }
    query = f"select concat(prompt), concat(source, ' | ', extras), {_REWARD}, reward from cells"
    rollout = None
    last_prompt = last_task = ""
    for number, (prompt, task, reward, cell) in enumerate(table.stream(columns, query), 1):
        if reward is None or not math.isfinite(reward):
            raise samples.bad_reward(number, cell, column)
        if rollout is not None and task == last_task and _is_next_turn(prompt, last_prompt):
            rollout = rollout._replace(reward=reward)
        else:
            if rollout is not None:
                yield rollout
            text = f"{prompt} | {task}"
            rollout = _Rollout(text if keeps_text else problems.shortened(text), reward)
        last_prompt = prompt
        last_task = task
    if rollout is not None:
        yield rollout


def _summary(connection: Any, path: Path) -> _Summary | None:
    """Returns what the summary beside a source's file says of it, if anything."""
    if not (path.parent / _SUMMARY).exists():
        return None
    table = Table(connection, path.parent / _SUMMARY)
    prefix = f"eval/{path.name.rpartition('.jsonl')[0]}/"
    for name in table.columns:
        found = re.fullmatch(rf"{re.escape(prefix)}pass_at_([1-9]\d*)", name)
        if found:
            ((mean,),) = table.run({"mean": f"{prefix}avg_score"}, "select mean::double from cells")
            return _Summary(int(found[1]), mean)
    return None


def _check(rollouts: list[_Rollout], summary: _Summary, column: str) -> None:
    """Raises unless the rollouts are those that SkyRL itself counted."""
    mean = fmean(rollout.reward for rollout in rollouts)
    is_same_mean = column != "score" or math.isclose(mean, summary.mean, rel_tol=1e-5, abs_tol=1e-8)
    if len(rollouts) % summary.samples or not is_same_mean:
        raise ValueError(
            f"it reads as {len(rollouts)} rollouts with a mean of {mean:g}, but {_SUMMARY!r} has "
            f"{summary.samples} for each problem and a mean of {summary.mean:g}. In a step-wise "
            "dump, a turn is known only if its prompt continues that of the turn before"
        )


def read(dumps: files.Dumps, request: Request) -> Reading:
    """Reads the dumps, and checks each source against SkyRL's own summary."""
    column = request.reward or "score"
    sources = {
        step: [path for path in paths if not path.name.startswith(_SUMMARY)]
        for step, paths in dumps.steps.items()
    }
    finished = {step for step, paths in dumps.steps.items() if paths != sources[step]}

    def read_source(step: int, path: Path, notes: list[str]) -> Groups:
        table = Table(connection, path, required=["input_prompt", column])
        rollouts = list(_rollouts(table, column, request.keeps_text))
        if finished and step not in finished:
            raise UnreadableError(f"SkyRL did not finish this step, which has no {_SUMMARY!r}")
        summary = _summary(connection, path)
        if summary is None:
            notes.append(_NO_SUMMARY)
            runs = [list(run) for _, run in groupby(rollouts, lambda x: x.problem)]
        else:
            _check(rollouts, summary, column)
            size = summary.samples
            runs = [rollouts[at : at + size] for at in range(0, len(rollouts), size)]
        names = [min(rollout.problem for rollout in run) for run in runs]
        return Groups.of_sizes([x.reward for x in rollouts], [*map(len, runs)], step, names)

    def read_step(step: int, paths: list[Path], notes: list[str]) -> Groups:
        parts = []
        for path in paths:
            with files.in_file(path, dumps.root):
                parts.append(problems.identified(read_source(step, path, notes), notes))
        return Groups.joined(parts)

    with database.connect() as connection:
        steps = {step: paths for step, paths in sources.items() if paths}
        source = f"SkyRL's evaluations, with {column!r}"
        return files.read(dumps._replace(steps=steps), request, source, read_step)
