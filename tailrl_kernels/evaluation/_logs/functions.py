"""Adds up TRL's reward functions, as a user chooses among them."""

from collections.abc import Sequence

import numpy as np

from .reading import Request


def chosen_weights(names: Sequence[str], request: Request) -> list[float]:
    """Returns the weight of each function, by the request's `weights` or its `reward`."""
    if request.weights and request.reward:
        raise ValueError("give either the reward or the weights")
    given = request.weights or {str(request.reward): 1.0}
    for name in given:
        if name not in names:
            raise ValueError(f"{name!r} is not a reward function; the log has {list(names)}")
        if names.count(name) > 1:
            raise ValueError(f"two reward functions are named {name!r}")
    return [given.get(name, 0.0) for name in names]


def in_words(names: Sequence[str], weights: Sequence[float]) -> str:
    """Returns the weighted sum as text."""
    terms = zip(names, weights, strict=True)
    return " + ".join(f"{weight:g} * {name!r}" for name, weight in terms if weight)


def totals(scores: np.ndarray, weights: Sequence[float], numbers: np.ndarray) -> np.ndarray:
    """Returns each rollout's weighted total, or NaN if it has none.

    As in TRL, a None adds 0 if another function scored the rollout. But a group that none of the
    chosen functions scored is of another task.

    Args:
        scores: ``[M, functions]``, with NaN for None.
        weights: ``[functions]``.
        numbers: ``[M]``, each rollout's group.
    """
    factors = np.array(weights)
    is_scored = ~np.isnan(scores)
    is_of_task = np.bincount(numbers, weights=is_scored[:, factors != 0].any(1)) > 0
    sums = np.nansum(scores[:, factors != 0] * factors[factors != 0], axis=1)
    return np.where(is_scored.any(1) & is_of_task[numbers], sums, np.nan)
