"""RLCPR's length penalty, as the adapters apply it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.notices import warn_once
from .._ops.diagnostics import diagnostics
from .._ops.rlcpr import rlcpr_rewards
from .rollouts import Arrangement, Rollouts
from .settings import Names, bind

# Just below 1 - 1 / 1.1, so that a posterior that is a tenth above another is never tied with it.
TIE_TOLERANCE = 0.09


class Gate:
    """`rlcpr_rewards` with its options.

    The paper calls the narrower half of a batch's groups tied, however wide they are. With a
    `tolerance`, a group's posteriors must also lie within that share of its largest.
    """

    def __init__(self, names: Names, setting: bool | Mapping[str, Any]) -> None:
        if setting is not True and not isinstance(setting, Mapping):
            raise TypeError(f"rlcpr must be True, False or a mapping of options, got {setting!r}")
        self._names, options = names, {} if setting is True else setting
        self.call = bind(rlcpr_rewards, "rlcpr", options, "tie_tolerance")
        self.call(torch.empty(0), torch.empty(0))
        self.tolerance: float | None = options.get("tie_tolerance")
        if self.tolerance is not None:
            self.tolerance = check.number("tie_tolerance", self.tolerance, high=1.0)
        self._by_quantile = [options.get(f"{x}_threshold") is None for x in ("length", "range")]
        self.says_what_is_tied = "tie_tolerance" in options or not self._by_quantile[1]

    def default_to(self, tolerance: float | None) -> None:
        """For a trainer that computes the posteriors, and so knows what their ratios mean."""
        if not self.says_what_is_tied:
            self.tolerance = tolerance

    def check_batch(self, groups: int) -> None:
        if groups == 1 and any(self._by_quantile):
            raise ValueError(
                f"{self._names.rlcpr} compares each group with the rest of its batch, but a batch "
                f"has one group, so no length penalty would ever apply. Raise "
                f"{self._names.batch_size} to hold several prompts, such as 8 or more"
            )

    def apply(
        self, base: Tensor, rollouts: Rollouts, groups: Arrangement, is_training: bool
    ) -> tuple[Tensor, dict[str, float]]:
        """The rewards, in the arrangement of `base`, and the figures to log."""
        assert rollouts.lengths is not None
        lengths, posteriors = groups.gather(rollouts.lengths), base
        judged = torch.ones_like(base, dtype=torch.bool)
        if rollouts.kept is not None:
            judged = groups.gather(rollouts.kept)
        if rollouts.posteriors is not None:
            posteriors = groups.gather(rollouts.posteriors)
            judged = judged & ~posteriors.isnan()
        outside = posteriors[judged & ((posteriors < 0) | (posteriors > 1))]
        if len(outside):
            raise ValueError(
                f"{self._names.rlcpr} reads a posterior, which is a probability, but got "
                f"{outside[0].item():g}. {self._names.posterior_advice}"
            )
        result = self.call(posteriors, lengths, base_rewards=base, mask=judged, **groups.layout)
        gated, rewards = result.gated & judged, result.rewards
        if self.tolerance is not None:
            top = groups.largest_of(posteriors, judged)
            gated &= top + groups.largest_of(-posteriors, judged) <= self.tolerance * top
            if rollouts.answered is not None:  # Or giving up would be a way to be short.
                lowest = base - self.call.keywords.get("strength", 1.0)
                rewards = torch.where(groups.gather(rollouts.answered), rewards, lowest)
        rewards = torch.where(gated, rewards, base)
        summary = diagnostics(
            torch.zeros_like(base), rewards=rewards, base_rewards=base, mask=judged, **groups.layout
        )
        present, opened = (len(groups.ids[x.reshape(-1)].unique()) for x in (judged, gated))
        figures = {
            "gated_share": opened / max(present, 1),
            "length_threshold": result.length_threshold.item(),
            "range_threshold": result.range_threshold.item(),
            "shaped_reward": summary.shaped_reward.item(),
            "mean_penalty": summary.mean_penalty.item(),
        }
        if is_training and present:
            self._warn_if_shut(present, lengths[judged].max().item(), figures)
        return rewards, {f"rlcpr/{name}": value for name, value in figures.items()}

    def _warn_if_shut(self, groups: int, longest: float, figures: dict[str, float]) -> None:
        names, by_quantile = self._names, self._by_quantile
        if groups == 1 and any(by_quantile):
            cause = (
                "the batch has one group, which is compared with itself. Raise "
                f"{names.batch_size}, or give length_threshold and range_threshold"
            )
        elif by_quantile[0] and figures["length_threshold"] >= longest:
            cause = (
                "most rollouts are as long as the longest, so none is above the length quantile. "
                f"Raise {names.length_limit}, lower length_quantile, or give length_threshold"
            )
        elif figures["range_threshold"] <= 0 and self.tolerance is None:  # Or replies repeat.
            cause = (
                "the range threshold is 0, as it is when most groups' posteriors are all equal. "
                "Use a posterior that is not 0/1, raise range_quantile, or give range_threshold"
            )
        else:
            return
        warn_once(f"the gate of {names.rlcpr} cannot open: {cause}")
