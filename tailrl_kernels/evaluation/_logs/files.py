"""Finds the files that other trainers write for each step, and reads those that are whole."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .database import NoColumnError, UnreadableError
from .reading import Groups, Reading, Request, listed

_COMPRESSED = r"(?:\.gz)?"
# Each pattern's groups are the log's folder and the step. SkyRL's comes before verl's, since a
# source may be named by a number.
_PATTERNS = {
    "trl": r"(.*)/completions_(\d+)\.parquet",
    "skyrl": rf"(.*)/(?:global_step_(\d+)_evals|eval_only)/[^/]+\.jsonl{_COMPRESSED}",
    "verl": rf"(.*)/(\d+)\.jsonl{_COMPRESSED}",
}

# Reads the files of one step. Returns its groups, if they are new, and adds to a list of notes.
StepReader = Callable[[int, list[Path], list[str]], Groups | None]


class Dumps(NamedTuple):
    """A trainer's log that has files for each step.

    Attributes:
        trainer: "trl", "verl" or "skyrl".
        root: The path that the user named.
        steps: The files of each step.
        others: The folders of further logs within this one.
    """

    trainer: str
    root: Path
    steps: dict[int, list[Path]]
    others: list[Path]


def name_within(path: Path, root: Path) -> str:
    """Returns a file's name, as seen from the file or the folder that the user named."""
    return path.name if path == root else path.relative_to(root).as_posix()


@contextmanager
def in_file(path: Path, root: Path) -> Iterator[None]:
    """Makes an error name its file, if the user named a folder."""
    try:
        yield
    except ValueError as error:
        if path == root:
            raise
        kind = type(error) if isinstance(error, NoColumnError | UnreadableError) else ValueError
        raise kind(f"{name_within(path, root)!r}: {error}") from None


def find(root: Path) -> Dumps | None:
    """Returns the one log at or below a path. One in the folder itself comes before any below."""
    logs: dict[tuple[Path, str], dict[int, list[Path]]] = {}
    for path in [root] if root.is_file() else sorted(root.rglob("*")):
        for trainer, pattern in _PATTERNS.items():
            found = re.fullmatch(pattern, path.absolute().as_posix(), re.DOTALL)
            if found:
                steps = logs.setdefault((Path(found[1]), trainer), {})
                steps.setdefault(int(found[2] or 0), []).append(path)
                break
    named = [key for key in logs if key[0] == root.absolute()] or list(logs)
    if len(named) > 1:
        names = listed((repr(str(folder)) for folder, _ in named), 8)
        raise ValueError(f"there are several logs; name one of {names}")
    if not named:
        return None
    others = [folder for folder, _ in logs if folder != named[0][0]]
    return Dumps(named[0][1], root, logs[named[0]], others)


def read(dumps: Dumps, request: Request, source: str, read_step: StepReader) -> Reading:
    """Reads the steps that are asked for. A step whose file is damaged is named, and passed over.

    The last step is therefore the last that can be read. A step that the user names must be whole.
    """
    last = request.last_step(dumps.steps)
    steps = sorted(step for step in dumps.steps if step <= last)
    parts = []
    files = []
    faults = []
    notes: list[str] = []
    for step in request.with_progress(steps[::-1] if request.wants_one_step else steps):
        try:
            groups = read_step(step, dumps.steps[step], notes)
        except UnreadableError as error:
            if step == request.step:
                raise
            faults.append(error)
            continue
        files += dumps.steps[step]
        if groups is not None:
            parts.append(groups)
        if request.wants_one_step:
            break
    if not parts:
        raise faults[0]
    notes = [f"Not read: {fault}." for fault in faults] + list(dict.fromkeys(notes))
    if dumps.others:
        names = listed(repr(name_within(x, dumps.root.absolute())) for x in dumps.others)
        notes.append(f"Not read, as they are other logs: {names}.")
    return Reading(source, Groups.joined(parts), files, notes)
