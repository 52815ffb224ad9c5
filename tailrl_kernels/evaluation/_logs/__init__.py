"""Finds out what a run has written, and reads its rewards."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._core import arguments as check
from ..._core.limits import LARGEST_FLOAT32
from ..._reward_log import FILE
from . import files, ours, skyrl, tables, trl, verl
from .reading import Log, Reading, Request

_READERS = {"trl": trl.read, "verl": verl.read, "skyrl": skyrl.read}


def _texts(values: Any) -> list[str]:
    """Returns one value, or several, as a table's cells spell them."""
    values = values if isinstance(values, list | tuple) else [values]
    return [str(x).lower() if isinstance(x, bool) else str(x) for x in values]


def request_of(
    *,
    reward: str | None,
    group: str | Sequence[str] | None,
    weights: Mapping[str, float] | None,
    where: Mapping[str, Any] | None,
    step: int | str | None,
    split: str | None,
    progress: bool,
) -> Request:
    """Checks the arguments of `read_log`."""
    if not isinstance(where or {}, Mapping):
        raise TypeError(f"where must map columns to values, got {where!r}")
    return Request(
        reward=reward,
        group=[group] if isinstance(group, str) else list(group or ()),
        weights={
            k: check.number("weights", w, -LARGEST_FLOAT32) for k, w in (weights or {}).items()
        },
        where={name: _texts(values) for name, values in (where or {}).items()},
        step=step if step in (None, "last") else check.integer("step", step, 0),
        split=split,
        progress=progress,
    )


def is_ours(path: Path, request: Request) -> bool:
    """Whether a path is read as the log of this library's TRL trainers."""
    return not request.group and ours.find(path) is not None


def _read_by_format(path: Path, request: Request) -> Reading:
    """Reads with the reader that suits the path, and refuses the options that it would ignore."""
    log = ours.find(path)
    if log is not None and not request.group:
        return ours.read(log, request)
    if request.split is not None:
        raise ValueError(f"only {FILE} has splits")
    dumps = None if request.group else files.find(path)
    if request.weights and (dumps is None or dumps.trainer != "trl"):
        raise ValueError("weights are for the reward functions of a TRL run alone")
    if request.group:
        return tables.read(path, request)
    if dumps is None:
        raise ValueError(
            "this is no log of TRL's, verl's or SkyRL's. For a table, name its columns: "
            "--reward COLUMN --group COLUMN"
        )
    if request.where:
        raise ValueError("--where selects a table's rows. To read this as one, give --group too")
    return _READERS[dumps.trainer](dumps, request)


def read(path: Path, request: Request) -> Reading:
    """Reads a run's log. An error names the path."""
    if not path.exists():
        raise FileNotFoundError(f"there is no {str(path)!r}")
    try:
        reading = _read_by_format(path, request)
        if not reading.groups.counts().any():
            raise ValueError(f"none of its {len(reading.groups.rewards):,} rollouts has a reward")
    except ValueError as error:
        raise ValueError(f"in {str(path)!r}: {error}") from None
    return reading


def read_log(
    path: str | os.PathLike[str],
    *,
    reward: str | None = None,
    group: str | Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
    where: Mapping[str, Any] | None = None,
    step: int | str | None = None,
    split: str | None = None,
    progress: bool = False,
) -> Log:
    """Reads the rewards that TRL, verl or SkyRL has logged, or those of any table.

    A warning names any file that was not read, and counts the rollouts without a reward.

    Args:
        path: A run's folder, or a file or folder of CSV, JSON, JSON Lines or Parquet.
        reward: The column of rewards, or in a TRL run a reward function. A trainer's log has a
            default. That of RLCPRTrainer has ``"rewards"``, the default for all steps, and
            ``"exact_matches"``, the default for one.
        group: For a table: the columns that tell its problems apart. One that is named ``step``
            is always read as the step of training.
        weights: For a TRL run: the weight of each reward function by name. TRL's own log needs
            them if it has several.
        where: For a table: the value that a column must have, or a list of values. For the log of
            this library's TRL trainers: the ``attempt``, ``dataset`` or ``checkpoint``.
        step: A step, or ``"last"``. By default, all.
        split: For the log of this library's TRL trainers: ``"train"``, or the name of an
            evaluation. By default it is training for all steps, and evaluation for one.
        progress: Show a progress bar, which needs tqdm.

    Returns:
        A :class:`Log`.
    """
    request = request_of(
        reward=reward,
        group=group,
        weights=weights,
        where=where,
        step=step,
        split=split,
        progress=progress,
    )
    reading = read(Path(path), request)
    if reading.all_notes():
        warnings.warn(f"in {os.fspath(path)!r}: {' '.join(reading.all_notes())}", stacklevel=2)
    return reading.log()
