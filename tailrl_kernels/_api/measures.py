"""Measures of a policy's upper tail."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from .._backends import lacks_kernels
from .._core import arguments as check
from .._core.sums import row_sums
from .._core.types import GroupIds, result_dtype
from .._ops import measures as ops
from .._ops.library import GROUP_KEYWORDS, public_op
from .._ops.log_tails import logcumsumexp


@public_op(
    f"(Tensor rewards, int k, *, {GROUP_KEYWORDS}) -> Tensor",
    f".sequence(Tensor rewards, int[] k, *, {GROUP_KEYWORDS}) -> Tensor",
)
def best_of_k(
    rewards: Tensor,
    k: int | Sequence[int],
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Per group, the unbiased estimate of the best of k rollouts: Pass@k on 0/1 rewards.

    A sequence of k adds a last dimension and costs one sort. A group smaller than k, an empty one
    too, is a bad value. The result carries no gradient.
    """
    rewards = check.values("rewards", rewards).detach()
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    result = ops.best_of_k(rewards, layout, check.ks(k), check.flag("validate", validate))
    return result if check.is_sequence(k) else result.squeeze(-1)


@public_op(
    f"(Tensor rewards, Tensor thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".integer(Tensor rewards, int thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".integers(Tensor rewards, int[] thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".number(Tensor rewards, float thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
    f".sequence(Tensor rewards, float[] thresholds, *, {GROUP_KEYWORDS}) -> Tensor",
)
def tail_probability(
    rewards: Tensor,
    thresholds: float | Sequence[float] | Tensor,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Per group and threshold, the share of rewards strictly above it; 0 for an empty group.

    A sequence or vector of thresholds adds a last dimension. The result carries no gradient.
    """
    rewards = check.values("rewards", rewards).detach()
    layout = check.layout(rewards, offsets, group_ids, mask, max_group_size)
    levels = check.thresholds(thresholds, rewards)
    validate = check.flag("validate", validate)
    result = ops.tail_probability(rewards, layout, levels.reshape(-1), validate)
    return result if levels.dim() else result.squeeze(-1)


@public_op(
    "(Tensor log_probs, Tensor rewards, *, float min_tail_probability=0.0, bool validate=True) "
    "-> Tensor"
)
def tail_likelihood(
    log_probs: Tensor, rewards: Tensor, *, min_tail_probability: float = 0.0, validate: bool = True
) -> Tensor:
    """TailRL's exact objective, for a policy over the finitely many outcomes of the last dimension.

    Differentiable in ``log_probs``.

    Args:
        log_probs: Normalised log-probabilities ``[..., K]``.
        rewards: Each outcome's reward, in a shape that broadcasts to that of ``log_probs``.
        min_tail_probability: Tail probabilities below this count as this.
    """
    log_probs = check.values("log_probs", log_probs)
    rewards = check.broadcast_to("rewards", rewards, log_probs).detach()
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    validate = check.flag("validate", validate)
    if lacks_kernels(log_probs):
        return reference.tail_likelihood(
            log_probs, rewards, min_tail_probability=floor, validate=validate
        )
    bad_logs, bad_rewards = ops.find_bad(
        [log_probs.detach(), rewards],
        "log_probs rewards",
        [-float("inf")] * 2,
        [float("inf")] * 2,
        validate,
    )
    # Rewards that rows share are sorted once.
    outcomes = rewards.expand(*rewards.shape[:-1], log_probs.shape[-1])
    falling, order = outcomes.sort(descending=True)
    log_tails = logcumsumexp(log_probs.double().gather(-1, order.expand_as(log_probs)))
    if floor > 0:
        log_tails = log_tails.clamp(min=math.log(floor))
    total = row_sums(_gaps_to_next(falling) * log_tails)
    total = total.masked_fill((bad_logs | bad_rewards).any(-1), math.nan)
    return total.to(result_dtype(log_probs, rewards))


def _gaps_to_next(falling: Tensor) -> Tensor:
    """Each value minus the next, and the last minus 0, in float64."""
    if falling.dtype is torch.int64:  # In halves, which neither round nor overflow.
        high, low = (falling >> 32).double(), (falling & 0xFFFFFFFF).double()
        return _gaps_to_next(high) * 2.0**32 + _gaps_to_next(low)
    wide = falling.double()
    return wide - torch.nn.functional.pad(wide, (0, 1))[..., 1:]
