"""The adapter for SkyRL. Call :func:`register` before SkyRL checks its configuration."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.notices import warn_once
from .._core.types import result_dtype
from .._ops.tokens import broadcast_to_tokens
from .._recipe.passes import pass_figures
from .._recipe.recipe import Recipe
from .._recipe.rollouts import Rollouts
from .._recipe.settings import Names, options_of, refuse_unknown_keywords
from ._rows import RolloutRows, in_groups_with_tokens, locals_of_caller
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


def _lengths(caller: dict[str, Any]) -> Tensor:
    """The model's own tokens. The hook's mask has the environment's too, or is all ones."""
    data = caller["data"]
    tokens = (data["loss_mask"] != 0).sum(-1)
    if not caller["self"].cfg.generator.step_wise_trajectories:
        return tokens
    is_last = torch.tensor(data.metadata["is_last_step"], dtype=torch.int64)
    return RolloutRows((is_last.cumsum(0) - is_last).tolist(), range(len(tokens))).add_up(tokens)


def _loss_terms(config: Any) -> list[str]:
    def is_on(name: str) -> bool:
        return bool(getattr(config, name, False))

    if not is_on("grpo_norm_by_std") or is_on("advantage_batch_normalize"):
        return []
    terms = (term for term in ("kl_loss", "entropy_loss") if is_on(f"use_{term}"))
    return [f"trainer.algorithm.{term}_coef" for term in terms if is_on(f"{term}_coef")]


@torch.no_grad()
def _estimate(
    settings: dict[str, Any],
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Any,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    has_kl = getattr(config, "use_kl_in_reward", False)
    recipe = Recipe(
        _NAMES, **settings, lowers_rewards=["trainer.algorithm.use_kl_in_reward"] * has_kl
    )
    if recipe.gate is not None:
        if has_kl:
            raise ValueError(
                "rlcpr reads rewards as probabilities, so use_kl_in_reward must be off"
            )
        sampling = getattr(getattr(config, "dynamic_sampling", None), "type", None)
        if getattr(config, "zero_variance_filter", False) or sampling is not None:
            warn_once(
                "zero_variance_filter and dynamic_sampling drop groups of equal rewards, and those "
                "are the groups that rlcpr is for. Turn them off"
            )
    caller = locals_of_caller(_METHOD)
    has_batch = isinstance(caller.get("data"), Mapping) and "loss_mask" in caller["data"]
    if recipe.gate is not None and not has_batch:
        raise unsupported("skyrl", _NO_BOUNDARIES)
    if not caller:
        warn_once(f"the estimator was not called by SkyRL's {_METHOD}, so nothing is logged")
    else:
        recipe.check_group_size(caller["self"].cfg.generator.n_samples_per_prompt)
        recipe.check_batch_size(caller["self"].cfg.trainer.train_batch_size)
    recipe.loss_terms = _loss_terms(config)
    rewards = token_level_rewards.sum(-1, dtype=result_dtype(token_level_rewards))
    lengths = _lengths(caller) if has_batch else response_mask.sum(-1, dtype=torch.int64)
    groups, lengths = list(index), lengths.to(rewards.device)
    rollouts = Rollouts(rewards, groups, in_groups_with_tokens(groups, lengths), lengths)
    advantages, figures = recipe.advantages(rollouts)
    if caller:
        caller["self"].all_metrics.update(figures | pass_figures(rollouts))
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
        rlcpr: True, or options of ``rlcpr_rewards``, to apply RLCPR's gate first.
    """
    refuse_unknown_keywords("register", _misspelt, options_of(register))
    settings: Any = {"estimator": estimator or name, "options": estimator_options, "rlcpr": rlcpr}
    recipe = Recipe(_NAMES, **settings)
    try:
        from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry

        if recipe.gate is not None:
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
            before = Recipe(_NAMES, **known.args[0]).settings()
            if before == recipe.settings():
                return
            raise ValueError(f"{name!r} is already registered with other settings: {before}")
        raise ValueError(
            f"SkyRL already has an estimator {name!r}. Choose another name: "
            f"register('my_{name}', {name!r})"
        )
    AdvantageEstimatorRegistry.register(name, partial(_estimate, settings))
