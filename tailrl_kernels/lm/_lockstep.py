"""A sharded model's forward pass is a collective, so every rank must make equally many."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from .._core.collectives import device_for


def _groups_that_share(model: torch.nn.Module) -> list[Any]:
    """Returns the process groups over which a model's weights are sharded."""
    groups = [m.process_group for m in model.modules() if isinstance(m, FullyShardedDataParallel)]
    for parameter in model.parameters():
        if isinstance(parameter, DTensor):
            axes = [i for i, placed in enumerate(parameter.placements) if not placed.is_replicate()]
            groups += map(parameter.device_mesh.get_group, axes)
        elif hasattr(parameter, "ds_process_group"):  # ZeRO-3.
            groups.append(parameter.ds_process_group)
    return list(dict.fromkeys(groups))


class Lockstep:
    """Before each pass, the ranks agree on whether any has work. Those without make a blank one."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self._groups = _groups_that_share(model) if is_distributed else []
        self._device = device
        self._is_in_a_pass = False

    def _does_any_work(self, has_work: bool) -> bool:
        """Whether this rank, or any that shares the model with it, has a pass to make."""
        for group in self._groups:
            flag = torch.tensor([int(has_work)], device=device_for(group, self._device))
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
            has_work = bool(flag)
        return has_work

    def run(self, forward: Callable[[], Any]) -> Any:
        """Makes a forward pass, after telling the other ranks to make one too."""
        self._is_in_a_pass = self._does_any_work(True)
        result = forward()
        self._is_in_a_pass = False
        return result

    def finish(self, blank: Callable[[], Any]) -> None:
        """Makes blank passes for as long as another rank has work.

        It makes none after a pass that failed half-way, since no collective would then match.
        """
        while not self._is_in_a_pass and self._does_any_work(False):
            blank()
