"""What all adapters share. An adapter only turns its trainer's batch into a `Batch`.

The steps are: add up the reward functions, apply the length penalty and that for a missing answer,
estimate, and scale. Mistakes in the settings raise when a Pipeline is made or checked, before any
training.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.notices import warn_once, was_given
from .._ops.baselines import grpo_advantage
from .._ops.diagnostics import summarize
from .._ops.scales import normalize_advantages
from . import registry
from .batch import Batch
from .estimator import Estimator
from .length_penalty import LengthPenalty
from .rewards import lifted, missing_answers, normalized_rewards, summed_rewards
from .settings import Names

_SCALE_NOTICE = "the scale of the advantages"
_DIAGNOSTICS = ("tailrl/no_signal_share", "tailrl/effective_rollouts", "tailrl/advantage_rms")


@dataclass(frozen=True)
class Pipeline:
    """An estimator and a length penalty, with what they must know of the trainer's settings.

    Attributes:
        names: What the trainer calls its settings.
        estimator: None where the trainer applies one of its own, after `penalized_rewards`.
        length_penalty: None if it is off.
        format_weight: What a rollout without an answer loses, if another of its group has one.
        normalize_then_sum: Whether the reward functions are put on a common scale.
        loss_terms: The settings of the trainer's KL and entropy terms, if those are on and the
            user's settings ask for GRPO's scale.
        lowers_rewards: The trainer's settings that can make a reward negative.
    """

    names: Names
    estimator: Estimator | None
    length_penalty: LengthPenalty | None = None
    format_weight: float = 0.0
    normalize_then_sum: bool = False
    loss_terms: Sequence[str] = ()
    lowers_rewards: Sequence[str] = ()

    def __post_init__(self) -> None:
        cause = self._why_rewards_may_be_refused()
        if cause:
            warn_once(cause)

    def with_tie_tolerance(self, tolerance: float | None) -> "Pipeline":
        """Returns a copy whose length penalty has this `tie_tolerance`."""
        assert self.length_penalty is not None
        return replace(self, length_penalty=replace(self.length_penalty, tie_tolerance=tolerance))

    def settings(self) -> dict[str, Any]:
        """Returns the settings as plain values, to compare with those of a run that is resumed."""

        def described(function: partial[Any]) -> dict[str, str]:
            return {name: registry.describe(x) for name, x in sorted(function.keywords.items())}

        estimator, penalty = self.estimator, self.length_penalty
        return {
            "estimator": estimator and estimator.title,
            "estimator_options": estimator and described(estimator.function),
            "batch_scale": estimator is not None and estimator.batch_scale,
            "rlcpr": penalty and described(penalty.function),
            "tie_tolerance": penalty and penalty.tie_tolerance,
        }

    def check_group_size(self, size: int) -> None:
        """Refuses the group size that the trainer is set to, if it is too small to learn from."""
        estimator = self.estimator
        name = self.names.group_size
        if estimator is not None and estimator.traits.least_group > size:
            raise ValueError(
                f"{estimator.title} needs groups of {estimator.traits.least_group}, but {name} is "
                f"{size}: no group has that many rollouts"
            )
        compares_rollouts = estimator is not None and estimator.traits.is_centred
        if size == 1 and (compares_rollouts or self.length_penalty is not None):
            raise ValueError(
                f"{name} is 1, so every group has one rollout and nothing to compare it with, and "
                "the run would learn nothing from it. Raise it, to 8 for example"
            )

    def check_groups_of(self, batch: Batch) -> None:
        """Refuses a batch of lone rollouts. For an adapter that is not told the group size."""
        if batch.grouping.largest == 1 < batch.grouping.count:
            self.check_group_size(1)

    def check_batch_size(self, groups: int) -> None:
        """Refuses the number of groups that the trainer is set to put in a batch, if it must."""
        if self.length_penalty is not None:
            self.length_penalty.check_batch_size(groups)
        estimator = self.estimator
        if groups == 1 and estimator and estimator.batch_scale and not estimator.traits.is_baseline:
            raise ValueError(
                f"{estimator.title} is to be divided by its batch's scale, but a batch has one "
                f"group, and on 0/1 rewards the result is then GRPO. Raise {self.names.batch_size} "
                "to hold several prompts"
            )

    def warn_of_a_loss_by_sequence(self, setting: str, default: str) -> None:
        """Warns once of a loss that the user chose, and that averages each rollout's tokens."""
        if self.estimator is not None and not self.estimator.traits.is_baseline:
            warn_once(
                f"{setting} divides each advantage by its rollout's length, so the gradient is not "
                f"that of {self.estimator.title}: a short, safe answer can be pushed harder than "
                f"the best one. The default, {default}, does not"
            )

    def penalized_rewards(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """Returns the rewards after any penalties, in the caller's order, and their metrics."""
        rewards, metrics = self._rewards(batch, is_training=True)
        return batch.grouping.scatter(rewards), metrics

    def advantages(self, batch: Batch, is_training: bool = True) -> tuple[Tensor, dict[str, float]]:
        """Returns the advantages, in the caller's order and on the CPU, and the metrics to log."""
        estimator = self.estimator
        assert estimator is not None
        rewards, metrics = self._rewards(batch, is_training)
        self._check_signs(batch, rewards)
        advantages = estimator.advantages(batch, rewards)
        if estimator.batch_scale:
            advantages = normalize_advantages(advantages, mask=batch.mask)
        metrics |= _diagnostics(batch, advantages)
        if is_training and self.loss_terms:
            self._report_scale(estimator, batch, rewards, metrics["tailrl/advantage_rms"])
        return batch.grouping.scatter(advantages), metrics

    def _rewards(self, batch: Batch, is_training: bool) -> tuple[Tensor, dict[str, float]]:
        """Returns the grouped rewards that the estimator ranks, and any penalty's metrics."""
        rewards = totals = summed_rewards(batch)
        if self.normalize_then_sum and self.estimator is not None:
            rewards = normalized_rewards(batch, center=self.estimator.traits.ignores_shifts)

        # No penalty may make a reward negative for an estimator that would refuse it.
        refuses_negative = bool(self.estimator and not self.estimator.traits.takes_negative_rewards)
        metrics: dict[str, float] = {}
        if self.length_penalty is not None:
            posteriors = totals if batch.posteriors is None else batch.posteriors
            penalized, metrics = self.length_penalty.apply(batch, rewards, posteriors, is_training)
            rewards = lifted(batch, rewards, penalized) if refuses_negative else penalized
        if self.format_weight and batch.answered is not None:
            lowered = torch.where(missing_answers(batch), rewards - self.format_weight, rewards)
            rewards = lowered.maximum(rewards.clamp(max=0)) if refuses_negative else lowered
        return rewards, metrics

    def _why_rewards_may_be_refused(self) -> str:
        """Names the settings that can make rewards negative, if the estimator takes no such."""
        if self.estimator is None or self.estimator.traits.takes_negative_rewards:
            return ""
        causes = self.lowers_rewards
        if not causes:
            return ""
        return (
            f"{self.names.estimator}=maxrl needs rewards of at least 0, and {' and '.join(causes)} "
            "can make them negative. Use tailrl, which is MaxRL on 0/1 rewards and takes any"
        )

    def _check_signs(self, batch: Batch, rewards: Tensor) -> None:
        """Raises for a negative reward that the settings caused, and the estimator would refuse."""
        cause = self._why_rewards_may_be_refused()
        if cause:
            is_negative = rewards < 0 if batch.mask is None else (rewards < 0) & batch.mask
            if is_negative.any():
                raise ValueError(f"a reward is negative: {cause}")

    def _report_scale(
        self, estimator: Estimator, batch: Batch, rewards: Tensor, rms: float
    ) -> None:
        """Says once how much more the loss's other terms weigh than they would under GRPO."""
        has_grpos_scale = estimator.batch_scale or estimator.traits.divides_by_spread
        if has_grpos_scale or not rms > 0 or was_given(_SCALE_NOTICE):
            return
        under_grpo = grpo_advantage(rewards, **batch.grouping.keywords(batch.mask))
        grpos_rms = _diagnostics(batch, under_grpo)["tailrl/advantage_rms"]
        if grpos_rms:
            warn_once(
                f"{estimator.title} does not divide by each group's standard deviation. So on this "
                f"batch, the loss's term for {' and '.join(self.loss_terms)} weighs "
                f"{grpos_rms / rms:.3g} times as much as it would under GRPO. "
                f"{self.names.batch_scale} restores GRPO's scale",
                _SCALE_NOTICE,
            )


def _diagnostics(batch: Batch, advantages: Tensor) -> dict[str, float]:
    """Returns the metrics of ``diagnostics`` that describe advantages, under their logged names."""
    layout = batch.grouping.layout(batch.mask)
    values = summarize(advantages.detach(), layout, None, None, False).tolist()
    return dict(zip(_DIAGNOSTICS, values, strict=False))
