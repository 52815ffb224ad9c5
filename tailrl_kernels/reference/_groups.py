"""Turns any layout into dense matrices, one for each size of group."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values
from .._core.bad_values import Domain
from .._core.types import result_dtype


def exact(values: Tensor) -> Tensor:
    """Returns the values on the CPU, in the 64-bit type that holds them without rounding."""
    return values.cpu().to(torch.float64 if values.is_floating_point() else torch.int64)


def minus(a: Tensor, b: Tensor) -> Tensor:
    """Returns a - b in float64.

    Integers are subtracted in halves, which neither round nor overflow.
    """
    if a.is_floating_point():
        return a - b
    return ((a >> 32) - (b >> 32)).double() * 2**32 + ((a & 0xFFFFFFFF) - (b & 0xFFFFFFFF))


def gaps(ascending: Tensor) -> Tensor:
    """Returns r(j) - r(j - 1), with r(0) = 0."""
    return minus(ascending, torch.nn.functional.pad(ascending, (1, 0))[..., :-1])


@contextmanager
def naming(group_ids: Any) -> Iterator[None]:
    """Makes errors about a group name it by the caller's own id."""
    try:
        yield
    except bad_values.GroupError as error:
        raise error.in_terms_of(group_ids) from None


class Groups:
    """The groups of a batch, after checking its layout and, if asked, its values."""

    def __init__(
        self, arguments: tuple[Any, ...], validate: bool, *domains: Domain, **size_rule: Any
    ) -> None:
        values = domains[0].values
        assert values is not None
        self.values = values
        self.domain = domains[0]
        self.layout = layout = check.layout(values, *arguments)
        if check.flag("validate", validate):
            with naming(arguments[1]):
                bad_values.check(layout, *domains, **size_rule)
        self.is_broken = bad_values.layout_fault(layout, values.numel()) is not None

        # Number each rollout's group.
        if layout.group_ids is not None:
            ids, number = layout.group_ids.cpu().unique(return_inverse=True)
            self.count = len(ids)
        elif layout.offsets is not None:
            self.count = len(layout.offsets) - 1
            sizes = layout.offsets.cpu().diff()
            number = torch.repeat_interleave(sizes * (not self.is_broken))
        else:
            self.count = math.prod(values.shape[:-1])
            number = torch.arange(self.count).repeat_interleave(values.shape[-1])

        # List the positions of the rollouts that count, group by group.
        self._positions = number.argsort(stable=True)
        if layout.mask is not None:
            self._positions = self._positions[layout.mask.cpu().reshape(-1)[self._positions]]
        self.sizes = torch.bincount(number[self._positions], minlength=self.count)

    def by_size(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, for each size above 0, the groups' numbers and their flat positions."""
        starts = self.sizes.cumsum(0) - self.sizes
        for size in self.sizes[self.sizes > 0].unique().tolist():
            numbers = (self.sizes == size).nonzero()[:, 0]
            yield numbers, self._positions[starts[numbers, None] + torch.arange(size)]

    def bad(self, domain: Domain) -> Tensor:
        """Returns flat flags for the kept rollouts whose values are bad."""
        return domain.violations(self.layout.mask).cpu().reshape(-1)

    def _apply(self, formula: Callable[[Tensor], Tensor], fewest: int) -> Iterator[Any]:
        """Yields what `by_size` does, and the formula's result, or NaN for a bad group."""
        flat = exact(self.values).reshape(-1)
        bad = self.bad(self.domain)
        for numbers, positions in self.by_size():
            is_bad = bad[positions].any(-1, keepdim=True) | (positions.shape[1] < fewest)
            # Multiplying, where filling would not, gives a bad group NaN for its gradient too.
            factor = torch.where(is_bad, math.nan, 1.0)
            rows = flat[positions]
            result = formula(rows) if positions.shape[1] >= fewest else rows[:, :1].double()
            if rows.requires_grad:
                result = result + (rows * (factor - 1)).sum(-1, keepdim=True)
            yield numbers, positions, result * factor

    def _deliver(self, result: Tensor) -> Tensor:
        """Returns a result in its documented type, on the input's device.

        A bad layout makes it NaN.
        """
        if self.is_broken:
            result = result * math.nan
        return result.to(result_dtype(self.values)).to(self.values.device)

    def per_rollout(self, formula: Callable[[Tensor], Tensor], fewest: int = 0) -> Tensor:
        """Applies a formula from ``[G, N]`` to ``[G, N]``. Groups below `fewest` get NaN."""
        flat = exact(self.values).double().reshape(-1)
        result = torch.where(torch.tensor(False), flat, 0.0)  # Zeros that autograd can follow.
        for _, positions, rows in self._apply(formula, fewest):
            result = result.index_put((positions,), rows)
        return self._deliver(result.view(self.values.shape))

    def per_group(self, formula: Callable[[Tensor], Tensor], width: int, fewest: int = 0) -> Tensor:
        """Applies a formula from ``[G, N]`` to ``[G, width]``. Groups below `fewest` get NaN."""
        result = torch.full((self.count, width), math.nan if fewest else 0.0, dtype=torch.float64)
        for numbers, _, rows in self._apply(formula, fewest):
            result[numbers] = rows.detach()
        return self._deliver(result.view(*self.layout.result_shape(self.values, self.count), width))
