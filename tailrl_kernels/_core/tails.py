"""The exact objective in PyTorch's ops: for back ends without its kernel, and higher derivatives.

With rewards falling, tail j is the probability of the first j + 1 outcomes, and gap j is the step
down to the next reward, or to 0. The objective is the sum of gap * log(tail).
"""

import math

import torch
from torch import Tensor

from .bad_values import Domain, is_unnormalised
from .sums import row_sums
from .types import result_dtype


def _gaps_to_next(falling: Tensor) -> Tensor:
    """Returns each of the falling rewards less the next, and the last as it is, in float64."""
    if falling.dtype is torch.int64:  # In halves, which neither round nor overflow.
        high = (falling >> 32).double()
        low = (falling & 0xFFFFFFFF).double()
        return _gaps_to_next(high) * 2.0**32 + _gaps_to_next(low)
    wide = falling.double()
    return wide - torch.nn.functional.pad(wide, (0, 1))[..., 1:]


def gaps_and_order(rewards: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gaps of the falling rewards, and their order in the shape of `like`.

    Rewards that rows share are sorted once.
    """
    falling, order = rewards.expand(*rewards.shape[:-1], like.shape[-1]).sort(descending=True)
    return _gaps_to_next(falling), order.expand_as(like)


def log_of(floor: float) -> float:
    """Returns the log of a floor on probabilities, which may be 0."""
    return math.log(floor) if floor else -math.inf


def weighted_sums(values: Tensor, inner: Tensor, outer: Tensor, reverse: bool) -> Tensor:
    """Returns exp(outer) times the running sums of exp(inner) * values.

    It works with logs, so none of those factors need fit float64.
    """

    def of(part: Tensor) -> Tensor:
        """The same, for the positive entries of `part`."""
        logs = part.clamp(min=0).log() + inner
        sums = logs.flip(-1).logcumsumexp(-1).flip(-1) if reverse else logs.logcumsumexp(-1)
        return (sums + outer).exp()

    return (of(values) - of(-values)).contiguous()


def likelihood(
    log_probs: Tensor, rewards: Tensor, floor: float, outcomes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's float64 objective and its gradient, or NaN for a bad row; and a flag.

    `outcomes` counts them before any binning.
    """
    gaps, order = gaps_and_order(rewards, log_probs)
    logs = log_probs.double().gather(-1, order)
    tails = logs.logcumsumexp(-1)
    value = row_sums(gaps * tails.clamp(min=log_of(floor)))
    slopes = weighted_sums(gaps * (tails >= log_of(floor)), -tails, logs, reverse=True)
    is_bad = (Domain("", log_probs).violations() | Domain("", rewards).violations()).any(-1)
    is_bad |= is_unnormalised(tails[..., -1], outcomes)
    gradient = torch.empty_like(slopes).scatter_(-1, order, slopes)
    gradient = gradient.to(result_dtype(log_probs, rewards))
    gradient.masked_fill_(is_bad[..., None], math.nan)
    return value.masked_fill(is_bad, math.nan).contiguous(), gradient.contiguous(), is_bad.any()


def bins_of(rewards: Tensor, thresholds: Tensor, like: Tensor) -> Tensor:
    """Returns how many of the ascending thresholds each reward reaches, in the shape of `like`."""
    return torch.bucketize(rewards.double().contiguous(), thresholds, right=True).expand_as(like)
