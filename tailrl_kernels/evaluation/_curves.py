"""Best-of-k curves with their intervals, for one run and for the difference of two."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.docstrings import with_shared_arguments
from .._pipeline.metrics import doubling
from . import _intervals, _plots, _tables
from ._errors import Variances, confidence_for_each
from ._intervals import Range
from ._runs import Run, Runs, pair

_INTERVALS = ("confidence", "standard_error")
# A curve is flat from where it lacks less than this share of its height, or than its interval.
_FLAT_SHARE = 0.01


class Curve(NamedTuple):
    """What :func:`best_of_k_curve` returns: CPU tensors with an entry for each of K values of k.

    Attributes:
        k: ``[K]``, the numbers of samples.
        mean: ``[K]``, Best-of-k averaged over the problems.
        low: ``[K]``, the lower edge of the confidence interval.
        high: ``[K]``, its upper edge.
    """

    k: Tensor
    mean: Tensor
    low: Tensor
    high: Tensor

    def __repr__(self) -> str:
        return _tables.of_curve(self)


class Comparison(NamedTuple):
    """What :func:`compare_runs` returns: CPU tensors with an entry for each of K values of k.

    Attributes:
        k: ``[K]``, the numbers of samples.
        difference: ``[K]``, the first run's Best-of-k minus the other's.
        low: ``[K]``, the lower edge of the difference's confidence interval. The K intervals hold
            together.
        high: ``[K]``, its upper edge.
        level: ``[K]``, the other run's score with `other_samples`.
        samples: ``[K]``, the fewest with which the first run reaches `level`, or inf if all that
            it has are too few.
        other_samples: ``[K]``, the fewest with which the other run does about as well as at k.
        saving: ``[K]``, ``other_samples / samples``.
        mean: ``[K]``, the first run's Best-of-k.
        other_mean: ``[K]``, the other's.
    """

    k: Tensor
    difference: Tensor
    low: Tensor
    high: Tensor
    level: Tensor
    samples: Tensor
    other_samples: Tensor
    saving: Tensor
    # A stored comparison may lack these.
    mean: Tensor = None  # type: ignore[assignment]
    other_mean: Tensor = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return _tables.of_comparison(self)


def _ks(given: Any, fewest: int) -> list[int]:
    """Returns the user's k as a list, or by default those that double up to the fewest samples."""
    if given is None:
        return doubling(fewest)
    return check.ks(given.tolist() if hasattr(given, "tolist") else given)


def _confidence(given: float, run: Run) -> float:
    """Checks the confidence level, and warns if one problem leaves the interval undefined."""
    confidence = check.number("confidence", given, high=1.0)
    if confidence in (0, 1):
        raise ValueError(f"confidence must be above 0 and below 1, got {given}")
    if run.used.sum() == 1:
        warnings.warn(
            "rewards has one problem, so the interval over problems is NaN",
            stacklevel=3,
        )
    return confidence


def _is_standard_error(interval: Any, confidence: float, bounds: Any) -> bool:
    """Whether the user asks for standard errors, and has then passed no option that they ignore."""
    if interval not in _INTERVALS:
        raise ValueError(f"interval must be one of {_INTERVALS}, got {interval!r}")
    if interval == "standard_error" and (confidence != 0.95 or bounds is not None):
        raise ValueError("interval='standard_error' takes neither a confidence nor bounds")
    return interval == "standard_error"


def _standard_error(scores: Tensor, *sides: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean, and that less and plus its standard error over problems and seeds."""
    mean = scores.mean(0)
    error = Variances.of(scores, sides).standard_error()
    return mean, mean - error, mean + error


def _curve(scores: Tensor, ks: list[int], possible: Range, confidence: float) -> Curve:
    """Returns the curve of ``[seeds, problems, ks]`` scores, with its confidence interval."""
    interval = _intervals.over_problems(scores.mean(0), possible, confidence)
    if len(scores) > 1:
        half_width = Variances.of(scores.mean(0), [scores]).half_width(confidence)
        interval = _intervals.at_least(interval, half_width, possible)
    mean, low, high = interval
    k = torch.tensor(ks)
    return Curve(k, mean, *_intervals.rising(k, low, high))


def _difference(
    ours: Tensor, theirs: Tensor, ks: list[int], possible: Range, confidence: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean of the paired differences, and intervals that hold for all k at once.

    Each is also no narrower than a curve's would be, which allows for problems that are rare.
    """
    leads = ours.mean(0) - theirs.mean(0)
    span = possible.high - possible.low
    both_ways = possible._replace(low=-span, high=span)
    for_each = confidence_for_each(leads, ks, confidence)
    half_width = Variances.of(leads, [ours, theirs]).half_width(for_each)
    one_by_one = _intervals.over_problems(leads, both_ways, confidence)
    return _intervals.at_least(one_by_one, half_width, both_ways)


@with_shared_arguments
def best_of_k_curve(
    rewards: Any,
    ks: Sequence[int] | None = None,
    *,
    confidence: float = 0.95,
    bounds: tuple[float, float] | str | None = None,
    interval: str = "confidence",
    seeds: bool = False,
    offsets: Any = None,
    group_ids: Any = None,
    mask: Any = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Curve:
    """The expected best of k samples, as a mean over problems: Pass@k on 0/1 rewards.

    A problem without any sample is left out, and a warning counts those. Any other with fewer than
    k samples is an error.

    Args:
        rewards: ``[problems, samples]``, ragged lists, a dictionary of lists, or ``[M]`` with
            ``group_ids`` or ``offsets``.
        ks: By default the powers of two below the fewest samples of a problem, and that number.
        confidence: At each k, the chance that the interval holds the mean over all such problems.
        bounds: The lowest and the highest reward that is possible. Without them, rewards within
            [0, 1] or [-1, 1] are taken to range over it, and others are an error. For rewards
            that have no bounds, ``"observed"`` takes their range from those that were seen.
        interval: With ``"standard_error"``, `low` and `high` are the mean ± one standard error, as
            in published tables. That is no confidence interval.
        seeds: `rewards`, and each group argument, then list several training runs on the same
            problems, such as ``[seeds, problems, samples]``. The interval allows for both.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        A :class:`Curve`, whose fields are each ``[len(ks)]``.

    Example:
        >>> best_of_k_curve({"a": [0, 0, 0, 1], "b": [0, 0, 0, 0]}, ks=[1, 4]).mean
        tensor([0.1250, 0.5000], dtype=torch.float64)
    """
    runs = Runs("rewards", seeds, (rewards, offsets, group_ids, mask), max_group_size, validate)
    pair(runs.each)
    runs.each[0].report_unused("rewards")
    chosen = _ks(ks, runs.fewest)
    confidence = _confidence(confidence, runs.each[0])
    scores = runs.scores(chosen)
    if _is_standard_error(interval, confidence, bounds):
        return Curve(torch.tensor(chosen), *_standard_error(scores.mean(0), scores))
    return _curve(scores, chosen, _intervals.reward_range(runs.each, bounds), confidence)


@with_shared_arguments
def compare_runs(
    rewards: Any,
    other: Any,
    ks: Sequence[int] | None = None,
    *,
    confidence: float = 0.95,
    bounds: tuple[float, float] | str | None = None,
    interval: str = "confidence",
    seeds: bool = False,
    offsets: Any = None,
    group_ids: Any = None,
    mask: Any = None,
    other_offsets: Any = None,
    other_group_ids: Any = None,
    other_mask: Any = None,
) -> Comparison:
    """Compares two runs on the same problems, which are paired by id, or else by position.

    Each run has group arguments of its own, and they may have different numbers of samples. The
    other run is charged only for the samples that it needs: if its curve is flat from k = 64, its
    score at k = 1024 costs it 64. A problem that either run has no sample of is left out of both.

    Args:
        rewards: The first run's: ``[problems, samples]``, or any other form that
            :func:`best_of_k_curve` takes.
        other: The run to compare with, in any of those forms.
        confidence: The chance that the intervals hold the true differences at all k at once.
        ks, bounds, interval, seeds: As for :func:`best_of_k_curve`. With `seeds`, the two may have
            different numbers of them.
        offsets, group_ids, mask: {shared}
        other_offsets, other_group_ids, other_mask: The same three, for `other`.

    Returns:
        A :class:`Comparison`, whose fields are each ``[len(ks)]``.

    Example:
        >>> new, old = [[0, 0, 1, 1], [0, 0, 0, 1]], [[0, 0, 0, 1], [0, 0, 0, 0]]
        >>> compare_runs(new, old, ks=[1, 4]).difference
        tensor([0.2500, 0.5000], dtype=torch.float64)
    """
    run = Runs("rewards", seeds, (rewards, offsets, group_ids, mask))
    rival = Runs("other", seeds, (other, other_offsets, other_group_ids, other_mask))
    every = run.each + rival.each
    pair(every)
    every[0].report_unused("one of the runs")
    chosen = _ks(ks, min(run.fewest, rival.fewest))
    confidence = _confidence(confidence, every[0])
    ours, theirs = run.scores(chosen), rival.scores(chosen)

    is_standard_error = _is_standard_error(interval, confidence, bounds)
    with warnings.catch_warnings():
        if is_standard_error:  # The range then only tells where the other curve is flat.
            warnings.simplefilter("ignore")
        possible = _intervals.reward_range(every, "observed" if is_standard_error else bounds)

    # The difference, paired by problem.
    if is_standard_error:
        difference = _standard_error(ours.mean(0) - theirs.mean(0), ours, theirs)
    else:
        difference = _difference(ours, theirs, chosen, possible, confidence)

    # The samples that each run needs for the other's score.
    curve = _curve(theirs, chosen, possible, confidence)
    lowest = min(x.extremes[0] for x in rival.each)
    slack = (curve.mean - curve.low).fmax(_FLAT_SHARE * (curve.mean - lowest))
    other_samples = rival.samples_to_reach(curve.mean - slack)
    level = rival.means(other_samples.long())
    samples = run.samples_to_reach(level)
    return Comparison(
        curve.k,
        *difference,
        level=level,
        samples=samples,
        other_samples=other_samples,
        saving=other_samples / samples,
        mean=ours.mean(0).mean(0),
        other_mean=curve.mean,
    )


def plot_curves(curves: Mapping[str, Curve], axes: Any = None) -> Any:
    """Draws Best-of-k curves with their intervals. Needs the ``plot`` extra.

    Args:
        curves: A label for each result of :func:`best_of_k_curve`.
        axes: Matplotlib axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    if not isinstance(curves, Mapping) or not all(isinstance(c, Curve) for c in curves.values()):
        raise TypeError("curves must map names to results of best_of_k_curve")
    if not curves:
        raise ValueError("curves is empty")
    if axes is None:
        _, axes = _plots.pyplot("plot_curves").subplots(layout="constrained")
    lines = []
    for name, curve in curves.items():
        k, mean, low, high = (column[curve.k.argsort()].numpy() for column in curve)
        lines += axes.plot(k, mean, marker=".", label=name)
        axes.fill_between(k, low, high, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    _plots.doubling_axis(axes)
    axes.set(xlabel="k", ylabel="Best-of-k")
    _plots.legend(axes, lines, curves)
    return axes


def plot_difference(result: Comparison, axes: Any) -> None:
    """Draws the paired difference of two runs with its intervals, around a line at 0."""
    order = result.k.argsort()
    k, difference, low, high = (column[order].numpy() for column in result[:4])
    axes.axhline(0, color="grey", linewidth=1)
    axes.plot(k, difference, marker=".", color="black")
    axes.fill_between(k, low, high, color="black", alpha=0.12, linewidth=0)
    _plots.doubling_axis(axes)
    axes.set(xlabel="k", ylabel="difference in Best-of-k")
