"""TailRL's exact objective, with derivatives of every order.

One kernel gives the value and the gradient. An op that only passes the value on then ties both to
the log-probabilities. Higher derivatives are written in PyTorch's ops.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._backends import cpu, lacks_kernels, on_backend
from .._core import arguments as check
from .._core import tails
from .._core.bad_values import explain, likelihood_domains
from .._core.sums import row_sums
from .._core.types import Layout, result_dtype
from .._dispatch import batching
from .._dispatch.derivatives import Gradient
from .._dispatch.private import private_op
from .._dispatch.public import public_op
from .._dispatch.shortcut import is_direct
from .bins import binned

_OPTIONS = "float min_tail_probability=0.0, bool validate=True) -> Tensor"


@public_op(
    f"(Tensor log_probs, Tensor rewards, *, Tensor? thresholds=None, {_OPTIONS}",
    f".sequence(Tensor log_probs, Tensor rewards, *, float[]? thresholds=None, {_OPTIONS}",
)
def tail_likelihood(
    log_probs: Tensor,
    rewards: Tensor,
    *,
    thresholds: Sequence[float] | Tensor | None = None,
    min_tail_probability: float = 0.0,
    validate: bool = True,
) -> Tensor:
    """TailRL's exact objective, for a policy over K outcomes whose rewards are all known.

    Args:
        log_probs: ``[..., K]`` normalised log-probabilities. Logits are a bad value.
        rewards: Each outcome's reward, in a shape that broadcasts to that of `log_probs`.
        thresholds: ``[T]``, for millions of outcomes. Each reward is rounded down to one of these,
            which needs no sort, and no memory beyond the gradient. A reward below them all counts
            as 0, or as the lowest if that is negative.
        min_tail_probability: Tail probabilities are clamped to at least this.
        validate: {shared}

    Returns:
        ``[...]``: the integral over t of log P(reward > t). It is differentiable in `log_probs`;
        maximise it.

    Example:
        >>> log_probs = torch.tensor([0.75, 0.25]).log()
        >>> tail_likelihood(log_probs, torch.tensor([0.0, 1.0]))
        tensor(-1.3863)
        >>> tail_likelihood(log_probs, torch.tensor([0.1, 0.8]), thresholds=[0.5, 1.0])
        tensor(-0.6931)
    """
    log_probs = check.values("log_probs", log_probs)
    rewards = check.broadcast_to("rewards", rewards, log_probs).detach()
    floor = check.number("min_tail_probability", min_tail_probability, high=1.0)
    validate = check.flag("validate", validate)
    dtype = result_dtype(log_probs, rewards)
    if lacks_kernels(log_probs):
        return reference.tail_likelihood(
            log_probs, rewards, thresholds=thresholds, min_tail_probability=floor, validate=validate
        )
    outcomes = log_probs.shape[-1]
    if thresholds is not None:
        edges = check.bin_edges(thresholds, rewards)
        (log_probs, rewards) = binned(log_probs, rewards, edges, validate)
        validate = False
    value, slopes = value_and_slopes(log_probs, rewards, floor, outcomes, validate)
    if is_direct(log_probs):  # Nothing will ask for a derivative.
        return value.to(dtype=dtype)
    if rewards.dim() < log_probs.dim():  # With as many, both gain the same one under vmap.
        rewards = rewards.reshape((1,) * (log_probs.dim() - rewards.dim()) + rewards.shape)
    return tracked_value(value, log_probs, rewards, slopes, floor).to(dtype=dtype)


def _fake(log_probs: Tensor, rewards: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    value = log_probs.new_empty(log_probs.shape[:-1], dtype=torch.float64)
    return value, log_probs.new_empty(log_probs.shape, dtype=result_dtype(log_probs, rewards))


def _as_more_rows(call: batching.BatchedCall) -> tuple[Any, Any]:
    """The rule for vmap: samples are further rows, unless each has rewards of its own."""
    if call.is_batched("rewards"):
        return batching.one_by_one(call)
    return call.run_with_leading(("log_probs",)), 0


@private_op(fake=_fake, vmap=_as_more_rows, gradient=None)
def value_and_slopes(
    log_probs: Tensor, rewards: Tensor, floor: float, outcomes: int, validate: bool
) -> tuple[Tensor, Tensor]:
    """Returns each row's objective, and its gradient. `outcomes` counts them before any binning."""
    if not log_probs.numel() or not outcomes:
        value, slopes = _fake(log_probs, rewards)
        return value.zero_(), slopes.zero_()
    likelihood = on_backend(cpu.likelihood, log_probs)
    value, slopes, bad = likelihood(log_probs, rewards, floor, outcomes)
    if validate and bad:
        explain(Layout(), *likelihood_domains(log_probs, rewards))
    return value, slopes


def _scaled(factor: Tensor, **named: Any) -> Tensor:
    """Calls `scaled_slopes`, which is defined only after the op whose gradient it is."""
    return scaled_slopes(factor, **named)


def _along(direction: Tensor, log_probs: Tensor, **named: Any) -> Tensor:
    """Returns the objective's derivative in a direction."""
    ones = log_probs.new_ones(log_probs.shape[:-1], dtype=torch.float64)
    return row_sums(scaled_slopes(ones, log_probs, **named) * direction).double()


_PER_ROW = "log_probs", "rewards", "slopes"


@private_op(
    fake=lambda value, **_: value.new_empty(value.shape),
    vmap=batching.as_more_rows("value", *_PER_ROW),
    gradient=[
        Gradient(
            "log_probs",
            lambda grad, value, **named: _scaled(grad, **named),
            lambda tangent, value, **named: _along(tangent, **named),
        )
    ],
)
def tracked_value(
    value: Tensor, log_probs: Tensor, rewards: Tensor, slopes: Tensor, floor: float
) -> Tensor:
    """Returns the value as it is, and ties it to `log_probs` for autograd."""
    return value.clone(memory_format=torch.contiguous_format)


def _curvature(
    direction: Tensor,
    factor: Tensor,
    log_probs: Tensor,
    rewards: Tensor,
    slopes: Tensor,
    floor: Any,
) -> Tensor:
    """Returns the Hessian times a direction. torch.logcumsumexp would give NaN at tied rewards.

    Sums over tails are taken with the weights that the outcomes have now, which makes them linear.
    `growth` and `shrink` are 1, and carry the derivatives of those weights.
    """
    gaps, order = tails.gaps_and_order(rewards, log_probs)
    logs, sorted_direction = (x.double().gather(-1, order) for x in (log_probs, direction))
    fixed = logs.detach()
    totals = fixed.logcumsumexp(-1)
    growth = (logs - fixed).exp()
    gaps = gaps * (totals >= (torch.ones_like(totals) * floor).log())
    shrink = 1 / weighted_sums(growth, fixed, -totals, False)

    def from_the_end(values: Tensor) -> Tensor:
        return growth * weighted_sums(values * shrink, -totals, fixed, True)

    means = shrink * weighted_sums(growth * sorted_direction, fixed, -totals, False)
    result = sorted_direction * from_the_end(gaps) - from_the_end(gaps * means)
    return (factor[..., None] * result.gather(-1, order.argsort())).to(slopes.dtype)


@private_op(
    fake=lambda slopes, **_: slopes.new_empty(slopes.shape),
    vmap=batching.as_more_rows("factor", *_PER_ROW),
    gradient=[
        Gradient(
            "factor",
            lambda grad, factor, **named: _along(grad, **named),
            lambda tangent, factor, **named: _scaled(tangent, **named),
        ),
        Gradient("log_probs", _curvature, _curvature),
    ],
)
def scaled_slopes(
    factor: Tensor, log_probs: Tensor, rewards: Tensor, slopes: Tensor, floor: float
) -> Tensor:
    """Returns each row's gradient times its factor, in a form that can be differentiated again."""
    return (factor.to(slopes.dtype)[..., None] * slopes).contiguous()


def _backward(grad: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(grad, inner=outer, outer=inner, reverse=not reverse)


def _jvp(tangent: Tensor, inner: Tensor, outer: Tensor, reverse: bool, **_: Any) -> Tensor:
    return weighted_sums(tangent, inner, outer, reverse)


@private_op(
    fake=lambda values, **_: values.new_empty(values.shape),
    vmap=batching.as_more_rows("values", "inner", "outer"),
    gradient=[Gradient("values", _backward, _jvp)],
)
def weighted_sums(values: Tensor, inner: Tensor, outer: Tensor, reverse: bool) -> Tensor:
    """`tails.weighted_sums` as an op, whose derivative in `values` is the same op in reverse."""
    return tails.weighted_sums(values, inner, outer, reverse)
