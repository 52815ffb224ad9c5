"""The estimators tailrl, pkpo and maxrl for verl, which finds them by itself.

Options come from ``algorithm.<estimator>`` in verl's config, and RLCPR's from ``algorithm.rlcpr``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._api.tokens import broadcast_to_tokens
from .._core.arguments import label_ids
from .._core.types import result_dtype
from ._settings import Estimator, rlcpr_gate

__all__ = ["compute_advantage"]


def _setting(config: Any, name: str) -> Any:
    return None if config is None else config.get(name, None)


def _check_rlcpr_inputs(config: Any) -> None:
    if _setting(config, "use_kl_in_reward"):
        raise ValueError(
            "algorithm.rlcpr reads rewards as probabilities, so use_kl_in_reward must be off"
        )
    if _setting(_setting(config, "rollout_correction"), "rollout_rs"):
        raise ValueError(
            "algorithm.rlcpr reads lengths from the response mask, which "
            "rollout_correction.rollout_rs edits; turn one of them off"
        )


@torch.no_grad()
def _advantages(
    name: str,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    config: Any,
    final_rows: Sequence[int] | None = None,
) -> Tensor:
    """`final_rows` gives, for each row, the last row of its rollout: the one that counts."""
    if index is None:
        raise ValueError(f"adv_estimator={name} needs each row's group: the batch has no 'uid'")
    estimator, gate = Estimator(name, _setting(config, name)), rlcpr_gate(_setting(config, "rlcpr"))
    rewards = token_level_rewards.sum(-1, dtype=result_dtype(token_level_rewards))
    groups = torch.tensor(label_ids(index.tolist()), dtype=torch.int64, device=rewards.device)
    rows = torch.arange(len(rewards), device=rewards.device)
    final = rows if final_rows is None else rows.new_tensor(final_rows)
    counts = final == rows

    # A group without any token is padding. Its advantages are masked away in any case, so the mask
    # is read an extra time only where padding would be too few for k or would move a quantile.
    if gate is not None or estimator.fewest > 1:
        tokens = response_mask.sum(-1, dtype=torch.int64)
        counts &= torch.zeros_like(rows).index_add_(0, groups, tokens)[groups] > 0
    if gate is not None:
        _check_rlcpr_inputs(config)
        lengths = torch.zeros_like(rows).index_add_(0, final, tokens)
        rewards = gate(rewards, lengths, group_ids=groups, mask=counts).rewards
    if estimator.fewest > 1 and 0 < groups[counts].bincount(minlength=1).max() < estimator.fewest:
        raise ValueError(
            f"algorithm.pkpo.k is {estimator.fewest}, but no group has that many rollouts"
        )
    return broadcast_to_tokens(estimator(rewards, groups, counts)[final], response_mask)


def compute_advantage(
    name: str,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any = None,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """verl's estimator hook, for the estimator `name`: advantages and returns, both ``[B, T]``."""
    advantages = _advantages(name, token_level_rewards, response_mask, index, config)
    return advantages, advantages


def _for_multi_row_rollouts(name: str, data: Any, batch_keys: Sequence[str], config: Any) -> Any:
    """A row's key is ``<group>_<rollout>_<step>``. Every row gets its rollout's advantage."""
    rollouts = []
    last: dict[str, tuple[int, int]] = {}
    for row, key in enumerate(batch_keys):
        rollout, _, step = key.rpartition("_")
        if "_" not in rollout or not step.isdigit():
            raise ValueError(f"batch key {key!r} is not of the form <uid>_<session>_<step>")
        rollouts.append(rollout)
        last[rollout] = max(last.get(rollout, (-1, row)), (int(step), row))
    data.batch["advantages"] = data.batch["returns"] = _advantages(
        name,
        data.batch["token_level_rewards"],
        data.batch["response_mask"],
        data.non_tensor_batch.get("uid"),
        config,
        [last[rollout][1] for rollout in rollouts],
    )
    return data
