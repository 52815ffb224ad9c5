"""Checks that several runs' logs are of the same problems, and shows how they differ if not."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import _logs
from ._logs.problems import prompt_of
from ._logs.reading import Reading, Request

_CONTEXT = 30  # Characters that are shown on each side of a difference.
_COMPARED = 20_000  # Prompts among which the most similar is looked for.


class LoggedRun(NamedTuple):
    """A run's log, with what is needed to read it again."""

    path: Path
    request: Request
    reading: Reading

    def texts(self) -> set[str]:
        """Returns the problems' whole text, which is not kept otherwise."""
        return set(_logs.read(self.path, replace(self.request, keeps_text=True)).groups.problems)


def _shared_start(text: str, other: str) -> int:
    """Counts the characters that two texts share at their start."""
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071 (These are no paths.)


def _shared_ends(text: str, other: str) -> tuple[int, int]:
    """Counts the characters that two texts share at their start, and besides those at their end."""
    start = _shared_start(text, other)
    return start, _shared_start(text[start:][::-1], other[start:][::-1])


def _excerpt(text: str, start: int, end: int) -> str:
    """Returns the part of a text that differs, with some of what stands around it."""
    first = max(start - _CONTEXT, 0)
    last = min(len(text) - end + _CONTEXT, start + 4 * _CONTEXT, len(text))
    return f"{'...' if first else ''}{text[first:last]!r}{'...' if last < len(text) else ''}"


def _how_they_differ(run: LoggedRun, other: LoggedRun) -> str:
    """Returns sentences on a problem that only `run` has, and the one most like it in `other`."""
    if not (run.reading.has_text and other.reading.has_text):
        return (
            "The trainer's log has only hashes of the prompts, so compare the two datasets, and "
            "check --split. A date or a system prompt within the prompts is a usual cause"
        )
    ours = run.texts()
    theirs = other.texts()
    text = min(ours - theirs)
    if theirs <= ours:
        return f"One is {text!r:.200}"
    closest = max(sorted(theirs - ours)[:_COMPARED], key=lambda x: sum(_shared_ends(text, x)))
    ends = _shared_ends(text, closest)
    return (
        f"One has {_excerpt(text, *ends)} where the closest in the other run has "
        f"{_excerpt(closest, *ends)}. A date in the chat template is a usual cause"
    )


def common_problems(runs: Sequence[LoggedRun]) -> set[str]:
    """Returns the problems that all the runs have, and raises unless those are all there are.

    TRL's own log keeps only the last rows of an evaluation, so it need just have some in common.
    """
    named = [(run, set(run.reading.groups.problems)) for run in runs]
    common = set.intersection(*(problems for _, problems in named))
    for run, problems in named:
        for other, others in named:
            is_partial = run.reading.is_partial or other.reading.is_partial
            if problems - others and not (is_partial and common):
                raise ValueError(
                    f"the runs must have the same problems, but {len(problems - others):,} of the "
                    f"{len(problems):,} in {str(run.path)!r} are not in {str(other.path)!r}. "
                    f"{_how_they_differ(run, other)}"
                )
    return common


def _by_prompt(reading: Reading) -> dict[str, list[str]]:
    """Returns the problems of each prompt, from the lowest mean reward to the highest."""
    groups = reading.groups
    sums = np.bincount(groups.numbers, np.nan_to_num(groups.rewards), len(groups.problems))
    means = dict(zip(groups.problems, sums / groups.counts().clip(min=1), strict=True))
    problems: dict[str, list[str]] = {}
    for problem in sorted(means, key=means.__getitem__):
        problems.setdefault(prompt_of(problem), []).append(problem)
    return problems


def match_seeds(seeds: Sequence[LoggedRun]) -> None:
    """Matches problems that share a prompt by their scores, if no log tells which is which.

    Averaged over seeds, problems that were matched by chance would seem more alike than they are,
    and the interval would be too narrow. Matched by rank, it errs on the wide side.
    """
    first, *others = (run.reading for run in seeds)
    if not others or first.has_ids:
        return
    known = _by_prompt(first)
    for other in others:
        if first.dataset is not None and other.dataset == first.dataset:
            continue
        names = {
            problem: match
            for prompt, problems in _by_prompt(other).items()
            if len(problems) == len(known.get(prompt, ()))
            for problem, match in zip(problems, known[prompt], strict=True)
        }
        other.groups = other.groups._replace(
            problems=[names.get(x, x) for x in other.groups.problems]
        )
