"""Writes the log of a TRL run's rewards, which has no text. docs/trainers/trl.md has its format."""

import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ._core.digests import digest
from ._core.notices import warn_once
from ._pipeline.batch import Batch

FILE = "_tailrl_rewards.jsonl"  # transformers uploads no file whose name starts so.
VERSION = 2
HASH_DIGITS = 15  # In hexadecimal, so that a hash fits in an int64.


class Problem(NamedTuple):
    """What the log knows of the dataset's row that a group answers.

    Attributes:
        row: Its number, or None in a stream.
        prompt: The hash of its prompt's text.
        content: The hash of all its columns, images too. Only evaluations have it.
    """

    row: int | None
    prompt: str
    content: str | None = None


def prompt_text(prompt: Any) -> Any:
    """Returns a prompt in a form that does not depend on where it was taken from.

    Arrow fills a chat's messages up with None, and TRL turns their text into blocks beside images.
    """
    if not isinstance(prompt, list) or not all(isinstance(x, Mapping) for x in prompt):
        return prompt
    messages = [{key: x for key, x in message.items() if x is not None} for message in prompt]
    for message in messages:
        blocks = message.get("content")
        if isinstance(blocks, list) and all(isinstance(block, Mapping) for block in blocks):
            message["content"] = "".join(block.get("text") or "" for block in blocks)
    return messages


def prompt_hash(prompt: Any) -> str:
    """Returns the hash by which a prompt is known in every run."""
    return digest(prompt_text(prompt))[:HASH_DIGITS]


def _by_group(values: Tensor, groups: int) -> list[list[float | None]]:
    """Returns a row of values for each group, with None for NaN."""
    rows = values.reshape(groups, -1).tolist()
    if not values.isnan().any():
        return rows
    return [[None if math.isnan(x) else x for x in row] for row in rows]


class RewardLog:
    """Writes the log. It only ever appends, so that a crash loses at most its last line."""

    def __init__(self, folder: str | Path) -> None:
        self._path = Path(folder, FILE)

    def _append(self, record: dict[str, Any]) -> None:
        """Writes one record as a line. A disk that is full or read-only does not end the run."""
        line = json.dumps({"version": VERSION, **record}).encode() + b"\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                if file.tell() > 0:
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":  # The last line was cut short.
                        line = b"\n" + line
                file.write(line)
        except OSError as error:
            warn_once(f"{self._path} will lack some rewards, as it cannot be written: {error}")

    def continue_from(self, folder: Path) -> None:
        """Starts with a copy of the log in another folder, unless there is one here already."""
        if not self._path.exists() and (folder / FILE).exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / FILE, self._path)

    def start(self, step: int, fingerprint: str | None = None) -> None:
        """Records that training begins: at step 0, or resumed from a later one."""
        self._append({"start": step, "fingerprint": fingerprint})

    def mark(self, step: int, fingerprint: str, checkpoint: str | None) -> None:
        """Records the model's fingerprint at a checkpoint, or at the end of training."""
        self._append({"reached": step, "fingerprint": fingerprint, "checkpoint": checkpoint})

    def add(
        self,
        split: str,
        step: int,
        batch: Batch,
        names: Sequence[str],
        bounds: Mapping[str, Sequence[float]] | None = None,
        **more: Any,
    ) -> None:
        """Appends a batch whose groups have one size.

        `names` are those of its reward functions, and `bounds` has the range of any of them.
        """
        assert batch.functions is not None
        problems: Any = batch.problems
        groups = len(problems)
        rows, prompts, contents = zip(*problems, strict=True)
        record = {"split": split, "step": step, **more, "rows": rows, "prompts": prompts}
        if None not in contents:
            record["contents"] = contents
        totals = batch.rewards if batch.mask is None else batch.rewards.where(batch.mask, math.nan)
        record["rewards"] = _by_group(totals, groups)
        scores, weights = batch.functions
        record["functions"] = [
            {"name": name, "weight": weight, "scores": _by_group(column, groups)}
            for name, weight, column in zip(names, weights.tolist(), scores.unbind(-1), strict=True)
        ]
        for function in record["functions"]:
            if bounds and function["name"] in bounds:
                function["bounds"] = bounds[function["name"]]
        if batch.exact_matches is not None:
            record["exact_matches"] = _by_group(batch.exact_matches.int(), groups)
        self._append(record)
