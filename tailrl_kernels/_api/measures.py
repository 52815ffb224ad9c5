"""Measures of a policy's upper tail."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from .._backends import lacks_kernels
from .._core import arguments as check
from .._core.bad_values import LOG_TOTAL, excess_mass
from .._core.sums import row_sums
from .._core.types import GroupIds, result_dtype
from .._ops import measures as ops
from .._ops.log_tails import logcumsumexp
from .._ops.public import GROUP_KEYWORDS, public_op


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
    """The unbiased estimate of the best reward among k rollouts: Pass@k on 0/1 rewards.

    Args:
        rewards: {shared}
        k: An integer, or a sequence of K integers, which share one sort. A group smaller than k,
            even an empty one, is a bad value.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        One value per group, ``[...]`` or ``[G]``, without a gradient. Groups given by id are in the
        order of their sorted ids. A sequence of k adds a last dimension of K.

    Example:
        >>> best_of_k(torch.tensor([[0, 0, 0, 1]]), k=[1, 2, 4])
        tensor([[0.2500, 0.5000, 1.0000]])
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
    """The fraction of each group's rewards that is strictly above a threshold.

    Args:
        rewards: {shared}
        thresholds: A number, or ``[K]`` as a sequence or a tensor.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        One value per group, ``[...]`` or ``[G]``, without a gradient; 0 for an empty group. Groups
        given by id are in the order of their sorted ids. K thresholds add a last dimension.

    Example:
        >>> tail_probability(torch.tensor([[0.1, 0.4, 0.6, 0.9]]), [0.5, 0.8])
        tensor([[0.5000, 0.2500]])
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
    """TailRL's exact objective, for a policy over K outcomes whose rewards are all known.

    Args:
        log_probs: ``[..., K]`` normalised log-probabilities. Logits are a bad value.
        rewards: Each outcome's reward, in a shape that broadcasts to that of `log_probs`.
        min_tail_probability: Tail probabilities are clamped to at least this.
        validate: {shared}

    Returns:
        ``[...]``: the integral over t of log P(reward > t). It is differentiable in `log_probs`;
        maximise it.

    Example:
        >>> tail_likelihood(torch.tensor([0.75, 0.25]).log(), torch.tensor([0.0, 1.0]))
        tensor(-1.3863)
    """
    log_probs = check.values("log_probs", log_probs)
    rewards = check.broadcast_to("rewards", rewards, log_probs).detach()
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    validate = check.flag("validate", validate)
    if lacks_kernels(log_probs):
        return reference.tail_likelihood(
            log_probs, rewards, min_tail_probability=floor, validate=validate
        )
    bad_logs, bad_rewards, bad_totals = ops.find_bad(
        [log_probs.detach(), rewards, excess_mass(log_probs)],
        f"log_probs rewards {LOG_TOTAL}",
        [-math.inf, -math.inf, 0.0],
        [math.inf, math.inf, 0.0],
        validate,
    )
    # Rewards that rows share are sorted once.
    outcomes = rewards.expand(*rewards.shape[:-1], log_probs.shape[-1])
    falling, order = outcomes.sort(descending=True)
    log_tails = logcumsumexp(log_probs.double().gather(-1, order.expand_as(log_probs)))
    if floor > 0:
        log_tails = log_tails.clamp(min=math.log(floor))
    total = row_sums(_gaps_to_next(falling) * log_tails)
    total = total.masked_fill((bad_logs | bad_rewards).any(-1) | bad_totals, math.nan)
    return total.to(result_dtype(log_probs, rewards))


def _gaps_to_next(falling: Tensor) -> Tensor:
    """Each value minus the next, and the last minus 0, in float64."""
    if falling.dtype is torch.int64:  # In halves, which neither round nor overflow.
        high, low = (falling >> 32).double(), (falling & 0xFFFFFFFF).double()
        return _gaps_to_next(high) * 2.0**32 + _gaps_to_next(low)
    wide = falling.double()
    return wide - torch.nn.functional.pad(wide, (0, 1))[..., 1:]
