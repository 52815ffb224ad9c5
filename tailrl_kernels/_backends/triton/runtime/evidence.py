"""What first_use.py compares, and how closely. Arguments are those of a back end's function."""

import math
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ...._core.types import Layout, MomentOptions, RankOptions, Summary
from ... import cpu

Arguments = tuple[Any, ...]
Verdict = Enum("Verdict", "RIGHT WRONG UNTELLING")
SAMPLE = 2**18  # Rollouts. A batch of up to twice as many is checked whole.


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value) if isinstance(value, Tensor) else value
    items = [_mapped(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def on_host(value: Any) -> Any:
    return _mapped(lambda tensor: tensor.detach().cpu(), value)


def sample(arguments: Arguments, has_rows: bool = False) -> Arguments:
    """The last whole groups of a huge batch. The last tile stays as full as it was.

    With `has_rows`, there is one more dimension at the end, which is never cut.
    """
    layout = next((a for a in arguments if isinstance(a, Layout)), None)
    size = max(a.numel() for a in arguments if isinstance(a, Tensor))
    shape = arguments[0].shape[: arguments[0].dim() - has_rows - bool(layout and layout.is_dense)]
    if size <= 2 * SAMPLE or (rows := math.prod(shape)) == 1:
        return arguments
    room = max(SAMPLE >> (size // rows - 1).bit_length(), 1)
    first, offsets = max(rows - room - rows % room, 0), None
    if layout and layout.offsets is not None:
        offsets = layout.offsets[max(int((layout.offsets <= first).sum()) - 1, 0) :]
        first, offsets = int(offsets[0].clamp(0, first)), offsets - offsets[0]
    chosen: slice | Tensor = slice(first, None)
    if layout and (ids := layout.group_ids) is not None:
        spread = ids[:: rows // 4096 + 1].sort().values
        chosen = ids >= spread[first * len(spread) // rows]

    def cut(value: Any) -> Any:
        if isinstance(value, Layout):
            return Layout(offsets, cut(value.group_ids), cut(value.mask), value.max_group_size)
        is_cut = isinstance(value, Tensor) and value.shape[: len(shape)] == shape
        return value.flatten(0, len(shape) - 1)[chosen] if is_cut else value

    return tuple(map(cut, arguments))


def _noise(like: Tensor) -> Tensor:
    """In [0, 1], which every function takes. The caller's random numbers stay as they are."""
    noise = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (noise if like.is_floating_point() else noise.round()).to(like)


def gradient_of(arguments: Arguments) -> Tensor | None:
    """The incoming gradient, if it is a backward call."""
    has_one = len(arguments) > 3 and isinstance(arguments[2], RankOptions | MomentOptions)
    return arguments[3] if has_one else None


def made_up(arguments: Arguments) -> Arguments:
    """The same call with other values, and another incoming gradient if it has one."""
    if (grad := gradient_of(arguments)) is None:
        return _noise(arguments[0]), *arguments[1:]
    return _noise(arguments[0]), *arguments[1:3], _noise(grad).flip(-1), arguments[4]


def _largest(values: Tensor) -> float:
    return values.double().nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0.0


def _cancelling_size(function: Callable[..., Any], arguments: Arguments) -> float:
    """That of the terms of a result which may cancel to rounding noise."""
    if function is cpu.best_of_k:
        return _largest(arguments[0])
    if function is cpu.combine:
        return _largest(arguments[3].weights) / 1000
    if (grad := gradient_of(arguments)) is None:
        return 0.0
    scrambled = function(*arguments[:3], grad * _noise(grad), False)[0]
    return max(_largest(grad), _largest(scrambled))


def _meaning(function: Callable[..., Any], result: Any) -> Any:
    """For results whose own numbers may differ between back ends that agree, or be infinite."""
    if function in (cpu.square_totals, cpu.deviation_totals):
        return tuple(cpu.inverse_scales(result, 3, False)[0].prod(1).sort(descending=True).values)
    return result.exp() if function is cpu.bin_masses else result


def compare(function: Callable[..., Any], arguments: Arguments, got: Any) -> Verdict:
    """It allows more than both back ends' errors together, since a false alarm stops a run."""
    want = function(*arguments)
    if not isinstance(want, Summary):
        (got, got_bad), (want, is_bad) = got, want
        if arguments[-1] and bool(got_bad) != is_bad:
            return Verdict.WRONG
        if is_bad:
            return Verdict.UNTELLING
        got, want = _meaning(function, got), _meaning(function, want)
    got, want = (
        [torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in fields]
        for fields in ((got, want) if isinstance(want, tuple) else ([got], [want]))
    )
    if not all(field.isfinite().all() for field in want):
        return Verdict.UNTELLING
    share = 1e-10 if arguments[0].dtype is torch.float64 else 1e-4
    floor = share * _cancelling_size(function, arguments) + torch.finfo(torch.float32).tiny
    for ours, theirs in zip(got, want, strict=True):
        allowed = share * _largest(theirs) + floor
        if ours.shape != theirs.shape or not ((ours - theirs).abs() <= allowed).all():
            return Verdict.WRONG
    main = want[-1] if function is cpu.summarize else want[0]
    return Verdict.RIGHT if _largest(main) > 100 * floor else Verdict.UNTELLING
