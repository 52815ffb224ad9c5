"""Chooses the records of our trainers' log that a request means, or says what must be chosen."""

from collections.abc import Callable, Iterable

from . import history
from .history import Attempt
from .reading import Request, listed, steps_in_words
from .records import LABEL_DIGITS, Record

_KEYS = ("attempt", "dataset", "checkpoint")  # Of `where`.


def _model_label(record: Record) -> str:
    return (record.fingerprint or "")[:LABEL_DIGITS]


def _describe(record: Record) -> str:
    """Says what an evaluation is of."""
    model = f" of {record.model!r}" if record.model else ""
    return f"{record.split!r} on {record.rows:,} rows{model}"


def _choose_attempt(attempts: list[Attempt], request: Request, notes: list[str]) -> Attempt:
    """Returns the last attempt that trained, or the one asked for. Notes any that it hides."""
    numbered = {str(number): attempt for number, attempt in enumerate(attempts, 1)}
    if "attempt" in request.where:
        asked = request.where["attempt"]
        if len(asked) != 1 or asked[0] not in numbered:
            raise ValueError(f"attempt must be one of {listed(numbered, 8)}, got {listed(asked)}")
        return numbered[asked[0]]
    chosen = next((x for x in reversed(attempts) if x.has_trained), attempts[-1])
    hidden = [
        f"--where attempt={number} (to step {other.last_step})"
        for number, other in numbered.items()
        if other is not chosen
        and not (chosen.descends_from(other) and chosen.last_step >= other.last_step)
    ]
    if hidden:
        notes.append(
            f"Training began several times in this folder. Read: attempt "
            f"{attempts.index(chosen) + 1}, to step {chosen.last_step}. Not read: {listed(hidden)}."
        )
    return chosen


def _choose_split(splits: list[str], request: Request) -> str:
    """Returns the split that is asked for. By default all steps are of training, and one is not."""
    if not splits:
        raise ValueError("it has no rewards")
    held_out = [name for name in splits if name != "train"]
    is_training = not held_out or (request.step is None and "train" in splits)
    suitable = [request.split] if request.split else ["train"] if is_training else held_out
    if len(suitable) > 1 or suitable[0] not in splits:
        raise ValueError(f"choose a split, with --split: one of {splits}")
    return suitable[0]


def _options(key: str, label: Callable[[Record], str], evaluations: Iterable[Record]) -> list[str]:
    """Returns the option that selects each dataset or model among the evaluations."""
    by_label: dict[str, list[Record]] = {}
    for record in evaluations:
        by_label.setdefault(label(record), []).append(record)
    return [
        f"--where {key}={name} ({_describe(some[-1])}, {steps_in_words({x.step for x in some})})"
        for name, some in by_label.items()
    ]


def _refuse_several(key: str, label: Callable[[Record], str], evaluations: list[Record]) -> None:
    options = _options(key, label, evaluations)
    if len(options) > 1:
        raise ValueError(f"several {key}s were evaluated; choose one: {listed(options, 8)}")


def _choose_evaluations(
    of_run: list[Record], of_others: list[Record], request: Request, notes: list[str]
) -> list[Record]:
    """Returns one evaluation for each step that is asked for, all on one dataset.

    Args:
        of_run: The split's evaluations of the run's own weights.
        of_others: Those of other models. They are read if they are asked for, or all there is.
        request: What is asked for.
        notes: A list to add to.
    """
    every = of_run + of_others
    labels = {"dataset": lambda record: record.dataset, "checkpoint": _model_label}
    for key, label in labels.items():
        if key in request.where:
            wanted = set(request.where[key])
            if key == "checkpoint":  # A model may be asked for by the name that it was loaded by.
                wanted |= {label(x) for x in every if x.model in wanted}
            of_run = [x for x in of_run if label(x) in wanted]
            of_others = [x for x in of_others if label(x) in wanted]
            if not of_run and not of_others:
                raise ValueError(
                    f"there is no such {key}, only {listed(_options(key, label, every), 8)}"
                )

    # Another model is a rival of the run's last weights if nothing shows that it is older.
    pool = of_run or of_others
    if isinstance(request.step, int):
        pool = of_run if any(x.step == request.step for x in of_run) else of_others or of_run
    elif of_run and request.step == "last":
        last = max(x.step for x in of_run)
        pool = of_run + [
            x for x in of_others if x.step == last or (x.model is None and x.step > last)
        ]
    last = request.last_step({x.step for x in pool})
    deciding = [x for x in pool if request.step is None or x.step == last]
    _refuse_several("dataset", labels["dataset"], deciding)

    chosen = []
    for step in request.chosen_steps({x.step for x in pool if x.dataset == deciding[0].dataset}):
        at_step = [x for x in pool if x.step == step and x.dataset == deciding[0].dataset]
        if any(x in of_others for x in at_step):
            _refuse_several("checkpoint", _model_label, at_step)
        if len(at_step) > 1 and request.wants_one_step:
            notes.append(f"Step {step} was evaluated {len(at_step)} times. The last is read.")
        chosen.append(at_step[-1])

    passed_over = _options(
        "dataset", labels["dataset"], (x for x in every if x.dataset != chosen[0].dataset)
    )
    passed_over += _options("checkpoint", _model_label, (x for x in of_others if x not in pool))
    if passed_over:
        notes.append(f"Not read: {listed(passed_over)}.")
    return chosen


def choose(every: list[Record], request: Request, notes: list[str]) -> list[Record]:
    """Returns the records that are asked for, in the order of their steps."""
    unknown = [key for key in request.where if key not in _KEYS]
    if unknown:
        raise ValueError(f"in this log, --where takes {', '.join(_KEYS)}, not {unknown[0]!r}")
    attempts = history.attempts_of(every)
    attempt = _choose_attempt(attempts, request, notes)
    batches = [record for record in attempt.records if record.kind == "batch"]
    of_run, of_others = history.evaluations_of(attempt, attempts, every)
    splits = list(dict.fromkeys(record.split for record in batches + of_run + of_others))
    split = _choose_split(splits, request)
    if split != "train":
        of_run = [record for record in of_run if record.split == split]
        of_others = [record for record in of_others if record.split == split]
        return _choose_evaluations(of_run, of_others, request, notes)
    if request.where.keys() - {"attempt"}:
        raise ValueError("only an evaluation has a dataset and a checkpoint; name one with --split")
    steps = set(request.chosen_steps({record.step for record in batches}))
    return [record for record in batches if record.step in steps]
