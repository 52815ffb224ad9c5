"""What a reader of logs is asked for, and what it returns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .bounds import Bounds

Item = TypeVar("Item")
_LISTED = 3


def listed(items: Iterable[Any], most: int = _LISTED) -> str:
    """Returns the first few items as text, and counts the rest."""
    texts = [*map(str, items)]
    if len(texts) <= most + 1:
        return ", ".join(texts)
    return f"{', '.join(texts[:most])} and {len(texts) - most:,} more"


def steps_in_words(steps: Collection[int]) -> str:
    """Returns "step 5", or "3 steps from 0 to 10"."""
    if len(steps) == 1:
        return f"step {min(steps)}"
    return f"{len(steps)} steps from {min(steps)} to {max(steps)}"


@dataclass(frozen=True)
class Request:
    """The checked arguments of `read_log`.

    Attributes:
        with_earlier_steps: Also read the steps before `step`, of the same evaluation.
        keeps_text: Name each problem by its whole text, to show how two runs' prompts differ.
    """

    reward: str | None = None
    group: Sequence[str] = ()
    weights: Mapping[str, float] = field(default_factory=dict)
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)
    step: int | str | None = None
    split: str | None = None
    progress: bool = False
    with_earlier_steps: bool = False
    keeps_text: bool = False

    def last_step(self, steps: Collection[int]) -> int:
        """Returns the last of the steps that is to be read."""
        if not steps:
            raise ValueError("it has no rewards")
        if not isinstance(self.step, int):
            return max(steps)
        if self.step not in steps:
            raise ValueError(f"there is no step {self.step}, only [{listed(sorted(steps), 12)}]")
        return self.step

    @property
    def wants_one_step(self) -> bool:
        return self.step is not None and not self.with_earlier_steps

    def chosen_steps(self, steps: Collection[int]) -> list[int]:
        """Returns those of the steps that are to be read, in order."""
        last = self.last_step(steps)
        return [last] if self.wants_one_step else sorted(x for x in set(steps) if x <= last)

    def with_progress(self, items: Collection[Item]) -> Iterator[Item]:
        """Yields the items, under a progress bar if one is asked for."""
        if not self.progress:
            return iter(items)
        from tqdm import tqdm

        return iter(tqdm(items, desc="Reading", unit="file", delay=0.5, leave=False))


class Groups(NamedTuple):
    """M rollouts in G groups. A group is one problem's rollouts in one batch.

    Attributes:
        rewards: ``[M]``, with NaN for a rollout that has none.
        numbers: ``[M]``, each rollout's group.
        steps: ``[G]``, each group's step of training.
        problems: G names, which are the same in every run.
    """

    rewards: np.ndarray
    numbers: np.ndarray
    steps: np.ndarray
    problems: list[str]

    @staticmethod
    def of_sizes(rewards: Any, sizes: Sequence[int], step: int, problems: list[str]) -> "Groups":
        """From one step's rewards, in which the groups follow each other."""
        numbers = np.repeat(np.arange(len(sizes)), sizes)
        return Groups(np.asarray(rewards, float), numbers, np.full(len(sizes), step), problems)

    @staticmethod
    def joined(parts: Sequence["Groups"]) -> "Groups":
        """Returns the groups of all the parts, numbered anew."""
        offsets = np.cumsum([0, *(len(part.problems) for part in parts[:-1])])
        return Groups(
            np.concatenate([part.rewards for part in parts]),
            np.concatenate([part.numbers + at for part, at in zip(parts, offsets, strict=True)]),
            np.concatenate([part.steps for part in parts]),
            [problem for part in parts for problem in part.problems],
        )

    def counts(self) -> np.ndarray:
        """``[G]``: how many rollouts of each group have a reward."""
        return np.bincount(self.numbers[~np.isnan(self.rewards)], minlength=len(self.problems))

    def problem_ids(self) -> list[str]:
        """Returns each rollout's problem."""
        return np.array(self.problems, dtype=object)[self.numbers].tolist()


class Log(NamedTuple):
    """What :func:`read_log` returns, with an entry for each of M rollouts. It prints as a summary.

    Attributes:
        rewards: ``[M]``, in float64.
        group_ids: ``[M]``, which numbers the groups: one prompt in one step. For `preview`.
        problem_ids: M strings, which are the same for a problem in every step and run. For curves.
        steps: ``[M]``, each rollout's step of training, or 0 if there are none.
        source: What was read, in words.
    """

    rewards: Tensor
    group_ids: Tensor
    problem_ids: list[str]
    steps: Tensor
    source: str

    def __repr__(self) -> str:
        return _summary(self.source, self.steps.numpy(), self.group_ids.bincount().numpy())


def _summary(source: str, steps: np.ndarray, sizes: np.ndarray) -> str:
    """Describes groups of these sizes."""
    each = " to ".join(dict.fromkeys([str(sizes.min()), str(sizes.max())]))
    when = steps_in_words(np.unique(steps).tolist())
    return f"{source}: {when}, {len(sizes):,} groups of {each} rollouts"


@dataclass
class Reading:
    """All that was found in one run's log.

    Attributes:
        source: The kind of log and its column, in words.
        groups: The rollouts, also those without a reward.
        files: The files that they are from.
        notes: Sentences on what was not read, and on how problems were told apart.
        is_partial: Whether the log keeps only some of an evaluation's problems.
        has_ids: Whether the user has named what tells the problems apart.
        has_text: Whether the log has the prompts, and not just their hashes.
        dataset: A hash of all that the problems' rows hold, if the log has one.
        bounds: What the rewards can be, if the log tells more of that than they do.
    """

    source: str
    groups: Groups
    files: list[Path]
    notes: list[str]
    is_partial: bool = False
    has_ids: bool = False
    has_text: bool = True
    dataset: str | None = None
    bounds: Bounds | None = None

    def summary(self) -> str:
        """Describes the rollouts that have a reward."""
        counts = self.groups.counts()
        return _summary(self.source, self.groups.steps[counts > 0], counts[counts > 0])

    def all_notes(self) -> list[str]:
        """Returns the notes, after a count of any rollouts and groups without a reward."""
        counts = self.groups.counts()
        total = len(self.groups.rewards)
        if counts.sum() == total:
            return self.notes
        unscored = (
            f"Left out, for want of a reward: {total - counts.sum():,} of {total:,} rollouts, and "
            f"{(counts == 0).sum():,} of {len(counts):,} problems."
        )
        return [unscored, *self.notes]

    def log(self) -> Log:
        """Returns the rollouts that have a reward."""
        has_reward = ~np.isnan(self.groups.rewards)
        scored = self.groups._replace(numbers=self.groups.numbers[has_reward])
        renumbered = np.cumsum(self.groups.counts() > 0) - 1
        return Log(
            torch.from_numpy(self.groups.rewards[has_reward]),
            group_ids=torch.from_numpy(renumbered[scored.numbers]),
            problem_ids=scored.problem_ids(),
            steps=torch.from_numpy(scored.steps[scored.numbers]),
            source=self.source,
        )
