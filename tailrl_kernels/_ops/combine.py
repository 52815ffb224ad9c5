"""Several reward functions on a common scale, in the steps that scales.py describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._backends import cpu, has_cpu_kernels, lacks_kernels, on_backend
from .._backends.cpu import gradients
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

_LIMBS = 4  # The kernels add up norms, which are float64 whatever the rewards are.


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
    groups: Any = offsets, group_ids, mask, max_group_size
    if isinstance(rewards, Tensor) and lacks_kernels(rewards):
        named = dict(zip(Layout._fields, groups, strict=True))
        return reference.combine_rewards(
            rewards, weights, center=center, validate=validate, **named
        )
    return _combined(_checked(rewards, weights, center, validate, groups), scales=None)


def _checked(rewards: Any, weights: Any, center: Any, validate: Any, groups: Any) -> "Combining":
    """Checks the public function's arguments, and makes wide integers floats, exactly."""
    rewards, weights, layout, present = check.several_rewards(rewards, weights, groups)
    center = check.flag("center", center)
    dtype = rewards.dtype
    is_wide_integer = dtype is torch.int32 or dtype is torch.int64
    if is_wide_integer and center:  # Subtracted, then rounded.
        layouts = (layout.with_mask(_column(present, i)) for i in range(rewards.shape[-1]))
        columns = [
            moments(rewards[..., i], column_layout, "REINFORCE", 0.0, 0.0, False)
            for i, column_layout in enumerate(layouts)
        ]
        rewards = torch.stack(columns, -1)
    elif is_wide_integer:
        rewards = rewards.to(float64_device(rewards)).double()
    if present is not None:
        layout = layout.with_mask(None)
    validate = check.flag("validate", validate)
    return Combining(rewards, layout, present, weights, center, validate, is_wide_integer)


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
    weights: Tensor | None
    center: bool
    validate: bool
    were_integers: bool  # Their result is float32.

    @staticmethod
    def checked(
        rewards: Any, weights: Any = None, center: Any = True, validate: Any = True, **groups: Any
    ) -> "Combining":
        """Checks the public function's arguments."""
        return _checked(rewards, weights, center, validate, Layout(**groups))

    def totals(self) -> Tensor:
        """Returns the totals of this shard's squared deviations, a row for each function."""
        return deviation_totals(self.rewards, self.layout, self.present, self.validate)

    def finish(self, totals: Tensor) -> Tensor:
        """Returns the result, without a gradient, given the totals of the whole batch."""
        return _combined(self, inverse_scales(totals, _LIMBS)).detach()


def _combined(job: Combining, scales: Tensor | None) -> Tensor:
    """Returns a call's result with these scales, or for None with its functions' own."""
    rewards, layout, present, weights, center, validate, were_integers = job
    result = combine(rewards, layout, present, weights, scales, center, validate)
    return result.float() if were_integers else result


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


def _own_scales(rewards: Tensor, layout: Layout, present: Tensor | None, validate: bool) -> Tensor:
    """Returns each function's scale. It is called inside an op."""
    return inverse_scales.body(deviation_totals.body(rewards, layout, present, validate), _LIMBS)


def _alone(
    i: int, rewards: Tensor, layout: Layout, present: Tensor | None
) -> tuple[Tensor, Layout, Tensor | None, None]:
    """Returns the first arguments of `combine` that give function i alone, at a weight of 1.

    A second function, of zeros, keeps in the rollouts that the first lacks.
    """
    column = rewards[..., i]
    pair = None if present is None else torch.stack([present[..., i], present.any(-1)], -1)
    return torch.stack([column, torch.zeros_like(column)], -1), layout, pair, None


def _backward_in_rewards(grad: Tensor, scales: None, validate: bool, **named: Any) -> Tensor:
    return combine_backward(grad, **named)


def _backward_in_weights(
    grad: Tensor, rewards: Tensor, layout: Layout, present: Tensor | None, center: bool, **_: Any
) -> Tensor:
    """Returns the gradient in the weights: each function's own result, summed against `grad`."""
    alone = (_alone(i, rewards, layout, present) for i in range(rewards.shape[-1]))
    parts = (combine(*function, None, center, False) for function in alone)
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
    weights: Tensor | None,
    center: bool,
) -> Tensor:
    """Returns the gradient in the rewards.

    One term goes through a function's deviations and means, and one through its scale.
    """
    if has_cpu_kernels(rewards):
        return gradients.of_combine(grad, rewards, layout, present, weights, center)

    def centred(values: Tensor, mask: Tensor | None) -> Tensor:
        return moments.body(values, layout.with_mask(mask), "REINFORCE", 0.0, 0.0, False)

    kept = None if present is None else present.any(-1)
    grad = grad.double() if kept is None else grad.double().where(kept, 0)
    result = rewards.new_empty(rewards.shape, dtype=result_dtype(rewards))
    scales = _own_scales(rewards, layout, present, validate=False)
    for i, (unit, gain) in enumerate(scales):
        has_value = _column(present, i)
        pair_of_scales = torch.stack([scales[i], torch.zeros_like(scales[i])])
        alone = *_alone(i, rewards, layout, present), pair_of_scales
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
        result[..., i] = gradient * unit * (gain if weights is None else gain * weights[i])
    return result


@private_op(
    fake=lambda rewards, **_: fakes.per_value(rewards[..., 0]),
    vmap=batching.one_by_one,
    gradient=[
        Gradient("rewards", _backward_in_rewards, jvp=None),
        Gradient("weights", _backward_in_weights, _jvp_in_weights),
    ],
)
def combine(
    rewards: Tensor,
    layout: Layout,
    present: Tensor | None,
    weights: Tensor | None,
    scales: Tensor | None,
    center: bool,
    validate: bool,
) -> Tensor:
    """Returns the weighted sum of the functions, each multiplied by both factors of its scale.

    None stands for weights of 1, and for the functions' own scales. The derivatives are for those.
    """
    if not has_cpu_kernels(rewards):
        scales = _own_scales(rewards, layout, present, validate) if scales is None else scales
        weights = torch.ones_like(scales[:, 0]) if weights is None else weights
        scales, weights = scales.contiguous(), weights.contiguous()
    how = Combination(scales, weights, center)
    result, bad = on_backend(cpu.combine, rewards)(rewards, layout, present, how, validate)
    if validate and bad:
        fault = layout_fault(layout, result.numel())
        if fault:
            raise fault
        check_domain(Domain("rewards", rewards), present)
        weights = result.new_ones(1) if weights is None else weights
        explain(Layout(), Domain("weights", weights, -LARGEST_FLOAT32, LARGEST_FLOAT32))
    return result
