"""AsyncTailRLTrainer: AsyncGRPOTrainer with this library's advantages."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop

from .. import lists
from .._recipe import Names, Recipe
from .._versions import unsupported
from .card import name_the_method

_NAMES = Names(estimator="estimator", group_size="num_generations")


class _RolloutLoop(AsyncRolloutLoop):
    """TRL builds it in a process of its own, and hands it one group at a time."""

    def __init__(
        self, *arguments: Any, estimator: Any, options: dict[str, Any], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._estimator, self._options = estimator, options

    def compute_advantages(self, group: Any) -> np.ndarray:
        rewards = np.ma.masked_where(np.isnan(group.rewards), group.rewards)
        return lists.advantages([rewards], self._estimator, **self._options)[0]


class AsyncTailRLTrainer(AsyncGRPOTrainer):
    """AsyncGRPOTrainer with this library's advantages. It takes its arguments, and these.

    Args:
        estimator: As for TailRLTrainer. It goes to another process, so it must pickle.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
    """

    loop_cls = _RolloutLoop

    def __init__(
        self,
        *arguments: Any,
        estimator: str | Callable[..., Tensor] = "tailrl",
        estimator_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        for owner, name in (
            (AsyncGRPOTrainer, "loop_cls"),
            (AsyncRolloutLoop, "compute_advantages"),
        ):
            if not hasattr(owner, name):
                raise unsupported("trl", f"{owner.__name__} has no {name}")
        if not issubclass(self.loop_cls, _RolloutLoop):
            raise TypeError("loop_cls must be a subclass of AsyncTailRLTrainer.loop_cls")
        recipe = Recipe(_NAMES, estimator, estimator_options, None)
        own = {"estimator": estimator, "options": dict(estimator_options or {})}
        self._rollout_loop_kwargs: dict[str, Any] = {**super()._rollout_loop_kwargs, **own}
        name_the_method(self, recipe)
        super().__init__(*arguments, **keywords)
        recipe.check_group_size(self.args.num_generations)
