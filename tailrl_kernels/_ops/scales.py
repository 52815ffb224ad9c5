"""The scale of a batch, which keeps the ranking within each group.

A call adds up squares, turns the totals into scales, and applies those. The last op takes all three
steps if it is given no scales. Ranks take them one by one, and join their totals after the first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._backends import cpu, has_cpu_kernels, lacks_kernels, on_backend
from .._backends.cpu import gradients
from .._core import arguments as check
from .._core import squares
from .._core.bad_values import Domain, explain
from .._core.sums import row_sums
from .._core.types import Layout, result_dtype
from .._dispatch import batching, fakes
from .._dispatch.derivatives import Gradient
from .._dispatch.private import private_op
from .._dispatch.public import public_op
from .._dispatch.shortcut import is_direct


def fake_totals(like: Tensor, rows: int) -> Tensor:
    """Returns empty totals of squares, for tracing."""
    return like.new_empty((rows, squares.LENGTH), dtype=torch.int64)


def _fake_scales(totals: Tensor, **_: Any) -> Tensor:
    return totals.new_empty((totals.shape[0], 2), dtype=torch.float64)


@private_op(fake=_fake_scales, vmap=batching.one_by_one, gradient=None)
def inverse_scales(totals: Tensor, limbs: int) -> Tensor:
    """Turns each row of totals into two factors, whose product is 1 / the root mean square."""
    return on_backend(cpu.inverse_scales, totals)(totals.contiguous(), limbs, False)[0]


def total_of(values: Tensor) -> Tensor:
    """Adds up a whole tensor, to the same bits with any number of threads."""
    return row_sums(values.reshape(-1))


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
    advantages, mask, validate = _checked(advantages, mask, validate)
    if lacks_kernels(advantages):
        return reference.normalize_advantages(advantages, mask=mask, validate=validate)
    return rescale(advantages, mask, None, validate)


def _checked(advantages: Any, mask: Any, validate: Any) -> tuple[Tensor, Tensor | None, bool]:
    """Checks the public function's arguments."""
    advantages = check.values("advantages", advantages)
    check.layout(advantages, None, None, mask, None)
    return advantages, mask, check.flag("validate", validate)


class Normalization(NamedTuple):
    """A call of `normalize_advantages`, in steps between which ranks can join their totals."""

    advantages: Tensor
    mask: Tensor | None
    validate: bool

    @staticmethod
    def checked(advantages: Any, mask: Any = None, validate: Any = True) -> "Normalization":
        """Checks the public function's arguments."""
        return Normalization(*_checked(advantages, mask, validate))

    def totals(self) -> Tensor:
        """Returns the totals of this shard's squares."""
        return square_totals(self.advantages, self.mask)

    def finish(self, totals: Tensor) -> Tensor:
        """Returns the result, without a gradient, given the totals of the whole batch."""
        scales = inverse_scales(totals, squares.limbs_for(self.advantages.dtype))
        return rescale(self.advantages.detach(), self.mask, scales, self.validate)


@private_op(
    fake=lambda values, **_: fake_totals(values, 1), vmap=batching.one_by_one, gradient=None
)
def square_totals(values: Tensor, mask: Tensor | None) -> Tensor:
    """Returns one row of totals for the squares of the values that the mask keeps."""
    return on_backend(cpu.square_totals, values)(values, mask, False)[0]


def _rescaled_direction(direction: Tensor, values: Tensor, mask: Tensor | None, **_: Any) -> Tensor:
    """Multiplies a direction by the Jacobian, which is symmetric and so serves both modes.

    Where derivatives of higher order may follow, it is written in PyTorch's ops, which have them.
    """
    if is_direct(direction, values, mask) and has_cpu_kernels(values):
        return gradients.of_rescale(direction, values, mask)
    scales = inverse_scales(square_totals(values, mask), squares.limbs_for(values.dtype))
    unit, gain = scales[0].to(result_dtype(values))
    count: Any = values.numel()
    if mask is not None:
        values = values.where(mask, 0)
        direction = direction.where(mask, 0)
        count = mask.sum()
    near = values.to(unit.dtype) * unit * gain  # The result, with the scale held still.
    total = total_of(near.square()) + (gain == 0)
    across = torch.addcmul(direction, near, -total_of(near * direction) / total)
    return across * unit * (gain * (count / total).sqrt())


@private_op(
    fake=lambda values, **_: fakes.per_value(values),
    vmap=batching.one_by_one,
    gradient=[Gradient("values", _rescaled_direction, _rescaled_direction)],
)
def rescale(values: Tensor, mask: Tensor | None, scales: Tensor | None, validate: bool) -> Tensor:
    """Multiplies the values by both factors of a scale. The derivatives are for None, their own."""
    if scales is None and not has_cpu_kernels(values):
        totals = square_totals.body(values, mask)
        scales = inverse_scales.body(totals, squares.limbs_for(values.dtype))
    result, bad = on_backend(cpu.rescale, values)(values, mask, scales, validate)
    if validate and bad:
        explain(Layout(mask=mask), Domain("advantages", values))
    return result
