"""TailRL's exact objective, with derivatives of every order."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._backends import lacks_kernels
from .._core import arguments as check
from .._core.bad_values import LOG_TOTAL, excess_mass
from .._core.sums import row_sums
from .._core.types import result_dtype
from .._dispatch import batching
from .._dispatch.derivatives import Gradient
from .._dispatch.private import private_op
from .._dispatch.public import public_op
from .checks import find_bad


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
    bad_logs, bad_rewards, bad_totals = find_bad(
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


def logcumsumexp(logs: Tensor) -> Tensor:
    """PyTorch's has a NaN second derivative where the incoming gradient is 0, as at tied rewards.

    With x0 and L0 the detached input and result, L = L0 + log(mean(exp(x - x0))), where the running
    mean has the constant weights exp(x0 - L0). That mean is linear, and its adjoint is the same sum
    from the other end.
    """
    fixed = logs.detach()
    totals = torch.logcumsumexp(fixed, -1)
    return totals + weighted_sums((logs - fixed).exp(), fixed, -totals, reverse=False).log()


def _backward(grad: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(grad, inner=outer, outer=inner, reverse=not reverse)


def _jvp(tangent: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(tangent, inner, outer, reverse)


@private_op(
    fake=lambda values, **_: values.new_empty(values.shape),
    vmap=batching.as_more_rows("values", "inner", "outer"),
    gradient=Gradient(of="values", backward=_backward, jvp=_jvp),
)
def weighted_sums(values: Tensor, inner: Tensor, outer: Tensor, reverse: bool) -> Tensor:
    """exp(outer) times the running sums of exp(inner) * values, none of which need fit float64."""

    def of(part: Tensor) -> Tensor:
        logs = part.clamp(min=0).log() + inner
        sums = logs.flip(-1).logcumsumexp(-1).flip(-1) if reverse else logs.logcumsumexp(-1)
        return (sums + outer).exp()

    return (of(values) - of(-values)).contiguous()
