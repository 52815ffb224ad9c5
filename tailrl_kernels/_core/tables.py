"""Tables of rank weights: a row per size of group, with the weights of 1 to n survivors.

Distinct sizes add up to at most the batch, so a table is linear in it. Off the CPU nothing here
waits for the device; lists of sizes then have a fixed length, and are padded with zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .bad_values import Domain, first_of, group_error, sizes_of_groups
from .flat import kept_sizes
from .limits import LARGEST_FLOAT32
from .types import Layout, WeightTable

WeightFunction = Callable[[Tensor, Tensor], Tensor]


def _most_distinct(rollouts: Any) -> Any:
    """Returns a bound on how many distinct sizes a batch's groups can have.

    It is at least sqrt(2 * rollouts), in arithmetic that torch.compile can do on a symbolic size.
    """
    return rollouts // 1024 + 1024


def may_wait(rewards: Tensor) -> bool:
    """Whether reading a result is free, as it is on the CPU. On a GPU it would synchronise."""
    return rewards.is_cpu


def fake_distinct_sizes(rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Returns empty results like those of `distinct_sizes`, for tracing."""
    lengths: tuple[Any, Any] = _most_distinct(rewards.numel()), rewards.numel()
    if may_wait(rewards):
        lengths = (
            torch.library.get_ctx().new_dynamic_size(),
            torch.library.get_ctx().new_dynamic_size(),
        )
    sizes, room = lengths
    return rewards.new_empty(sizes, dtype=torch.int64), rewards.new_empty(room, dtype=torch.bool)


def distinct_without_waiting(sizes: Tensor, largest: int, room: int) -> Tensor:
    """Returns the distinct sizes from 1 to `largest`, padded with zeros to `room` entries."""
    present = sizes.new_zeros(largest + 1, dtype=torch.bool)
    present.index_fill_(0, sizes.clamp(0, largest), True)
    numbers = torch.arange(1, room + 1, device=sizes.device)
    found = torch.searchsorted(present[1:].cumsum(0), numbers)
    return torch.where(found < largest, found + 1, 0)


def _within(sizes: Tensor, rollouts: Any) -> Tensor:
    """Zeroes the sizes that a table has no room for.

    Only bad offsets give distinct sizes that add up to more than the batch.
    """
    return sizes.where(sizes.cumsum(0) <= rollouts, 0)


def padded_distinct_sizes(rewards: Tensor, layout: Layout, largest: Any) -> Tensor:
    """Returns the distinct sizes up to `largest`, by ops whose shapes do not depend on the data."""
    sizes = kept_sizes(rewards, layout).reshape(-1)
    rollouts = rewards.numel()
    return _within(distinct_without_waiting(sizes, largest, _most_distinct(rollouts)), rollouts)


def listed_entries(sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `entries` does, and the sizes, on the CPU. NumPy is several times quicker."""
    listed = np.array(sizes, dtype=np.int64)
    n = listed.repeat(listed)
    survivors = np.arange(1.0, len(n) + 1) - (listed.cumsum() - listed).repeat(listed)
    return torch.from_numpy(survivors), torch.from_numpy(n.astype(float)), torch.from_numpy(listed)


def entries(sizes: Tensor, room: Any) -> tuple[Tensor, Tensor]:
    """Returns the survivors and the n of each entry of a table, in float64.

    Spare ones repeat the first.
    """
    ends = pad(sizes.cumsum(0), (1, 0))
    entry = torch.arange(room, device=sizes.device)
    entry = torch.where(entry < ends[-1], entry, 0)
    row = torch.searchsorted(ends, entry, right=True) - 1
    return (entry - ends[row] + 1).double(), pad(sizes, (0, 1), value=1)[row].double()


def evaluate(weights: WeightFunction, survivors: Tensor, n: Tensor) -> Tensor:
    """Calls a user's weight function, and checks its result.

    It is never cached: a function may change from call to call, as a schedule does.
    """
    table = weights(survivors, n)
    if isinstance(table, (int, float)):
        return torch.ones_like(survivors) * table
    if not isinstance(table, Tensor) or table.is_complex():
        kind = table.dtype if isinstance(table, Tensor) else type(table).__name__
        raise TypeError(f"weights(survivors, n) must return a real tensor, got {kind}")
    if table.dim() > 0 and table.shape != survivors.shape:
        raise ValueError(
            f"weights(survivors, n) must return the shape of its arguments, "
            f"{tuple(survivors.shape)}, got {tuple(table.shape)}"
        )
    if table.dim() and table.dtype is torch.float64 and table.device == survivors.device:
        return table
    return table.to(survivors).expand(survivors.shape)


def _domain(weights: Tensor) -> Domain:
    """Returns what a table of weights may hold."""
    return Domain("weights", weights, -LARGEST_FLOAT32, LARGEST_FLOAT32)


def _rows(weights: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the size and the end of each row of a table."""
    sizes = weights.new_full((1,), len(weights), dtype=torch.int64) if sizes is None else sizes
    sizes = sizes.clamp(0, len(weights) + 1)
    return sizes, sizes.cumsum(0)


def index_rows(weights: Tensor, sizes: Tensor | None, largest: int) -> WeightTable:
    """Returns the table with the start of each size's row, for sizes up to `largest`.

    A row that is cut short or has a bad weight is left out, so only its own groups are bad.
    """
    weights, largest = weights.double().contiguous(), min(largest, len(weights))
    sizes, ends = _rows(weights, sizes)

    # Find the rows that lie within the table and hold no bad weight.
    bad_before = pad(_domain(weights).violations().cumsum(0), (1, 1), value=0)
    bad_before[-1:].fill_(-1)
    begins = ends - sizes
    is_whole = (
        bad_before[ends.clamp(max=len(weights) + 1)] == bad_before[begins.clamp(max=len(weights))]
    )

    # List their starts by size. The spare last entry takes the sizes above `largest`.
    starts = ends.new_full((largest + 2,), -1)
    starts.scatter_reduce_(
        0, sizes.clamp(max=largest + 1), torch.where(is_whole, begins, -1), "amax"
    )
    return WeightTable(weights, starts[:-1])


def check_rows(rewards: Tensor, layout: Layout, weights: Tensor, sizes: Tensor | None) -> None:
    """Raises for the first group whose size has no row, or a bad one."""
    starts = pad(index_rows(weights, sizes, rewards.numel()).starts, (0, 1), value=-1)
    found = sizes_of_groups(rewards, layout)
    lacking = (found > 0) & (starts[found.clamp(max=len(starts) - 1)] < 0)
    if not lacking.any():
        return
    group = first_of(lacking)
    n = int(found[group])
    for size, end in zip(*(x.tolist() for x in _rows(weights, sizes)), strict=True):
        if size == n and end <= len(weights):
            row = weights[end - n : end].double()
            hint = ""
            if row.isnan().all():
                hint = ". An objective over k rollouts needs a group of more than k"
            survivors = n - int(_domain(row).violations().flip(0).int().argmax())
            raise ValueError(
                f"weights has a bad value for groups of size {n} at rank {n - survivors + 1} "
                f"({survivors} survivor(s)): {row[survivors - 1].item()}; "
                f"expected a finite number of magnitude at most {LARGEST_FLOAT32:g}{hint}"
            )
    raise group_error(layout, group, "weights has no row for the size of ", f", which is {n}")
