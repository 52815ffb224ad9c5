"""Group functions for a batch that is spread over the ranks of ``torch.distributed``.

Each takes this rank's shard and returns its part of what one process would get on the joined batch:
the shards in rank order, along the first dimension. ``group_ids`` mean the same on every rank, so a
group may span ranks; ``offsets`` describe the rank's own groups. Shards may be uneven or empty.

Every rank must make the call, with the same options. Rewards are one number per rollout, so the
shards are simply gathered, in one collective, and every rank computes the whole. That makes results
equal to the bit, and makes any error the same on all ranks. Results carry no gradient.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ._api import advantages as _advantages
from ._api import rlcpr as _rlcpr
from ._core import arguments as check
from ._core.bad_values import layout_fault
from ._core.types import RLCPRResult

__all__ = [
    "grpo_advantage",
    "maxrl_advantage",
    "pkpo_advantage",
    "reinforce_advantage",
    "rlcpr_rewards",
    "rloo_advantage",
    "tailrl_advantage",
]

_PER_ROLLOUT = ("rewards", "posteriors", "lengths", "base_rewards", "mask", "group_ids")


class _Shard(NamedTuple):
    rows: int
    columns: dict[str, Any]  # Tensors on the CPU, or a list of labels.
    offsets: Tensor | None
    options: dict[str, Any]


def _pack(name: str, arguments: dict[str, Any]) -> _Shard:
    """Checks all that joining would hide, such as a mask that is too long on one rank."""
    given = {key: value for key, value in arguments.items() if value is not None}
    first = next(iter(arguments))
    values = check.values(first, arguments[first])
    offsets = given.pop("offsets", None)
    columns = {key: given.pop(key) for key in _PER_ROLLOUT if key in given}
    layout = check.layout(values, offsets, columns.get("group_ids"), columns.get("mask"), None)
    if offsets is not None and (fault := layout_fault(layout, len(values))):
        raise fault
    for key, column in columns.items():
        if key == "group_ids" and not isinstance(column, Tensor):
            columns[key] = column.tolist() if isinstance(column, np.ndarray) else list(column)
        else:
            columns[key] = check.values_like(key, column, values).detach().to("cpu", copy=True)
    options = {key: x.tolist() if isinstance(x, Tensor) else x for key, x in given.items()}
    offsets = None if layout.offsets is None else layout.offsets.to("cpu", copy=True)
    return _Shard(len(values), columns, offsets, {"function": name, **options})


def _outline(shard: _Shard) -> dict[str, Any]:
    """What the shards that hold rollouts must agree on."""
    kinds = {
        key: (column.dtype, *column.shape[1:]) if isinstance(column, Tensor) else "labels"
        for key, column in shard.columns.items()
    }
    return {**kinds, "offsets": shard.offsets is not None}


def _check_agreement(by_rank: dict[int, dict[str, Any]]) -> None:
    first = min(by_rank)
    for rank, own in by_rank.items():
        if own != by_rank[first]:
            raise ValueError(
                f"ranks disagree: rank {first} has {by_rank[first]}, rank {rank} {own}"
            )


def _join(shards: list[_Shard], device: torch.device) -> dict[str, Any]:
    filled = {rank: shard for rank, shard in enumerate(shards) if shard.rows} or {0: shards[0]}
    _check_agreement({rank: shard.options for rank, shard in enumerate(shards)})
    _check_agreement({rank: _outline(shard) for rank, shard in filled.items()})
    parts = list(filled.values())
    joined = {key: value for key, value in parts[0].options.items() if key != "function"}
    for key, column in parts[0].columns.items():
        pieces = [part.columns[key] for part in parts]
        if isinstance(column, Tensor):
            joined[key] = torch.cat(pieces).to(device)
        else:
            joined[key] = [label for piece in pieces for label in piece]
    if sizes := [part.offsets.diff() for part in parts if part.offsets is not None]:
        joined["offsets"] = torch.nn.functional.pad(torch.cat(sizes).cumsum(0), (1, 0)).to(device)
    return joined


def _on_joined_batch(
    function: Callable[..., Any], arguments: dict[str, Any], group: dist.ProcessGroup | None
) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """The result for the whole batch, and a function that cuts this rank's part from it."""
    try:
        message = pickle.dumps(_pack(function.__name__, arguments))
    except Exception as error:  # Raising now would leave the other ranks waiting.
        kind = TypeError if isinstance(error, TypeError) else ValueError
        message = pickle.dumps(kind(f"on rank {dist.get_rank(group)}: {error}"))
    messages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, message, group)
    shards = [pickle.loads(message) for message in messages]
    for shard in shards:
        if isinstance(shard, Exception):
            raise shard

    own = next(iter(arguments.values()))
    start = sum(shard.rows for shard in shards[: dist.get_rank(group)])
    result = function(**_join(shards, own.device))
    return result, lambda whole: whole[start : start + len(own)].reshape(own.shape).clone()


def _across_ranks(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def advantage(
        rewards: Tensor, *, process_group: dist.ProcessGroup | None = None, **options: Any
    ) -> Tensor:
        result, own_part = _on_joined_batch(
            function, {"rewards": rewards, **options}, process_group
        )
        return own_part(result)

    advantage.__name__ = advantage.__qualname__ = function.__name__
    advantage.__doc__ = f":func:`tailrl_kernels.{function.__name__}` over the shards of all ranks."
    return advantage


tailrl_advantage = _across_ranks(_advantages.tailrl_advantage)
reinforce_advantage = _across_ranks(_advantages.reinforce_advantage)
rloo_advantage = _across_ranks(_advantages.rloo_advantage)
grpo_advantage = _across_ranks(_advantages.grpo_advantage)
maxrl_advantage = _across_ranks(_advantages.maxrl_advantage)
_pkpo_advantage = _across_ranks(_advantages.pkpo_advantage)


def pkpo_advantage(rewards: Tensor, k: int, **options: Any) -> Tensor:
    """:func:`tailrl_kernels.pkpo_advantage` over the shards of all ranks."""
    return _pkpo_advantage(rewards, k=k, **options)


def rlcpr_rewards(
    posteriors: Tensor,
    lengths: Tensor,
    *,
    process_group: dist.ProcessGroup | None = None,
    **options: Any,
) -> RLCPRResult:
    """:func:`tailrl_kernels.rlcpr_rewards`, with the thresholds of the global batch."""
    arguments = {"posteriors": posteriors, "lengths": lengths, **options}
    result, own_part = _on_joined_batch(_rlcpr.rlcpr_rewards, arguments, process_group)
    return result._replace(rewards=own_part(result.rewards), gated=own_part(result.gated))
