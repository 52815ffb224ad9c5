"""The rules behind a preview's verdict and its group size. docs/preview.md states them.

The thresholds were set before they were held against the experiments, and are not fitted to them.
"""

from typing import NamedTuple

import numpy as np

from ._push import SortedGroups, moved, shares_of_push

NO_SIGNAL = "no signal"
LITTLE_CHANGE = "little change"
MEDIOCRE_ANSWER = "mediocre answer"
RARE_GAINS = "rare gains"

_LEAST_SIGNAL = 0.01  # A share of the groups.
# A share of the push. Where all prompts are equally hard, the two estimators have the same expected
# gradient on 0/1 rewards, and chance alone moves 10 to 15% in groups of 8 or 16.
_LEAST_MOVED = 0.2
_MOST_OF_THE_PUSH = 0.5
_KEPT_SHARE = 0.75  # Of what the logged groups show, at the recommended size.
_FEW_GROUPS = 30


class Verdict(NamedTuple):
    """One of the four findings above, and the same in words."""

    finding: str
    text: str


def _mediocre_push(
    rewards: np.ndarray, grpo: np.ndarray, tailrl: np.ndarray
) -> tuple[float, float, float]:
    """Returns a reward, and the shares of GRPO's and TailRL's push that go to rollouts up to it.

    Of the rewards up to which GRPO spends most of its push, it is where the two differ most.
    """
    is_pushed = (grpo > 0) | (tailrl > 0)
    levels, level_of = np.unique(rewards[is_pushed], return_inverse=True)
    under_grpo, under_tailrl = (
        np.bincount(level_of, shares_of_push(x[is_pushed])).cumsum() for x in (grpo, tailrl)
    )
    at = np.where(under_grpo >= _MOST_OF_THE_PUSH, under_grpo - under_tailrl, -np.inf).argmax()
    return levels[at], under_grpo[at], under_tailrl[at]


def _on_a_signal(rewards: np.ndarray, grpo: np.ndarray, tailrl: np.ndarray) -> Verdict:
    """Returns the verdict on groups of which enough have a signal."""
    distance = moved(grpo, tailrl)
    if not distance >= _LEAST_MOVED:
        return Verdict(
            LITTLE_CHANGE,
            f"TailRL would change little. It gives {1 - distance:.0%} of its push to the same "
            "rollouts as GRPO does.",
        )
    level, under_grpo, under_tailrl = _mediocre_push(rewards, grpo, tailrl)
    if under_grpo - under_tailrl >= _LEAST_MOVED:
        return Verdict(
            MEDIOCRE_ANSWER,
            f"TailRL is worth a run. GRPO spends {under_grpo:.0%} of its push on mediocre answers, "
            f"which score {level:.4g} or less where the best score {rewards.max():.4g}, and may "
            f"settle for them. TailRL spends {under_tailrl:.0%} there. If that score is partial "
            "credit which you can remove, try that first.",
        )
    return Verdict(
        RARE_GAINS,
        f"TailRL is worth a run if you care about Best-of-k or Pass@k. It moves {distance:.0%} of "
        "GRPO's push, toward high rewards that a prompt seldom reaches. Expect about the same mean "
        "reward.",
    )


def verdict(groups: SortedGroups, grpo: np.ndarray, tailrl: np.ndarray) -> Verdict:
    """Judges whether TailRL is worth a run, from both estimators' advantages for these groups."""
    count = int(groups.has_signal().sum())
    if count < _LEAST_SIGNAL * len(groups.sizes):
        return Verdict(
            NO_SIGNAL,
            f"No estimator has a signal here. In {len(groups.sizes) - count:,} of "
            f"{len(groups.sizes):,} groups all rollouts have the same reward, and the mean reward "
            f"is {groups.rewards.mean():.3g}. Check the reward function, then try other prompts or "
            "larger groups.",
        )
    finding, text = _on_a_signal(groups.rewards, grpo, tailrl)
    if count < _FEW_GROUPS:
        text += f" Only {count} of the groups have a signal, so sample more prompts to be sure."
    return Verdict(finding, text)


def recommended_size(finding: str, by_size: dict[int, dict[str, float]]) -> int | None:
    """Returns the smallest size that keeps most of what the logged groups show, if they show any.

    Where TailRL is worth a run, it must also differ from GRPO at that size.
    """
    if finding == NO_SIGNAL:
        return None
    logged = max(by_size)
    for size, row in by_size.items():
        least = {key: _KEPT_SHARE * by_size[logged][key] for key in ("signal_share", "best_share")}
        if finding != LITTLE_CHANGE:
            least["moved_from_grpo"] = _LEAST_MOVED
        if all(row[key] >= value - 1e-9 for key, value in least.items()):  # Exact ties count.
            return size
    return logged
