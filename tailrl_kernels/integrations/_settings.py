"""Turns a trainer's settings into calls. Mistakes in them raise here, before any training."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._api import advantages as _advantages
from .._api.rlcpr import rlcpr_rewards
from .._core.types import RLCPRResult

ESTIMATORS = ("tailrl", "pkpo", "maxrl", "grpo", "rloo", "reinforce")
_SET_BY_THE_ADAPTER = {
    *("rewards", "posteriors", "lengths", "base_rewards"),
    *("offsets", "group_ids", "mask", "max_group_size", "validate"),
}


def _bind(function: Callable[..., Any], title: str, options: Mapping[str, Any]) -> partial[Any]:
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name not in _SET_BY_THE_ADAPTER]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"{title} has no option {unknown[0]!r}; it has {known or 'none'}")
    if "k" in known and "k" not in options:
        raise ValueError(f"{title} needs the option k")
    # These trainers average over rollouts.
    defaults = {"scale_by_group_size": True} if "scale_by_group_size" in known else {}
    return partial(function, **{**defaults, **options})


class Estimator:
    """One of the library's estimators, with its options."""

    def __init__(self, name: str, options: Mapping[str, Any] | None) -> None:
        if name not in ESTIMATORS:
            raise ValueError(f"estimator must be one of {', '.join(ESTIMATORS)}, got {name!r}")
        self._function = _bind(getattr(_advantages, f"{name}_advantage"), name, options or {})
        self._function(torch.empty(0))
        self.fewest = self._function.keywords.get("k", 1)

    def __call__(self, rewards: Tensor, group_ids: Tensor, mask: Tensor) -> Tensor:
        """A group that has lost too many rollouts for PKPO's k gets 0, and does not end the run."""
        if self.fewest > 1:
            sizes = torch.zeros_like(group_ids).index_add_(0, group_ids, mask.long())
            short = mask & (sizes[group_ids] < self.fewest)
            if short.any():
                message = f"groups with fewer than k={self.fewest} rollouts get an advantage of 0"
                warnings.warn(message, stacklevel=2)
            mask = mask & ~short
        return self._function(rewards, group_ids=group_ids, mask=mask)


def rlcpr_gate(setting: bool | Mapping[str, Any] | None) -> Callable[..., RLCPRResult] | None:
    """None when RLCPR is off. True takes its defaults, and a mapping gives options."""
    if setting is None or setting is False:
        return None
    if setting is not True and not isinstance(setting, Mapping):
        raise TypeError(f"rlcpr must be True, False or a mapping of options, got {setting!r}")
    gate = _bind(rlcpr_rewards, "rlcpr", {} if setting is True else setting)
    gate(torch.empty(0), torch.empty(0))
    return gate
