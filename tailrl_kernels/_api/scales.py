"""Several rewards, and the scale of a batch. Both keep the ranking within each group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.types import GroupIds, Layout, float64_device, result_dtype
from .._ops import scales as ops
from .._ops.advantages import moments
from .._ops.public import GROUP_KEYWORDS, public_op


def _divisors(rows: Tensor, norms: Tensor, counts: Tensor | int) -> Tensor:
    """Each row's root mean square, or infinity for a row of zeros.

    The value comes from the op's `norms`, which no number of threads changes, and the derivatives
    from the same in PyTorch's ops.
    """
    is_zero = norms == 0
    norms = norms.masked_fill(is_zero, 1)
    ratios = ((rows / norms[:, None]).square().sum(1) + is_zero).sqrt()
    counts = (torch.ones_like(norms) * counts).clamp(min=1)
    return (norms * (1 + (ratios - ratios.detach())) / counts.sqrt()).masked_fill(
        is_zero, torch.inf
    )


def _centred(values: Tensor, layout: Layout) -> Tensor:
    centred = moments(values, layout, "REINFORCE", 0.0, 0.0, False)
    return centred.to(float64_device(values)).double()


@public_op(
    f"(Tensor rewards, Tensor? weights=None, *, {GROUP_KEYWORDS}) -> Tensor",
    f".sequence(Tensor rewards, float[]? weights=None, *, {GROUP_KEYWORDS}) -> Tensor",
)
def combine_rewards(
    rewards: Tensor,
    weights: Tensor | Sequence[float] | None = None,
    *,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The weighted sum of several reward functions, each first put on a common scale.

    A function is divided by the root mean square, over the whole batch, of its deviations from its
    groups' means. One that varies in no group adds 0. Differentiable in ``rewards``.

    Args:
        rewards: ``[..., N, F]``, or ``[M, F]`` for flat groups: a last dimension of F functions.
        weights: ``[F]``; by default, ones.
        mask: In the shape of the result, or in that of ``rewards`` where single values are missing.
            A missing value counts as that function's mean over the rest of its group, so it
            neither helps nor harms. A rollout without any value is left out, and gets 0.
        offsets, group_ids, max_group_size, validate: {shared}

    Returns:
        One reward per rollout, ``[..., N]`` or ``[M]``, for any estimator.

    Example:
        >>> combine_rewards(torch.tensor([[0, 40], [1, 60]]))
        tensor([4., 8.])
    """
    rewards, factors, layout, present = check.several_rewards(
        rewards,
        weights,
        Layout(offsets, group_ids, mask, max_group_size),  # type: ignore[arg-type]
    )
    device, validate = float64_device(rewards), check.flag("validate", validate)
    columns, deviations = [], []
    for i, column in enumerate(rewards.unbind(-1)):
        own = layout if present is None else layout._replace(mask=present[..., i])
        deviations.append(_centred(column, own).reshape(-1))
        column = column.to(device).double()
        if own.mask is not None:
            column = column.where(own.mask.to(device), 0)
        if own.mask is not None and mask is not None and mask.dim() == rewards.dim():
            # Where a value is 0, it deviates by minus its group's mean. Two of those make a ratio.
            total, share = (
                _centred(x.to(rewards.device), layout) for x in (column, own.mask.to(column))
            )
            fill = total / share.masked_fill(share == 0, torch.inf)
            column = column.where(own.mask.to(device), fill)
        columns.append(column)
    rows = torch.stack(deviations)
    norms = ops.norms(
        rewards.detach(),
        layout._replace(mask=present),
        rows.detach(),
        factors.detach(),
        "rewards",
        validate,
    )
    counts = rows.shape[1] if present is None else present.flatten(0, -2).sum(0).to(device)
    divisors = _divisors(rows, norms, counts)
    result = sum(column / divisors[i] * factors[i] for i, column in enumerate(columns))
    assert isinstance(result, Tensor)
    return result.to(result_dtype(rewards)).to(rewards.device)


@public_op("(Tensor advantages, *, Tensor? mask=None, bool validate=True) -> Tensor")
def normalize_advantages(
    advantages: Tensor, *, mask: Tensor | None = None, validate: bool = True
) -> Tensor:
    """Divides by the root mean square of the whole batch, which gives about GRPO's scale.

    Zeros stay zeros, and groups keep their relative sizes. Dividing by each group's own spread
    would not do: on 0/1 rewards, that turns TailRL into GRPO. Differentiable in ``advantages``.

    Args:
        advantages: Of any shape, one per rollout.
        mask, validate: {shared}

    Returns:
        The advantages in the same shape, with a root mean square of 1 unless all are 0.

    Example:
        >>> normalize_advantages(torch.tensor([[-1.0, 1.0], [-7.0, 7.0]]))
        tensor([[-0.2000,  0.2000],
                [-1.4000,  1.4000]])
    """
    advantages = check.values("advantages", advantages)
    layout = check.layout(advantages, None, None, mask, None)
    wide = advantages if mask is None else advantages.where(mask, advantages.new_zeros(()))
    wide = wide.to(float64_device(wide)).double()
    rows, validate = wide.reshape(1, wide.numel()), check.flag("validate", validate)
    norms = ops.norms(advantages.detach(), layout, rows.detach(), None, "advantages", validate)
    divisor = _divisors(rows, norms, wide.numel() if mask is None else mask.sum().to(wide.device))
    return (wide / divisor[0]).to(result_dtype(advantages)).to(advantages.device)
