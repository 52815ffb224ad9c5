"""Reads verl's configuration, and refuses what would be ignored or go wrong."""

from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

import _tailrl_verl_plugin as plugin

from ..._core import arguments
from ..._core.names import refuse_unknown
from ..._core.notices import warn_once
from ..._pipeline.estimator import Estimator
from ..._pipeline.length_penalty import LengthPenalty
from ..._pipeline.pipeline import Pipeline
from ..._pipeline.registry import ESTIMATORS
from ..._pipeline.settings import Names
from ...lm._markers import Marker
from .._versions import unsupported, warn_if_untested

_NAMES = Names(
    estimator="algorithm.adv_estimator",
    rlcpr="algorithm.rlcpr",
    group_size="actor_rollout_ref.rollout.n",
    batch_size="data.train_batch_size",
    batch_scale="+algorithm.estimator_options.batch_scale=true",
    length_limit="data.max_response_length",
    posterior_advice="Have the policy supply it with +algorithm.rlcpr_posterior=policy",
)


def setting(config: Any, *path: str) -> Any:
    """Returns the setting at a path in plain Python values, or None where it is not set."""
    for name in path:
        config = None if config is None else config.get(name, None)
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def is_on(config: Any, *path: str) -> bool:
    """Whether a setting is there and not False. An empty mapping of options counts as on."""
    return not any(setting(config, *path) is off for off in (None, False))


def marker_of(algorithm: Any) -> Marker:
    """Returns the marker that ``rlcpr_marker`` describes, or the default."""
    return Marker.of(setting(algorithm, "rlcpr_marker") or {})


def weight(algorithm: Any, kind: str) -> float:
    """Returns ``rlcpr_reward_weight`` or ``rlcpr_format_weight``, which is 0 if it is not set."""
    name = f"rlcpr_{kind}_weight"
    return arguments.number(f"algorithm.{name}", setting(algorithm, name) or 0)


def uses_policy_posteriors(config: Any) -> bool:
    """Whether the policy, and not the reward function, supplies the posteriors."""
    source = setting(config, "rlcpr_posterior")
    if source not in (None, "reward", "policy"):
        raise ValueError(f"algorithm.rlcpr_posterior must be reward or policy, got {source!r}")
    return source == "policy"


def _check_rlcpr(config: Any) -> None:
    """Refuses the settings of verl's that would change RLCPR's posteriors, lengths or groups."""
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
    if setting(config, "filter_groups", "enable"):
        if uses_policy_posteriors(config):
            raise ValueError(
                "algorithm.filter_groups drops groups by the reward function's score, before the "
                "policy's posteriors are known. Turn it off"
            )
        warn_once(
            "algorithm.filter_groups drops groups of equal rewards before any estimator, "
            "and those are the groups that algorithm.rlcpr is for. Turn it off"
        )


def _refuse_unread(name: str | None, algorithm: Any) -> None:
    """Refuses a setting of ours that is misspelt, or that nothing would read."""
    given = plugin.meant_for_us(algorithm)
    refuse_unknown("algorithm", given, [*plugin.SETTINGS, *plugin._NEW_TO_VERL], "setting")
    for key in (key for key in given if is_on(algorithm, key)):
        need = None
        if key in ESTIMATORS and key != name:
            need = f"algorithm.adv_estimator={key}"
        elif key == "estimator_options" and name is None:
            need = "an estimator of tailrl_kernels as algorithm.adv_estimator"
        elif plugin.SETTINGS.get(key) and not uses_policy_posteriors(algorithm):
            need = "algorithm.rlcpr_posterior=policy"
        elif key == "rlcpr_posterior" and given[key] == "reward" and not is_on(algorithm, "rlcpr"):
            need = "algorithm.rlcpr=true"
        if need:
            raise ValueError(f"algorithm.{key} needs {need}; without it, nothing reads it")


def _options(name: str | None, algorithm: Any) -> Any:
    """Returns the estimator's options, from ``estimator_options`` and the key with its name."""
    general = setting(algorithm, "estimator_options") or {}
    specific = setting(algorithm, name) if name in plugin._NEW_TO_VERL and name else None
    if not isinstance(specific, dict) or not isinstance(general, dict):
        return general if specific is None else specific
    twice = [key for key in specific if general.get(key, specific[key]) != specific[key]]
    if twice:
        raise ValueError(f"algorithm.{name} and algorithm.estimator_options differ in {twice[0]}")
    return general | specific


def _loss_terms(algorithm: Any) -> list[str]:
    """Names the loss's other terms that are on, if the settings ask for GRPO's scale.

    verl hands an estimator only `algorithm`, but that knows the configuration around it.
    """
    if not isinstance(algorithm, DictConfig) or not algorithm.get("norm_adv_by_std_in_grpo"):
        return []
    actor = OmegaConf.select(algorithm, "..actor_rollout_ref.actor", default={})
    terms = {
        "actor.kl_loss_coef": actor.get("use_kl_loss") and actor.get("kl_loss_coef"),
        "actor.entropy_coeff": actor.get("entropy_coeff"),
    }
    return [name for name, coefficient in terms.items() if coefficient]


class Settings(NamedTuple):
    """What verl's ``algorithm`` configuration asks of this library.

    Attributes:
        pipeline: Its estimator is None if verl applies one of its own.
        by_policy: Whether the policy supplies the posteriors, which are then the reward.
        reward_weight: How much of the reward function's score is added to those posteriors.
    """

    pipeline: Pipeline
    by_policy: bool
    reward_weight: float

    @staticmethod
    def of(name: str | None, algorithm: Any) -> "Settings":
        """Reads and checks the configuration. `name` is None for an estimator of verl's own."""
        warn_if_untested("verl")
        _refuse_unread(name, algorithm)
        has_kl = setting(algorithm, "use_kl_in_reward")
        pipeline = Pipeline(
            _NAMES,
            estimator=None if name is None else Estimator.of(name, _options(name, algorithm)),
            length_penalty=LengthPenalty.of(_NAMES, setting(algorithm, "rlcpr")),
            format_weight=weight(algorithm, "format"),
            loss_terms=_loss_terms(algorithm),
            lowers_rewards=["algorithm.use_kl_in_reward"] if has_kl else [],
        )
        if name is not None and setting(algorithm, "gdpo_reward_keys"):
            warn_once(
                f"algorithm.gdpo_reward_keys has no effect on {name}, which ranks the total score"
            )
        by_policy = uses_policy_posteriors(algorithm)
        if by_policy or pipeline.length_penalty is not None:
            _check_rlcpr(algorithm)
        return Settings(pipeline, by_policy, weight(algorithm, "reward"))

    @property
    def changes_rewards(self) -> bool:
        """Whether the estimator is to see other rewards than the reward function's."""
        return self.by_policy or self.pipeline.length_penalty is not None


def refuse_gdpo(name: str) -> None:
    """Refuses verl's GDPO, which would not see rewards that RLCPR has changed."""
    if name == "gdpo":
        raise ValueError("adv_estimator=gdpo reads rewards of its own, so RLCPR cannot shape them")


def check(config: Any, name: str | None, is_default_trainer: bool) -> Settings:
    """Checks the whole configuration, before any worker starts, and returns our settings.

    `name` is None for an estimator of verl's own.
    """
    algorithm = config.algorithm
    settings = Settings.of(name, algorithm)
    has_sampler = is_on(algorithm, "rlcpr_sampler")
    settings.pipeline.check_group_size(config.actor_rollout_ref.rollout.n)
    settings.pipeline.check_batch_size(config.data.train_batch_size)
    if setting(config, "actor_rollout_ref", "actor", "loss_agg_mode") == "seq-mean-token-mean":
        mode = "actor.loss_agg_mode=seq-mean-token-mean"
        settings.pipeline.warn_of_a_loss_by_sequence(mode, "token-mean")
    if settings.changes_rewards:
        refuse_gdpo(algorithm.adv_estimator)
    needs = {"rlcpr_posterior=policy": settings.by_policy, "rlcpr_sampler": has_sampler}
    for key, is_set in (needs | {"tailrl_metrics": is_on(algorithm, "tailrl_metrics")}).items():
        if is_set and not is_default_trainer:
            raise unsupported("verl", f"algorithm.{key} needs trainer.use_v1=True")
    if is_on(algorithm, "rlcpr_marker") and not (
        any(needs.values()) or plugin.uses_our_reward(config)
    ):
        raise ValueError(
            "algorithm.rlcpr_marker needs algorithm.rlcpr_posterior=policy, the sampler "
            "or the format reward; without them, nothing reads it"
        )
    if has_sampler and not config.data.shuffle:
        raise ValueError(
            "data.shuffle=false asks for the dataset's order, but algorithm.rlcpr_sampler draws "
            "prompts at random, by entropy. Turn one of them off"
        )
    return settings
