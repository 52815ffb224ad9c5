"""Turns the ids of a large batch into offsets and, unless they ascend, an order.

PyTorch's radix sort makes a pass for each byte of a key, so ids are first cut to the narrowest
type that is expected to hold them. Then one launch counts the groups that start in each block, and
the next writes their offsets.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .devices import Device
from .forecast import OVER_16_BITS, OVER_32_BITS, UNSORTED
from .launch import cdiv, kernel
from .listing import ID_TRAITS

_BLOCK = tl.constexpr(1024)


@triton.jit
def _read(ids: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns a block's positions, its ids, those before them, and where a group starts."""
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    # Spare lanes repeat the last id, so that no load needs a predicate.
    current = tl.load(ids + tl.minimum(at, size - 1))
    before = tl.load(ids + tl.minimum(tl.maximum(at - 1, 0), size - 1))
    return at, current, before, ((current != before) | (at == 0)).to(tl.int32)


@kernel
def inspect_ids(
    ids: tl.tensor, size: tl.int64, counters: tl.tensor, narrow: tl.tensor, counts: tl.tensor
) -> None:
    """Reads the ids, and fills those of the last three arguments that are not None.

    `counters` get the ids' traits, `narrow` a copy in its own type, and `counts` the number of
    groups that start in each block.
    """
    at, current, before, starts = _read(ids, size)
    if counters is not None:
        traits = tl.where(
            current != current.to(tl.int32), 2, (current != current.to(tl.int16)).to(tl.int32)
        )
        widest = tl.max(traits)
        falls = tl.max((current < before).to(tl.int32))
        tl.store(counters + ID_TRAITS, 1, falls > 0)
        tl.store(counters + ID_TRAITS + 1, 1, widest > 0)
        tl.store(counters + ID_TRAITS + 2, 1, widest > 1)
    if narrow is not None:
        tl.store(narrow + at, current.to(narrow.dtype.element_ty), at < size)
    if counts is not None:
        tl.store(counts + tl.program_id(0), tl.sum(starts))


@kernel
def write_offsets(ids: tl.tensor, size: tl.int64, ends: tl.tensor, offsets: tl.tensor) -> None:
    """Writes where each group of sorted ids starts.

    `ends` are the running totals of blocks' counts.
    """
    block = tl.program_id(0)
    at, _current, _before, starts = _read(ids, size)
    first = tl.load(ends + block - 1, block > 0, 0)
    end = tl.load(ends + block)
    tl.store(offsets + first + tl.cumsum(starts, 0) - 1, at, starts != 0)
    tl.store(offsets + end, size, block == tl.num_programs(0) - 1)


def find_groups(
    device: Device, ids: Tensor, traits: int, counters: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the offsets, the order and the number of groups, if the ids have at most these
    traits.

    Offsets are written only as far as that number. `counters` get the traits that the ids do have.
    """
    size = len(ids)
    order = None
    blocks = cdiv(size, _BLOCK.value)
    if not blocks:
        return ids.new_zeros(1), None, ids.new_zeros(())
    if traits & UNSORTED:
        keys = ids
        if not traits & OVER_32_BITS:
            keys = ids.new_empty(size, dtype=torch.int32 if traits & OVER_16_BITS else torch.int16)
        if counters is not None:
            narrow = None if keys is ids else keys
            inspect_ids.launch(device, blocks, ids, size, counters, narrow, None)
        (ids, order) = keys.sort(stable=True)
        counters = None
    counts = ids.new_zeros(blocks, dtype=torch.int64)
    inspect_ids.launch(device, blocks, ids, size, counters, None, counts)
    ends = counts.cumsum(0)
    offsets = counts.new_empty(size + 1)
    write_offsets.launch(device, blocks, ids, size, ends, offsets)
    return offsets, order, ends[-1]
