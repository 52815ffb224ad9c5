"""What all adapters share. An adapter only turns its trainer's batch into `Rollouts`.

Mistakes in the settings raise when a Recipe is made, before any training.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._api import registry
from .._api.diagnostics import diagnostics
from .._api.rank import rank_advantage
from .._api.rlcpr import rlcpr_rewards
from .._api.scales import normalize_advantages
from .._core.notices import warn_once
from .._core.types import Layout, RLCPRResult
from ..objectives import Objective

_SET_BY_THE_ADAPTER = {"posteriors", "lengths", "base_rewards", "validate", *Layout._fields}


class Names(NamedTuple):
    """What a trainer's user calls things, for messages."""

    estimator: str
    group_size: str
    rlcpr: str = ""  # These are for a trainer that has the gate.
    batch_size: str = ""
    length_limit: str = ""
    posterior_advice: str = ""


class Rollouts(NamedTuple):
    """One entry per rollout."""

    rewards: Tensor
    groups: Sequence[Hashable]
    kept: Tensor | None = None
    lengths: Tensor | None = None  # The model's own tokens. Only the gate needs them.
    posteriors: Tensor | None = None  # By default the rewards. NaN keeps one out of the gate.


class _Arrangement:
    """The cheapest layout that a batch has: dense if its groups are equal, or else offsets."""

    def __init__(self, groups: Sequence[Hashable], device: torch.device) -> None:
        seen: dict[Hashable, int] = {}
        self.numbers = np.array([seen.setdefault(g, len(seen)) for g in groups], dtype=np.int64)
        sizes = np.bincount(self.numbers)
        self.largest, self.shape, self.order = int(sizes.max(initial=0)), (len(groups),), None
        self.layout: dict[str, Any] = {}
        if self.largest > 1 and sizes.min() == self.largest:
            self.shape = (len(sizes), self.largest)  # type: ignore[assignment]
        else:
            offsets = torch.from_numpy(np.pad(sizes.cumsum(), (1, 0))).to(device)
            self.layout = {"offsets": offsets, "max_group_size": self.largest}
        if (np.diff(self.numbers) < 0).any():
            self.order = torch.from_numpy(self.numbers.argsort(kind="stable")).to(device)
        self.ids = torch.from_numpy(np.sort(self.numbers)).to(device)

    def gather(self, values: Tensor) -> Tensor:
        return (values if self.order is None else values[self.order]).reshape(self.shape)

    def scatter(self, values: Tensor) -> Tensor:
        flat = values.reshape(-1)
        return flat if self.order is None else torch.empty_like(flat).scatter_(0, self.order, flat)

    def counts(self, flags: Tensor) -> Tensor:
        """For each rollout, how many of its group have the flag."""
        totals = torch.zeros_like(self.ids).index_add_(0, self.ids, flags.reshape(-1).long())
        return totals[self.ids].view(self.shape)


def _options_of(function: Callable[..., Any], skip: int) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _bind(function: Callable[..., Any], title: str, options: Mapping[str, Any]) -> partial[Any]:
    if not isinstance(options, Mapping):
        raise TypeError(f"the options of {title} must be a mapping, got {options!r}")
    own: list[str] = []
    hidden = _SET_BY_THE_ADAPTER
    if isinstance(function, partial) and function.func is rank_advantage:
        # A weight function's further parameters are options too.
        weights, hidden = function.keywords["weights"], hidden | {"weights"}
        own = _options_of(weights, 2) if callable(weights) else []
        if given := {name: options[name] for name in own if name in options}:
            function = partial(function, weights=partial(weights, **given))
    known = [name for name in _options_of(function, 1) if name not in hidden]
    if unknown := [name for name in options if name not in known + own]:
        raise ValueError(f"{title} has no option {unknown[0]!r}; it has {known + own or 'none'}")
    parameters = inspect.signature(function).parameters
    for name in known:
        if parameters[name].default is inspect.Parameter.empty and name not in options:
            raise ValueError(f"{title} needs the option {name}")
    # These trainers average over rollouts. A choice that a user's own partial has made stands.
    chosen = {"scale_by_group_size": True} if "scale_by_group_size" in known else {}
    chosen |= function.keywords if isinstance(function, partial) else {}
    return partial(function, **chosen | {k: v for k, v in options.items() if k not in own})


def _gate_for(setting: bool | Mapping[str, Any] | None) -> partial[RLCPRResult] | None:
    if setting is None or setting is False:
        return None
    if setting is not True and not isinstance(setting, Mapping):
        raise TypeError(f"rlcpr must be True, False or a mapping of options, got {setting!r}")
    gate = _bind(rlcpr_rewards, "rlcpr", {} if setting is True else setting)
    gate(torch.empty(0), torch.empty(0))
    return gate


class Recipe:
    """An estimator and RLCPR's gate, with their options.

    Args:
        estimator: None where the trainer applies one of its own after `shape_rewards`.
        lowers_rewards: The trainer's settings that can make a reward negative.
    """

    def __init__(
        self,
        names: Names,
        estimator: str | Callable[..., Tensor] | None,
        options: Mapping[str, Any] | None,
        rlcpr: bool | Mapping[str, Any] | None,
        lowers_rewards: Sequence[str] = (),
    ) -> None:
        self._names, self.gate = names, _gate_for(rlcpr)
        self.fewest, self._need, self._negative_cause = 1, "", ""
        self.normalizes = False  # Divide the advantages by the batch's root mean square.
        if estimator is None:
            return
        self.title = estimator if isinstance(estimator, str) else registry.describe(estimator)
        self._estimator = _bind(registry.resolve(estimator), self.title, options or {})
        function = self._estimator.func
        if function in registry.ESTIMATORS.values() or function is rank_advantage:
            self._estimator(torch.empty(0))
        if function is registry.ESTIMATORS["pkpo"]:
            self.fewest = self._estimator.keywords["k"]
            self._need = f"k is {self.fewest}"
        if isinstance(objective := self._estimator.keywords.get("weights"), Objective):
            self.fewest, self.title = objective._fewest, repr(objective)
            self._need = f"{objective!r} needs groups of {self.fewest}"
        causes = [*lowers_rewards, *[names.rlcpr] * (self.gate is not None)]
        if function is registry.ESTIMATORS["maxrl"] and causes:
            self._negative_cause = (
                f"{names.estimator}=maxrl needs rewards of at least 0, and {' and '.join(causes)} "
                "can make them negative. Use tailrl, which is MaxRL on 0/1 rewards and takes any"
            )
            warn_once(self._negative_cause)

    @property
    def suits_the_cpu(self) -> bool:
        """A user's own function, or a tensor among the options, may belong to another device."""
        calls = [self._estimator, *filter(None, [self.gate])]
        options = [value for call in calls for value in (*call.args, *call.keywords.values())]
        is_ours = self._estimator.func in registry.ESTIMATORS.values() or isinstance(
            self._estimator.keywords.get("weights"), Objective
        )
        return is_ours and all(value.is_cpu for value in options if isinstance(value, Tensor))

    def settings(self) -> dict[str, Any]:
        """In plain values, to compare with those of a run that is resumed."""
        options = self._estimator.keywords
        return {
            "estimator": self.title,
            "estimator_options": {key: registry.describe(options[key]) for key in sorted(options)},
            "rlcpr": None
            if self.gate is None
            else {k: registry.describe(v) for k, v in self.gate.keywords.items()},
        }

    def check_group_size(self, size: int) -> None:
        """For the size that the trainer is set to. A batch may have lost some of those rollouts."""
        if self.fewest > size:
            raise ValueError(
                f"{self._need}, but {self._names.group_size} is {size}: no group has that "
                "many rollouts"
            )
        if size == 1:
            warn_once(
                f"{self._names.group_size} is 1, so every group has one rollout and nothing to "
                "compare it with: its advantage is 0 and the run learns nothing. Raise it"
            )

    def shape_rewards(self, rollouts: Rollouts) -> tuple[Tensor, dict[str, float]]:
        """The rewards after the gate, and its figures."""
        groups = _Arrangement(rollouts.groups, rollouts.rewards.device)
        rewards, figures = self._apply_gate(rollouts, groups, True)
        return groups.scatter(rewards), figures

    def advantages(
        self, rollouts: Rollouts, is_training: bool = True
    ) -> tuple[Tensor, dict[str, float]]:
        """Each rollout's advantage, and the figures to log."""
        groups = _Arrangement(rollouts.groups, rollouts.rewards.device)
        if groups.largest == 1 and is_training and self.fewest == 1:
            self.check_group_size(1)
        rewards, figures = self._apply_gate(rollouts, groups, is_training)
        kept = None if rollouts.kept is None else groups.gather(rollouts.kept)
        advantages = self._estimate(rewards, groups, kept)
        if self.normalizes:
            advantages = normalize_advantages(advantages, mask=kept)
        summary = diagnostics(advantages, mask=kept, **groups.layout)
        names = ("no_signal_share", "effective_rollouts", "advantage_rms")
        values = torch.stack([getattr(summary, name) for name in names]).tolist()
        figures |= {f"tailrl/{name}": value for name, value in zip(names, values, strict=True)}
        return groups.scatter(advantages), figures

    def _estimate(self, rewards: Tensor, groups: _Arrangement, kept: Tensor | None) -> Tensor:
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

    def _apply_gate(
        self, rollouts: Rollouts, groups: _Arrangement, is_training: bool
    ) -> tuple[Tensor, dict[str, float]]:
        base = groups.gather(rollouts.rewards)
        if self.gate is None:
            return base, {}
        assert rollouts.lengths is not None
        lengths, posteriors = groups.gather(rollouts.lengths), base
        judged = (
            torch.ones_like(base, dtype=torch.bool)
            if rollouts.kept is None
            else groups.gather(rollouts.kept)
        )
        if rollouts.posteriors is not None:
            posteriors = groups.gather(rollouts.posteriors)
            judged = judged & ~posteriors.isnan()
        outside = posteriors[judged & ((posteriors < 0) | (posteriors > 1))]
        if len(outside):
            raise ValueError(
                f"{self._names.rlcpr} reads a posterior, which is a probability, but got "
                f"{outside[0].item():g}. {self._names.posterior_advice}"
            )
        result = self.gate(posteriors, lengths, base_rewards=base, mask=judged, **groups.layout)
        summary = diagnostics(
            torch.zeros_like(base),
            rewards=result.rewards,
            base_rewards=base,
            mask=judged,
            **groups.layout,
        )
        present, gated = (len(groups.ids[x.reshape(-1)].unique()) for x in (judged, result.gated))
        figures = {
            "gated_share": gated / max(present, 1),
            "length_threshold": result.length_threshold.item(),
            "range_threshold": result.range_threshold.item(),
            "shaped_reward": summary.shaped_reward.item(),
            "mean_penalty": summary.mean_penalty.item(),
        }
        if is_training and present:
            self._warn_if_shut(present, lengths[judged].max().item(), figures)
        rewards = torch.where(judged, result.rewards, base)
        return rewards, {f"rlcpr/{name}": value for name, value in figures.items()}

    def _warn_if_shut(self, groups: int, longest: float, figures: dict[str, float]) -> None:
        assert self.gate is not None
        names, given = self._names, self.gate.keywords
        by_quantile = [given.get(f"{kind}_threshold") is None for kind in ("length", "range")]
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
        elif figures["range_threshold"] <= 0:
            cause = (
                "the range threshold is 0, as it is when most groups' posteriors are all equal. "
                "Use a posterior that is not 0/1, raise range_quantile, or give range_threshold"
            )
        else:
            return
        warn_once(f"the gate of {names.rlcpr} cannot open: {cause}")
