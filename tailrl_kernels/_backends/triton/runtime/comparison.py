"""Compares a GPU's result with the CPU's, for first_use.py."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

_CHUNK = 2**20  # Values that are widened at a time, so that a huge batch needs no more memory.


class Ignored(Enum):
    """The values that a comparison leaves out, if the CPU's result has NaN or an infinity."""

    NONE = auto()
    NOT_FINITE_ON_CPU = auto()
    NOT_FINITE_ON_EITHER = auto()


def moved(value: Any, device: torch.device | str) -> Any:
    """Returns the value with its tensors on the device, those in tuples and records too."""
    if isinstance(value, Tensor):
        return value.detach().to(device)
    if not isinstance(value, tuple):
        return value
    items = [moved(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def _chunks(values: Tensor) -> Iterator[Tensor]:
    """Yields a tensor's values in float64, a few at a time."""
    return (chunk.double() for chunk in values.reshape(-1).split(_CHUNK) if len(chunk))


def largest(values: Tensor) -> float:
    """Returns the largest finite magnitude, or 0."""
    peaks = (chunk.nan_to_num(0, 0, 0).abs().max().item() for chunk in _chunks(values))
    return max(peaks, default=0.0)


def _as_tensor(field: Any) -> Tensor:
    """Returns a field of a result as a tensor, which it may be already."""
    if isinstance(field, Tensor):
        return field
    return torch.tensor(field, dtype=torch.float64, device="cpu")


def agree(
    got: Sequence[Any],
    want: Sequence[Any],
    tolerance: float,
    *,
    ignored: Ignored,
    term_size: float = 0.0,
) -> bool:
    """Whether the fields differ by at most `tolerance` times their largest value, or `term_size`.

    NaN and infinities must stand in the same places, apart from those that are `ignored`.
    """
    got, want = [*map(_as_tensor, got)], [*map(_as_tensor, want)]
    if all(chunk.isfinite().all() for x in want for chunk in _chunks(x)):
        ignored = Ignored.NONE
    for ours, theirs in zip(got, want, strict=True):
        if ours.shape != theirs.shape:
            return False
        allowed = tolerance * (largest(theirs) + term_size) + torch.finfo(torch.float32).tiny
        for a, b in zip(_chunks(ours), _chunks(theirs), strict=True):
            is_close = a.isclose(b, rtol=0, atol=allowed, equal_nan=True)
            if ignored is Ignored.NOT_FINITE_ON_CPU:
                is_close |= ~b.isfinite()
            elif ignored is Ignored.NOT_FINITE_ON_EITHER:
                is_close |= ~(a.isfinite() & b.isfinite())
            if not is_close.all():
                return False
    return True
