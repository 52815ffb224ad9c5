"""Trainers' rows, of which a rollout may have several."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._pipeline.batch import Batch


class RolloutRows:
    """Tells which rows of a batch belong to one rollout, as the turns of an agent do.

    Rollouts are numbered in the order in which they first appear. A row that is there twice, as
    padding, counts once.

    Attributes:
        last: The row of each rollout's last step.
    """

    def __init__(self, rollouts: Sequence[Hashable], steps: Sequence[int]) -> None:
        """Takes the id of each row's rollout, and the row's step within that rollout."""
        numbers: dict[Hashable, int] = {}
        self._owners = [numbers.setdefault(rollout, len(numbers)) for rollout in rollouts]
        rows = {key: row for row, key in enumerate(zip(self._owners, steps, strict=True))}
        self._distinct = list(rows.values())
        self.last = list({owner: row for (owner, _), row in sorted(rows.items())}.values())

    def add_up(self, per_row: Tensor) -> Tensor:
        """Returns the sum over each rollout's rows."""
        rows = per_row.new_tensor(self._distinct, dtype=torch.int64)
        owners = rows.new_tensor(self._owners)[rows]
        return per_row.new_zeros(len(self.last)).index_add_(0, owners, per_row[rows])

    def spread(self, per_rollout: Tensor) -> Tensor:
        """Gives each row the value of its rollout."""
        return per_rollout[self._owners]


def row_totals(token_rewards: Tensor) -> Tensor:
    """Adds up ``[B, T]`` rewards by row. Integers become float64, which does not round them."""
    is_narrow = token_rewards.is_floating_point() and token_rewards.dtype is not torch.float64
    is_narrow |= token_rewards.dtype is torch.bool
    return token_rewards.sum(-1, dtype=torch.float32 if is_narrow else torch.float64)


def in_groups_with_tokens(batch: Batch) -> Tensor:
    """Returns whether each grouped rollout is of a group that has any token to train on."""
    assert batch.lengths is not None
    has_tokens = batch.grouping.counts(batch.lengths > 0) > 0
    return batch.grouping.spread(has_tokens).expand(batch.lengths.shape)


def locals_of_caller(method: str) -> dict[str, Any]:
    """Returns the local variables of the nearest call of a trainer's method, or none.

    Some trainers give their hooks neither the batch nor a logger.
    """
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method and "self" in frame.f_locals:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
