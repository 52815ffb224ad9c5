"""From runs' logs to a verdict: what the commands `curve` and `compare` do."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core import arguments as check
from .._core.limits import LARGEST_FLOAT64
from . import _logs, _reach, _tables
from ._curves import Comparison, Curve, best_of_k_curve, compare_runs
from ._logs.files import name_within
from ._logs.reading import Reading, Request, listed
from ._pairing import LoggedRun, common_problems, match_seeds
from ._tables import printable

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_LONGEST_HEADING = 30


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

    def _table(self) -> str:
        """Returns the result's table. The runs' names head their columns, if they are short."""
        if isinstance(self.result, Curve):
            return _tables.of_curve(self.result, "95% interval")
        names = list(self.curves)
        title = "Best-of-k, the expected best reward of k samples:"
        if max(map(len, names)) > _LONGEST_HEADING:
            title = f"Best-of-k of {names[0]} (the first run), and of {names[1]} (the other):"
            names = ["first run", "other run"]
        return f"{title}\n\n{_tables.of_comparison(self.result, names, '95% interval')}"

    def __repr__(self) -> str:
        parts = ["\n".join(self.read), self._table(), _tables.wrapped(self.verdict)]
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


def _names(sides: list[list[LoggedRun]]) -> list[str]:
    """Returns a name for each side. Two sides of one run are named by what tells them apart."""
    firsts = [side[0] for side in sides]
    by_path = [f"{x.path} and {len(rest)} more" if rest else str(x.path) for x, *rest in sides]
    by_step = [f"step {run.reading.groups.steps.max()}" for run in firsts]
    by_selection = [
        " ".join(f"{key}={x}" for key, values in run.request.where.items() for x in values) or name
        for run, name in zip(firsts, by_path, strict=True)
    ]
    for names in (by_path, by_step, by_selection):
        if len(set(names)) == len(names):
            return [*map(printable, names)]
    return [printable(by_path[0]), printable(f"{by_path[1]} (the other)")]


def _read(sides: list[list[Path]], requests: list[Request]) -> list[list[LoggedRun]]:
    """Reads every run. If one has our trainers' log, the options for that go to it alone."""
    has_ours = any(_logs.is_ours(path, requests[0]) for side in sides for path in side)

    def read(path: Path, request: Request) -> LoggedRun:
        if has_ours and not _logs.is_ours(path, request):
            request = replace(request, split=None, where={})
        return LoggedRun(path, request, _logs.read(path, request))

    return [[read(path, x) for path in side] for side, x in zip(sides, requests, strict=False)]


def _logged_bounds(runs: list[LoggedRun]) -> tuple[float, float] | None:
    """Returns the range of all runs' rewards, if each log knows its own. Notes what is assumed."""
    known = [run.reading.bounds for run in runs if run.reading.bounds is not None]
    if len(known) < len(runs):
        return None
    for run, bounds in zip(runs, known, strict=True):
        run.reading.notes.append(bounds.checked_note())
    return min(x.low for x in known), max(x.high for x in known)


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
    against_step: int | None = None,
    against_where: Mapping[str, Any] | None = None,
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
        ks, bounds: As for :func:`best_of_k_curve`. Our TRL trainers' log may know the bounds.
        reach: Levels of Best-of-1. For each, find the first step at which each seed is there.
        step: The step that is measured. By default, each run's last.
        against_step, against_where: `step` and `where` for the other side, if they differ. With
            either, `against` defaults to `runs`, so that a run is compared with itself.
        reward, group, weights, where, split, progress: As for :func:`read_log`.

    Returns:
        A :class:`Report`.
    """
    request_of = partial(
        _logs.request_of,
        reward=reward,
        group=group,
        weights=weights,
        where=where,
        step="last" if step is None else step,
        split=split,
        progress=progress,
    )
    changes: dict[str, Any] = {"step": against_step, "where": against_where}
    for_other_side = {name: value for name, value in changes.items() if value is not None}
    requests = [request_of(), request_of(**for_other_side)]
    if against is None and for_other_side:
        against = runs
    levels = [check.number("reach", x, -LARGEST_FLOAT64, LARGEST_FLOAT64) for x in reach or ()]
    paths = [_paths("runs", runs)] + ([] if against is None else [_paths("against", against)])

    # Read the logs, and pair their problems.
    sides = _read(paths, requests)
    names = _names(sides)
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
    bounds = _logged_bounds(every) if bounds is None else bounds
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
