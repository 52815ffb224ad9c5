"""The range of a weighted sum of reward functions, from what our trainers' log knows of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._intervals import exceeds


class Term(NamedTuple):
    """One reward function of a sum.

    Attributes:
        name: The function's.
        weight: Its factor in the sum.
        declared: Its lowest and highest score, if the trainer had them in ``reward_bounds``.
        scores: All that it gave, with NaN for None.
    """

    name: str
    weight: float
    declared: Sequence[float] | None
    scores: np.ndarray


class Bounds(NamedTuple):
    """The lowest and the highest reward that is possible.

    Attributes:
        low, high: Those two.
        assumed: The range that is taken for each function without declared bounds, in words.
        fault: Why they cannot be right, if a score lies outside what was declared.
    """

    low: float
    high: float
    assumed: list[str]
    fault: str = ""

    def checked_note(self) -> str:
        """Returns a sentence on where the bounds come from, or raises if they are wrong."""
        if self.fault:
            raise ValueError(f"{self.fault}. Pass bounds=(lowest, highest), or bounds='observed'")
        note = f"The intervals allow for rewards from {self.low:g} to {self.high:g}"
        if not self.assumed:
            return f"{note}, by the trainer's reward_bounds."
        return f"{note}, taking {' and '.join(self.assumed)}."


def of_sum(terms: Sequence[Term]) -> Bounds | None:
    """Returns the sum's bounds, or None if the log knows no more of them than the totals show.

    A function without declared bounds is treated as rewards without bounds are: if its scores lie
    within [0, 1] or [-1, 1], it is taken to range over that.
    """
    terms = [term for term in terms if term.weight]
    if [(term.weight, term.declared) for term in terms] in ([], [(1, None)]):
        return None
    low = high = 0.0
    assumed = []
    fault = ""
    for name, weight, declared, scores in terms:
        seen = scores[~np.isnan(scores)]
        least, most = declared or (-1 if (seen < 0).any() else 0, 1)
        if seen.size and exceeds(seen.min(), seen.max(), least, most):
            if declared is None:
                return None
            fault = (
                f"reward_bounds has {least:g} to {most:g} for {name!r}, but its scores go from "
                f"{seen.min():g} to {seen.max():g}"
            )
        if declared is None:
            assumed.append(f"{name!r} to range from {least} to {most}")
        ends = [weight * least, weight * most]
        if len(seen) < scores.size and len(terms) > 1:  # A None adds 0 to the others' scores.
            ends.append(0)
        low += min(ends)
        high += max(ends)
    return Bounds(low, high, assumed, fault)
