"""The op that sums up a batch's advantages."""

import math

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import Domain, check
from .._core.types import Layout, Summary, result_dtype
from .library import constant_op


def _figures(total: Summary) -> list[float]:
    """On the host. NaN stands for a figure that is not defined, and for all if a value is bad."""
    if not total.rollouts or not math.isfinite(total.squares):
        return [math.nan] * 3
    effective = total.effective / total.with_signal if total.with_signal else 0.0
    return [
        1 - total.with_signal / total.groups,
        effective,
        math.sqrt(total.squares / total.rollouts),
    ]


def _figures_on_the_device(total: Summary) -> Tensor:
    _, groups, with_signal, effective, squares = (x.double() for x in total)
    rms = (squares / total.rollouts).sqrt()
    figures = torch.stack([1 - with_signal / groups, effective / with_signal.clamp(min=1), rms])
    return figures.where(rms.isfinite(), math.nan)


@constant_op(lambda advantages, *_: advantages.new_empty(5, dtype=result_dtype(advantages)))
def summarize(advantages: Tensor, layout: Layout, validate: bool) -> Tensor:
    """The fields of Diagnostics, with NaN for those that come from rewards."""
    total, dtype = backend_for(advantages).summarize(advantages, layout), result_dtype(advantages)
    if isinstance(total.squares, Tensor):
        figures = torch.nn.functional.pad(_figures_on_the_device(total), (0, 2), value=math.nan).to(
            dtype
        )
    else:
        figures = advantages.new_tensor([*_figures(total), math.nan, math.nan], dtype=dtype)
    if validate:
        check(layout, Domain("advantages", advantages))
    return figures
