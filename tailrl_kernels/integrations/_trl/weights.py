"""Tells one model's weights from another's, also where ranks hold shards of them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..._core.digests import digest
from ..._reward_log import HASH_DIGITS

_CHUNK = 2**22  # Weights at a time, so that the copies stay small.
# With LoRA, TRL merges the adapter into the layers below and takes it out again, which rounds them.
# It also adds a copy of the adapter as the reference.
_UNSTEADY = (".base_layer.", ".ref.")


def shard(parameter: Any) -> Tensor:
    """Returns the part of a parameter that this rank holds: under FSDP2, ZeRO-3, or all of it."""
    if isinstance(parameter, DTensor):
        return parameter.to_local()
    return getattr(parameter, "ds_tensor", parameter)


def fingerprint(model: Any, accelerator: Any) -> str:
    """Returns a hash of a model's weights, which it keeps when it is saved and loaded again.

    The weights' bits in bfloat16 are summed as integers, and so are their squares. Those sums
    depend neither on the device, nor on a cast to bfloat16, nor on how the weights are sharded.
    Quantized weights, which do not train, are left out. All ranks must call this.
    """
    # FSDP2 leaves some parameters whole after an evaluation, so those are summed apart from shards.
    sums = torch.zeros(2, 2, dtype=torch.int64, device=accelerator.device)
    for name, parameter in model.named_parameters():
        if any(part in name for part in _UNSTEADY):
            continue
        weights = shard(parameter).detach()
        if type(weights) is not Tensor or not weights.is_floating_point() or weights.is_meta:
            continue
        of_kind = sums[int(isinstance(parameter, DTensor))]
        for chunk in weights.flatten().split(_CHUNK):
            bits = chunk.to(sums.device, torch.bfloat16).view(torch.int16).int()
            of_kind += torch.stack([bits.sum(), (bits * bits).sum()])

    # Ranks that hold the same weights count once.
    by_rank = accelerator.gather(sums[None]).tolist()
    distinct = [pair for kind in zip(*by_rank, strict=True) for pair in {*map(tuple, kind)}]
    return digest([sum(column) % 2**64 for column in zip(*distinct, strict=True)])[:HASH_DIGITS]
