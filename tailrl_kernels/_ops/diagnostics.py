"""A few metrics that tell whether a batch's advantages can teach anything."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.bad_values import Domain, explain
from .._core.sums import row_sums
from .._core.types import Diagnostics, GroupIds, Layout, Summary, result_dtype
from .._dispatch import batching
from .._dispatch.private import private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op


@public_op(
    "(Tensor advantages, *, Tensor? rewards=None, Tensor? base_rewards=None, "
    f"{GROUP_KEYWORDS.replace('validate=True', 'validate=False')}) -> (Tensor no_signal_share, "
    "Tensor effective_rollouts, Tensor advantage_rms, Tensor shaped_reward, Tensor mean_penalty)"
)
def diagnostics(
    advantages: Tensor,
    *,
    rewards: Tensor | None = None,
    base_rewards: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = False,
) -> Diagnostics:
    """Metrics that show how much learning signal a batch's advantages carry.

    Args:
        advantages: ``[..., N]`` or ``[M]``, from any estimator. Pass the same group arguments that
            the estimator got.
        rewards: RLCPR's rewards, in the same shape, for ``shaped_reward``.
        base_rewards: The rewards before RLCPR's penalty, in the same shape, for ``mean_penalty``.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        A :class:`Diagnostics` of scalars on the input's device.

    Example:
        >>> advantages = tailrl_advantage(torch.tensor([[0, 0, 0, 1], [1, 1, 1, 1]]))
        >>> diagnostics(advantages).no_signal_share.item()
        0.5
    """
    advantages = check.values("advantages", advantages)
    layout = check.layout(advantages, offsets, group_ids, mask, max_group_size)
    shaped, base = check.shaped_rewards(rewards, base_rewards, advantages)
    metrics = summarize(advantages, layout, shaped, base, check.flag("validate", validate))
    return Diagnostics(*metrics.unbind())


def _metrics(total: Summary) -> list[float]:
    """Returns the first three metrics, from totals on the host.

    NaN stands for one that is not defined, and for all if a value is bad.
    """
    if not total.rollouts or not math.isfinite(total.norm):
        return [math.nan] * 3
    effective = total.effective / total.with_signal if total.with_signal else 0.0
    return [1 - total.with_signal / total.groups, effective, total.norm / math.sqrt(total.rollouts)]


def _metrics_on_the_device(total: Summary) -> Tensor:
    """Returns the same from totals on a GPU, without waiting for them."""
    rollouts, groups, with_signal, effective, norm = (x.double() for x in total)
    rms = norm / rollouts.sqrt()
    metrics = torch.stack([1 - with_signal / groups, effective / with_signal.clamp(min=1), rms])
    return metrics.where(rms.isfinite(), math.nan)


def _mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the float64 mean of the values that the mask keeps."""
    kept = values if mask is None else values.where(mask, 0)
    return row_sums(kept.double().reshape(-1)) / (values.numel() if mask is None else mask.sum())


@private_op(
    fake=lambda advantages, **_: advantages.new_empty(5, dtype=result_dtype(advantages)),
    vmap=batching.one_by_one,
    gradient=None,
)
def summarize(
    advantages: Tensor, layout: Layout, shaped: Tensor | None, base: Tensor | None, validate: bool
) -> Tensor:
    """Returns the fields of Diagnostics.

    `shaped` and `base` are after and before the length penalty.
    """
    total, bad = on_backend(cpu.summarize, advantages)(advantages, layout, validate)
    if validate and bad:
        explain(layout, Domain("advantages", advantages))
    dtype = result_dtype(advantages)
    if isinstance(total.norm, Tensor):
        metrics = pad(_metrics_on_the_device(total), (0, 2), value=math.nan).to(dtype)
    else:
        numbers = [*_metrics(total), math.nan, math.nan]
        kind = np.float64 if dtype is torch.float64 else np.float32
        metrics = torch.from_numpy(np.array(numbers, kind))  # Quicker than new_tensor.
        metrics = metrics if advantages.is_cpu else metrics.to(advantages.device)
    if shaped is not None:
        metrics[3] = _mean(shaped, layout.mask)
        if base is not None:
            metrics[4] = _mean(base - shaped, layout.mask)
    return metrics
