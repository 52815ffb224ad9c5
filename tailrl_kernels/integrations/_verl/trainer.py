"""What the plug-in does around the start and the steps of verl's default trainer."""

from collections.abc import Callable
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.v1 import trainer_base
from verl.utils.config import omega_conf_to_dataclass

from ..._core.notices import warn_once
from ..._core.text import Marker
from ..._lm.tokens import Writer
from .. import _entropies
from . import dataset, sampler
from .actor import Scorer
from .batch import Step, check_settings, current_step, setting, uses_policy_posteriors

_OUR_REWARDS = "pkg://tailrl_kernels.integrations.verl"


def _set_up_format_reward(config: Any, marker: Marker) -> None:
    function, algorithm = config.reward.custom_reward_function, config.algorithm
    if (function.path or "").replace("/", ".") != _OUR_REWARDS.replace("/", "."):
        return
    if setting(function, "reward_kwargs", "marker") is None:
        OmegaConf.update(function, "reward_kwargs.marker", marker._asdict(), force_add=True)
    if uses_policy_posteriors(algorithm) and setting(algorithm, "rlcpr_reward_weight") is None:
        warn_once("format_reward has no effect until you set +algorithm.rlcpr_reward_weight")


def start(trainer: Any, name: str | None, load_data: Callable[[], None]) -> None:
    """All that is refused is refused here. `name` is None for an estimator of verl's own."""
    config, algorithm = trainer.config, trainer.config.algorithm
    check_settings(config, name, True)
    marker = Marker.of(setting(algorithm, "rlcpr_marker") or {})
    _set_up_format_reward(config, marker)
    make = _entropies.sampler_maker("algorithm.rlcpr_sampler", setting(algorithm, "rlcpr_sampler"))
    by_policy = uses_policy_posteriors(algorithm)
    if make is None and not by_policy:
        return load_data()

    model_config = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    writer = Writer(trainer.processor or trainer.tokenizer, marker, model_config.generation_config)
    scorer = trainer._rlcpr_scorer = Scorer(config, model_config, writer) if by_policy else None
    create = trainer_base.create_rl_dataset

    def create_and_check(*arguments: Any, is_train: bool, **keywords: Any) -> Any:
        rows = create(*arguments, is_train=is_train, **keywords)
        if is_train and trainer.processor is not None:
            dataset.refuse_media(rows, config.data)
        if is_train and scorer is not None:
            return dataset.with_usable_answers(rows, config, writer, scorer.limit)
        return rows

    # Within verl's method, so that its count of steps goes by the rows that are kept.
    trainer_base.create_rl_dataset = create_and_check
    try:
        load_data()
    finally:
        trainer_base.create_rl_dataset = create
    if make is not None:
        sampler.replace_loader(trainer, model_config, writer, make)


def _store_rewards(batch: Any, rewards: Tensor) -> None:
    """Where verl finds the rewards for `critic/rewards`. `critic/score` stays the function's."""
    where = {"keys": batch.keys, "partition_id": batch.partition_id}
    masks = tq.kv_batch_get(**where, select_fields=["response_mask"])["response_mask"].unbind()
    rows = [torch.zeros(len(mask)) for mask in masks]
    for row, reward in zip(rows, rewards.tolist(), strict=True):
        row[-1:] = reward
    nested = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    tq.kv_batch_put(**where, fields=TensorDict({"token_level_rewards": nested}, len(rows)))


def around_advantages(
    trainer: Any, batch: Any, metrics: dict[str, Any], original: Callable[[], Any]
) -> Any:
    step = Step()
    if uses_policy_posteriors(trainer.config.algorithm):
        scorer = trainer._rlcpr_scorer
        step.posteriors, step.figures = scorer.posteriors(trainer.actor_rollout_wg, batch)
    token = current_step.set(step)
    try:
        result = original()
    finally:
        current_step.reset(token)
    if step.rewards is not None:
        _store_rewards(batch, step.rewards)
    metrics.update(step.figures)
    return result
