"""A complete log of a TRL run's rewards, without text. docs/trainers/trl.md has its format."""

import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ._pipeline.batch import Batch

FILE = "_tailrl_rewards.jsonl"  # transformers uploads no file whose name starts so.
_VERSION = 1


class RewardLog:
    """Writes the log. It only ever appends, so that a crash loses at most its last line."""

    def __init__(self, folder: str | Path) -> None:
        self._path = Path(folder, FILE)
        self._has_written = False

    def _append(self, record: dict[str, Any]) -> None:
        """Writes one record as a line, with the format's version."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            if not self._has_written and file.tell() > 0:
                file.write("\n")  # It ends whatever a crash has left.
            file.write(json.dumps({"version": _VERSION, **record}) + "\n")
        self._has_written = True

    def start(self, checkpoint: Path | None) -> None:
        """Records that training begins, so that any later steps in the log no longer count."""
        step = 0 if self._has_written else -1
        if checkpoint is not None:
            step = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
            earlier = checkpoint.parent / FILE
            if not self._path.exists() and earlier.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(earlier, self._path)
        self._append({"start": step})

    def add(self, split: str, step: int, batch: Batch) -> None:
        """Appends a batch whose groups have one size, and whose problems are hashes."""
        assert batch.problems is not None
        rewards = batch.rewards if batch.mask is None else batch.rewards.where(batch.mask, math.nan)
        by_group = rewards.view(batch.grouping.count, -1).tolist()
        rows = [[None if math.isnan(x) else x for x in row] for row in by_group]
        names = [f"{problem:015x}" for problem in batch.problems]
        record = {"split": split, "step": step, "prompts": names, "rewards": rows}
        if batch.exact_matches is not None:
            record["exact_matches"] = batch.exact_matches.view(len(rows), -1).int().tolist()
        self._append(record)


def batches(lines: Iterable[bytes], path: Path) -> list[dict[str, Any]]:
    """Returns the log's batches that count.

    A later evaluation of one set at one step replaces the earlier.
    """
    counted: dict[Any, dict[str, Any]] = {}
    cut_short = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if cut_short and (record is None or record.get("split") == "train"):
            raise ValueError(f"line {cut_short} of {path} is damaged")
        cut_short = number if record is None else 0
        if record is None:
            continue
        if record.get("version") != _VERSION:
            raise ValueError(
                f"{path} has version {record.get('version')!r}; this release reads {_VERSION}"
            )
        if "start" in record:
            counted = {key: old for key, old in counted.items() if old["step"] <= record["start"]}
        else:
            is_training = record["split"] == "train"
            counted[number if is_training else (record["split"], record["step"])] = record
    return list(counted.values())
