"""Translates verl's settings and batches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._api.registry import ESTIMATORS
from ..._api.tokens import broadcast_to_tokens
from ..._core import arguments as check
from ..._core.notices import warn_once
from ..._core.types import result_dtype
from .._recipe import Names, Recipe, Rollouts
from .._rows import RolloutRows, in_groups_with_tokens
from .._versions import unsupported, warn_if_untested

_NAMES = Names(
    estimator="algorithm.adv_estimator",
    rlcpr="algorithm.rlcpr",
    group_size="actor_rollout_ref.rollout.n",
    batch_size="data.train_batch_size",
    length_limit="data.max_response_length",
    posterior_advice="Have the policy supply it with +algorithm.rlcpr_posterior=policy",
)
_OF_THE_POLICY = ("rlcpr_reward_weight", "rlcpr_score", "rlcpr_drop_bad_answers")


@dataclass
class Step:
    """What passes between the trainer's step and the estimator, which verl tells nothing of it."""

    posteriors: Tensor | None = None  # Per row.
    figures: dict[str, float] = field(default_factory=dict)
    rewards: Tensor | None = None  # Per row: the posteriors and what is added to them.


current_step: ContextVar[Step | None] = ContextVar("step", default=None)


def setting(config: Any, *path: str) -> Any:
    """In plain Python values. None where it is not set."""
    for name in path:
        config = None if config is None else config.get(name, None)
    if type(config).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        return OmegaConf.to_container(config, resolve=True)
    return config


def uses_policy_posteriors(config: Any) -> bool:
    source = setting(config, "rlcpr_posterior")
    if source not in (None, "reward", "policy"):
        raise ValueError(f"algorithm.rlcpr_posterior must be reward or policy, got {source!r}")
    return source == "policy"


def _check_rlcpr(config: Any) -> None:
    if setting(config, "use_kl_in_reward"):
        raise ValueError(
            "algorithm.rlcpr reads rewards as probabilities, so use_kl_in_reward must be off"
        )
    edits_masks = not setting(config, "rollout_correction", "bypass_mode")
    if setting(config, "rollout_correction", "rollout_rs") and edits_masks:
        raise ValueError(
            "algorithm.rlcpr reads lengths from the response mask, which "
            "rollout_correction.rollout_rs edits outside bypass_mode; turn one of them off"
        )


class VerlRecipe(Recipe):
    """With `name` None, for an estimator of verl's own."""

    def __init__(self, name: str | None, config: Any) -> None:
        warn_if_untested("verl")
        options = setting(config, name if name and name in ESTIMATORS else "estimator_options")
        if name in ESTIMATORS and options is None:
            options = setting(config, "estimator_options")
        lowering = ["algorithm.use_kl_in_reward"] * bool(setting(config, "use_kl_in_reward"))
        super().__init__(_NAMES, name, options, setting(config, "rlcpr"), lowering)
        if name is not None and setting(config, "gdpo_reward_keys"):
            warn_once(
                f"algorithm.gdpo_reward_keys has no effect on {name}, which ranks the total score"
            )
        self.by_policy, weight = (
            uses_policy_posteriors(config),
            setting(config, "rlcpr_reward_weight"),
        )
        for key in _OF_THE_POLICY:
            if setting(config, key) is not None and not self.by_policy:
                raise ValueError(f"algorithm.{key} needs algorithm.rlcpr_posterior=policy")
        self.reward_weight = check.number("algorithm.rlcpr_reward_weight", weight or 0)
        if self.gate is not None or self.by_policy:
            _check_rlcpr(config)
            if setting(config, "filter_groups", "enable"):
                warn_once(
                    "algorithm.filter_groups drops groups of equal rewards before any estimator, "
                    "and those are the groups that algorithm.rlcpr is for. Turn it off"
                )


def refuse_gdpo(name: str) -> None:
    if name == "gdpo":
        raise ValueError("adv_estimator=gdpo reads rewards of its own, so RLCPR cannot shape them")


def check_settings(config: Any, name: str | None, is_default_trainer: bool) -> None:
    """Before any worker starts. `name` is None for an estimator of verl's own."""
    algorithm = config.algorithm
    recipe = VerlRecipe(name, algorithm)
    recipe.check_group_size(config.actor_rollout_ref.rollout.n)
    if recipe.gate is not None or recipe.by_policy:
        refuse_gdpo(algorithm.adv_estimator)
    has_sampler = setting(algorithm, "rlcpr_sampler") not in (None, False)
    for key, is_set in (
        ("rlcpr_posterior=policy", recipe.by_policy),
        ("rlcpr_sampler", has_sampler),
    ):
        if is_set and not is_default_trainer:
            raise unsupported("verl", f"algorithm.{key} needs trainer.use_v1=True")


def rows_of(keys: Sequence[str]) -> RolloutRows:
    """A row's key is ``<group>_<rollout>_<step>``."""
    parts = [key.rpartition("_") for key in keys]
    for key, (rollout, _, step) in zip(keys, parts, strict=True):
        if "_" not in rollout or not step.isdigit():
            raise ValueError(f"batch key {key!r} is not of the form <uid>_<session>_<step>")
    return RolloutRows([part[0] for part in parts], [int(part[2]) for part in parts])


def _rollouts(
    recipe: VerlRecipe, scores: Tensor, mask: Tensor, index: Any, rows: RolloutRows | None
) -> Rollouts:
    """A rollout has the reward of its last row, and the tokens of all."""
    if index is None:
        raise ValueError("tailrl_kernels needs each row's group, but the batch has no 'uid'")
    rewards, groups = scores.sum(-1, dtype=result_dtype(scores)), list(index)
    posteriors = lengths = kept = None
    if recipe.by_policy:
        step = current_step.get()
        if step is None or step.posteriors is None:
            raise unsupported("verl", "algorithm.rlcpr_posterior=policy needs trainer.use_v1=True")
        posteriors = step.posteriors.to(rewards)
        rewards = step.rewards = posteriors + recipe.reward_weight * rewards
    # The mask is read an extra time only where padding is likely or would do harm.
    if rows is not None or recipe.gate is not None or recipe.fewest > 1:
        lengths = mask.sum(-1, dtype=torch.int64)
        if rows is not None:
            rewards, groups = rewards[rows.last], [groups[row] for row in rows.last]
            posteriors = None if posteriors is None else posteriors[rows.last]
            lengths = rows.add_up(lengths)
        kept = in_groups_with_tokens(groups, lengths)
    return Rollouts(rewards, groups, kept, lengths, posteriors)


def _log(figures: Mapping[str, float]) -> None:
    if (step := current_step.get()) is not None:
        step.figures.update(figures)


def advantages_of(
    recipe: VerlRecipe, scores: Tensor, mask: Tensor, index: Any, rows: RolloutRows | None = None
) -> Tensor:
    advantages, figures = recipe.advantages(_rollouts(recipe, scores, mask, index, rows))
    _log(figures)
    return broadcast_to_tokens(advantages if rows is None else rows.spread(advantages), mask)


@torch.no_grad()
def compute(name: str, is_ours: bool, call: Mapping[str, Any], original: Callable[[], Any]) -> Any:
    """Stands in for a function of verl's that puts advantages into a batch, given its arguments."""
    data, config = call["data"], call.get("config")
    recipe = VerlRecipe(name if is_ours else None, config)
    if setting(config, "rlcpr_sampler") not in (None, False) and current_step.get() is None:
        raise unsupported("verl", "algorithm.rlcpr_sampler needs trainer.use_v1=True")
    if not is_ours and recipe.gate is None and not recipe.by_policy:
        return original()
    if "response_mask" not in data.batch:
        data.batch["response_mask"] = data.batch["attention_mask"][
            :, -data.batch["responses"].shape[1] :
        ]
    scores, mask = data.batch["token_level_rewards"], data.batch["response_mask"]
    index = data.non_tensor_batch.get("uid")
    rows = rows_of(call["batch_keys"]) if "batch_keys" in call else None
    if is_ours:
        if recipe.fewest > 1 and index is not None:
            groups = index if rows is None else index[rows.last]
            recipe.check_group_size(max(call.get("num_repeat", 1), *Counter(groups).values()))
        advantages = advantages_of(recipe, scores, mask, index, rows)
        data.batch["advantages"] = data.batch["returns"] = advantages
        return data

    refuse_gdpo(name)
    rewards, figures = recipe.shape_rewards(_rollouts(recipe, scores, mask, index, rows))
    _log(figures)
    last_token = mask.shape[1] - 1 - mask.flip(-1).long().argmax(-1, keepdim=True)
    per_row = (rewards if rows is None else rows.spread(rewards))[:, None]
    data.batch["token_level_rewards"] = per_row.new_zeros(scores.shape).scatter_(
        1, last_token, per_row
    )
    try:
        return original()
    finally:
        data.batch["token_level_rewards"] = scores
