"""Before a run, what switching estimator would change. After it, Best-of-k curves with intervals.

A problem is a group. Rewards, ids, offsets and masks may be tensors, NumPy arrays, lists or pandas
columns, and rewards also ragged lists or a dictionary of lists. Results are CPU tensors, with one
entry for each k.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._core import arguments as check
from .._core.docstrings import with_shared_arguments
from .._core.limits import MOST_COUNTED_SAMPLES
from . import _inputs, _signal
from ._curves import Comparison, Curve, best_of_k_curve, compare_runs, plot_curves
from ._logs import Log, read_log
from ._preview import Preview
from ._report import Report, evaluate_logs
from ._runs import Run

__all__ = [
    "Comparison",
    "Curve",
    "Log",
    "Preview",
    "Report",
    "best_of_k_curve",
    "compare_runs",
    "evaluate_logs",
    "from_counts",
    "plot_curves",
    "preview",
    "read_log",
]
for _kind in (Comparison, Curve, Log, Preview, Report):  # Pickles then name this module.
    _kind.__module__ = __name__


def _counts(name: str, given: Any) -> tuple[list[int], list[Any] | None]:
    """Returns a column's whole numbers, and their problems' ids if it has any."""
    values, ids = _inputs.by_problem(given.tolist() if isinstance(given, Tensor) else given)
    whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in values)
    return [check.integer(name, count, 0) for count in whole], ids


def from_counts(*, samples: Any, successes: Any) -> list[np.ndarray] | dict[Any, np.ndarray]:
    """Turns a table of counts into 0/1 rewards, for any function here.

    Args:
        samples: How many each problem had: one number, or one for each entry of `successes`.
        successes: ``[problems]``, as a list or an array. Or by id, as a dictionary or a pandas
            column with an index.

    Returns:
        Each problem's rewards: a dictionary if there are ids, or else a list.

    Example:
        >>> best_of_k_curve(from_counts(samples=4, successes=[1, 3, 0])).mean
        tensor([0.3333, 0.5000, 0.6667], dtype=torch.float64)
    """
    if np.ndim(successes) == 0 and not isinstance(successes, Mapping):
        raise TypeError(f"successes must have a count for each problem, got {successes!r}")
    hits, ids = _counts("successes", successes)
    is_one_number = np.ndim(samples) == 0 and not isinstance(samples, Mapping)
    totals, their_ids = _counts("samples", [samples] * len(hits) if is_one_number else samples)
    if _inputs.is_numbered(successes) and their_ids is not None:
        ids = [*range(len(hits))]
    if _inputs.is_numbered(samples) and ids is not None:
        their_ids = [*range(len(totals))]
    if len(totals) != len(hits) or not (is_one_number or set(their_ids or ()) == set(ids or ())):
        raise ValueError("samples and successes must have the same problems")
    if sum(totals) > MOST_COUNTED_SAMPLES:
        raise ValueError(
            f"from_counts takes at most {MOST_COUNTED_SAMPLES:,} samples, got {sum(totals):,}"
        )
    if ids is not None and their_ids is not None:
        by_id = dict(zip(their_ids, totals, strict=True))
        totals = [by_id[problem] for problem in ids]
    for problem, total, count in zip(ids or range(len(hits)), totals, hits, strict=True):
        if count > total:
            raise ValueError(f"problem {problem!r} has {count} successes in {total} samples")
    rows = [np.arange(total) < count for total, count in zip(totals, hits, strict=True)]
    if ids is None:
        return _inputs.Numbered(rows) if _inputs.is_numbered(successes) else rows
    return dict(zip(ids, rows, strict=True))


@with_shared_arguments
def preview(
    rewards: Any,
    estimators: Sequence[Any] | None = None,
    *,
    offsets: Any = None,
    group_ids: Any = None,
    mask: Any = None,
    max_group_size: int | None = None,
) -> Preview:
    """Judges from a model's sampled rewards whether TailRL is worth a run, and at what group size.

    It also shows how each estimator would share out the learning signal. The verdict is a rule of
    thumb about where the updates would go, and cannot tell how much a run would gain.

    Args:
        rewards: ``[groups, N]``, or any other form that :func:`best_of_k_curve` takes. A group is
            the rollouts of one prompt in one step.
        estimators: Names, objectives, their text, or your own functions. GRPO is always shown. By
            default also RLOO, TailRL and, if the groups allow it, Best-of-k for a k of up to 4.
        offsets, group_ids, mask, max_group_size: {shared}

    Returns:
        A :class:`Preview`. Print it for the verdict and the tables, or call its `plot`.

    Example:
        >>> report = preview([[0, 0, 0, 1], [0, 1, 1, 1]], ["tailrl"])
        >>> round(report.figures["tailrl"]["largest"], 2)
        3.0
    """
    run = Run("rewards", rewards, offsets, group_ids, mask, max_group_size)
    run.report_unused("rewards")
    return _signal.measure(run.batch, estimators)
