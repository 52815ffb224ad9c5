"""What smaller groups would have shown, if they were drawn from each prompt's logged rollouts."""

import math

import numpy as np
import torch

from .._pipeline.estimator import Estimator
from .._pipeline.metrics import doubling
from ._push import SortedGroups, as_batch, moved

# A small log is dealt out several times, until there are so many rollouts. The distance between
# the estimators is then within about a point of its mean over all deals.
_DEALT_ROLLOUTS = 2**17


def _chance_of_only(some: np.ndarray, total: np.ndarray, size: int) -> np.ndarray:
    """Returns the chance that `size` of `total` rollouts are all among `some` of them.

    They are drawn without replacement. Where there are fewer than `size`, all are drawn.
    """
    log_factorials = (
        torch.arange(1, int(total.max(initial=0)) + 2, dtype=torch.float64).lgamma().numpy()
    )
    drawn = np.minimum(total, size)

    def log_ways(count: np.ndarray) -> np.ndarray:
        return log_factorials[count] - log_factorials[(count - drawn).clip(min=0)]

    return np.where(some >= drawn, np.exp(log_ways(some) - log_ways(total)), 0.0)


def _exact_shares(groups: SortedGroups, sizes: list[int]) -> tuple[list[float], list[float]]:
    """Returns two means over the groups for each size, of which all must have a signal.

    They are the chance that a smaller group has a signal too, and that it holds a best rollout.
    """
    # The runs of equal rewards. A group's last one holds its best rollouts.
    begins_run = np.append(True, groups.rewards[1:] != groups.rewards[:-1])
    begins_run[groups.starts()] = True
    firsts = np.flatnonzero(begins_run)
    lengths = np.diff(firsts, append=len(groups.rewards))
    last_runs = firsts.searchsorted(groups.sizes.cumsum()) - 1
    below_best = groups.sizes - lengths[last_runs]
    totals = groups.sizes.repeat(groups.sizes)[firsts]
    is_tie = lengths > 1

    # A smaller group has no signal if it lies within one run.
    signal = []
    best = []
    for size in sizes:
        within_a_run = _chance_of_only(lengths[is_tie], totals[is_tie], size)
        signal.append(float(1 - within_a_run.sum() / len(groups.sizes)))
        best.append(float(1 - _chance_of_only(below_best, groups.sizes, size).mean()))
    return signal, best


def _distances(groups: SortedGroups, sizes: list[int]) -> list[float]:
    """Returns the share of GRPO's push that TailRL would move, in groups of each size.

    GRPO divides by each group's spread, which leaves no closed form. So each prompt's rollouts are
    shuffled with a fixed seed, and dealt into groups. A remainder is left out.
    """
    copies = math.ceil(_DEALT_ROLLOUTS / len(groups.rewards))
    dealt = SortedGroups(np.tile(groups.rewards, copies), np.tile(groups.sizes, copies))
    totals = dealt.sizes.repeat(dealt.sizes)
    places = dealt.places()
    numbers = np.arange(len(dealt.sizes)).repeat(dealt.sizes)
    keys = numbers + np.random.default_rng(0).random(len(numbers)) / 2
    shuffled = dealt.rewards[keys.argsort()]

    estimators = [Estimator.of(name, None) for name in ("grpo", "tailrl")]
    distances = []
    for size in sizes:
        is_dealt = places < np.maximum(totals - totals % size, size)
        counts = np.maximum(dealt.sizes // size, 1)
        batch = as_batch(shuffled[is_dealt], np.minimum(dealt.sizes, size).repeat(counts))
        grpo, tailrl = (x.advantages(batch, batch.rewards).numpy() for x in estimators)
        distances.append(moved(grpo, tailrl))
    return distances


def measure(groups: SortedGroups) -> dict[int, dict[str, float]]:
    """Returns ``Preview.group_sizes``, for sizes that double up to the largest logged group."""
    sizes = doubling(int(groups.sizes.max()))[1:]
    has_signal = groups.has_signal()
    signal = [0.0] * len(sizes)
    best = distances = [math.nan] * len(sizes)
    if has_signal.any():
        rewards = groups.rewards[has_signal.repeat(groups.sizes)]
        differing = SortedGroups(rewards, groups.sizes[has_signal])
        signal, best = _exact_shares(differing, sizes)
        distances = _distances(differing, sizes)
    return {
        size: {
            "signal_share": signal[i] * float(has_signal.mean()),
            "best_share": best[i],
            "moved_from_grpo": distances[i],
        }
        for i, size in enumerate(sizes)
    }
