"""Finds out what a run has written, and reads its rewards."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _reward_log
from .._core import arguments as check
from .._core.limits import LARGEST_FLOAT32
from .._pipeline.grouping import number_ids
from . import _files, _formats
from ._formats import LoggedRollout

Reader = Callable[[Path, _files.Progress], Iterator[LoggedRollout]]
_OWN_COLUMNS = ("rewards", "exact_matches")


class Log(NamedTuple):
    """What :func:`read_log` returns, with an entry for each of M rollouts. It prints as a summary.

    Attributes:
        rewards: ``[M]``, in float64.
        group_ids: ``[M]``, which numbers the groups: one prompt in one step. For `preview`.
        problem_ids: M strings, which are the same for a prompt in every step and run. For curves.
        steps: ``[M]``, each rollout's step of training, or 0 if there are none.
        source: What was read, in words.
    """

    rewards: Tensor
    group_ids: Tensor
    problem_ids: list[str]
    steps: Tensor
    source: str

    def __repr__(self) -> str:
        steps = self.steps.unique().tolist()
        sizes = self.group_ids.bincount()
        when = (
            f"step {steps[0]}"
            if len(steps) == 1
            else f"{len(steps)} steps from {steps[0]} to {steps[-1]}"
        )
        each = " to ".join(dict.fromkeys(str(int(n)) for n in sizes.aminmax()))
        return f"{self.source}: {when}, {len(sizes):,} groups of {each} rollouts"


def _numbered(folder: Path, pattern: str, glob: str) -> dict[Path, int]:
    """Returns the files whose paths match the pattern, in order, each with the step it names."""
    paths = [folder] if folder.is_file() else folder.glob(glob)
    found = {p: re.search(pattern, p.absolute().as_posix()) for p in paths}
    return dict(sorted(((p, int(m[1])) for p, m in found.items() if m), key=lambda x: x[::-1]))


def _trl(files: dict[Path, int], reward: str | None, weights: Any) -> tuple[str, Reader]:
    """Returns a description of TRL's completions, and a reader for their files."""
    factors = _formats.trl_weights(list(files)[-1], reward, weights)
    before: list[Any] = [None, None]

    def read(path: Path, progress: _files.Progress) -> Iterator[LoggedRollout]:
        """Yields a file's rollouts, unless they repeat the last's.

        TRL logs a reused batch at each step.
        """
        rollouts = list(_formats.trl(path, progress, factors))
        (earlier, shown) = before
        before[:] = [path, [x[1:] for x in rollouts]]
        if shown != before[1] or len({*map(_formats.completions_digest, (earlier, path))}) > 1:
            yield from rollouts

    total = " + ".join(f"{weight:g} * {name!r}" for name, weight in factors.items() if weight)
    return (
        f"TRL's completions, as {total} (it keeps only some batches, and marks none as evaluation)",
        read,
    )


def _format_of(
    path: Path, reward: str | None, group: Sequence[str] | None, weights: Any
) -> tuple[str, dict[Path, Any], Reader]:
    """Tells what a path holds.

    Returns its description, its files with any steps, and their reader.
    """
    trl = _numbered(path, r"/completions_(\d+)\.parquet$", "**/completions_*.parquet")
    if weights and (group or not trl):
        raise ValueError("weights are for TRL's completions alone")
    if group:
        if reward is None:
            raise ValueError("a table needs its column of rewards too: --reward COLUMN")
        paths = (
            [path]
            if path.is_file()
            else sorted(p for p in path.iterdir() if p.suffix.lower() in _files.SUFFIXES)
        )
        read = partial(_formats.table, reward=reward, group=group)
        return (
            f"a table, with {reward!r} by {', '.join(map(repr, group))}",
            dict.fromkeys(paths),
            read,
        )
    column = reward or "score"
    verl = _numbered(path, r"/(\d+)\.jsonl$", "**/*.jsonl")
    skyrl = _numbered(
        path, r"/global_step_(\d+)_evals/(?!aggregated_results\.)[^/]+\.jsonl$", "**/*.jsonl"
    )
    verl = {p: step for p, step in verl.items() if p not in skyrl}
    places = {p.parent for p in (*trl, *verl)} | {p.parent.parent for p in skyrl}
    if len(places) > 1:
        raise ValueError(f"there are several logs; name one of {sorted(map(str, places))!r:.300}")
    if trl:
        name, reader = _trl(trl, reward, weights)
        return name, trl, reader
    if verl:
        return f"verl's dumps, with {column!r}", verl, partial(_formats.verl, reward=column)
    if skyrl:
        return (
            f"SkyRL's evaluations, with {column!r}",
            skyrl,
            lambda p, progress: _formats.skyrl(p, progress, skyrl[p], column),
        )
    raise ValueError(
        "this is no log of TRL's, verl's or SkyRL's. For a table, name its columns: "
        "--reward COLUMN --group COLUMN"
    )


def _chosen(steps: set[int], step: int | str | None) -> set[int]:
    """Returns the steps that the user's `step` selects."""
    if step == "last" or step is None:
        return set(sorted(steps)[-1:]) if step else steps
    if step not in steps:
        raise ValueError(f"there is no step {step!r}, only {sorted(steps)!r:.200}")
    return {int(step)}


def _own_batches(path: Path, reward: str | None) -> list[dict[str, Any]] | None:
    """Returns the batches of this library's log, or None if there is none that has this column."""
    path = path / _reward_log.FILE if path.is_dir() else path
    if path.name != _reward_log.FILE or not path.exists() or reward not in (None, *_OWN_COLUMNS):
        return None
    with path.open("rb") as file:
        batches = _reward_log.batches(file, path)
    return batches if reward is None or any("exact_matches" in x for x in batches) else None


def _own_log(
    batches: list[dict[str, Any]], column: str | None, split: str | None, prefers_training: bool
) -> tuple[str, list[LoggedRollout]]:
    """Reads one split of this library's log. Returns a description, and the rollouts.

    An RLCPR run is measured by its exact matches, and previewed by its rewards.
    """
    splits = list(dict.fromkeys(batch["split"] for batch in batches))
    if split is None:
        held_out = [name for name in splits if name != "train"]
        suitable = (
            ["train"] if not held_out or (prefers_training and "train" in splits) else held_out
        )
        split = suitable[0] if len(suitable) == 1 else None
    if splits and split not in splits:
        raise ValueError(f"choose a split, with --split: one of {splits}")
    if column is None:
        has_matches = any("exact_matches" in x for x in batches if x["split"] == split)
        column = "exact_matches" if has_matches and not prefers_training else "rewards"
    rollouts = [
        LoggedRollout(batch["step"], (number, i), prompt, reward)
        for number, batch in enumerate(batches)
        if batch["split"] == split and column in batch
        for i, (prompt, rewards) in enumerate(zip(batch["prompts"], batch[column], strict=True))
        for reward in rewards
        if reward is not None
    ]
    return f"the trainer's log of {column.replace('_', ' ')}, split {split!r}", rollouts


def _read_files(
    files: dict[Path, Any], read: Reader, step: Any, progress: bool
) -> Iterator[LoggedRollout]:
    """Yields the rollouts of the files that can hold the wanted step, with any progress bar."""
    if files and None not in files.values():
        wanted = _chosen(set(files.values()), step)
        files = {path: its_step for path, its_step in files.items() if its_step in wanted}
    bar: Any = None
    if progress:
        from tqdm import tqdm

        total = sum(path.stat().st_size for path in files)
        bar = tqdm(total=total, unit="B", unit_scale=True, desc="Reading", delay=0.5, leave=False)
    try:
        for path in files:
            try:
                yield from read(path, bar.update if progress else int)
            except ValueError as error:
                raise ValueError(f"{path.name}: {error}") from None
    finally:
        if progress:
            bar.close()


def read_log(
    path: str | os.PathLike[str],
    *,
    reward: str | None = None,
    group: str | Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
    step: int | str | None = None,
    split: str | None = None,
    progress: bool = False,
) -> Log:
    """Reads the rewards that TRL, verl or SkyRL has logged, or those of any table.

    Args:
        path: A run's folder, or a file or folder of CSV, JSON, JSON Lines or Parquet.
        reward: The column of rewards. A trainer's log has a default. That of RLCPRTrainer has
            ``"rewards"``, the default for all steps, and ``"exact_matches"``, the default for one.
        group: For a table: the columns that tell its problems apart. One that is named ``step``
            is always read as the step of training.
        weights: For TRL's own log, if it has several reward functions: the weight of each by name.
        step: A step, or ``"last"``. By default, all.
        split: For the log that this library's TRL trainers keep: ``"train"``, or the name of an
            evaluation. By default it is training for all steps, and evaluation for one.
        progress: Show a progress bar, which needs tqdm.

    Returns:
        A :class:`Log`.
    """
    return read_steps(
        Path(path), reward, group, weights, step, split, progress, prefers_training=step is None
    )


def read_steps(
    path: Path,
    reward: str | None,
    group: str | Sequence[str] | None,
    weights: Mapping[str, float] | None,
    step: int | str | None,
    split: str | None,
    progress: bool,
    prefers_training: bool,
) -> Log:
    """Does the work of `read_log`, but is told which split to prefer."""
    columns = [group] if isinstance(group, str) else group
    if not path.exists():
        raise FileNotFoundError(f"there is no {path}")
    if step not in (None, "last"):
        step = check.integer("step", step, 0)
    if weights is not None:
        weights = {k: check.number("weights", w, -LARGEST_FLOAT32) for k, w in weights.items()}
    try:
        batches = None if columns or weights else _own_batches(path, reward)
        if batches is not None:
            source, rollouts = _own_log(batches, reward, split, prefers_training)
        elif split is not None:
            raise ValueError(f"only {_reward_log.FILE} has splits")
        else:
            source, files, read = _format_of(path, reward, columns, weights)
            rollouts = list(_read_files(files, read, step, progress))
        if not rollouts:
            raise ValueError("it has no rewards")
        wanted = _chosen({rollout.step for rollout in rollouts}, step)
    except ValueError as error:
        raise ValueError(f"in {path}: {str(error).removeprefix(f'{path.name}: ')}") from None
    steps, groups, problems, rewards = zip(*(x for x in rollouts if x.step in wanted), strict=True)
    ids = number_ids(list(zip(steps, groups, strict=True)))
    values = torch.tensor(rewards, dtype=torch.float64)
    return Log(
        values,
        group_ids=torch.from_numpy(ids),
        problem_ids=list(problems),
        steps=torch.tensor(steps),
        source=source,
    )
