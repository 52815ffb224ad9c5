"""Several reward functions on a common scale, in the steps that scales.py describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._backends import cpu, lacks_kernels, on_backend
from .._core import arguments as check
from .._core.bad_values import Domain, check_domain, explain, layout_fault
from .._core.limits import LARGEST_FLOAT32
from .._core.types import Combination, GroupIds, Layout, float64_device, is_dense, result_dtype
from .._dispatch import batching, fakes
from .._dispatch.derivatives import NO_SECOND_DERIVATIVE, Gradient
from .._dispatch.private import private_op
from .._dispatch.public import GROUP_KEYWORDS, public_op
from .baselines import moments
from .scales import fake_totals, inverse_scales, total_of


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
    groups: dict[str, Any] = {
        "offsets": offsets,
        "group_ids": group_ids,
        "mask": mask,
        "max_group_size": max_group_size,
        "validate": validate,
    }
    if lacks_kernels(check.values("rewards", rewards)):
        return reference.combine_rewards(rewards, weights, center=center, **groups)
    job = Combining.checked(rewards, weights, center, **groups)
    return job.finish(job.totals())


def deviations_beyond_rounding(rewards: Tensor, weights: Tensor, layout: Layout) -> Tensor:
    """Returns each rollout's weighted total less its group's mean, in the functions' own units.

    A group whose totals differ only by rounding gets exact zeros. Nothing is validated.
    """
    present = None if layout.mask is None else layout.mask[..., None].expand(rewards.shape)
    scales = rewards.new_ones((rewards.shape[-1], 2), dtype=torch.float64)
    groups = layout.with_mask(None)
    return combine(rewards.detach(), groups, present, weights.double(), scales, True, False)


def _column(present: Tensor | None, i: int) -> Tensor | None:
    """Returns the mask of function i, or None if all values are present."""
    return None if present is None else present[..., i]


class Combining(NamedTuple):
    """A call of `combine_rewards`, in steps between which ranks can join their totals.

    The layout has no mask: `present` stands for it.
    """

    rewards: Tensor
    layout: Layout
    present: Tensor | None
    weights: Tensor
    center: bool
    validate: bool
    dtype: torch.dtype

    @staticmethod
    def checked(
        rewards: Any, weights: Any = None, center: Any = True, validate: Any = True, **groups: Any
    ) -> "Combining":
        """Checks the public function's arguments, and makes wide integers floats, exactly."""
        rewards, weights, layout, present = check.several_rewards(
            rewards, weights, Layout(**groups)
        )
        center = check.flag("center", center)
        dtype = result_dtype(rewards)
        if rewards.dtype in (torch.int32, torch.int64) and center:  # Subtracted, then rounded.
            layouts = (layout.with_mask(_column(present, i)) for i in range(rewards.shape[-1]))
            columns = [
                moments(rewards[..., i], column_layout, "REINFORCE", 0.0, 0.0, False)
                for i, column_layout in enumerate(layouts)
            ]
            rewards = torch.stack(columns, -1)
        elif rewards.dtype in (torch.int32, torch.int64):
            rewards = rewards.to(float64_device(rewards)).double()
        validate = check.flag("validate", validate)
        return Combining(
            rewards,
            layout=layout.with_mask(None),
            present=present,
            weights=weights,
            center=center,
            validate=validate,
            dtype=dtype,
        )

    def totals(self) -> Tensor:
        """Returns the totals of this shard's squared deviations, a row for each function."""
        return deviation_totals(self.rewards, self.layout, self.present, self.validate)

    def finish(self, totals: Tensor) -> Tensor:
        """Returns the result, given the totals of the whole batch."""
        rewards, layout, present, weights, center, validate, dtype = self
        scales = inverse_scales(totals, 4)
        return combine(rewards, layout, present, weights, scales, center, validate).to(dtype)


@private_op(
    fake=lambda rewards, **_: fake_totals(rewards, rewards.shape[-1]),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=lambda layout, validate, **_: validate and not is_dense(layout),
)
def deviation_totals(
    rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool
) -> Tensor:
    """Returns a row of totals for each function: its squared deviations from its groups' means."""
    return on_backend(cpu.deviation_totals, rewards)(rewards, layout, present, validate)[0]


def _alone(
    i: int, rewards: Tensor, layout: Layout, present: Tensor | None, scales: Tensor
) -> tuple[Tensor, Layout, Tensor | None, Tensor, Tensor]:
    """Returns the arguments of `combine` that give function i alone, at a weight of 1.

    A second function, of weight 0, keeps in the rollouts that the first lacks.
    """
    column = rewards[..., i]
    one = torch.ones_like(scales[0, 0])
    pair = None if present is None else torch.stack([present[..., i], present.any(-1)], -1)
    both = torch.stack([column, torch.zeros_like(column)], -1)
    weights = torch.stack([one, one * 0])
    return both, layout, pair, weights, scales[i] * weights[:, None]


def _backward_in_weights(
    grad: Tensor, rewards: Tensor, weights: Tensor, center: bool, validate: bool, **named: Any
) -> Tensor:
    """Returns the gradient in the weights: each function's own result, summed against `grad`."""
    parts = (combine(*_alone(i, rewards, **named), center, False) for i in range(rewards.shape[-1]))
    return torch.stack([total_of(grad.double() * part) for part in parts])


def _jvp_in_weights(tangent: Tensor, weights: Tensor, validate: bool, **named: Any) -> Tensor:
    """Returns the forward-mode derivative. The result is linear in the weights."""
    return combine(**named, weights=tangent, validate=False)


@private_op(
    fake=lambda rewards, **_: fakes.per_value(rewards),
    vmap=batching.one_by_one,
    gradient=NO_SECOND_DERIVATIVE,
)
def combine_backward(
    grad: Tensor,
    rewards: Tensor,
    layout: Layout,
    present: Tensor | None,
    weights: Tensor,
    scales: Tensor,
    center: bool,
) -> Tensor:
    """Returns the gradient in the rewards.

    One term goes through a function's deviations and means, and one through its scale.
    """

    def centred(values: Tensor, mask: Tensor | None) -> Tensor:
        return moments.body(values, layout.with_mask(mask), "REINFORCE", 0.0, 0.0, False)

    kept = None if present is None else present.any(-1)
    grad = grad.double() if kept is None else grad.double().where(kept, 0)
    result = rewards.new_empty(rewards.shape, dtype=result_dtype(rewards))
    for i, (unit, gain) in enumerate(scales):
        has_value = _column(present, i)
        alone = _alone(i, rewards, layout, present, scales)
        part = deviations = combine.body(*alone, True, False)
        direct = centred(grad, has_value)
        if not center:
            part = combine.body(*alone, False, False)
            mean = grad - centred(grad, kept)
            if has_value is not None:  # The rewards that are there share that of the whole group.
                mean = (mean / (1 - centred(has_value.double(), kept))).where(has_value, 0)
            direct += mean

        # Take out the part that only changes the function's scale.
        count = max(grad.numel(), 1) if has_value is None else has_value.sum().clamp(min=1)
        gradient = direct - deviations * (total_of(grad * part) / count).reshape([1] * grad.dim())
        result[..., i] = gradient * unit * (gain * weights[i])
    return result


@private_op(
    fake=lambda rewards, **_: fakes.per_value(rewards[..., 0]),
    vmap=batching.one_by_one,
    gradient=[
        Gradient("rewards", lambda grad, validate, **named: combine_backward(grad, **named), None),
        Gradient("weights", _backward_in_weights, _jvp_in_weights),
    ],
)
def combine(
    rewards: Tensor,
    layout: Layout,
    present: Tensor | None,
    weights: Tensor,
    scales: Tensor,
    center: bool,
    validate: bool,
) -> Tensor:
    """Returns the weighted sum of the functions, each multiplied by both factors of its scale."""
    how = Combination(scales.contiguous(), weights.contiguous(), center)
    result, bad = on_backend(cpu.combine, rewards)(rewards, layout, present, how, validate)
    if validate and bad:
        fault = layout_fault(layout, result.numel())
        if fault:
            raise fault
        check_domain(Domain("rewards", rewards), present)
        explain(Layout(), Domain("weights", weights, -LARGEST_FLOAT32, LARGEST_FLOAT32))
    return result
