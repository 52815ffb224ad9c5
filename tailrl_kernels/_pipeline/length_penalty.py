"""RLCPR's length penalty, as the adapters apply it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.notices import warn_once
from .._core.types import RLCPRResult
from .._ops.rlcpr import rlcpr_rewards
from .batch import Batch
from .settings import Names, bind

# Just below 1 - 1 / 1.1, so that a posterior that is a tenth above another is never tied with it.
TIE_TOLERANCE = 0.09


@dataclass(frozen=True)
class LengthPenalty:
    """`rlcpr_rewards` with its options.

    Attributes:
        names: What the trainer calls its settings.
        function: `rlcpr_rewards`, with its options bound.
        tie_tolerance: The paper calls the narrower half of a batch's groups tied, however wide they
            are. With this, a group's posteriors must also lie within this share of its largest.
        user_defines_ties: Whether the user gave a `tie_tolerance` or a `range_threshold`.
    """

    names: Names
    function: partial[RLCPRResult]
    tie_tolerance: float | None
    user_defines_ties: bool

    @staticmethod
    def of(names: Names, setting: bool | Mapping[str, Any] | None) -> "LengthPenalty | None":
        """From a setting that is a flag or a mapping of options. None if it is off."""
        if setting is None or setting is False:
            return None
        if setting is not True and not isinstance(setting, Mapping):
            raise TypeError(f"rlcpr must be True, False or a mapping of options, got {setting!r}")
        given = {} if setting is True else setting
        options = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in given.items()}
        function = bind(rlcpr_rewards, "rlcpr", options, "tie_tolerance")
        function(torch.empty(0), torch.empty(0))  # It checks the options.
        has_threshold = options.get("range_threshold") is not None
        tolerance = options.get("tie_tolerance", None if has_threshold else TIE_TOLERANCE)
        if tolerance is not None:
            tolerance = check.number("tie_tolerance", tolerance, high=1.0)
        defines_ties = "tie_tolerance" in options or has_threshold
        return LengthPenalty(names, function, tolerance, defines_ties)

    def _uses_quantile(self, *kinds: str) -> bool:
        """Whether the batch sets any of the thresholds, which are "length" and "range"."""
        return any(self.function.keywords.get(f"{kind}_threshold") is None for kind in kinds)

    def check_batch_size(self, groups: int) -> None:
        """Refuses a batch of one group, if that group would be compared with itself."""
        if groups == 1 and self._uses_quantile("length", "range"):
            raise ValueError(
                f"{self.names.rlcpr} compares each group with the rest of its batch, but a batch "
                f"has one group, so no length penalty would ever apply. Raise "
                f"{self.names.batch_size} to hold several prompts, such as 8 or more"
            )

    def apply(
        self, batch: Batch, rewards: Tensor, posteriors: Tensor, is_training: bool
    ) -> tuple[Tensor, dict[str, float]]:
        """Returns the grouped rewards less their penalties, and the metrics to log."""
        assert batch.lengths is not None
        grouping = batch.grouping
        counted = ~posteriors.isnan() if batch.mask is None else ~posteriors.isnan() & batch.mask
        self._check_posteriors(posteriors, counted)

        # The paper's rule.
        result = self.function(
            posteriors, batch.lengths, base_rewards=rewards, **grouping.keywords(counted)
        )
        is_penalized = result.gated & counted
        penalized = result.rewards

        # The trainers' stricter one.
        if self.tie_tolerance is not None:
            is_penalized &= grouping.spread(
                _are_tied(batch, posteriors, counted, self.tie_tolerance)
            )
            if batch.answered is not None:
                # A rollout without an answer gets the full penalty, so that stopping early is not
                # rewarded.
                strength = self.function.keywords.get("strength", 1.0)
                penalized = torch.where(batch.answered, penalized, rewards - strength)
        penalized = torch.where(is_penalized, penalized, rewards)

        groups = int(grouping.counts(counted).count_nonzero())
        metrics = {
            "gated_share": int(grouping.counts(is_penalized).count_nonzero()) / max(groups, 1),
            "length_threshold": result.length_threshold.item(),
            "range_threshold": result.range_threshold.item(),
            "shaped_reward": _mean(penalized, counted),
            "mean_penalty": _mean(rewards - penalized, counted),
        }
        if is_training and groups:
            longest = batch.lengths.where(counted, 0).max().item()
            self._warn_if_none_can_apply(batch, groups, longest, result)
        return penalized, {f"rlcpr/{name}": value for name, value in metrics.items()}

    def _check_posteriors(self, posteriors: Tensor, counted: Tensor) -> None:
        is_outside = counted & ((posteriors < 0) | (posteriors > 1))
        if is_outside.any():
            raise ValueError(
                f"{self.names.rlcpr} reads a posterior, which is a probability, but got "
                f"{posteriors[is_outside][0].item():g}. {self.names.posterior_advice}"
            )

    def _warn_if_none_can_apply(
        self, batch: Batch, groups: int, longest: float, result: RLCPRResult
    ) -> None:
        """Warns once if the batch's own thresholds rule out a penalty for every group."""
        names = self.names
        if groups == 1 and self._uses_quantile("length", "range"):
            cause = (
                "the batch has one group, which is compared with itself. Raise "
                f"{names.batch_size}, or give length_threshold and range_threshold"
            )
        elif self._uses_quantile("length") and result.length_threshold.item() >= longest:
            cause = (
                "most rollouts are as long as the longest, so none is above the length quantile. "
                f"Raise {names.length_limit}, lower length_quantile, or give length_threshold"
            )
        # The policy's own posteriors are equal only if its replies repeat.
        elif result.range_threshold.item() <= 0 and batch.answered is None:
            cause = (
                "the range threshold is 0, as it is when most groups' posteriors are all equal. "
                "Use a posterior that is not 0/1, raise range_quantile, or give range_threshold"
            )
        else:
            return
        warn_once(f"{names.rlcpr} can apply no length penalty to this batch: {cause}")


def _are_tied(batch: Batch, posteriors: Tensor, counted: Tensor, tolerance: float) -> Tensor:
    """``[G]``: whether a group's posteriors lie within a share of its largest.

    Where they are known, so must the probabilities of the whole reference, since a mean over many
    tokens hides one that is wrong.
    """

    def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
        return -batch.grouping.maxima(-values, counted), batch.grouping.maxima(values, counted)

    lowest, highest = extremes(posteriors)
    are_tied = highest - lowest <= tolerance * highest
    if batch.log_chances is not None:
        lowest, highest = extremes(batch.log_chances)
        are_tied &= (lowest - highest).exp() >= 1 - tolerance
    return are_tied


def _mean(values: Tensor, mask: Tensor) -> float:
    """The mean of the values that the mask keeps, or NaN if it keeps none."""
    kept = values.detach().double().numpy()[mask.numpy()]
    return float(kept.mean()) if len(kept) else torch.nan
