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
    """Only ever appended to, so that a crash loses at most its last line."""

    def __init__(self, folder: str | Path) -> None:
        self._path, self._has_written = Path(folder, FILE), False

    def _append(self, record: dict[str, Any]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            # The first newline ends whatever a crash has left.
            file.write("\n" * (not self._has_written and file.tell() > 0))
            file.write(json.dumps({"version": _VERSION, **record}) + "\n")
        self._has_written = True

    def start(self, checkpoint: Path | None) -> None:
        """Training begins. What was logged after the point that it begins at no longer counts."""
        step = 0 if self._has_written else -1
        if checkpoint is not None:
            step = json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
            if not self._path.exists() and (earlier := checkpoint.parent / FILE).exists():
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
        self._append({"split": split, "step": step, "prompts": names, "rewards": rows})


def batches(lines: Iterable[bytes], path: Path) -> list[dict[str, Any]]:
    """Those that count. A later evaluation of one set at one step replaces the earlier."""
    kept: dict[Any, dict[str, Any]] = {}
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
        if cut_short := number * (record is None):
            continue
        if record.get("version") != _VERSION:
            raise ValueError(
                f"{path} has version {record.get('version')!r}; this release reads {_VERSION}"
            )
        if "start" in record:
            kept = {key: old for key, old in kept.items() if old["step"] <= record["start"]}
        else:
            kept[number if record["split"] == "train" else (record["split"], record["step"])] = (
                record
            )
    return list(kept.values())
