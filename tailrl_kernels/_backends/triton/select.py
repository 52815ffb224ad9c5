"""Any number of order statistics at once, by radix selection, a byte at a time from the top.

Each wanted rank has a prefix: the bytes of its key found so far. One kernel counts the next byte of
the keys that match a prefix, and a second picks the byte that holds the rank.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .devices import Device
from .launch import BLOCK, kernel, striding_programs
from .numbers import key_size, to_key

_FEW_RANKS = 8


@triton.jit
def count_below(ascending: tl.tensor, size: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """How many of the `size` ascending keys in memory are below each key."""
    found = tl.zeros_like(keys)
    left = size.to(tl.int64) + 1
    while left > 1:
        half = left // 2
        found += tl.where(tl.load(ascending + found + half - 1) < keys, half, 0)
        left -= half
    return found


@kernel
def count_bytes(
    values: tl.tensor,
    prefixes: tl.tensor,
    counts: tl.tensor,
    size: tl.int64,
    ranks: tl.int64,
    shift: tl.int64,
    FEW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Ranks that share a prefix share the counts of the first of them.

    With FEW ranks, each has programs of its own, which count in registers: ties would make atomics
    queue. With many, each key looks its prefix up, so the work does not grow with their number.
    """
    rank = tl.program_id(1)
    prefix = tl.load(prefixes + rank)
    is_first = prefix != tl.load(prefixes + rank - 1, rank > 0, -1)
    end = tl.where(is_first, size, 0)
    own = tl.zeros((256,), tl.int32)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < end:
        at = start + tl.arange(0, BLOCK)
        live = at < end
        leading = to_key(tl.load(values + at, live, 0)) >> shift
        byte = (leading & 255).to(tl.int32)
        if FEW:
            own += tl.histogram(byte, 256, mask=live & (leading >> 8 == prefix))
        else:
            owner = tl.minimum(count_below(prefixes, ranks, leading >> 8), ranks - 1)
            live &= tl.load(prefixes + owner) == leading >> 8
            tl.atomic_add(counts + owner * 256 + byte, 1, live, sem="relaxed")
        start += tl.num_programs(0) * BLOCK
    if FEW:
        bins = counts + rank * 256 + tl.arange(0, 256)
        tl.atomic_add(bins, own.to(tl.int64), own > 0, sem="relaxed")


@kernel
def pick_bytes(
    prefixes: tl.tensor,
    longer_prefixes: tl.tensor,
    counts: tl.tensor,
    wanted: tl.tensor,
    passed: tl.tensor,
    ranks: tl.int64,
    shift: tl.int64,
) -> None:
    """`passed` counts the keys below the prefix and, after the last byte, those equal to it too."""
    rank = tl.program_id(0)
    prefix, below = tl.load(prefixes + rank), tl.load(passed + rank)
    bytes = tl.arange(0, 256)
    sizes = tl.load(counts + count_below(prefixes, ranks, prefix) * 256 + bytes)
    before = below + tl.cumsum(sizes, 0) <= tl.load(wanted + rank)
    byte = tl.minimum(tl.sum(before.to(tl.int32)), 255)
    tl.store(longer_prefixes + rank, prefix * 256 + byte)
    tl.debug_barrier()  # Every warp has read `passed`.
    tl.store(passed + rank, below + tl.sum(tl.where(bytes < byte + (shift == 0), sizes, 0)))


def select(device: Device, values: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The keys of ascending ranks, from 0, and how many keys are at most each."""
    size, ranks = values.numel(), len(wanted)
    key_bytes = key_size(values.dtype)
    prefixes = wanted.new_zeros(key_bytes + 1, ranks)
    counts = wanted.new_zeros(key_bytes, ranks, 256)
    passed = torch.zeros_like(wanted)
    few = ranks <= _FEW_RANKS
    for step in range(key_bytes if ranks else 0):
        shift = 8 * (key_bytes - 1 - step)
        count_bytes.launch(
            device,
            striding_programs(size),
            values,
            prefixes[step],
            counts[step],
            size,
            ranks,
            shift,
            few,
            BLOCK,
            columns=ranks if few else 1,
        )
        pick_bytes.launch(
            device,
            ranks,
            prefixes[step],
            prefixes[step + 1],
            counts[step],
            wanted,
            passed,
            ranks,
            shift,
        )
    return prefixes[-1], passed
