"""What all adapters share. An adapter only turns its trainer's batch into `Rollouts`.

Mistakes in the settings raise when a Recipe is made, before any training.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.notices import warn_once, was_given
from .._core.types import Layout
from .._ops.diagnostics import diagnostics
from .._ops.scales import normalize_advantages
from ..objectives import Objective
from . import registry
from .gate import Gate
from .rollouts import Arrangement, Rollouts
from .settings import Names, bind

_GRPO, _PKPO, _MAXRL = (registry.ESTIMATORS[name] for name in ("grpo", "pkpo", "maxrl"))
_LINEAR = registry.ESTIMATORS["reinforce"], registry.ESTIMATORS["rloo"]
_SCALE = "the scale of the advantages"


class Recipe:
    """An estimator and RLCPR's gate, with their options.

    Args:
        estimator: None where the trainer applies one of its own after `shape_rewards`.
        lowers_rewards: The trainer's settings that can make a reward negative.

    Attributes:
        normalizes: Whether the advantages are divided by the batch's root mean square.
        loss_terms: The settings of the trainer's KL and entropy terms, if those are on and the
            user's settings ask for GRPO's scale.
    """

    def __init__(
        self,
        names: Names,
        estimator: str | Callable[..., Tensor] | None,
        options: Mapping[str, Any] | None,
        rlcpr: bool | Mapping[str, Any] | None,
        lowers_rewards: Sequence[str] = (),
    ) -> None:
        self._names = names
        self.gate = None if rlcpr is None or rlcpr is False else Gate(names, rlcpr)
        self.fewest, self._need, self._negative_cause = 1, "", ""
        self.normalizes, self._knows_its_size = False, False
        self.loss_terms: Sequence[str] = ()
        self._estimator: Any = None
        if estimator is None:
            self.title = "grpo"  # Or whichever the trainer has.
            return
        self.title = estimator if isinstance(estimator, str) else registry.describe(estimator)
        options = options or {}
        self._estimator = bind(registry.resolve(estimator), self.title, options, "batch_scale")
        self.normalizes = check.flag("batch_scale", options.get("batch_scale", False))
        function = self._estimator.func
        if self._is_ours:
            self._estimator(torch.empty(0))
        if function is _PKPO:
            self.fewest = self._estimator.keywords["k"]
            self._need = f"k is {self.fewest}"
        if isinstance(objective := self._estimator.keywords.get("weights"), Objective):
            self.fewest, self.title = objective._fewest, repr(objective)
            self._need = f"{objective!r} needs groups of {self.fewest}"
        causes = [*lowers_rewards, *[names.rlcpr] * (self.gate is not None)]
        if function is _MAXRL and causes:
            self._negative_cause = (
                f"{names.estimator}=maxrl needs rewards of at least 0, and {' and '.join(causes)} "
                "can make them negative. Use tailrl, which is MaxRL on 0/1 rewards and takes any"
            )
            warn_once(self._negative_cause)

    @property
    def _is_ours(self) -> bool:
        return registry.is_ours(self._estimator)

    @property
    def ignores_shifts(self) -> bool:
        """Whether it is known that a constant added to a group's rewards changes nothing."""
        is_centred = self._estimator.keywords.get("center", True)
        return self._is_ours and is_centred and self._estimator.func not in (_PKPO, _MAXRL)

    @property
    def suits_the_cpu(self) -> bool:
        """A user's own function, or a tensor among the options, may belong to another device."""
        calls = [self._estimator, *([self.gate.call] if self.gate else [])]
        options = [value for call in calls for value in (*call.args, *call.keywords.values())]
        is_ours = self._estimator.func in registry.ESTIMATORS.values() or isinstance(
            self._estimator.keywords.get("weights"), Objective
        )
        return is_ours and all(value.is_cpu for value in options if isinstance(value, Tensor))

    def settings(self) -> dict[str, Any]:
        """In plain values, to compare with those of a run that is resumed."""

        def described(call: Any) -> dict[str, str]:
            return {key: registry.describe(value) for key, value in sorted(call.keywords.items())}

        return {
            "estimator": self._estimator and self.title,
            "estimator_options": self._estimator and described(self._estimator),
            "batch_scale": self.normalizes,
            "rlcpr": self.gate and described(self.gate.call),
            "tie_tolerance": self.gate and self.gate.tolerance,
        }

    def check_group_size(self, size: int) -> None:
        """For the size that the trainer is set to. A batch may have lost some of those rollouts."""
        self._knows_its_size, name = True, self._names.group_size
        if self.fewest > size:
            raise ValueError(f"{self._need}, but {name} is {size}: no group has that many rollouts")
        if size == 1 and (self.gate is not None or self._compares_rollouts):
            raise ValueError(
                f"{name} is 1, so every group has one rollout and nothing to compare it with, and "
                "the run would learn nothing from it. Raise it, to 8 for example"
            )

    @property
    def _compares_rollouts(self) -> bool:
        return bool(self._estimator) and (self.ignores_shifts or self._estimator.func is _MAXRL)

    def check_batch_size(self, groups: int) -> None:
        """For the number of groups that the trainer is set to put in a batch."""
        if self.gate is not None:
            self.gate.check_batch(groups)
        if groups == 1 and self.normalizes and self._estimator.func not in (_GRPO, *_LINEAR):
            raise ValueError(
                f"{self.title} is to be divided by its batch's scale, but a batch has one group, "
                f"and on 0/1 rewards the result is then GRPO. Raise {self._names.batch_size} to "
                "hold several prompts"
            )

    def _shaped(
        self, rollouts: Rollouts, groups: Arrangement, is_training: bool
    ) -> tuple[Tensor, dict[str, float]]:
        rewards = groups.without_noise(rollouts)
        if self.gate is None:
            return rewards, {}
        return self.gate.apply(rewards, rollouts, groups, is_training)

    def shape_rewards(self, rollouts: Rollouts) -> tuple[Tensor, dict[str, float]]:
        """The rewards after the gate, and its figures."""
        groups = Arrangement(rollouts.groups, rollouts.rewards.device)
        rewards, figures = self._shaped(rollouts, groups, True)
        return groups.scatter(rewards), figures

    def advantages(
        self, rollouts: Rollouts, is_training: bool = True
    ) -> tuple[Tensor, dict[str, float]]:
        """Each rollout's advantage, and the figures to log."""
        groups = Arrangement(rollouts.groups, rollouts.rewards.device)
        are_all_alone = groups.largest == self.fewest == 1 < len(groups.ids)
        if are_all_alone and is_training and not self._knows_its_size:
            self.check_group_size(1)
        rewards, figures = self._shaped(rollouts, groups, is_training)
        kept = None if rollouts.kept is None else groups.gather(rollouts.kept)
        advantages = self._estimate(rewards, groups, kept)
        if self.normalizes:
            advantages = normalize_advantages(advantages, mask=kept)
        summary = diagnostics(advantages, mask=kept, **groups.layout)
        names = ("no_signal_share", "effective_rollouts", "advantage_rms")
        values = torch.stack([getattr(summary, name) for name in names]).tolist()
        figures |= {f"tailrl/{name}": value for name, value in zip(names, values, strict=True)}
        if self.loss_terms and is_training and values[-1] > 0:
            self._report_scale(values[-1], rewards, {"mask": kept, **groups.layout})
        return groups.scatter(advantages), figures

    def _report_scale(self, scale: float, rewards: Tensor, layout: dict[str, Any]) -> None:
        if self.normalizes or self._estimator.func is _GRPO or was_given(_SCALE):
            return
        if grpos := diagnostics(_GRPO(rewards, **layout), **layout).advantage_rms.item():
            warn_once(
                f"{self.title} does not divide by each group's standard deviation. So on this "
                f"batch, the loss's term for {' and '.join(self.loss_terms)} weighs "
                f"{grpos / scale:.3g} times as much as it would under GRPO. "
                f"{self._names.batch_scale} restores GRPO's scale",
                _SCALE,
            )

    def _estimate(self, rewards: Tensor, groups: Arrangement, kept: Tensor | None) -> Tensor:
        """A group that has lost too many rollouts for its k gets 0, and does not end the run."""
        every = torch.ones_like(rewards, dtype=torch.bool)
        if self.fewest > 1:
            kept = every if kept is None else kept
            short = kept & (groups.counts(kept) < self.fewest)
            if short.any():
                least = f"k={self.fewest}" if "k" in self._estimator.keywords else self.fewest
                warn_once(f"groups with fewer than {least} rollouts get an advantage of 0")
            kept = kept & ~short
        if self._negative_cause and ((rewards < 0) & (every if kept is None else kept)).any():
            raise ValueError(f"a reward is negative: {self._negative_cause}")
        if all(registry.takes(self._estimator, name) for name in Layout._fields):
            result = self._estimator(rewards, mask=kept, **groups.layout)
        else:  # A user's own function may know only ids.
            rewards, mask = rewards.reshape(-1), (every if kept is None else kept).reshape(-1)
            result = self._estimator(rewards, group_ids=groups.ids, mask=mask)
        if not isinstance(result, Tensor) or result.shape != rewards.shape:
            raise TypeError(f"{self.title} must return a tensor in the shape of its rewards")
        return result.reshape(groups.shape)
