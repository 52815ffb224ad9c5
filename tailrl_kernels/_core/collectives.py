"""Collectives on a device that every rank chooses alike."""

import torch
import torch.distributed as dist
from torch import Tensor


def kinds_of_device(group: dist.ProcessGroup | None) -> list[str]:
    """Returns the kinds of device, such as "cuda", that a group has a back end for."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]


def device_for(group: dist.ProcessGroup | None, preferred: torch.device | None) -> torch.device:
    """Returns the device for a collective: the CPU if possible, or else `preferred` if it fits.

    Its kind depends on the group alone, since each kind may have a back end of its own.
    """
    kinds = kinds_of_device(group)
    if "cpu" in kinds:
        return torch.device("cpu")
    return (
        preferred
        if preferred is not None and preferred.type == kinds[0]
        else torch.device(kinds[0])
    )


def gather(local: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns every rank's tensor, each as a row."""
    rows = local.new_empty(dist.get_world_size(group), *local.shape)
    dist.all_gather(list(rows), local, group)
    return rows
