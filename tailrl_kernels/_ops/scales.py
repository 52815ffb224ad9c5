"""Several rewards, and the scale of a batch. Both keep the ranking within each group."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import torch
from torch import Tensor

from .._core import arguments as check
from .._core.bad_values import Domain, check_domain, layout_fault
from .._core.limits import LARGEST_FLOAT32
from .._core.rounding import rounding
from .._core.sums import row_norms
from .._core.types import GroupIds, Layout, float64_device, result_dtype
from .._dispatch import batching
from .._dispatch.private import private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .baselines import moments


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


def _filled(column: Tensor, present: Tensor, layout: Layout) -> Tensor:
    """A column that is 0 where it has no value, in float64 and with its group's mean there."""
    # Where a value is 0, it deviates by minus its group's mean. Two of those make a ratio.
    wide = column.to(float64_device(column)).double()
    total, share = (_centred(x.to(column.device), layout) for x in (wide, present.to(wide)))
    return wide.where(present.to(wide.device), total / share.masked_fill(share == 0, torch.inf))


def _has_signal(deviations: Tensor, noise: Tensor, layout: Layout, device: torch.device) -> Tensor:
    """For each rollout, whether any deviation in its group is more than rounding. NaN is."""
    is_more = ~(deviations.detach().abs() <= noise)
    return is_more | (_centred(is_more.to(device), layout) != 0)


def _zero_unless(is_kept: Tensor, values: Tensor) -> Tensor:
    """With the derivative that the values have where they are exactly 0."""
    return torch.where(is_kept, values, values - values.detach())


@public_op(
    f"(Tensor rewards, Tensor? weights=None, *, bool center=True, {GROUP_KEYWORDS}) -> Tensor",
    ".sequence(Tensor rewards, float[]? weights=None, *, bool center=True, "
    f"{GROUP_KEYWORDS}) -> Tensor",
)
def combine_rewards(
    rewards: Tensor,
    weights: Tensor | Sequence[float] | None = None,
    *,
    center: bool = True,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = True,
) -> Tensor:
    """The weighted sum of several reward functions, each first put on a common scale.

    A function's deviations from its groups' means are divided by their root mean square over the
    whole batch. Differences that are only rounding count as none, and a function that varies in no
    group adds 0. Differentiable in ``rewards``.

    Args:
        rewards: ``[..., N, F]``, or ``[M, F]`` for flat groups: a last dimension of F functions.
        weights: ``[F]``; by default, ones.
        center: With False, the groups' means are added back, on the same scale. That is for
            estimators that a shift changes, such as MaxRL and PKPO. Pass float64 then, since a
            mean may be so many times its spread that float32 rounds the other functions away.
        mask: In the shape of the result, or in that of ``rewards`` where single values are missing.
            A missing value counts as that function's mean over the rest of its group, so it
            neither helps nor harms. A rollout without any value is left out, and gets 0.
        offsets, group_ids, max_group_size, validate: {shared}

    Returns:
        One reward per rollout, ``[..., N]`` or ``[M]``, for any estimator.

    Example:
        >>> combine_rewards(torch.tensor([[0, 40], [1, 60]]))
        tensor([-2.,  2.])
    """
    rewards, factors, layout, present = check.several_rewards(
        rewards,
        weights,
        Layout(offsets, group_ids, mask, max_group_size),  # type: ignore[arg-type]
    )
    device, validate = float64_device(rewards), check.flag("validate", validate)
    center, home = check.flag("center", center), rewards.device
    own_error = 4 * torch.finfo(result_dtype(rewards)).eps  # Of the deviations.
    means, deviations, noises = [], [], []
    for i, column in enumerate(rewards.unbind(-1)):
        own = layout if present is None else layout._replace(mask=present[..., i])
        column = column if own.mask is None else column.where(own.mask, column.new_zeros(()))
        deviation, noise = _centred(column, own), rounding(column).to(device)
        varies = _has_signal(deviation, noise, own, home)
        deviations.append(_zero_unless(varies, deviation))
        noises.append((noise + own_error * deviation.detach().abs()) * varies)
        if not center and own.mask is None:
            means.append(column.to(device).double() - deviation)
        elif not center and own.mask is not None:
            means.append(_filled(column, own.mask, layout) - deviation)
    rows = torch.stack(deviations).flatten(1)
    norms = checked_norms(
        rewards.detach(),
        layout._replace(mask=present),
        rows.detach(),
        factors.detach(),
        "rewards",
        validate,
    )
    counts = rows.shape[1] if present is None else present.flatten(0, -2).sum(0).to(device)
    divisors = _divisors(rows, norms, counts)

    def total(parts: list[Tensor], weights: Tensor) -> Tensor:
        return reduce(add, [part / divisors[i] * weights[i] for i, part in enumerate(parts)])

    # Functions may cancel, and leave only their rounding and that of their means.
    result, noise = total(deviations, factors), total(noises, factors.abs()).detach().float()
    noise = 2 * noise - _centred(noise.to(home), layout)
    result = _zero_unless(_has_signal(result, noise, layout, home), result)
    if not center:
        result = result + total(means, factors)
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
    norms = checked_norms(advantages.detach(), layout, rows.detach(), None, "advantages", validate)
    divisor = _divisors(rows, norms, wide.numel() if mask is None else mask.sum().to(wide.device))
    return (wide / divisor[0]).to(result_dtype(advantages)).to(advantages.device)


@private_op(
    fake=lambda rows, **_: rows.new_empty(rows.shape[0]),
    vmap=batching.one_by_one,
    gradient=None,
)
def checked_norms(
    source: Tensor, layout: Layout, rows: Tensor, weights: Tensor | None, name: str, validate: bool
) -> Tensor:
    """The Euclidean norm of each float64 row, or all NaN if anything is bad.

    Args:
        source: The argument `name`, which the rows derive from. The layout's mask has its shape.
    """
    result = row_norms(rows.contiguous())
    own = Domain(name, source)
    factors = Domain("weights", weights, -LARGEST_FLOAT32, LARGEST_FLOAT32)
    is_bad = result.isnan().any() | own.violations(layout.mask).any().to(result.device)
    if weights is not None:
        is_bad |= factors.violations().any()
    if validate and (is_bad or source.numel() == 0):
        if fault := layout_fault(layout, len(source)):
            raise fault
        check_domain(own, layout.mask)
        check_domain(factors)
    return result.masked_fill(is_bad, math.nan)
