"""Group functions for a batch that is spread over the ranks of ``torch.distributed``.

Each takes this rank's shard and returns its part of what one process would get on the joined batch:
the shards in rank order, along the first dimension. Shards may be uneven or empty. Every rank must
make the call, with the same options. Results carry no gradient.

Dense rows and ``offsets`` are a rank's own groups, so no rollout leaves it. ``group_ids`` mean the
same on every rank, and 1-D dense shards join into one group; those batches are gathered. So are
the batches of `combine_rewards` and `normalize_advantages`, whose scales span all ranks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._core.docstrings import with_arguments_of, with_shared_arguments
from .._core.tables import WeightFunction
from .._core.types import RLCPRResult
from .._ops import rlcpr as _rlcpr
from .._ops import scales as _scales
from .._ops.weights import rank_advantage as _rank_advantage
from .._recipe import registry
from ._quantiles import global_thresholds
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
    return shards.own_result if shards.are_apart else shards.own_part(compute(**shards.join()))


def _across_ranks(name: str) -> Callable[..., Tensor]:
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


def _on_the_whole_batch(
    function: Callable[..., Tensor], arguments: dict[str, Any], group: dist.ProcessGroup | None
) -> Tensor:
    shards = Shards(function, arguments, function, group, function is _scales.combine_rewards)
    if shards.has_nothing_to_join:
        return shards.own_result
    return shards.own_part(function(**shards.join()))


@with_arguments_of(_scales.combine_rewards, is_distributed=True)
def combine_rewards(
    rewards: Tensor,
    weights: Any = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """:func:`tailrl_kernels.combine_rewards`, with the scales of the global batch."""
    arguments = {"rewards": rewards, "weights": weights, **options}
    return _on_the_whole_batch(_scales.combine_rewards, arguments, process_group)


@with_arguments_of(_scales.normalize_advantages, is_distributed=True)
def normalize_advantages(
    advantages: Tensor, *, process_group: dist.ProcessGroup | None = None, **options: Any
) -> Tensor:
    """:func:`tailrl_kernels.normalize_advantages`, with the scale of the global batch."""
    arguments = {"advantages": advantages, **options}
    return _on_the_whole_batch(_scales.normalize_advantages, arguments, process_group)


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

    def with_thresholds(thresholds: dict[str, Any]) -> RLCPRResult:
        return _rlcpr.rlcpr_rewards(**arguments | thresholds)

    def check_own(**own: Any) -> RLCPRResult:
        own.update(dict.fromkeys(names, 0))
        return _rlcpr.rlcpr_rewards(**own)

    shards = Shards("rlcpr_rewards", arguments, check_own, process_group)
    if not shards.are_apart:
        whole = _rlcpr.rlcpr_rewards(**shards.join())
        return whole._replace(
            rewards=shards.own_part(whole.rewards), gated=shards.own_part(whole.gated)
        )
    own: RLCPRResult = shards.own_result
    if not names or shards.is_broken:
        return own
    found = global_thresholds(shards, names, own.rewards.dtype)
    scalar = own.length_threshold
    if found is None:  # A bad value, without validation, spoils the batch as a bad threshold does.
        return with_thresholds(dict.fromkeys(names, scalar * math.nan))
    result = with_thresholds({name: found[name].compared for name in names})
    return result._replace(**{name: scalar.new_tensor(found[name].value) for name in names})
