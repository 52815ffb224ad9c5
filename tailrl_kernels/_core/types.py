"""The types that the public functions, the ops and the back ends pass between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

GroupIds = Tensor | np.ndarray | Sequence[str] | Sequence[int]

# Whether a back end met a bad value. A tensor is read, and so waited for, only when validating.
Flag = bool | Tensor

# The mean-based estimators, in the order of Estimator in csrc/arguments.h.
REINFORCE, RLOO, GRPO, MAXRL = range(4)


class Layout(NamedTuple):
    """How rollouts form groups. Shapes and types have been checked, but not contents."""

    offsets: Tensor | None = None
    group_ids: Tensor | None = None
    mask: Tensor | None = None
    max_group_size: int | None = None

    @property
    def is_dense(self) -> bool:
        return self.offsets is None and self.group_ids is None

    def result_shape(self, values: Tensor, groups: int) -> tuple[int, ...]:
        """The shape of a result that has one entry per group."""
        return tuple(values.shape[:-1]) if self.is_dense else (groups,)


class RLCPRResult(NamedTuple):
    """What :func:`tailrl_kernels.rlcpr_rewards` returns."""

    rewards: Tensor
    gated: Tensor
    length_threshold: Tensor
    range_threshold: Tensor


def result_dtype(*inputs: Tensor | None) -> torch.dtype:
    """float64 if any input is, else float32."""
    for values in inputs:
        if values is not None and values.dtype is torch.float64:
            return torch.float64
    return torch.float32


def largest_value(dtype: torch.dtype) -> float:
    """Magnitudes above this are bad values. The second figure is 1e30 as float32 stores it."""
    return 1e300 if dtype is torch.float64 else 1.0000000150474662e30


def lacks_float64(values: Tensor) -> bool:
    """True on devices without kernels of ours, some of which have no float64 at all."""
    return values.device.type not in ("cpu", "cuda", "meta")


def float64_device(values: Tensor) -> torch.device:
    """Where float64 scalars that go with these values are kept."""
    return torch.device("cpu") if values.device.type == "mps" else values.device
