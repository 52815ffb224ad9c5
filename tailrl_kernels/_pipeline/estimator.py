"""An estimator with its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.notices import warn_once
from .._core.types import Layout
from . import registry
from .batch import Batch
from .registry import Traits
from .settings import bind


@dataclass(frozen=True)
class Estimator:
    """Made by `Estimator.of`, which refuses bad options.

    Attributes:
        title: What messages, checkpoints and model cards call it.
        function: The advantage function, with its options bound.
        traits: What is known of it with those options.
        batch_scale: Whether its advantages are to be divided by the batch's root mean square.
        takes_offsets: False for a user's own function that knows only `group_ids`.
        runs_on_the_cpu: False if it may hold tensors of the trainer's device.
    """

    title: str
    function: partial[Tensor]
    traits: Traits
    batch_scale: bool
    takes_offsets: bool
    runs_on_the_cpu: bool

    @staticmethod
    def of(given: str | Callable[..., Tensor], options: Mapping[str, Any] | None) -> "Estimator":
        """From anything that `registry.resolve` takes, and a user's options."""
        options = options or {}
        is_plain = isinstance(options, dict) and all(
            type(name) is str and type(value) in (bool, int, float)
            for name, value in options.items()
        )
        if is_plain and isinstance(given, str) and given in registry.ESTIMATORS:
            return _built_in(given, **options)
        return _build(given, options)

    def advantages(self, batch: Batch, rewards: Tensor) -> Tensor:
        """Returns the grouped advantages of grouped rewards, before any `batch_scale`."""
        grouping = batch.grouping
        mask = self._without_small_groups(batch)
        keywords = grouping.keywords(mask)
        given = rewards
        if not self.takes_offsets:
            given = rewards.reshape(-1)
            mask = torch.ones_like(given, dtype=torch.bool) if mask is None else mask.reshape(-1)
            keywords = {"group_ids": grouping.numbers(), "mask": mask}
        if not self.runs_on_the_cpu:
            given = given.to(batch.device)
            keywords |= {
                k: v.to(batch.device) for k, v in keywords.items() if isinstance(v, Tensor)
            }
        result = self.function(given, **keywords)
        if not isinstance(result, Tensor) or result.shape != given.shape:
            raise TypeError(f"{self.title} must return a tensor in the shape of its rewards")
        return result.cpu().reshape(rewards.shape)

    def _without_small_groups(self, batch: Batch) -> Tensor | None:
        """Masks the groups that have lost too many rollouts, so that they do not end the run."""
        least = self.traits.least_group
        if least == 1:
            return batch.mask
        sizes = batch.sizes()
        is_small = (sizes > 0) & (sizes < least)
        if not is_small.any():
            return batch.mask
        named = f"k={least}" if "k" in self.function.keywords else least
        warn_once(f"groups with fewer than {named} rollouts get an advantage of 0")
        mask = batch.grouping.spread(~is_small).expand(batch.rewards.shape)
        return mask if batch.mask is None else mask & batch.mask


def _build(given: str | Callable[..., Tensor], options: Mapping[str, Any]) -> Estimator:
    title = given if isinstance(given, str) else registry.describe(given)
    function = bind(registry.resolve(given), title, options, "batch_scale")
    if registry.is_ours(function):
        function(torch.empty(0))  # It checks the options.
    objective = registry.objective_of(function)
    values = (*function.args, *function.keywords.values())
    is_built_in = function.func in registry.ESTIMATORS.values() or objective is not None
    return Estimator(
        title=title if objective is None else repr(objective),
        function=function,
        traits=registry.traits_of(function),
        batch_scale=check.flag("batch_scale", options.get("batch_scale", False)),
        takes_offsets=all(registry.takes(function, name) for name in Layout._fields),
        runs_on_the_cpu=is_built_in and all(x.is_cpu for x in values if isinstance(x, Tensor)),
    )


@lru_cache(64, typed=True)
def _built_in(name: str, /, **options: Any) -> Estimator:
    """Builds each only once. Some adapters are told their settings anew at every step."""
    return _build(name, options)
