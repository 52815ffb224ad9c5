"""The lines of our trainers' log, in either version. docs/trainers/trl.md has the format."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..._core.digests import digest
from ..._reward_log import VERSION

_OPENING = re.compile(rb'\{"version": \d')
LABEL_DIGITS = 8  # Of a hash that users read and type.


@dataclass(frozen=True)
class Record:
    """What a line says, without its rewards.

    Attributes:
        kind: "start" of training, "mark" of the weights at a step, "batch" or "evaluation".
        step: For a start, the step that is resumed from, or 0.
        span: Where its bytes begin and end in the file.
        split: "train", or an evaluation's name.
        rows: The number of its groups.
        prompts: For an evaluation, a hash of all its prompts.
        dataset: For an evaluation, a hash of all its rows, or in version 1 of its prompts.
        fingerprint: Of the model's weights, where they are known.
        checkpoint: The name of this run's checkpoint, where the weights are one.
        model: For a model that the trainer had not trained, its name.
        in_training: Whether an evaluation was made by the loop of training.
        version: The format's.
    """

    kind: str
    step: int
    span: tuple[int, int]
    split: str = ""
    rows: int = 0
    prompts: str = ""
    dataset: str = ""
    fingerprint: str | None = None
    checkpoint: str | None = None
    model: str | None = None
    in_training: bool = True
    version: int = VERSION


def _label(hashes: list[str]) -> str:
    return digest(sorted(hashes))[:LABEL_DIGITS]


def _record(line: dict[str, Any], span: tuple[int, int]) -> Record:
    """Returns the record of a parsed line."""
    version = line["version"]
    if "start" in line or "reached" in line:
        return Record(
            "start" if "start" in line else "mark",
            step=int(line["start"] if "start" in line else line["reached"]),
            span=span,
            fingerprint=line.get("fingerprint"),
            checkpoint=line.get("checkpoint"),
            version=version,
        )
    rows = len(line["prompts"])
    if len(line["rewards"]) != rows:
        raise ValueError
    batch = Record("batch", int(line["step"]), span, line["split"], rows, version=version)
    if line["split"] == "train":
        return batch
    model = line.get("model", {})
    return replace(
        batch,
        kind="evaluation",
        step=model.get("step", batch.step),
        prompts=_label(line["prompts"]),
        dataset=_label(line.get("contents", line["prompts"])),
        fingerprint=model.get("fingerprint"),
        checkpoint=model.get("checkpoint"),
        model=model.get("name"),
        in_training=model.get("in_training", True),
    )


def _pieces(line: bytes) -> Iterator[tuple[int, int]]:
    """Yields where each record of a line begins and ends.

    After a full disk cut a line short, version 1 wrote the next record onto its end.
    """
    starts = sorted({0, *(found.start() for found in _OPENING.finditer(line))})
    return zip(starts, [*starts[1:], len(line)], strict=True)


def _with_what_version_1_implies(records: list[Record]) -> Iterator[Record]:
    """Fills in what the order of version 1's lines tells.

    An evaluation at step 0 is of a model that its trainer had not trained, unless training had just
    started. A start at 0, and not at -1, says that the same trainer then trained that model.
    """
    datasets = {x.prompts: x.dataset for x in reversed(records) if x.version > 1}
    starts = 0
    has_just_started = False
    for record in records:
        if record.version == 1:
            model = digest(
                starts
            )  # It stands for the fingerprint of any model since the last start.
            if record.kind == "start":
                fingerprint = model if record.step == 0 else None
                record = replace(record, step=max(record.step, 0), fingerprint=fingerprint)
            if record.kind == "evaluation":
                record = replace(record, dataset=datasets.get(record.prompts, record.dataset))
                if record.step == 0 and not has_just_started:
                    record = replace(record, fingerprint=model, model="", in_training=False)
        starts += record.kind == "start"
        if record.kind != "evaluation":
            has_just_started = record.kind == "start"
        yield record


def scan(path: Path) -> tuple[list[Record], list[int]]:
    """Returns all the records that are whole, and the numbers of the lines that are damaged."""
    records = []
    damaged = []
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            for begin, end in _pieces(line) if line.strip() else ():
                version = None
                try:
                    parsed = json.loads(line[begin:end])
                    version = int(parsed["version"])
                    records.append(_record(parsed, (offset + begin, offset + end)))
                except (ValueError, KeyError, TypeError, AttributeError):
                    damaged.append(number)
                if version is not None and not 1 <= version <= VERSION:
                    raise ValueError(f"it has version {version}; this release reads 1 to {VERSION}")
            offset += len(line)
    return list(_with_what_version_1_implies(records)), damaged


def load(path: Path, records: list[Record]) -> Iterator[dict[str, Any]]:
    """Yields the whole line of each record."""
    with path.open("rb") as file:
        for begin, end in (record.span for record in records):
            file.seek(begin)
            yield json.loads(file.read(end - begin))
