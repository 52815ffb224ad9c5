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
    """A block's positions, its ids, those before them, and whether a group starts at each."""
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    # Spare lanes repeat the last id, so that no load needs a predicate.
    own = tl.load(ids + tl.minimum(at, size - 1))
    before = tl.load(ids + tl.minimum(tl.maximum(at - 1, 0), size - 1))
    return at, own, before, ((own != before) | (at == 0)).to(tl.int32)


@kernel
def inspect_ids(
    ids: tl.tensor, size: tl.int64, counters: tl.tensor, narrow: tl.tensor, counts: tl.tensor
) -> None:
    """Fills those of its last three arguments that are not None."""
    at, own, before, starts = _read(ids, size)
    if counters is not None:
        traits = tl.where(own != own.to(tl.int32), 2, (own != own.to(tl.int16)).to(tl.int32))
        widest, falls = tl.max(traits), tl.max((own < before).to(tl.int32))
        tl.store(counters + ID_TRAITS, 1, falls > 0)
        tl.store(counters + ID_TRAITS + 1, 1, widest > 0)
        tl.store(counters + ID_TRAITS + 2, 1, widest > 1)
    if narrow is not None:
        tl.store(narrow + at, own.to(narrow.dtype.element_ty), at < size)
    if counts is not None:
        tl.store(counts + tl.program_id(0), tl.sum(starts))


@kernel
def write_offsets(ids: tl.tensor, size: tl.int64, ends: tl.tensor, offsets: tl.tensor) -> None:
    """`ends` are the running totals of the blocks' counts."""
    block = tl.program_id(0)
    at, _own, _before, starts = _read(ids, size)
    first, end = tl.load(ends + block - 1, block > 0, 0), tl.load(ends + block)
    tl.store(offsets + first + tl.cumsum(starts, 0) - 1, at, starts != 0)
    tl.store(offsets + end, size, block == tl.num_programs(0) - 1)


def find_groups(
    device: Device, ids: Tensor, traits: int, counters: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The offsets, the order and the number of groups, if the ids have no more than these traits.

    Offsets are written only as far as that number. `counters` get the traits that the ids do have.
    """
    size, order = len(ids), None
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
        (ids, order), counters = keys.sort(stable=True), None
    counts = ids.new_zeros(blocks, dtype=torch.int64)
    inspect_ids.launch(device, blocks, ids, size, counters, None, counts)
    ends, offsets = counts.cumsum(0), counts.new_empty(size + 1)
    write_offsets.launch(device, blocks, ids, size, ends, offsets)
    return offsets, order, ends[-1]
