"""From runs' logs to a verdict: what the commands `curve` and `compare` do."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core import arguments as check
from .._core.limits import LARGEST_FLOAT64
from . import _logs, _reach
from ._curves import Comparison, Curve, best_of_k_curve, compare_runs
from ._logs.files import name_within
from ._logs.reading import Reading, Request, listed
from ._pairing import LoggedRun, common_problems, match_seeds
from ._tables import printable

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Report(NamedTuple):
    """What :func:`evaluate_logs` returns. It prints as the command's output.

    Attributes:
        read: For each run, what was read and what was not, in words.
        result: A :class:`Curve` for one side, or a :class:`Comparison` of two.
        verdict: What follows from it, in words.
        curves: Each side's :class:`Curve` by its name, for `plot_curves`.
        reach: The L levels that were asked for.
        steps: ``[L][seeds]``, the first evaluated step at which each seed's Best-of-1 is at a
            level, or None if it never is.
        other_steps: The same for the other side.
    """

    read: list[str]
    result: Curve | Comparison
    verdict: str
    curves: dict[str, Curve]
    reach: list[float]
    steps: _reach.Steps
    other_steps: _reach.Steps

    def __repr__(self) -> str:
        parts = ["\n".join(self.read), str(self.result), self.verdict]
        if self.reach:
            sides = [self.steps, self.other_steps][: len(self.curves)]
            parts.append(_reach.table(self.reach, list(self.curves), sides))
        return "\n\n".join(parts)


def described(path: Path, reading: Reading) -> str:
    """Returns lines on what a run's log holds, which files that is from, and what was left out."""
    lines = [f"{path} has {reading.summary()}."]
    if reading.files != [path]:
        lines.append(f"  Read: {listed(repr(name_within(x, path)) for x in reading.files)}.")
    lines += [f"  {note}" for note in reading.all_notes()]
    return "\n".join(map(printable, lines))


def _at(ks: Tensor) -> str:
    """Returns "at k = ..." for a verdict."""
    return f"at k = {', '.join(map(str, ks.tolist()))}"


def _verdict_on_curve(curve: Curve) -> str:
    """Returns a sentence on the curve's first and last point."""
    first, last = (
        f"{curve.mean[i]:.3g} ({curve.low[i]:.3g} to {curve.high[i]:.3g}) {_at(curve.k[i, None])}"
        for i in (curve.k.argmin(), curve.k.argmax())
    )
    return f"Best-of-k is {first}." if first == last else f"Best-of-k is {first}, and {last}."


def _verdict_on_comparison(result: Comparison, first: str, other: str) -> str:
    """Returns sentences on the k at which the first run is ahead, behind, or not told apart."""
    ahead = result.low > 0
    behind = result.high < 0
    parts = {
        f"{first} is ahead of {other}": ahead,
        f"{first} is behind {other}": behind,
        "These problems do not tell the two apart": ~(ahead | behind),
    }
    return " ".join(
        f"{text} {_at(result.k[holds])}." for text, holds in parts.items() if holds.any()
    )


def _paths(name: str, given: Paths) -> list[Path]:
    """Returns one side's seeds."""
    paths = [Path(given)] if isinstance(given, str | os.PathLike) else [*map(Path, given)]
    if not paths:
        raise ValueError(f"{name} must name at least one run")
    return paths


def _names(sides: list[list[Path]]) -> list[str]:
    """Returns a name for each side. They differ, also where a run is compared with itself."""
    names = [f"{first} and {len(rest)} more" if rest else str(first) for first, *rest in sides]
    if len(set(names)) < len(names):
        names[1] += " (the other)"
    return [*map(printable, names)]


def _read(sides: list[list[Path]], request: Request) -> list[list[LoggedRun]]:
    """Reads every run. If one has our trainers' log, the options for that go to it alone."""
    for_others = request
    if any(_logs.is_ours(path, request) for side in sides for path in side):
        for_others = replace(request, split=None, where={})

    def read(path: Path) -> LoggedRun:
        asked = request if _logs.is_ours(path, request) else for_others
        return LoggedRun(path, asked, _logs.read(path, asked))

    return [[*map(read, side)] for side in sides]


def _paired(runs: list[LoggedRun]) -> set[str]:
    """Returns the problems that every run has a reward for. Notes what each run loses by that."""
    scored = []
    for run in runs:
        groups = run.reading.groups
        scored.append(set(np.array(groups.problems, dtype=object)[groups.counts() > 0]))
    used = common_problems(runs).intersection(*scored)
    if not used:
        raise ValueError("no problem has a reward in every run")
    for run, problems in zip(runs, scored, strict=True):
        if problems != used:
            run.reading.notes.append(
                f"Left out, as another run has no reward for them: {len(problems - used):,} of its "
                f"{len(problems):,} problems."
            )
    if len({run.reading.dataset for run in runs} - {None}) > 1:
        runs[-1].reading.notes.append(
            "The runs' datasets have the same prompts, but differ in an image or another column."
        )
    return used


def _samples(side: list[LoggedRun], used: set[str]) -> tuple[list[Tensor], list[list[str]]]:
    """Returns each seed's rewards for the problems that are used, and their problems."""
    rewards = []
    problems = []
    for run in side:
        groups = run.reading.groups
        is_used = np.array([problem in used for problem in groups.problems])
        counts = is_used[groups.numbers] & ~np.isnan(groups.rewards)
        rewards.append(torch.from_numpy(groups.rewards[counts]))
        problems.append(groups._replace(numbers=groups.numbers[counts]).problem_ids())
    return rewards, problems


def _steps_to_reach(levels: list[float], side: list[LoggedRun]) -> _reach.Steps:
    """Reads the earlier steps too, and returns the one at which each seed reaches each level."""
    seeds = []
    for run in side:
        history = _logs.read(run.path, replace(run.request, with_earlier_steps=True))
        run.reading.notes += [
            f"For the earlier steps: {note}"
            for note in history.notes
            if note not in run.reading.notes
        ]
        seeds.append(_reach.scores_by_step(str(run.path), history.log()))
    return _reach.first_steps(seeds, levels)


def evaluate_logs(
    runs: Paths,
    against: Paths | None = None,
    *,
    ks: Sequence[int] | None = None,
    bounds: tuple[float, float] | str | None = None,
    reach: Sequence[float] | None = None,
    step: int | None = None,
    reward: str | None = None,
    group: str | Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
    where: Mapping[str, Any] | None = None,
    split: str | None = None,
    progress: bool = False,
) -> Report:
    """Does what the command ``curve`` does, or with `against` what ``compare`` does.

    Args:
        runs: A run's folder or table, as for :func:`read_log`, or a list with one for each seed.
        against: The other side, likewise.
        ks, bounds: As for :func:`best_of_k_curve`.
        reach: Levels of Best-of-1. For each, find the first step at which each seed is there.
        step: The step that is measured. By default, each run's last.
        reward, group, weights, where, split, progress: As for :func:`read_log`.

    Returns:
        A :class:`Report`.
    """
    request = _logs.request_of(
        reward=reward,
        group=group,
        weights=weights,
        where=where,
        step="last" if step is None else step,
        split=split,
        progress=progress,
    )
    levels = [check.number("reach", x, -LARGEST_FLOAT64, LARGEST_FLOAT64) for x in reach or ()]
    paths = [_paths("runs", runs)] + ([] if against is None else [_paths("against", against)])
    names = _names(paths)

    # Read the logs, and pair their problems.
    sides = _read(paths, request)
    for side in sides:
        match_seeds(side)
    every = [run for side in sides for run in side]
    try:
        used = _paired(every)
    except ValueError as error:
        notes = (f" In {str(x.path)!r}: {note}" for x in every for note in x.reading.notes)
        raise ValueError(f"{error}.{''.join(notes)}") from None
    samples = [_samples(side, used) for side in sides]

    # Measure them.
    result: Curve | Comparison
    rewards, ids = samples[0]
    if against is None:
        result = best_of_k_curve(rewards, ks, group_ids=ids, bounds=bounds, seeds=True)
        curves = [result]
        verdict = f"{_verdict_on_curve(result)} Each interval is 95%"
    else:
        other, other_ids = samples[1]
        result = compare_runs(
            rewards, other, ks, group_ids=ids, other_group_ids=other_ids, bounds=bounds, seeds=True
        )
        with warnings.catch_warnings():  # The comparison has given those that concern both sides.
            warnings.simplefilter("ignore")
            curves = [
                best_of_k_curve(x, result.k.tolist(), group_ids=of_x, bounds=bounds, seeds=True)
                for x, of_x in samples
            ]
        verdict = _verdict_on_comparison(result, *names)
        verdict += " That is with 95% confidence for all k at once"
    has_seeds = min(map(len, sides)) > 1
    scope = "problems and seeds" if has_seeds else "problems; one seed cannot show how runs vary"
    steps = [_steps_to_reach(levels, side) if levels else [] for side in sides]
    return Report(
        read=[described(run.path, run.reading) for run in every],
        result=result,
        verdict=f"{verdict}, over {scope}.",
        curves=dict(zip(names, curves, strict=True)),
        reach=levels,
        steps=steps[0],
        other_steps=steps[1] if against is not None else [],
    )
