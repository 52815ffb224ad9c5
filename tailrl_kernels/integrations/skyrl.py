"""The adapter for SkyRL. Call :func:`register` before SkyRL checks its configuration."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.notices import warn_once
from .._core.types import result_dtype
from .._ops.tokens import broadcast_to_tokens
from .._pipeline.batch import Batch
from .._pipeline.estimator import Estimator
from .._pipeline.grouping import Grouping
from .._pipeline.length_penalty import LengthPenalty
from .._pipeline.metrics import best_of_k_metrics
from .._pipeline.pipeline import Pipeline
from .._pipeline.settings import Names, options_of, refuse_unknown_keywords
from ._rows import RolloutRows, in_groups_with_tokens, locals_of_caller, row_totals
from ._versions import unsupported

__all__ = ["register"]

_METHOD = "compute_advantages_and_returns"
_NO_BOUNDARIES = (
    f"rlcpr reads each rollout's own tokens from the argument `data` of RayPPOTrainer.{_METHOD}, "
    "and did not find it"
)
_NAMES = Names(
    estimator="estimator",
    rlcpr="rlcpr",
    group_size="generator.n_samples_per_prompt",
    batch_size="trainer.train_batch_size",
    batch_scale="register(estimator_options={'batch_scale': True})",
    length_limit="generator.sampling_params.max_generate_length",
    posterior_advice="The environment's reward is read as that; SkyRL has no rlcpr_posterior",
)


def _pipeline(settings: dict[str, Any], config: Any = None) -> Pipeline:
    """Builds the pipeline from the arguments of `register`, and SkyRL's ``trainer.algorithm``."""
    has_kl = getattr(config, "use_kl_in_reward", False)
    return Pipeline(
        _NAMES,
        estimator=Estimator.of(settings["estimator"], settings["options"]),
        length_penalty=LengthPenalty.of(_NAMES, settings["rlcpr"]),
        loss_terms=_loss_terms(config),
        lowers_rewards=["trainer.algorithm.use_kl_in_reward"] if has_kl else [],
    )


def _loss_terms(config: Any) -> list[str]:
    """Names the loss's other terms that are on, if the settings ask for GRPO's scale."""

    def is_on(name: str) -> bool:
        return bool(getattr(config, name, False))

    if not is_on("grpo_norm_by_std") or is_on("advantage_batch_normalize"):
        return []
    terms = (term for term in ("kl_loss", "entropy_loss") if is_on(f"use_{term}"))
    return [f"trainer.algorithm.{term}_coef" for term in terms if is_on(f"{term}_coef")]


def _check_for_length_penalty(config: Any) -> None:
    """Refuses, or warns of, the settings that work against the length penalty."""
    if getattr(config, "use_kl_in_reward", False):
        raise ValueError("rlcpr reads rewards as probabilities, so use_kl_in_reward must be off")
    sampling = getattr(getattr(config, "dynamic_sampling", None), "type", None)
    if getattr(config, "zero_variance_filter", False) or sampling is not None:
        warn_once(
            "zero_variance_filter and dynamic_sampling drop groups of equal rewards, and those "
            "are the groups that rlcpr is for. Turn them off"
        )


def _lengths(trainer: Any, data: Any) -> Tensor:
    """Counts the model's own tokens. The hook's mask has the environment's too, or is all ones."""
    tokens = (data["loss_mask"] != 0).sum(-1)
    if not trainer.cfg.generator.step_wise_trajectories:
        return tokens
    is_last = torch.tensor(data.metadata["is_last_step"], dtype=torch.int64)
    rollouts = (is_last.cumsum(0) - is_last).tolist()
    return RolloutRows(rollouts, steps=np.arange(len(tokens))).add_up(tokens)


def _batch(rewards: Tensor, index: Any, data: Any, lengths: Tensor | None) -> Batch:
    """Groups the rollouts, and leaves out the padding that SkyRL's batch `data` records."""
    mask = None
    padding = 0 if data is None else data.metadata.get("pad_size", 0)
    if padding:
        mask = torch.arange(len(rewards)) < len(rewards) - padding
    batch = Batch.of_rollouts(Grouping.of_ids(index), rewards, mask=mask, lengths=lengths)
    if lengths is None:
        return batch
    # A filter masks all tokens of a group. It still counts, but its lengths are lost.
    return batch._replace(posteriors=batch.rewards.where(in_groups_with_tokens(batch), torch.nan))


@torch.no_grad()
def _estimate(
    settings: dict[str, Any],
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """SkyRL's hook, once `settings` is bound. Returns the advantages, and the same as returns."""
    pipeline = _pipeline(settings, config)
    if getattr(config, "loss_reduction", None) == "sequence_mean":
        reduction = "trainer.algorithm.loss_reduction=sequence_mean"
        pipeline.warn_of_a_loss_by_sequence(reduction, "token_mean")
    caller = locals_of_caller(_METHOD)
    trainer, data = caller.get("self"), caller.get("data")
    if not isinstance(data, Mapping) or "loss_mask" not in data:
        data = None
    lengths = None
    if pipeline.length_penalty is not None:
        _check_for_length_penalty(config)
        if data is None:
            raise unsupported("skyrl", _NO_BOUNDARIES)
        lengths = _lengths(trainer, data)
    batch = _batch(row_totals(token_level_rewards), index, data, lengths)

    if trainer is None:
        warn_once(f"the estimator was not called by SkyRL's {_METHOD}, so nothing is logged")
        pipeline.check_groups_of(batch)
    else:
        pipeline.check_group_size(trainer.cfg.generator.n_samples_per_prompt)
        pipeline.check_batch_size(trainer.cfg.trainer.train_batch_size)
    advantages, metrics = pipeline.advantages(batch)
    if trainer is not None:
        trainer.all_metrics.update(metrics | best_of_k_metrics(batch))
    advantages = advantages.to(response_mask.device, result_dtype(token_level_rewards))
    per_token = broadcast_to_tokens(advantages, response_mask)
    return per_token, per_token


def register(
    name: str = "tailrl",
    estimator: str | Callable[..., Tensor] | None = None,
    estimator_options: Mapping[str, Any] | None = None,
    rlcpr: bool | Mapping[str, Any] = False,
    **_misspelt: Any,
) -> None:
    """Makes ``trainer.algorithm.advantage_estimator=<name>`` choose an estimator of this library.

    Calling it again with the same arguments does nothing.

    Args:
        name: The name to register in SkyRL.
        estimator: As for TailRLTrainer; by default, the one that `name` names.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or options of ``rlcpr_rewards``, to apply RLCPR's length penalty first.
    """
    refuse_unknown_keywords("register", _misspelt, options_of(register))
    settings: Any = {"estimator": estimator or name, "options": estimator_options, "rlcpr": rlcpr}
    pipeline = _pipeline(settings)
    try:
        from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry

        if pipeline.length_penalty is not None:
            from skyrl.train.trainer import RayPPOTrainer

            method = getattr(RayPPOTrainer, _METHOD, None)
            if method is None or "data" not in inspect.signature(method).parameters:
                raise unsupported("skyrl", _NO_BOUNDARIES)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("skyrl."):
            raise
        raise unsupported("skyrl", f"it has no {error.name}") from error
    if name in AdvantageEstimatorRegistry.list_available():
        known = AdvantageEstimatorRegistry.get(name)
        if isinstance(known, partial) and known.func.__module__ == __name__:
            # A Ray worker imports the entry module again, and makes its functions anew.
            before = _pipeline(known.args[0]).settings()
            if before == pipeline.settings():
                return
            raise ValueError(f"{name!r} is already registered with other settings: {before}")
        raise ValueError(
            f"SkyRL already has an estimator {name!r}. Choose another name: "
            f"register('my_{name}', {name!r})"
        )
    AdvantageEstimatorRegistry.register(name, partial(_estimate, settings))
