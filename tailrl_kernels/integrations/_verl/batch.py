"""Translates verl's batches."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core.types import result_dtype
from ..._ops.tokens import broadcast_to_tokens
from ..._pipeline.batch import Batch
from ..._pipeline.grouping import Grouping
from ..._pipeline.metrics import answer_metrics, best_of_k_metrics
from .._rows import RolloutRows, in_groups_with_tokens, row_totals
from .._versions import unsupported
from .settings import Settings, is_on, refuse_gdpo


@dataclass
class Step:
    """What passes between the trainer's step and the estimator, which verl tells nothing of it."""

    is_padding: Tensor | None = None  # Per row, as are the other tensors.
    posteriors: Tensor | None = None
    answers: dict[str, Tensor] = field(default_factory=dict)  # Further columns of a Batch.
    rewards: Tensor | None = None  # The posteriors and the reward function's share.
    batch: Batch | None = None  # As the estimator got it.
    metrics: dict[str, float] = field(default_factory=dict)


current_step: ContextVar[Step | None] = ContextVar("step", default=None)


def rows_of(keys: Sequence[str]) -> RolloutRows:
    """Tells the rows' rollouts from their keys, which are ``<group>_<rollout>_<step>``."""
    if all(key.endswith("_0") and "_" in key[:-2] for key in keys):  # Each rollout has one step.
        return RolloutRows(keys, np.zeros(len(keys), np.int64))
    parts = [key.rpartition("_") for key in keys]
    for key, (rollout, _, step) in zip(keys, parts, strict=True):
        if "_" not in rollout or not step.isdigit():
            raise ValueError(f"batch key {key!r} is not of the form <uid>_<session>_<step>")
    return RolloutRows([part[0] for part in parts], np.array([int(part[2]) for part in parts]))


def _rewards(settings: Settings, scores: Tensor, step: Step | None) -> Tensor:
    """Returns each row's reward, on the CPU. With the policy's posteriors, `step` gets it too."""
    totals = row_totals(scores).cpu()
    if not settings.by_policy:
        return totals
    if step is None or step.posteriors is None:
        raise unsupported("verl", "algorithm.rlcpr_posterior=policy needs trainer.use_v1=True")
    step.rewards = step.posteriors.to(totals) + settings.reward_weight * totals
    return step.rewards


def batch_of(
    settings: Settings, scores: Tensor, mask: Tensor, index: Any, rows: RolloutRows | None = None
) -> Batch:
    """Groups verl's rows. A rollout has the reward of its last row, and the tokens of all.

    Args:
        settings: Ours.
        scores: ``[B, T]``, verl's ``token_level_rewards``.
        mask: ``[B, T]``, its ``response_mask``.
        index: ``[B]``, each row's group.
        rows: Which rows form a rollout. By default each is one.
    """
    if index is None:
        raise ValueError("tailrl_kernels needs each row's group, but the batch has no 'uid'")
    pipeline = settings.pipeline
    step = current_step.get()
    columns = {"rewards": _rewards(settings, scores, step)}
    if step is not None:
        if step.is_padding is not None:
            columns["mask"] = ~step.is_padding
        if step.posteriors is not None:
            columns["posteriors"] = step.posteriors.to(columns["rewards"])
        columns |= step.answers
    if rows is not None:
        columns = {name: column[rows.last] for name, column in columns.items()}
        index = np.asarray(index, dtype=object)[rows.last.numpy()]

    # Only the default trainer marks its padding. Elsewhere that is a group without tokens, and the
    # mask is read for it where padding is likely or would do harm.
    needs_many = pipeline.estimator is not None and pipeline.estimator.traits.least_group > 1
    has_penalty = pipeline.length_penalty is not None
    finds_padding = "mask" not in columns and (rows is not None or needs_many or has_penalty)
    if finds_padding or has_penalty:
        lengths = mask.sum(-1, dtype=torch.int64)
        columns["lengths"] = lengths if rows is None else rows.add_up(lengths)
    batch = Batch.of_rollouts(Grouping.of_ids(index), **columns)._replace(device=scores.device)
    return batch._replace(mask=in_groups_with_tokens(batch)) if finds_padding else batch


def _log(metrics: dict[str, float], batch: Batch) -> None:
    """Hands the metrics and the batch's Best-of-k to the trainer's step, if there is one."""
    step = current_step.get()
    if step is not None:
        step.batch = batch
        step.metrics.update(metrics | best_of_k_metrics(batch) | answer_metrics(batch))


def _by_row(per_rollout: Tensor, rows: RolloutRows | None, scores: Tensor) -> Tensor:
    """Gives each row its rollout's value, on the device of the scores."""
    per_row = per_rollout if rows is None else rows.spread(per_rollout)
    return per_row.to(scores.device, result_dtype(scores))


def advantages_of(
    settings: Settings, batch: Batch, scores: Tensor, mask: Tensor, rows: RolloutRows | None = None
) -> Tensor:
    """Returns ``[B, T]`` advantages for what `batch_of` made of the same arguments, and logs."""
    advantages, metrics = settings.pipeline.advantages(batch)
    _log(metrics, batch)
    return broadcast_to_tokens(_by_row(advantages, rows, scores), mask)


def _on_last_tokens(per_row: Tensor, mask: Tensor) -> Tensor:
    """Returns ``[B, T]`` zeros, with each row's value at the last token that its mask keeps."""
    last_token = mask.shape[1] - 1 - mask.flip(-1).long().argmax(-1, keepdim=True)
    return per_row.new_zeros(mask.shape).scatter_(1, last_token, per_row[:, None])


@torch.no_grad()
def compute(name: str, is_ours: bool, call: Mapping[str, Any], original: Callable[[], Any]) -> Any:
    """Stands in for a function of verl's that puts advantages into a batch, given its arguments."""
    data = call["data"]
    config = call.get("config")
    settings = Settings.of(name if is_ours else None, config)
    if is_on(config, "rlcpr_sampler") and current_step.get() is None:
        raise unsupported("verl", "algorithm.rlcpr_sampler needs trainer.use_v1=True")
    only_logs = not is_ours and not settings.changes_rewards
    if only_logs and current_step.get() is None:
        return original()
    if "response_mask" not in data.batch:
        response_length = data.batch["responses"].shape[1]
        data.batch["response_mask"] = data.batch["attention_mask"][:, -response_length:]
    scores, mask = data.batch["token_level_rewards"], data.batch["response_mask"]
    rows = rows_of(call["batch_keys"]) if "batch_keys" in call else None
    batch = batch_of(settings, scores, mask, index=data.non_tensor_batch.get("uid"), rows=rows)

    if is_ours:
        settings.pipeline.check_group_size(max(call.get("num_repeat", 1), batch.grouping.largest))
        advantages = advantages_of(settings, batch, scores, mask, rows)
        data.batch["advantages"] = data.batch["returns"] = advantages
        return data
    if only_logs:
        _log({}, batch)
        return original()

    # verl's own estimator, on our rewards.
    refuse_gdpo(name)
    rewards, metrics = settings.pipeline.penalized_rewards(batch)
    _log(metrics, batch)
    data.batch["token_level_rewards"] = _on_last_tokens(_by_row(rewards, rows, scores), mask)
    try:
        return original()
    finally:
        data.batch["token_level_rewards"] = scores
