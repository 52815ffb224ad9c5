"""Sorts the records of our trainers' log into the attempts at training that one folder has seen.

An attempt begins at step 0, or resumes an earlier one and inherits its records up to that step.
Nothing is dropped, so a start that forgot to resume does not hide the run that is then resumed.
"""

from dataclasses import dataclass, replace

from .records import Record


@dataclass(eq=False)
class Attempt:
    """One stretch of training, with all that led to it.

    Attributes:
        records: In the order of the log.
        parent: The attempt that it resumed.
        has_trained: Whether it has a batch of its own.
        last_step: That of its last batch of training, or 0.
    """

    records: list[Record]
    parent: "Attempt | None" = None
    has_trained: bool = False
    last_step: int = 0

    def add(self, record: Record) -> None:
        """Appends a record. Until this attempt trains, its evaluations are its parent's too."""
        self.records.append(record)
        if record.kind == "batch":
            self.has_trained = True
            self.last_step = record.step
        elif record.kind == "evaluation" and self.parent is not None and not self.has_trained:
            self.parent.records.append(record)

    def descends_from(self, other: "Attempt") -> bool:
        """Whether this attempt resumed the other, or one that did."""
        ancestor = self.parent
        while ancestor is not None and ancestor is not other:
            ancestor = ancestor.parent
        return ancestor is other

    def step_of(self, evaluation: Record) -> int | None:
        """Returns the step at which this attempt had an evaluation's weights, if it ever did."""
        steps = [
            record.step
            for record in self.records
            if record.in_training
            and (
                (record.fingerprint and record.fingerprint == evaluation.fingerprint)
                or (record.checkpoint and record.checkpoint == evaluation.checkpoint)
            )
        ]
        return evaluation.step if evaluation.step in steps else max(steps, default=None)


def _resumed(step: int, parent: Attempt | None) -> Attempt:
    """Returns an attempt that inherits its parent's records up to a step."""
    records = [x for x in parent.records if x.step <= step] if parent else []
    last_step = max((x.step for x in records if x.kind == "batch"), default=0)
    return Attempt(records, parent, last_step=last_step)


def _saver_of(step: int, attempts: list[Attempt]) -> Attempt | None:
    """Returns the attempt whose checkpoint of this step is on disk: the last that saved one.

    Where saves are not recorded, as in version 1, it is the last of those that came closest.
    """
    marks = {
        (record.span, i): attempt
        for i, attempt in enumerate(attempts)
        for record in attempt.records
        if record.kind == "mark" and record.step == step and record.checkpoint
    }
    if marks:
        return marks[max(marks)]
    unmarked = [x for x in attempts if all(record.kind != "mark" for record in x.records)]
    return max(reversed(unmarked), key=lambda x: _resumed(step, x).last_step, default=None)


def attempts_of(records: list[Record]) -> list[Attempt]:
    """Returns the attempts that have a batch or an evaluation of their own, and at least one."""
    attempts = [Attempt([])]
    for record in records:
        if record.kind == "start":
            parent = _saver_of(record.step, attempts) if record.step else None
            attempts.append(_resumed(record.step, parent))
        elif record.kind == "batch" and record.step < attempts[-1].last_step:  # Its start is lost.
            attempts.append(_resumed(record.step - 1, attempts[-1]))
        if record.model is None:
            attempts[-1].add(record)
    return [
        x
        for x in attempts
        if x.has_trained or (not x.parent and any(r.kind == "evaluation" for r in x.records))
    ] or attempts[-1:]


def evaluations_of(
    attempt: Attempt, attempts: list[Attempt], records: list[Record]
) -> tuple[list[Record], list[Record]]:
    """Returns the evaluations of an attempt's own weights, and those of models that none had.

    A model that was loaded, such as a checkpoint, gets the step at which its weights were these.
    """
    of_attempt = []
    of_others = []
    inherited = [x for x in attempt.records if x.kind == "evaluation"]
    loaded = [x for x in records if x.model is not None]
    for record in sorted(inherited + loaded, key=lambda x: x.span):
        step = record.step if record.in_training else attempt.step_of(record)
        if step is not None:
            of_attempt.append(replace(record, step=step))
        elif all(other.step_of(record) is None for other in attempts):
            of_others.append(record)
    return of_attempt, of_others
