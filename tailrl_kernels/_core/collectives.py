"""Collectives on a device that every rank chooses alike."""

import torch
import torch.distributed as dist
from torch import Tensor


def kinds_of_device(group: dist.ProcessGroup | None) -> list[str]:
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def device_for(group: dist.ProcessGroup | None, own: torch.device | None) -> torch.device:
    """Its kind depends on the group alone, since each kind may have a back end of its own."""
    kinds = kinds_of_device(group)
    if "cpu" in kinds:
        return torch.device("cpu")
    return own if own is not None and own.type == kinds[0] else torch.device(kinds[0])


def gather(own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Each rank's tensor, as a row."""
    rows = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(rows), own, group)
    return rows
