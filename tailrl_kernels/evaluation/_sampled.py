"""What the command `evaluate` prints for a model that it has just sampled."""

from collections.abc import Mapping, Sequence

from .._pipeline.batch import Batch
from . import _tables
from ._curves import best_of_k_curve
from ._intervals import assumed_range
from ._logs import bounds


def _bounds(
    batch: Batch, names: Sequence[str], declared: Mapping[str, Sequence[float]]
) -> tuple[tuple[float, float] | str, str]:
    """Returns the bounds for a batch's intervals, and a sentence on them."""
    assert batch.functions is not None
    scores, weights = batch.functions
    columns = zip(names, weights.tolist(), scores.unbind(-1), strict=True)
    known = bounds.of_sum(
        [bounds.Term(name, weight, declared.get(name), x.numpy()) for name, weight, x in columns]
    )
    if known is not None and not known.fault:
        return (known.low, known.high), known.checked_note()
    assumed = assumed_range(batch.rewards.min().item(), batch.rewards.max().item())
    if known is None and assumed is not None:
        low, high = assumed.low, assumed.high
        return (low, high), f"The intervals allow for rewards from {low:g} to {high:g}."
    cause = known.fault if known else "Not every reward function has reward_bounds"
    return "observed", f"{cause}, so the intervals allow only for rewards like those seen."


def summary(
    model: str,
    batch: Batch,
    names: Sequence[str],
    declared: Mapping[str, Sequence[float]],
    note: str,
) -> str:
    """Returns a model's Best-of-k curve as text. Under RLCPR, that is of its exact matches.

    Args:
        model: Its name.
        batch: A whole evaluation, with a group for each problem.
        names: Those of its reward functions.
        declared: The lowest and highest score of any of them.
        note: A sentence to put below the table.
    """
    problems = batch.grouping.count
    samples = batch.grouping.largest
    title = _tables.printable(f"{model}: {problems:,} problems, with {samples:,} samples of each.")
    sizes = batch.sizes()
    if not sizes.any():
        return f"{title}\nThe reward functions gave None for every sample."
    if batch.exact_matches is None:
        values = batch.rewards
        limits, on_bounds = _bounds(batch, names, declared)
        meaning = "Best-of-k is the expected best reward of k samples. On 0/1 rewards it is Pass@k."
    else:
        values = batch.exact_matches.float()
        limits, on_bounds = (0, 1), ""
        meaning = "Best-of-k is the chance that one of k samples matches the reference: Pass@k."
    notes = [meaning, on_bounds, note]
    values = values.view(problems, samples)[sizes > 0]
    mask = None
    if batch.mask is not None and not batch.mask.all():
        mask = batch.mask.view(problems, samples)[sizes > 0]
        notes.append(f"Left out, as they have no reward: {int((~batch.mask).sum()):,} samples.")
    curve = best_of_k_curve(values, mask=mask, bounds=limits)
    below = _tables.wrapped(_tables.printable(" ".join(filter(None, notes))))
    return f"{title}\n\n{_tables.of_curve(curve, '95% interval')}\n\n{below}"
