"""`attach`, and the adapter that it gives a GRPOTrainer: its advantages, metrics and records."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._pipeline.batch import Batch
from ..._pipeline.estimator import Estimator
from ..._pipeline.length_penalty import LengthPenalty
from ..._pipeline.pipeline import Pipeline
from ..._reward_log import Problem
from .. import _stored
from .._versions import unsupported
from .card import name_the_method
from .config import check_config_agrees
from .installation import check_hooks_fit, install_hooks
from .loss_check import LossCheck
from .monitor import Monitor
from .rollouts import LatestRollouts
from .settings import NAMES, check_trainer, checked_bounds, with_trls_scaling

Trainer = TypeVar("Trainer")


def attach(
    trainer: Trainer,
    estimator: str | Callable[..., Tensor] = "tailrl",
    *,
    estimator_options: Mapping[str, Any] | None = None,
    rlcpr: bool | Mapping[str, Any] = False,
    rlcpr_posterior: str | None = None,
    reward_bounds: Mapping[str, Sequence[float]] | None = None,
) -> Trainer:
    """Gives a GRPOTrainer this library's advantages, length penalty, metrics and log of rewards.

    If a subclass keeps these advantages from its loss, the first step raises, before any update.

    Args:
        trainer: An instance of GRPOTrainer or of a subclass, which has not begun to train.
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, or your own:
            a weight function, an advantage function, or the import path of either. With
            ``"native"`` the advantages stay TRL's own, for a baseline that logs the same figures.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or a mapping of options, to apply RLCPR's length penalty over the whole batch.
            The options are those of ``rlcpr_rewards``, and ``tie_tolerance``, which is None for
            the paper's rule.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors. By default
            they are the total reward.
        reward_bounds: The lowest and highest possible score of reward functions, by name. They go
            into the log, for the intervals of ``curve`` and ``compare``, and change no reward.

    Returns:
        The same trainer, which is changed in place.
    """
    adapter = Adapter(estimator, estimator_options, rlcpr, rlcpr_posterior, reward_bounds)
    adapter.attach_to(trainer)
    return trainer


class Adapter:
    """This library's part of one trainer. It takes `attach`'s options, and `hooks` calls it.

    It is made before its trainer where possible, so that a bad option fails before a model loads.
    """

    def __init__(
        self,
        estimator: Any,
        estimator_options: Any,
        rlcpr: Any,
        rlcpr_posterior: str | None,
        reward_bounds: Any,
    ) -> None:
        is_native = estimator == "native"
        if is_native and (estimator_options or rlcpr is not False):
            raise ValueError("estimator='native' takes no estimator_options, and needs rlcpr=False")
        self.pipeline = Pipeline(
            NAMES,
            estimator=None if is_native else Estimator.of(estimator, estimator_options),
            length_penalty=LengthPenalty.of(NAMES, rlcpr),
        )
        self._options = {
            "estimator": estimator,
            "estimator_options": estimator_options,
            "rlcpr": rlcpr,
            "rlcpr_posterior": rlcpr_posterior,
            "reward_bounds": reward_bounds,
        }
        self._posterior = rlcpr_posterior
        self.scores: Tensor | None = None  # [rollouts, functions], of all ranks' latest batch.

    def attach_to(self, trainer: Any) -> None:
        """Checks a trainer, and then hooks it. One that is refused stays as it was."""
        name = type(trainer).__name__
        if hasattr(trainer, "_tailrl"):
            raise ValueError(f"tailrl_kernels is already attached to this {name}")
        check_hooks_fit(trainer)
        if trainer.is_in_train or trainer.state.global_step > 0:
            raise ValueError(
                f"this {name} has begun to train, with its own advantages. Attach to a new "
                "trainer, and resume that from a checkpoint"
            )
        check_config_agrees(trainer.args, self._options)
        if self._options["estimator"] == "grpo" and trainer.args.scale_rewards != "group":
            # As in TRL, it then divides by no group's spread.
            plain = Estimator.of("reinforce", self._options["estimator_options"])
            self.pipeline = replace(self.pipeline, estimator=plain)
        self.pipeline = with_trls_scaling(self.pipeline, trainer.args)
        bounds = checked_bounds(self._options["reward_bounds"] or {}, trainer.reward_func_names)
        check_trainer(trainer, self.pipeline, self._posterior)

        self.trainer = trainer
        self.monitor = Monitor(trainer, bounds)
        self.rollouts = LatestRollouts(trainer)
        self.loss_check = LossCheck(trainer, compares=self.pipeline.estimator is not None)
        self.name_the_method()
        trainer._tailrl = self
        install_hooks(trainer)

    def name_the_method(self) -> None:
        """Puts the settings on the model card."""
        name_the_method(self.trainer, self.pipeline)

    def settings(self) -> dict[str, Any]:
        """Returns the settings that a checkpoint records."""
        return self.pipeline.settings() | {
            "rlcpr_posterior": self._posterior,
            "normalize_then_sum": self.pipeline.normalize_then_sum,
        }

    def save_into(self, checkpoint: Path) -> None:
        """Adds this library's files to a checkpoint."""
        _stored.save(checkpoint, self.settings())

    def start_training(self, checkpoint: Path | None) -> None:
        """Prepares a new run, or one that resumes from a checkpoint."""
        if checkpoint is not None:
            self.resume_from(checkpoint, _stored.Record(checkpoint))
        self.monitor.start_training(checkpoint)

    def resume_from(self, checkpoint: Path, record: _stored.Record) -> None:
        """Prepares to resume, and warns of settings that have changed."""
        penalty = self.pipeline.length_penalty
        if penalty is not None:
            self.pipeline = self.pipeline.with_tie_tolerance(record.tie_tolerance(penalty))
        self.name_the_method()
        record.warn_of_changes(self.settings())

    def start_batch(self, inputs: Any) -> list[Problem]:
        """Returns the problem of each group, and takes the rows' numbers out of `inputs`.

        It comes before TRL's step, which may edit the prompts and must not see those numbers.
        """
        self.rollouts.clear()
        self.scores = None
        return self.monitor.problems_of(inputs, self._group_size())

    def keep_scores(self, by_function: Tensor) -> Tensor:
        """Keeps the reward functions' scores, and returns those that TRL is to see."""
        self.scores = by_function
        return by_function

    def finish_batch(self, output: dict[str, Any], problems: list[Problem]) -> None:
        """Measures the batch that TRL's step has returned, and replaces its advantages."""
        trainer = self.trainer
        accelerator = trainer.accelerator
        completions = self.rollouts.completions
        has_advantages = "advantages" in output and "advantages" in trainer._logs
        if completions is None or self.scores is None or not has_advantages:
            raise unsupported("trl", "it no longer derives 'advantages' from _calculate_rewards")
        if len(self.scores) != len(completions) * accelerator.num_processes:
            raise unsupported(
                "trl", "_calculate_rewards no longer returns the rewards of all ranks"
            )
        if not self.rollouts.are_rows_of(output["completion_ids"]):
            raise RuntimeError(
                "something has patched GRPOTrainer's step to drop or reorder rollouts after they "
                "are scored, so they would get each other's advantages. Do that in a subclass, "
                "after super()._generate_and_score_completions"
            )

        # Group the rollouts of all ranks.
        lengths = None
        if self.pipeline.length_penalty is not None:
            local = torch.from_numpy(np.array(self.rollouts.lengths(), dtype=np.int64))
            lengths = accelerator.gather(local.to(accelerator.device)).cpu()
        batch = self.batch(self.scores, lengths)._replace(problems=problems)

        # Measure them.
        is_training = trainer.model.training
        if is_training:
            self.log_later(self.monitor.add_training_batch(batch))
        else:
            self.monitor.add_evaluation_batch(batch)

        # Put our advantages in the place of TRL's: in the loss, and in its table of completions.
        if self.pipeline.estimator is not None:
            advantages, metrics = self.pipeline.advantages(batch, is_training)
            self.log_later(metrics)
            by_rank = advantages.view(accelerator.num_processes, -1)
            output["advantages"] = by_rank[accelerator.process_index].to(self.scores)
            _replace_latest(trainer._logs["advantages"], advantages.tolist())
        self.loss_check.add_copy(output)

    def batch(self, by_function: Tensor, lengths: Tensor | None) -> Batch:
        """Groups TRL's ``[rollouts, functions]`` rewards."""
        posteriors = None
        if self._posterior is not None:
            posteriors = by_function[:, self.trainer.reward_func_names.index(self._posterior)]
        scores = by_function.view(-1, self._group_size(), by_function.shape[1])
        batch = Batch.of_functions(scores, self.trainer.reward_weights)
        return batch.with_columns(lengths=lengths, posteriors=posteriors)

    def log_later(self, metrics: dict[str, float]) -> None:
        """Hands metrics to TRL, which averages them until it next logs."""
        pending = self.trainer._metrics["train" if self.trainer.model.training else "eval"]
        for name, value in metrics.items():
            pending[name].append(value)

    def _group_size(self) -> int:
        """Returns the rollouts of a prompt. Older releases evaluate with as many as they train."""
        trainer = self.trainer
        if trainer.model.training:
            return trainer.num_generations
        return getattr(trainer, "num_generations_eval", trainer.num_generations)


def _replace_latest(logged: deque[float], values: list[float]) -> None:
    """Overwrites the last entries of one of TRL's logs, which keep a limited number."""
    if len(values) >= len(logged):
        logged.clear()
    else:
        for _ in values:
            logged.pop()
    logged.extend(values)
