"""The op that sums up a batch's advantages."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._backends import backend_for
from .._core.bad_values import Domain, check
from .._core.sums import row_sums
from .._core.types import Layout, Summary, result_dtype
from . import batching
from .private import private_op, when_validating
from .schema import LAYOUT


def _figures(total: Summary) -> list[float]:
    """On the host. NaN stands for a figure that is not defined, and for all if a value is bad."""
    if not total.rollouts or not math.isfinite(total.norm):
        return [math.nan] * 3
    effective = total.effective / total.with_signal if total.with_signal else 0.0
    return [1 - total.with_signal / total.groups, effective, total.norm / math.sqrt(total.rollouts)]


def _figures_on_the_device(total: Summary) -> Tensor:
    rollouts, groups, with_signal, effective, norm = (x.double() for x in total)
    rms = norm / rollouts.sqrt()
    figures = torch.stack([1 - with_signal / groups, effective / with_signal.clamp(min=1), rms])
    return figures.where(rms.isfinite(), math.nan)


def _mean(values: Tensor, mask: Tensor | None) -> Tensor:
    kept = values if mask is None else values.where(mask, 0)
    return row_sums(kept.double().reshape(-1)) / (values.numel() if mask is None else mask.sum())


@private_op(
    f"(Tensor advantages, {LAYOUT}, Tensor? shaped, Tensor? base, bool validate) -> Tensor",
    fake=lambda advantages, **_: advantages.new_empty(5, dtype=result_dtype(advantages)),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def summarize(
    advantages: Tensor, layout: Layout, shaped: Tensor | None, base: Tensor | None, validate: bool
) -> Tensor:
    """The fields of Diagnostics. `shaped` and `base` are rewards after and before the gate."""
    total = backend_for(advantages).summarize(advantages, layout, validate)
    dtype = result_dtype(advantages)
    if isinstance(total.norm, Tensor):
        figures = pad(_figures_on_the_device(total), (0, 2), value=math.nan).to(dtype)
    else:
        figures = advantages.new_tensor([*_figures(total), math.nan, math.nan], dtype=dtype)
    if shaped is not None:
        figures[3] = _mean(shaped, layout.mask)
        if base is not None:
            figures[4] = _mean(base - shaped, layout.mask)
    if validate:
        check(layout, Domain("advantages", advantages))
    return figures
