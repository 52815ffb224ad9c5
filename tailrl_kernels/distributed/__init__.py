"""Group functions for a batch that is spread over the ranks of ``torch.distributed``.

Each takes this rank's shard and returns its part of what one process would get on the joined batch:
the shards in rank order, along the first dimension. Shards may be uneven or empty. Every rank must
make the call, with the same options. Results carry no gradient.

Dense rows and ``offsets`` are a rank's own groups, so no rollout leaves it. ``group_ids`` mean the
same on every rank, and only the rollouts of groups that span ranks are sent. Scales and thresholds
travel as sums and counts. 1-D dense shards join into one group, which is gathered. So are the
groups by id of an advantage function of your own, which may depend on the whole batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import arguments as check
from .._core.docstrings import with_arguments_of, with_shared_arguments
from .._core.tables import WeightFunction
from .._core.types import RLCPRResult
from .._ops import combine as _combine
from .._ops import rlcpr as _rlcpr
from .._ops import scales as _scales
from .._ops.weights import rank_advantage as _rank_advantage
from .._pipeline import registry
from ._quantiles import global_thresholds, keys_of
from ._routes import Routes
from ._shards import Shards

__all__ = [
    "advantage",
    "combine_rewards",
    "grpo_advantage",
    "maxrl_advantage",
    "normalize_advantages",
    "pkpo_advantage",
    "rank_advantage",
    "reinforce_advantage",
    "rlcpr_rewards",
    "rloo_advantage",
    "tailrl_advantage",
]

# A part of a group may be bad where the whole is not.
_UNCHECKED: dict[str, Any] = {"validate": False}


@with_shared_arguments
def advantage(
    rewards: Tensor,
    estimator: str | Callable[..., Tensor] = "tailrl",
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """Any estimator, over the shards of all ranks.

    Args:
        rewards: {shared}
        estimator: A name in ``ESTIMATORS``, an objective or its text, a weight function, an
            advantage function, or the import path of either.
        process_group: {shared}
        **options: The estimator's options and group arguments.

    Returns:
        This rank's advantages, in the shape of its `rewards` and without a gradient.
    """

    def compute(rewards: Tensor, **arguments: Any) -> Tensor:
        return registry.resolve(estimator)(rewards, **arguments)

    shards = Shards(estimator, {"rewards": rewards, **options}, compute, process_group)
    if shards.are_apart:
        return shards.own_result
    if shards.has_ids and shards.together(lambda: registry.is_ours(registry.resolve(estimator))):
        routes = Routes(shards)
        result = shards.together(lambda: compute(**routes.own | _UNCHECKED))
        guests = routes.guests
        if guests is not None:
            result = routes.patched(result, shards.together(lambda: compute(**guests | _UNCHECKED)))
        if not _needs_the_whole(shards, result):
            return result
    return shards.own_part(compute(**shards.join()))


def _needs_the_whole(shards: Shards, result: Tensor) -> bool:
    """Whether a NaN in any rank's result means that the batch must be joined and run again.

    Only the joined batch tells where a bad value is, and whether a bad group makes all others NaN.
    """
    given = shards.arguments
    validate = shards.together(lambda: check.flag("validate", given.get("validate", True)))
    return (validate or "max_group_size" in given) and shards.any_rank(bool(result.sum().isnan()))


def _across_ranks(name: str) -> Callable[..., Tensor]:
    """Returns the distributed version of a built-in estimator."""

    def function(rewards: Tensor, **options: Any) -> Tensor:
        return advantage(rewards, name, **options)

    function.__name__ = function.__qualname__ = f"{name}_advantage"
    function.__doc__ = f":func:`tailrl_kernels.{name}_advantage` over the shards of all ranks."
    return with_arguments_of(registry.ESTIMATORS[name], is_distributed=True)(function)


tailrl_advantage = _across_ranks("tailrl")
reinforce_advantage = _across_ranks("reinforce")
rloo_advantage = _across_ranks("rloo")
grpo_advantage = _across_ranks("grpo")
maxrl_advantage = _across_ranks("maxrl")


@with_arguments_of(registry.ESTIMATORS["pkpo"], is_distributed=True)
def pkpo_advantage(rewards: Tensor, k: int, **options: Any) -> Tensor:
    """:func:`tailrl_kernels.pkpo_advantage` over the shards of all ranks."""
    return advantage(rewards, "pkpo", k=k, **options)


@with_arguments_of(_rank_advantage, is_distributed=True)
def rank_advantage(rewards: Tensor, weights: WeightFunction | Tensor, **options: Any) -> Tensor:
    """:func:`tailrl_kernels.rank_advantage` over the shards of all ranks."""
    return advantage(rewards, _rank_advantage, weights=weights, **options)


def _with_joined_totals(
    function: Callable[..., Tensor], kind: Any, arguments: dict[str, Any], group: Any
) -> Tensor:
    """Runs a function that scales by the whole batch, with the totals of all ranks added up.

    `kind` is the class that has the function's steps.
    """

    def measure(**local: Any) -> tuple[Any, Tensor]:
        """Checks one rank's arguments, and returns its job and its totals."""
        job = kind.checked(**local)
        totals = job.totals()
        if job.validate and totals[:, 1].any():
            job.finish(totals)  # It raises.
        return job, totals

    def finish(job: Any, totals: Tensor) -> Tensor:
        return job.finish(shards.reduce(totals))

    has_groups = kind is _combine.Combining
    shards = Shards(function, arguments, measure, group, has_groups, has_groups)
    if shards.are_apart:
        job, totals = shards.own_result
        rows = shards.columns["rewards"][-1] if has_groups else 1
        if len(totals) != rows:  # Only an empty shard may have another shape.
            shards.reduce(totals.new_zeros(rows, totals.shape[1]))
            return job.finish(totals)
        return finish(job, totals)
    if shards.has_ids:
        routes = Routes(shards)
        measured = shards.together(lambda: measure(**routes.regrouped() | _UNCHECKED))
        result = routes.restored(finish(*measured))
        if not _needs_the_whole(shards, result):
            return result
    return shards.own_part(function(**shards.join())).detach()


@with_arguments_of(_combine.combine_rewards, is_distributed=True)
def combine_rewards(
    rewards: Tensor,
    weights: Any = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """:func:`tailrl_kernels.combine_rewards`, with the scales of the global batch."""
    if isinstance(rewards, Tensor) and rewards.shape == (0,):  # An empty shard needs no shape.
        has_length = check.is_sequence(weights) or (isinstance(weights, Tensor) and weights.dim())
        rewards = rewards.view(0, len(weights) if has_length else 1)
    arguments = {"rewards": rewards, "weights": weights, **options}
    return _with_joined_totals(
        _combine.combine_rewards, _combine.Combining, arguments, process_group
    )


@with_arguments_of(_scales.normalize_advantages, is_distributed=True)
def normalize_advantages(
    advantages: Tensor, *, process_group: dist.ProcessGroup | None = None, **options: Any
) -> Tensor:
    """:func:`tailrl_kernels.normalize_advantages`, with the scale of the global batch."""
    arguments = {"advantages": advantages, **options}
    return _with_joined_totals(
        _scales.normalize_advantages, _scales.Normalization, arguments, process_group
    )


@with_arguments_of(_rlcpr.rlcpr_rewards, is_distributed=True)
def rlcpr_rewards(
    posteriors: Tensor,
    lengths: Tensor,
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> RLCPRResult:
    """:func:`tailrl_kernels.rlcpr_rewards`, with the thresholds of the global batch."""
    names = [name for name in ("length_threshold", "range_threshold") if options.get(name) is None]
    arguments = {"posteriors": posteriors, "lengths": lengths, **options}

    def with_thresholds(local: dict[str, Any], thresholds: dict[str, Any]) -> RLCPRResult:
        return _rlcpr.rlcpr_rewards(**local | thresholds)

    def measure(**local: Any) -> Any:
        """Returns this rank's keys, or None if they are bad. If none are needed, its result."""
        if not names:
            return with_thresholds(local, {})
        keys = keys_of(local)
        if keys is None and local.get("validate", True):
            with_thresholds(local, dict.fromkeys(names, 0))  # It raises.
        return keys

    def finish(local: dict[str, Any], measured: Any) -> RLCPRResult:
        """Applies the global thresholds. `local` has whole groups."""
        if not names:
            return measured
        if shards.is_broken:  # The shards then have bad offsets.
            return with_thresholds(shards.arguments, dict.fromkeys(names, 0))
        if not local.get("validate", True) and shards.any_rank(measured is None):
            # A bad value, without validation, makes the batch NaN, as a bad threshold does.
            nan = local["posteriors"].new_full((), math.nan, dtype=torch.float64)
            return shards.together(lambda: with_thresholds(local, dict.fromkeys(names, nan)))
        found = global_thresholds(shards, measured, names)
        compared = {name: found[name].compared for name in names}
        result = shards.together(lambda: with_thresholds(local, compared))
        # What was compared with is finite, unless a bad threshold has made the result NaN.
        return result._replace(**{k: getattr(result, k) * 0 + found[k].value for k in names})

    shards = Shards("rlcpr_rewards", arguments, measure, process_group)
    if shards.are_apart:
        return finish(arguments, shards.own_result)
    if shards.has_ids:
        routes = Routes(shards)
        local = shards.together(routes.regrouped) | _UNCHECKED
        result = finish(local, shards.together(lambda: measure(**local)))
        rewards, gated = routes.restored(result.rewards), routes.restored(result.gated)
        if not _needs_the_whole(shards, rewards.sum() + result.length_threshold):
            return result._replace(rewards=rewards, gated=gated)
    whole = _rlcpr.rlcpr_rewards(**shards.join())
    return whole._replace(
        rewards=shards.own_part(whole.rewards), gated=shards.own_part(whole.gated)
    )
