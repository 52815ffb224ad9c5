"""Trainers' rows, of which a rollout may have several."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._pipeline.batch import Batch
from .._pipeline.grouping import number_ids


class RolloutRows:
    """Tells which rows of a batch belong to one rollout, as the turns of an agent do.

    Rollouts are numbered in the order in which they first appear. A row that is there twice, as
    padding, counts once.

    Attributes:
        last: The row of each rollout's last step.
    """

    def __init__(self, rollouts: Sequence[Hashable], steps: np.ndarray) -> None:
        """Takes the id of each row's rollout, and the row's step within that rollout."""
        owners = number_ids(rollouts)
        self._owners = torch.from_numpy(owners)
        if not len(owners) or owners[-1] == len(owners) - 1:  # Each row is a rollout.
            self._distinct = self.last = self._owners
            return
        order = np.lexsort((steps, owners))
        ends_rollout = np.diff(owners[order], append=-1) != 0
        ends_step = ends_rollout | (np.diff(steps[order], append=-1) != 0)
        self._distinct = torch.from_numpy(order[ends_step])
        self.last = torch.from_numpy(order[ends_rollout])

    def add_up(self, per_row: Tensor) -> Tensor:
        """Returns the sum over each rollout's rows, on the CPU."""
        values = per_row.cpu()[self._distinct]
        return values.new_zeros(len(self.last)).index_add_(0, self._owners[self._distinct], values)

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
