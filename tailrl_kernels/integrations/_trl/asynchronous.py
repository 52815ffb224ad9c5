"""AsyncTailRLTrainer: AsyncGRPOTrainer with this library's advantages."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop

from ..._pipeline.batch import Batch
from ..._pipeline.estimator import Estimator
from ..._pipeline.metrics import best_of_k_metrics
from ..._pipeline.pipeline import Pipeline
from ..._pipeline.settings import Names, options_of, refuse_unknown_keywords
from ..._reward_log import Problem, RewardLog, prompt_hash
from .._versions import unsupported
from .card import name_the_method

_NAMES = Names(estimator="estimator", group_size="num_generations")
_RECENT_GROUPS = 64


class _RolloutLoop(AsyncRolloutLoop):
    """TRL's rollout loop, with our advantages. It runs in a process of its own, a group at a time.

    So there is no batch, and `batch_scale` takes its scale from the most recent groups.
    """

    def __init__(
        self, *arguments: Any, estimator: Any, options: dict[str, Any], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        chosen = Estimator.of(estimator, options)
        self._batch_scale = chosen.batch_scale
        self._pipeline = Pipeline(_NAMES, replace(chosen, batch_scale=False))
        self._squares: deque[float] = deque(maxlen=_RECENT_GROUPS)
        self._scored: tuple[Any, Any] = None, None
        self._log = RewardLog(self.config.output_dir)
        self._has_logged = False

    async def _calculate_rewards(self, group: Any) -> np.ndarray:
        by_function = await super()._calculate_rewards(group)
        self._scored = group, by_function  # `compute_advantages` is given only their sum.
        return by_function

    def _add_to_log(self, group: Any, batch: Batch, names: list[str]) -> None:
        """Logs a group. The loop knows no step, so the policy's version stands for it."""
        version = self.model_version
        if not self._has_logged:
            self._log.start(max(version - 1, 0))
            self._has_logged = True
        problem = Problem(group.row_index, prompt_hash(group.prompts[0]))
        self._log.add("train", version, batch._replace(problems=[problem]), names)

    def compute_advantages(self, group: Any) -> np.ndarray:
        """Returns one group's advantages. This is TRL's hook."""
        is_scored_here = self._scored[0] is group
        by_function = self._scored[1] if is_scored_here else group.rewards[None]
        scores = torch.tensor(by_function.T[None], dtype=torch.float64)
        batch = Batch.of_functions(scores, scores.new_ones(len(by_function)))
        self._add_to_log(group, batch, self.reward_func_names if is_scored_here else ["reward"])
        advantages, metrics = self._pipeline.advantages(batch)
        self._push_metrics(best_of_k_metrics(batch))
        if self._batch_scale and advantages.any():  # TRL drops the other groups.
            self._squares.append(metrics["tailrl/advantage_rms"] ** 2)
            advantages /= fmean(self._squares) ** 0.5
        return advantages.numpy()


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
            (AsyncRolloutLoop, "_calculate_rewards"),
            (AsyncRolloutLoop, "_push_metrics"),
            (AsyncRolloutLoop, "model_version"),
        ):
            if not hasattr(owner, name):
                raise unsupported("trl", f"{owner.__name__} has no {name}")
        if not issubclass(self.loop_cls, _RolloutLoop):
            raise TypeError("loop_cls must be a subclass of AsyncTailRLTrainer.loop_cls")
        known = options_of(AsyncTailRLTrainer.__init__, 1) + options_of(
            AsyncGRPOTrainer.__init__, 1
        )
        refuse_unknown_keywords(type(self).__name__, keywords, known)
        pipeline = Pipeline(_NAMES, Estimator.of(estimator, estimator_options))
        ours = {"estimator": estimator, "options": dict(estimator_options or {})}
        self._rollout_loop_kwargs: dict[str, Any] = {**super()._rollout_loop_kwargs, **ours}
        name_the_method(self, pipeline)
        super().__init__(*arguments, **keywords)
        pipeline.check_group_size(self.args.num_generations)
