"""The adapter for slime: ``--custom-reward-post-process-path`` takes :func:`advantages`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._core.notices import warn_once
from ._recipe import Names, Recipe, Rollouts
from ._rows import RolloutRows, locals_of_caller

__all__ = ["advantages"]

_NAMES = Names(
    estimator="tailrl.estimator",
    rlcpr="tailrl.rlcpr",
    group_size="--n-samples-per-prompt",
    batch_size="--rollout-batch-size",
    length_limit="--rollout-max-response-len",
    posterior_advice="Set tailrl.rlcpr_posterior to the reward dictionary's key that gives one",
)
_SETTINGS = ("estimator", "estimator_options", "rlcpr", "rlcpr_posterior", "rollout_reward")
# These give each token its sample's number as it is. slime's others take it for a reward.
_PASS_THROUGH = ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")


def _settings(args: Any) -> Mapping[str, Any]:
    settings = getattr(args, "tailrl", None) or {}
    if not isinstance(settings, Mapping):
        raise TypeError(f"tailrl must be a mapping with some of {_SETTINGS}, got {settings!r}")
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise ValueError(f"tailrl has no setting {unknown[0]!r}; it has {list(_SETTINGS)}")
    if settings.get("rollout_reward", "last") not in ("last", "sum"):
        raise ValueError(
            f"tailrl.rollout_reward must be last or sum, got {settings['rollout_reward']!r}"
        )
    if settings.get("rlcpr_posterior") and settings.get("rlcpr") in (None, False):
        raise ValueError("tailrl.rlcpr_posterior is set, but tailrl.rlcpr is off")
    if getattr(args, "advantage_estimator", "grpo") not in _PASS_THROUGH:
        raise ValueError(
            f"--advantage-estimator must be one of {', '.join(_PASS_THROUGH)} with tailrl_kernels"
        )
    return settings


def _log(args: Any, figures: dict[str, float]) -> None:
    """Through the logger of the slime that is calling. Its modules moved after 0.3.1."""
    manager = locals_of_caller("_post_process_rewards").get("self")
    for package in ("slime.observability", "slime.utils"):
        logger, metrics = (
            sys.modules.get(f"{package}.{name}") for name in ("logging_utils", "metric_utils")
        )
        if manager is not None and logger is not None and metrics is not None:
            step = {"rollout/step": metrics.compute_rollout_step(args, manager.rollout_id)}
            logged = {f"rollout/{name}": value for name, value in figures.items()}
            return logger.log(args, logged | step, step_key="rollout/step")
    warn_once("tailrl_kernels found no logger of slime's, so its diagnostics are not logged")


def advantages(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """slime's reward post-processing hook. Without settings, it gives TailRL scaled by group size.

    Args:
        args: slime's arguments. Settings come from the key ``tailrl`` of the file that
            ``--custom-config-path`` names.
        samples: slime's B samples.

    Returns:
        Two lists of B numbers: each sample's raw reward, and its rollout's advantage.
    """
    settings = _settings(args)
    recipe = Recipe(
        _NAMES,
        settings.get("estimator", "tailrl"),
        settings.get("estimator_options"),
        settings.get("rlcpr"),
    )
    if hasattr(args, "n_samples_per_prompt"):
        recipe.check_group_size(args.n_samples_per_prompt)
    if recipe.gate is not None and getattr(args, "dynamic_sampling_filter_path", None):
        warn_once(
            "--dynamic-sampling-filter-path may drop groups of equal rewards, and those are the "
            "groups that tailrl.rlcpr is for"
        )
    raw = [sample.get_reward_value(args) for sample in samples]
    for position, (sample, reward) in enumerate(zip(samples, raw, strict=True)):
        if sample.group_index is None or reward is None:
            raise ValueError(
                f"sample {position} has no {'reward' if reward is None else 'group_index'}"
            )

    # A sample without a rollout_id is a rollout of its own, whatever ids others have.
    names = [
        (s.group_index, s.rollout_id, i if s.rollout_id is None else None)
        for i, s in enumerate(samples)
    ]
    rows = RolloutRows(names, range(len(samples)))

    def per_rollout(values: list[float]) -> torch.Tensor:
        column = torch.tensor(values, dtype=torch.float64)
        return rows.add_up(column) if settings.get("rollout_reward") == "sum" else column[rows.last]

    key = settings.get("rlcpr_posterior")
    rollouts = Rollouts(
        rewards=per_rollout(raw),
        groups=[samples[row].group_index for row in rows.last],
        lengths=rows.add_up(
            torch.tensor([s.effective_response_length for s in samples], dtype=torch.int64)
        ),
        posteriors=per_rollout([sample.reward[key] for sample in samples]) if key else None,
    )
    result, figures = recipe.advantages(rollouts)
    _log(args, figures)
    return raw, rows.spread(result).tolist()
