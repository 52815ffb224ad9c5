"""Confidence intervals for a mean over problems.

The textbook mean ± t · s / √n fails where Pass@k curves are most often read: it is too narrow when
few problems are solved or few are not, and has no width when none is. This one is Wilson's
interval at the number of pass-or-fail problems that would be as informative, with the variance
taken after half a problem is added at each extreme. With many problems the two agree.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core import arguments as check
from .._core.limits import LARGEST_FLOAT64
from ._runs import Run


def student_quantile(confidence: float, degrees: Any) -> Any:
    """Returns Student's two-sided quantile, for one number of degrees of freedom or an array."""
    from scipy import special  # It is slow to import, and only intervals need it.

    return -special.stdtrit(degrees, (1 - confidence) / 2)


class Range(NamedTuple):
    """What the rewards can be. If it is not firm, scores may lie beyond it."""

    low: float
    high: float
    is_firm: bool
    is_pass_or_fail: bool = False  # Every reward is one of the two.


def assumed_range(low: float, high: float) -> Range | None:
    """Returns [0, 1], or else [-1, 1], if it holds the rewards from `low` to `high`."""
    if low < -1 or high > 1:
        return None
    return Range(0.0 if low >= 0 else -1.0, 1.0, is_firm=True)


def exceeds(low: float, high: float, least: float, most: float) -> bool:
    """Whether rewards from `low` to `high` leave the bounds by more than rounding explains."""
    slack = 1e-6 * max(abs(least), abs(most))  # A float32 reward of 0.1 is a little above 0.1.
    return low < least - slack or high > most + slack


def _given_range(bounds: Any, low: float, high: float) -> Range:
    """Returns the user's bounds, after checking that they hold the rewards from `low` to `high`."""
    if not check.is_sequence(bounds) or len(bounds) != 2:
        raise TypeError(f"bounds must be a pair (low, high) or 'observed', got {bounds!r}")
    least, most = (check.number("bounds", x, -LARGEST_FLOAT64, LARGEST_FLOAT64) for x in bounds)
    if least >= most:
        raise ValueError(f"bounds must be (low, high) with low below high, got {bounds!r}")
    if exceeds(low, high, least, most):
        raise ValueError(f"bounds is {bounds!r}, but the rewards go from {low:g} to {high:g}")
    return Range(min(least, low), max(most, high), is_firm=True)


def reward_range(runs: Sequence[Run], bounds: Any) -> Range:
    """Returns what the rewards can be. Without bounds, [0, 1] or [-1, 1] is taken if it holds them.

    Hard problems often show no success at all, so the rewards that were seen would not do.
    """
    lows, highs, are_two_valued = zip(*(run.extremes for run in runs), strict=True)
    low, high = min(lows), max(highs)
    is_shown = True
    effect = ""
    is_observed = isinstance(bounds, str) and bounds == "observed"
    assumed = assumed_range(low, high)
    if bounds is None and assumed is None:
        raise ValueError(
            f"the rewards go from {low:g} to {high:g}, and the interval must allow for any that is "
            "possible, however rare. Pass bounds=(lowest, highest), or bounds='observed' if they "
            "have no bounds"
        )
    if bounds is not None and not is_observed:
        found = _given_range(bounds, low, high)
    elif assumed is not None:
        found = assumed
        is_shown = 2 * (high - low) >= found.high - found.low or all(r.is_boolean for r in runs)
        effect = f"assumes that they range from {found.low:g} to 1"
    else:
        found = Range(low, high, all(are_two_valued) and {*lows, *highs} == {low, high})
        is_shown = low != high
        effect = "is infinite"
    if not is_shown:
        seen = f"are all {low:g}" if low == high else f"only go from {low:g} to {high:g}"
        warnings.warn(
            f"the rewards {seen}, which does not show their range, so the interval {effect}. Pass "
            "bounds=(low, high)",
            stacklevel=3,
        )
    are_ends = all(are_two_valued) and {*lows, *highs} <= {found.low, found.high}
    return found._replace(is_pass_or_fail=are_ends)


def _likely_extremes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Guesses bounds for scores that have none: half as far again from the mean as the farthest."""
    lowest, highest = scores.aminmax(dim=0)
    mean = scores.mean(0).clamp(lowest, highest)
    return lowest - (mean - lowest) / 2, highest + (highest - mean) / 2


def rising(ks: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Tightens the intervals of a curve.

    Best-of-k never falls, so a lower bound holds for larger k too, and an upper one for smaller.
    """
    order = ks.argsort()
    back = order.argsort()
    return low[order].cummax(0).values[back], high[order].flip(0).cummin(0).values.flip(0)[back]


def over_problems(
    scores: Tensor, possible: Range, confidence: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean of each column of ``[problems, ks]``, and the edges of its interval."""
    count = len(scores)
    mean = scores.mean(0)
    if count == 1:
        return mean, mean * math.nan, mean * math.nan
    if possible.low == possible.high:
        return mean, mean - math.inf, mean + math.inf
    lowest, highest = scores.new_tensor(possible[:2])
    if not possible.is_firm:
        lower, higher = _likely_extremes(scores)
        lowest, highest = lower.minimum(lowest), higher.maximum(highest)

    # How many pass-or-fail problems would tell as much as these scores do.
    span = highest - lowest
    shares = (scores - lowest) / span
    padded = (shares.sum(0) + 0.5) / (count + 1)
    squares = (shares - padded).square().sum(0) + (padded**2 + (1 - padded) ** 2) / 2
    effective = count * (count + 1) * padded * (1 - padded) / squares

    # Wilson's interval for that many, as distances from the mean.
    squared = float(student_quantile(confidence, count - 1)) ** 2
    pull = squared / effective
    share = shares.mean(0).clamp(0, 1)
    shift = pull * (0.5 - share) / (1 + pull)
    reach = (pull * share * (1 - share) + pull**2 / 4).sqrt() / (1 + pull)
    low = (shift - reach).clamp(max=0)
    high = (shift + reach).clamp(min=0)
    if not possible.is_pass_or_fail:
        # Scores may huddle in mid-range, as at a format reward. Wilson's bound on the share of
        # problems of a kind that was never seen then says how far those could move the mean.
        unseen = squared / (count + squared)
        low = low.minimum(-unseen * share)
        high = high.maximum(unseen * (1 - share))
    return mean, (mean + span * low).clamp(min=lowest), (mean + span * high).clamp(max=highest)


def at_least(
    interval: tuple[Tensor, Tensor, Tensor], half_width: Tensor, possible: Range
) -> tuple[Tensor, Tensor, Tensor]:
    """Widens an interval to at least the mean ± `half_width`, within what is possible."""
    mean, low, high = interval
    low = low.minimum(mean - half_width)
    high = high.maximum(mean + half_width)
    if possible.is_firm:
        return mean, low.clamp(min=possible.low), high.clamp(max=possible.high)
    return mean, low, high
