"""Reads the settings of TRL that bear on advantages, and refuses those that cannot work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._core import arguments as check
from ..._core.limits import LARGEST_FLOAT32
from ..._pipeline.pipeline import Pipeline
from ..._pipeline.settings import Names

NAMES = Names(
    estimator="estimator",
    rlcpr="rlcpr",
    group_size="num_generations",
    batch_size="generation_batch_size",
    batch_scale='scale_rewards="batch"',
    length_limit="max_completion_length",
    posterior_advice="Name the reward function that gives one with rlcpr_posterior",
)
_LOSS_TERMS = ("beta", "entropy_coef", "use_adaptive_entropy")
_AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")


def with_trls_scaling(pipeline: Pipeline, args: Any) -> Pipeline:
    """Returns the pipeline with what TRL's own settings say of the rewards' scale."""
    # Releases without this setting always sum first.
    aggregation = getattr(args, "multi_objective_aggregation", "sum_then_normalize")
    if aggregation not in _AGGREGATIONS:
        raise ValueError(
            f"multi_objective_aggregation must be one of {_AGGREGATIONS}, got {aggregation!r}"
        )
    if pipeline.estimator is None:
        return pipeline
    normalizes = aggregation == "normalize_then_sum"
    batch_scale = pipeline.estimator.batch_scale or normalizes or args.scale_rewards == "batch"
    loss_terms = [name for name in _LOSS_TERMS if getattr(args, name, 0)]
    return replace(
        pipeline,
        estimator=replace(pipeline.estimator, batch_scale=batch_scale),
        normalize_then_sum=normalizes,
        loss_terms=loss_terms if args.scale_rewards == "group" else (),
    )


def checked_bounds(given: Any, names: list[str]) -> dict[str, list[float]]:
    """Checks ``reward_bounds`` against the names of the reward functions."""
    if not isinstance(given, Mapping):
        raise TypeError(f"reward_bounds must map names in {names} to [low, high], got {given!r}")
    bounds = {}
    for name, pair in given.items():
        if name not in names:
            raise ValueError(f"reward_bounds has {name!r}, but the reward functions are {names}")
        title = f"reward_bounds[{name!r}]"
        if not check.is_sequence(pair) or len(pair) != 2:
            raise TypeError(f"{title} must be a pair [low, high], got {pair!r}")
        low, high = (check.number(title, x, -LARGEST_FLOAT32) for x in pair)
        if low >= high:
            raise ValueError(f"{title} must have low below high, got {pair!r}")
        bounds[name] = [low, high]
    return bounds


def _refuse_ranks_that_share_prompts(trainer: Any) -> None:
    """Refuses the kinds of parallelism under which several ranks hold the same rollouts."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for kind, owner, name in (
        ("tensor", parallelism, "tp_size"),
        ("context", parallelism, "cp_size"),
        ("sequence", parallelism, "sp_size"),
        ("context", trainer.args, "context_parallel_size"),  # Axolotl's and Unsloth's.
    ):
        size = getattr(owner, name, None) or 1
        if size > 1:
            raise ValueError(
                f"tailrl_kernels does not support {kind} parallelism for training ({name}={size}): "
                "its ranks share their prompts, so each group would count several times. Set "
                f"{name}=1. vLLM's own vllm_tensor_parallel_size is fine"
            )


def check_trainer(trainer: Any, pipeline: Pipeline, posterior: str | None) -> None:
    """Refuses what would learn nothing, go wrong or be ignored."""
    args = trainer.args
    _refuse_ranks_that_share_prompts(trainer)
    pipeline.check_group_size(trainer.num_generations)
    pipeline.check_batch_size(args.generation_batch_size // trainer.num_generations)
    is_alone = args.per_device_train_batch_size == 1  # bnpo averages over a micro-batch.
    if args.loss_type in ("grpo", "sapo") or (args.loss_type == "bnpo" and is_alone):
        pipeline.warn_of_a_loss_by_sequence(f"loss_type={args.loss_type!r}", "'dapo'")
    if not trainer.reward_weights.any():
        raise ValueError("reward_weights are all 0, so the run would learn nothing")
    if posterior is not None and pipeline.length_penalty is None:
        raise ValueError("rlcpr_posterior is set, but rlcpr is off")
    if posterior not in (None, *trainer.reward_func_names):
        raise ValueError(
            f"rlcpr_posterior must be one of {trainer.reward_func_names}, got {posterior!r}"
        )
