"""Translates verl's batches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._core.types import result_dtype
from ..._ops.tokens import broadcast_to_tokens
from ..._recipe.passes import pass_figures
from ..._recipe.rollouts import Rollouts
from .._rows import RolloutRows, in_groups_with_tokens
from .._versions import unsupported
from .settings import VerlRecipe, is_on, refuse_gdpo


@dataclass
class Step:
    """What passes between the trainer's step and the estimator, which verl tells nothing of it."""

    posteriors: Tensor | None = None  # Per row.
    answered: Tensor | None = None  # Per row.
    figures: dict[str, float] = field(default_factory=dict)
    rewards: Tensor | None = None  # Per row: the posteriors and what is added to them.


current_step: ContextVar[Step | None] = ContextVar("step", default=None)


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
    posteriors = answered = lengths = kept = None
    if recipe.by_policy:
        step = current_step.get()
        if step is None or step.posteriors is None:
            raise unsupported("verl", "algorithm.rlcpr_posterior=policy needs trainer.use_v1=True")
        posteriors = step.posteriors.to(rewards)
        rewards = posteriors + recipe.reward_weight * rewards
        if step.answered is not None:
            answered = step.answered.to(rewards.device)
            rewards = rewards + recipe.format_weight * answered
        step.rewards = rewards
    # The mask is read an extra time only where padding is likely or would do harm.
    if rows is not None or recipe.gate is not None or recipe.fewest > 1:
        lengths = mask.sum(-1, dtype=torch.int64)
        if rows is not None:
            rewards, groups = rewards[rows.last], [groups[row] for row in rows.last]
            posteriors = None if posteriors is None else posteriors[rows.last]
            answered = None if answered is None else answered[rows.last]
            lengths = rows.add_up(lengths)
        kept = in_groups_with_tokens(groups, lengths)
    return Rollouts(rewards, groups, kept, lengths, posteriors, answered)


def _log(figures: dict[str, float], rollouts: Rollouts) -> None:
    if (step := current_step.get()) is not None:
        step.figures.update(figures | pass_figures(rollouts))


def advantages_of(
    recipe: VerlRecipe, scores: Tensor, mask: Tensor, index: Any, rows: RolloutRows | None = None
) -> Tensor:
    rollouts = _rollouts(recipe, scores, mask, index, rows)
    advantages, figures = recipe.advantages(rollouts)
    _log(figures, rollouts)
    return broadcast_to_tokens(advantages if rows is None else rows.spread(advantages), mask)


@torch.no_grad()
def compute(name: str, is_ours: bool, call: Mapping[str, Any], original: Callable[[], Any]) -> Any:
    """Stands in for a function of verl's that puts advantages into a batch, given its arguments."""
    data, config = call["data"], call.get("config")
    recipe = VerlRecipe(name if is_ours else None, config)
    if is_on(config, "rlcpr_sampler") and current_step.get() is None:
        raise unsupported("verl", "algorithm.rlcpr_sampler needs trainer.use_v1=True")
    only_logs = not is_ours and recipe.gate is None and not recipe.by_policy
    if only_logs and current_step.get() is None:
        return original()
    if "response_mask" not in data.batch:
        data.batch["response_mask"] = data.batch["attention_mask"][
            :, -data.batch["responses"].shape[1] :
        ]
    scores, mask = data.batch["token_level_rewards"], data.batch["response_mask"]
    index = data.non_tensor_batch.get("uid")
    rows = rows_of(call["batch_keys"]) if "batch_keys" in call else None
    if is_ours:
        if index is not None:
            groups = index if rows is None else index[rows.last]
            recipe.check_group_size(max(call.get("num_repeat", 1), *Counter(groups).values()))
        advantages = advantages_of(recipe, scores, mask, index, rows)
        data.batch["advantages"] = data.batch["returns"] = advantages
        return data

    rollouts = _rollouts(recipe, scores, mask, index, rows)
    if only_logs:
        _log({}, rollouts)
        return original()
    refuse_gdpo(name)
    rewards, figures = recipe.shape_rewards(rollouts)
    _log(figures, rollouts)
    last_token = mask.shape[1] - 1 - mask.flip(-1).long().argmax(-1, keepdim=True)
    per_row = (rewards if rows is None else rows.spread(rewards))[:, None]
    data.batch["token_level_rewards"] = per_row.new_zeros(scores.shape).scatter_(
        1, last_token, per_row
    )
    try:
        return original()
    finally:
        data.batch["token_level_rewards"] = scores
