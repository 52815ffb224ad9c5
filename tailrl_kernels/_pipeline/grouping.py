"""Which rollouts of a batch form a group. Adapters and readers work this out once, here."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.types import Layout


def number_ids(ids: Sequence[Hashable] | np.ndarray) -> np.ndarray:
    """Returns a number for each id. They count from 0, in the order in which ids first appear."""
    ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
    distinct = dict.fromkeys(ids)
    if len(distinct) == len(ids):
        return np.arange(len(ids))
    numbers = dict(zip(distinct, itertools.count()))
    return np.fromiter(map(numbers.__getitem__, ids), np.int64, len(ids))


@dataclass(frozen=True)
class Grouping:
    """The cheapest layout that a batch has: dense if its groups have one size, or else offsets.

    Values are *grouped* once `gather` has put them into that layout. All tensors are on the CPU.

    Attributes:
        sizes: ``[G]``, the rollouts of each group, with those that a mask leaves out.
        largest: The largest of the sizes.
        offsets: ``[G + 1]``, or None if grouped values are dense, as ``[G, largest]``.
        order: Where the caller has each grouped rollout, or None if their order is the same.
    """

    sizes: Tensor
    largest: int
    offsets: Tensor | None
    order: Tensor | None

    @staticmethod
    def of_sizes(sizes: np.ndarray, order: Tensor | None = None) -> "Grouping":
        """For groups that follow each other, with the given int64 sizes."""
        largest = int(sizes.max(initial=0))
        # The estimators take a dense [B, 1] for a mistake, and warn of it.
        is_dense = largest > 1 and sizes.min() == largest
        offsets = None if is_dense else torch.from_numpy(np.append(0, sizes.cumsum()))
        return Grouping(torch.from_numpy(sizes), largest, offsets, order)

    @staticmethod
    def of_numbers(numbers: np.ndarray) -> "Grouping":
        """From the number of each rollout's group, which counts from 0."""
        is_in_order = (numbers[1:] >= numbers[:-1]).all()
        order = None if is_in_order else torch.from_numpy(numbers.argsort(kind="stable"))
        return Grouping.of_sizes(np.bincount(numbers), order)

    @staticmethod
    def of_ids(ids: Sequence[Hashable] | np.ndarray) -> "Grouping":
        """From any id for each rollout. Groups are in the order in which they first appear."""
        return Grouping.of_numbers(number_ids(ids))

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.sizes)

    def layout(self, mask: Tensor | None = None) -> Layout:
        """The layout of grouped values, as the ops take it."""
        bound = None if self.offsets is None else self.largest
        return Layout(offsets=self.offsets, mask=mask, max_group_size=bound)

    def keywords(self, mask: Tensor | None = None) -> dict[str, Any]:
        """The layout of grouped values, as the public functions take it."""
        if self.offsets is None:
            return {"mask": mask}
        return {"mask": mask, "offsets": self.offsets, "max_group_size": self.largest}

    def gather(self, values: Tensor) -> Tensor:
        """Groups the caller's values, whose first dimension has an entry for each rollout."""
        values = values.cpu() if self.order is None else values.cpu()[self.order]
        if self.offsets is None:
            return values.reshape(self.count, self.largest, *values.shape[1:])
        return values

    def scatter(self, values: Tensor) -> Tensor:
        """Undoes `gather`: returns one value for each rollout, flat and in the caller's order."""
        flat = values.reshape(-1)
        return flat if self.order is None else torch.empty_like(flat).scatter_(0, self.order, flat)

    def numbers(self) -> Tensor:
        """The number of each grouped rollout's group, flat."""
        return torch.repeat_interleave(self.sizes)

    def spread(self, per_group: Tensor) -> Tensor:
        """Gives each rollout its group's value, in a shape that broadcasts to the grouped one."""
        if self.offsets is None:
            return per_group[:, None]
        return per_group.repeat_interleave(self.sizes)

    def counts(self, flags: Tensor | None) -> Tensor:
        """``[G]``: how many rollouts of each group have the flag. With None, all have it."""
        if flags is None:
            return self.sizes
        if self.offsets is None:
            return flags.sum(-1)
        return torch.nn.functional.pad(flags.cumsum(0), (1, 0))[self.offsets].diff()

    def maxima(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """``[G]``: each group's largest float that the mask keeps, or -inf if there is none."""
        kept = values if mask is None else values.where(mask, -torch.inf)
        if self.offsets is None:
            return kept.amax(-1)
        return torch.segment_reduce(kept, "max", offsets=self.offsets, unsafe=True)
