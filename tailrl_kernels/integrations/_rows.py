"""Trainers' rows, of which a rollout may have several."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


class RolloutRows:
    """Numbers the rollouts of a batch. A row that is there twice, as padding, counts once."""

    def __init__(self, rollouts: Sequence[Hashable], steps: Sequence[int]) -> None:
        numbers: dict[Hashable, int] = {}
        self._owners = [numbers.setdefault(rollout, len(numbers)) for rollout in rollouts]
        rows = {key: row for row, key in enumerate(zip(self._owners, steps, strict=True))}
        self._distinct = list(rows.values())
        self.last = list({owner: row for (owner, _), row in sorted(rows.items())}.values())

    def add_up(self, per_row: Tensor) -> Tensor:
        rows = per_row.new_tensor(self._distinct, dtype=torch.int64)
        owners = rows.new_tensor(self._owners)[rows]
        return per_row.new_zeros(len(self.last)).index_add_(0, owners, per_row[rows])

    def spread(self, per_rollout: Tensor) -> Tensor:
        return per_rollout[self._owners]


def in_groups_with_tokens(groups: Sequence[Hashable], lengths: Tensor) -> Tensor:
    """A group without any token is a trainer's padding."""
    real = {group for group, length in zip(groups, lengths.tolist(), strict=True) if length > 0}
    return lengths.new_tensor([group in real for group in groups], dtype=torch.bool)


def locals_of_caller(method: str) -> dict[str, Any]:
    """Those of the nearest call of a trainer's method, or none. Some hooks get no logger."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == method and "self" in frame.f_locals:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
