"""The types that the public functions, the ops and the back ends pass between them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

GroupIds = Tensor | np.ndarray | Sequence[str] | Sequence[int]

# Whether a back end met a bad value. A tensor is read, and so waited for, only when validating.
Flag = bool | Tensor


class Layout(NamedTuple):
    """How rollouts form groups. Shapes and types have been checked, but not contents."""

    offsets: Tensor | None = None
    group_ids: Tensor | None = None
    mask: Tensor | None = None
    max_group_size: int | None = None

    @property
    def is_dense(self) -> bool:
        """Whether the groups are the values' last dimension."""
        return is_dense(self)

    def with_mask(self, mask: Tensor | None) -> "Layout":
        """Returns the same groups with another mask. torch 2.8 cannot compile `_replace`."""
        return Layout(self.offsets, self.group_ids, mask, self.max_group_size)

    def size_bound(self, values: Tensor) -> int | None:
        """Returns the most rollouts that a group may have, whatever the batch's size, if that is
        known.
        """
        return values.shape[-1] if is_dense(self) else self.max_group_size

    def largest_size(self, values: Tensor) -> int:
        """Returns the most rollouts that a group of this batch may have."""
        bound = self.size_bound(values)
        return values.shape[-1] if bound is None else min(bound, values.shape[-1])

    def result_shape(self, values: Tensor, groups: int) -> tuple[int, ...]:
        """The shape of a result that has one entry per group."""
        return tuple(values.shape[:-1]) if self.is_dense else (groups,)


def is_dense(layout: Layout) -> bool:
    """Whether the groups are rows. Traced code calls this: torch 2.8 cannot trace the property."""
    return layout.offsets is None and layout.group_ids is None


PLAIN_ROWS = Layout()  # Dense, without a mask. The quick paths know it by its identity.


class Harmonic(NamedTuple):
    """TailRL's rank weights, 1 / survivors, and 0 where survivors / n is below the floor."""

    floor: float


class Binomial(NamedTuple):
    """PKPO's rank weights. A non-empty group smaller than k is bad."""

    k: int


class WeightTable(NamedTuple):
    """Any rank weights. The row for groups of n holds the float64 weights of 1 to n survivors.

    That row begins at ``values[starts[n]]``. A non-empty group is bad if its size has no start, or
    a negative one.
    """

    values: Tensor
    starts: Tensor


class RankOptions(NamedTuple):
    """What the rank kernels compute: the weights, and what is then done to a group's sums."""

    weights: Harmonic | Binomial | WeightTable
    center: bool
    scale_by_group_size: bool


class Divisor(IntEnum):
    """What (reward - mean) is divided by, in the order of Estimator in csrc/arguments.h."""

    REINFORCE = 0
    RLOO = 1
    GRPO = 2
    MAXRL = 3


class MomentOptions(NamedTuple):
    """Which mean-based estimator to compute. `eps` and `correction` are GRPO's."""

    divisor: Divisor
    eps: float
    correction: float


class GateOptions(NamedTuple):
    """The condition and strength of RLCPR's length penalty.

    A threshold replaces its quantile. It is float64, or int64 for lengths.
    """

    length_quantile: float
    range_quantile: float
    strength: float
    length_threshold: Tensor | None
    range_threshold: Tensor | None


class Combination(NamedTuple):
    """How reward functions are added. All is float64.

    The CPU's kernels also take None, for the functions' own scales and for weights of 1.
    """

    scales: Any  # [F, 2]: two factors, whose product is 1 / the root mean square.
    weights: Any
    center: bool


class Bins(NamedTuple):
    """Ascending float64 thresholds. A reward's bin is the number of them that it reaches."""

    thresholds: Tensor


class RLCPRResult(NamedTuple):
    """What :func:`tailrl_kernels.rlcpr_rewards` returns.

    Attributes:
        rewards: After the length penalty, in the shape of the posteriors.
        gated: Bool, in the same shape: whether the rollout's group was penalised.
        length_threshold: A float64 scalar. A gated group's rollouts are all longer.
        range_threshold: A float64 scalar. A gated group's posteriors differ by less.
    """

    rewards: Tensor
    gated: Tensor
    length_threshold: Tensor
    range_threshold: Tensor


class Diagnostics(NamedTuple):
    """What :func:`tailrl_kernels.diagnostics` returns. A metric that is not defined is NaN.

    Attributes:
        no_signal_share: A scalar: the fraction of groups whose advantages are all 0.
        effective_rollouts: A scalar: how many rollouts share a group's update. It is
            ``sum(|A|)**2 / sum(A**2)``, averaged over the groups with a signal.
        advantage_rms: A scalar: the advantages' root mean square. GRPO's is about 1.
        shaped_reward: A scalar: the mean of `rewards`.
        mean_penalty: A scalar: the mean of ``base_rewards - rewards``.
    """

    no_signal_share: Tensor
    effective_rollouts: Tensor
    advantage_rms: Tensor
    shaped_reward: Tensor
    mean_penalty: Tensor


class Summary(NamedTuple):
    """Totals over a batch of advantages: all Python numbers, or all scalars on its device."""

    rollouts: Any
    groups: Any  # That are not empty.
    with_signal: Any
    effective: Any  # Rollouts, summed over those groups.
    norm: Any  # Euclidean, of all the advantages. Not finite if a value or the layout is bad.


def result_dtype(*inputs: Tensor | None) -> torch.dtype:
    """Returns the type of a result: float64 if any input is, and else float32."""
    for values in inputs:
        if values is not None and values.dtype is torch.float64:
            return torch.float64
    return torch.float32


def float64_device(values: Tensor) -> torch.device:
    """Returns the device for float64 scalars that go with these values. Apple's GPUs hold none."""
    return torch.device("cpu") if values.device.type == "mps" else values.device
