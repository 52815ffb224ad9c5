"""The adapter for slime: ``--custom-reward-post-process-path`` takes :func:`advantages`."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.names import refuse_unknown
from .._core.notices import warn_once
from .._pipeline.batch import Batch
from .._pipeline.estimator import Estimator
from .._pipeline.grouping import Grouping, number_ids
from .._pipeline.length_penalty import LengthPenalty
from .._pipeline.metrics import best_of_k_metrics
from .._pipeline.pipeline import Pipeline
from .._pipeline.settings import Names
from ._rows import RolloutRows, locals_of_caller

__all__ = ["advantages"]

_NAMES = Names(
    estimator="tailrl.estimator",
    rlcpr="tailrl.rlcpr",
    group_size="--n-samples-per-prompt",
    batch_size="--rollout-batch-size",
    batch_scale="tailrl.estimator_options.batch_scale: true",
    length_limit="--rollout-max-response-len",
    posterior_advice="Set tailrl.rlcpr_posterior to the reward dictionary's key that gives one",
)
_SETTINGS = ("estimator", "estimator_options", "rlcpr", "rlcpr_posterior", "rollout_reward")
_JOINS = ("sum", "mean", "last")
# These give each token its sample's number as it is. slime's others take it for a reward.
_PASS_THROUGH = ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")


@lru_cache(8)
def _refuse_misplaced(names: tuple[str, ...]) -> None:
    """Raises for an argument of slime's that was meant for us. A custom file's keys become such."""
    for name in names:
        if name != "tailrl" and (name in _SETTINGS or get_close_matches(name, ["tailrl"], 1, 0.8)):
            meant = f"tailrl.{name}" if name in _SETTINGS else "tailrl"
            raise ValueError(f"nothing reads the custom setting {name!r}. Did you mean {meant!r}?")


def _settings(args: Any) -> Mapping[str, Any]:
    """Returns the checked settings under the key ``tailrl``."""
    settings = getattr(args, "tailrl", None) or {}
    if not isinstance(settings, Mapping):
        raise TypeError(f"tailrl must be a mapping with some of {_SETTINGS}, got {settings!r}")
    refuse_unknown("tailrl", settings, _SETTINGS, "setting")
    _refuse_misplaced(tuple(vars(args)))
    if settings.get("rollout_reward") not in (None, *_JOINS):
        raise ValueError(
            f"tailrl.rollout_reward must be one of {_JOINS}, got {settings['rollout_reward']!r}"
        )
    if settings.get("rlcpr_posterior") and settings.get("rlcpr") in (None, False):
        raise ValueError("tailrl.rlcpr_posterior is set, but tailrl.rlcpr is off")
    if getattr(args, "advantage_estimator", "grpo") not in _PASS_THROUGH:
        raise ValueError(
            f"--advantage-estimator must be one of {', '.join(_PASS_THROUGH)} with tailrl_kernels"
        )
    return settings


def _loss_terms(args: Any) -> list[str]:
    """Names the loss's other terms that are on, if the settings ask for GRPO's scale."""
    given = vars(args)
    if not given.get("grpo_std_normalization") or given.get("normalize_advantages"):
        return []
    terms = {
        "--kl-loss-coef": given.get("use_kl_loss") and given.get("kl_loss_coef"),
        "--entropy-coef": given.get("entropy_coef"),
    }
    return [name for name, is_on in terms.items() if is_on]


def _pipeline(args: Any, settings: Mapping[str, Any]) -> Pipeline:
    """Builds the pipeline, and checks it against slime's own arguments."""
    pipeline = Pipeline(
        _NAMES,
        estimator=Estimator.of(
            settings.get("estimator", "tailrl"), settings.get("estimator_options")
        ),
        length_penalty=LengthPenalty.of(_NAMES, settings.get("rlcpr")),
        loss_terms=_loss_terms(args),
    )
    if hasattr(args, "n_samples_per_prompt"):
        pipeline.check_group_size(args.n_samples_per_prompt)
    if hasattr(args, "rollout_batch_size"):
        pipeline.check_batch_size(args.rollout_batch_size)
    if pipeline.length_penalty and getattr(args, "dynamic_sampling_filter_path", None):
        warn_once(
            "--dynamic-sampling-filter-path may drop groups of equal rewards, and those are the "
            "groups that tailrl.rlcpr is for"
        )
    return pipeline


def _column(values: list[float]) -> Tensor:
    """Returns numbers as a float64 tensor. This takes a third of the time of ``torch.tensor``."""
    return torch.from_numpy(np.asarray(array("d", values)))


def _per_rollout(values: list[float], rows: RolloutRows, join: str | None) -> Tensor:
    """Joins the values of each rollout's samples, which must be equal unless `join` says how.

    Samples come in the order in which they finished, so by default none is preferred.
    """
    column = _column(values)
    if join in ("sum", "mean"):
        return rows.add_up(column) / (rows.add_up(torch.ones_like(column)) if join == "mean" else 1)
    last = column[rows.last]
    differs = (rows.spread(last) - column).abs() > 0
    if join is None and differs.any():
        at = int(differs.nonzero()[0])
        raise ValueError(
            f"the samples of one rollout have different rewards, {column[at]:g} and "
            f"{rows.spread(last)[at]:g}. Set tailrl.rollout_reward to one of {_JOINS}"
        )
    return last


def _length_factors(
    args: Any, pipeline: Pipeline, samples: Sequence[Any], rows: RolloutRows
) -> Tensor | float:
    """Returns what each rollout's advantage is multiplied by, so that the loss averages by token.

    By default slime's loss divides each rollout's advantage by its length, which is not the
    objective's gradient. A baseline such as GRPO is left as slime itself would train it.
    """
    assert pipeline.estimator is not None
    if getattr(args, "calculate_per_token_loss", True) or pipeline.estimator.traits.is_baseline:
        return 1.0
    if getattr(args, "custom_pg_loss_reducer_function_path", None):  # What it does is not known.
        warn_once(
            "with --custom-pg-loss-reducer-function-path, the advantages are passed on as they "
            "are. That function must not divide a sample's loss by its own length"
        )
        return 1.0
    trained = [0 if s.remove_sample else s.effective_response_length for s in samples]
    lengths = rows.add_up(_column(trained))
    return lengths * len(lengths) / lengths.sum().clamp(min=1)


def _log(args: Any, metrics: dict[str, float]) -> None:
    """Logs through the slime that is calling. Its modules moved after 0.3.1."""
    manager = locals_of_caller("_post_process_rewards").get("self")
    for package in ("slime.observability", "slime.utils"):
        logger, steps = (
            sys.modules.get(f"{package}.{name}") for name in ("logging_utils", "metric_utils")
        )
        if manager is not None and logger is not None and steps is not None:
            step = {"rollout/step": steps.compute_rollout_step(args, manager.rollout_id)}
            logged = {f"rollout/{name}": value for name, value in metrics.items()}
            return logger.log(args, logged | step, step_key="rollout/step")
    warn_once("tailrl_kernels found no logger of slime's, so its diagnostics are not logged")


def advantages(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """slime's reward post-processing hook. Without settings, it gives TailRL scaled by group size.

    Args:
        args: slime's arguments. Settings come from the key ``tailrl`` of the file that
            ``--custom-config-path`` names.
        samples: slime's B samples.

    Returns:
        Two lists of B numbers: each sample's raw reward, and its rollout's advantage. Without
        ``--calculate-per-token-loss``, that is times the rollout's length over the mean length.
    """
    settings = _settings(args)
    pipeline = _pipeline(args, settings)
    raw = [sample.get_reward_value(args) for sample in samples]
    groups = [sample.group_index for sample in samples]
    for name, values in (("reward", raw), ("group_index", groups)):
        if None in values:
            raise ValueError(f"sample {values.index(None)} has no {name}")

    # A sample without a rollout_id is a rollout of its own, whatever ids others have.
    rollouts = [
        i if sample.rollout_id is None else (sample.group_index, sample.rollout_id)
        for i, sample in enumerate(samples)
    ]
    rows = RolloutRows(rollouts, steps=np.arange(len(samples)))
    join = settings.get("rollout_reward")
    grouping = Grouping.of_numbers(number_ids(groups)[rows.last.numpy()])
    batch = Batch.of_rollouts(grouping, _per_rollout(raw, rows, join))
    if pipeline.length_penalty is not None:
        key = settings.get("rlcpr_posterior")
        batch = batch.with_columns(
            lengths=rows.add_up(_column([s.effective_response_length for s in samples])).long(),
            posteriors=_per_rollout([s.reward[key] for s in samples], rows, join) if key else None,
        )
    if not hasattr(args, "n_samples_per_prompt"):
        pipeline.check_groups_of(batch)
    result, metrics = pipeline.advantages(batch)
    _log(args, metrics | best_of_k_metrics(batch))
    return raw, rows.spread(result * _length_factors(args, pipeline, samples, rows)).tolist()
