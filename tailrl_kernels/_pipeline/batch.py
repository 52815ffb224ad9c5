"""A batch of rollouts, grouped once, for the estimator, the metrics, the log and `evaluation`."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .grouping import Grouping


class Functions(NamedTuple):
    """The reward functions whose weighted total is a rollout's reward.

    Attributes:
        scores: Grouped, with a last dimension of F functions. NaN where a function gave None.
        weights: ``[F]``.
    """

    scores: Tensor
    weights: Tensor


class Batch(NamedTuple):
    """Each tensor is on the CPU, and has an entry for each rollout in the layout of `grouping`.

    Attributes:
        grouping: Which rollouts form a group.
        rewards: Each rollout's total, as the trainer itself counts and logs it.
        mask: False leaves a rollout out: it is padding, or nothing scored it. None keeps all.
        functions: What the rewards are made of, if the trainer has several functions.
        problems: What identifies each group's problem, if that is known and needed.
        lengths: The model's own tokens. Only the length penalty needs them.
        posteriors: For the length penalty; by default the rewards. NaN exempts a rollout from it.
        answered: Whether a rollout gave an answer, if the trainer computes the posteriors.
        exact_matches: Whether that answer equals the reference, likewise. Only for metrics.
        log_chances: The log-probability of the whole reference, likewise.
        device: Where the trainer keeps its tensors, and so where a user's own estimator runs.
    """

    grouping: Grouping
    rewards: Tensor
    mask: Tensor | None = None
    functions: Functions | None = None
    problems: Sequence[Hashable] | None = None
    lengths: Tensor | None = None
    posteriors: Tensor | None = None
    answered: Tensor | None = None
    exact_matches: Tensor | None = None
    log_chances: Tensor | None = None
    device: torch.device = torch.device("cpu")

    @staticmethod
    def of_rollouts(grouping: Grouping, rewards: Tensor, **columns: Tensor | None) -> "Batch":
        """From flat tensors in the caller's order, on any device. `columns` are further fields."""
        return Batch(grouping, grouping.gather(rewards), device=rewards.device).with_columns(
            **columns
        )

    @staticmethod
    def of_functions(scores: Tensor, weights: Tensor) -> "Batch":
        """From ``[groups, N, functions]`` scores, with NaN for None, which it adds up as TRL does.

        A None adds 0 to the total, and a rollout that no function scored is left out.
        """
        groups, size, count = scores.shape
        grouping = Grouping.of_sizes(np.full(groups, size))
        functions = Functions(grouping.gather(scores.reshape(-1, count)), weights.cpu())
        totals = (functions.scores * functions.weights).nansum(-1)
        has_none = functions.scores.sum().isnan()  # Quicker than a look at each score.
        mask = ~functions.scores.isnan().all(-1) if has_none else None
        return Batch(grouping, totals, mask, functions, device=scores.device)

    def with_columns(self, **columns: Tensor | None) -> "Batch":
        """Returns a copy with further fields, which are given flat and in the caller's order."""
        grouped: dict[str, Any] = {
            name: self.grouping.gather(x) for name, x in columns.items() if x is not None
        }
        return self._replace(**grouped)

    def sizes(self) -> Tensor:
        """``[G]``: how many rollouts of each group count."""
        return self.grouping.counts(self.mask)
