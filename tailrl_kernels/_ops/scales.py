"""The op behind the scales of a whole batch. It also checks the values that they come from."""

import math

from torch import Tensor

from .._core.bad_values import Domain, check_domain, layout_fault
from .._core.limits import LARGEST_FLOAT32
from .._core.sums import row_norms
from .._core.types import Layout
from . import batching
from .private import private_op, when_validating
from .schema import LAYOUT


@private_op(
    f"(Tensor source, {LAYOUT}, Tensor rows, Tensor? weights, str name, bool validate) -> Tensor",
    fake=lambda rows, **_: rows.new_empty(rows.shape[0]),
    vmap=batching.one_by_one,
    gradient=None,
    synchronizes=when_validating,
)
def norms(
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
