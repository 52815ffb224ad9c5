"""Saves each trial as it ends, so that an interrupted experiment can go on."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .training import Setting

VERSION = 1


def read_json(path: Path) -> dict[str, Any]:
    saved = json.loads(path.read_text())
    if saved.get("version") != VERSION:
        raise ValueError(f"{path} has version {saved.get('version')!r}, not {VERSION}")
    return saved


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """An interruption leaves no part of a file."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"version": VERSION} | fields) + "\n")
    draft.replace(path)


def run_and_save(folder: Path, run: Callable[[Any], dict[str, Any]], trial: Any) -> dict[str, Any]:
    start = time.process_time()
    scores = run(trial)
    fields = {"seconds": round(time.process_time() - start), "scores": scores}
    name = re.sub(r"[^\w.]+", "-", str([trial.condition, *trial.setting, trial.seed])).strip("-")
    write_json(folder / f"{name}.json", trial._asdict() | fields)
    return scores


def read_trials(folder: Path, steps: int, quick: bool) -> tuple[dict[Any, dict[str, Any]], float]:
    """Their scores by condition, setting and seed, and the processor time that they took."""
    trials = [read_json(path) for path in folder.glob("*.json")]
    if any((trial["steps"], trial["quick"]) != (steps, quick) for trial in trials):
        raise ValueError(f"the trials in {folder} were run with other --steps or --quick")
    scores = {(t["condition"], Setting(*t["setting"]), t["seed"]): t["scores"] for t in trials}
    return scores, sum(trial["seconds"] for trial in trials)
