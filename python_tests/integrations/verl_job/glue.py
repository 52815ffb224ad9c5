"""Loaded by verl in every process. It offers a CPU as the platform."""

import os
import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Device:
    """torch.cpu, with the memory figures that verl logs."""

    mem_get_info = staticmethod(lambda *_: (1, 1))
    get_device_name = staticmethod(lambda *_: "CPU")
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    is_available = staticmethod(lambda: False)

    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *_, **__: 0)


class CPU(PlatformCUDA):
    """Ray's "GPU" resource stays, since it is only a number."""

    device_name = "cpu"

    @property
    def device_module(self):
        return Device()

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


def use_cpu():
    set_platform(CPU())
    sys.modules["trl"] = None  # verl imports a class from any installed TRL that 1.20 lacks.
    os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # The key that the FSDP engine is registered under.
    start = torch.distributed.init_process_group  # verl would ask for "cpu:gloo,cpu:gloo".
    torch.distributed.init_process_group = lambda backend=None, **k: start("gloo", **k)

    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def replica():
        from .rollouts import Replica

        return Replica

    _ROLLOUT_REGISTRY["toy", "async"] = f"{__package__}.rollouts.Adapter"
    RolloutReplicaRegistry.register("toy", replica)


use_cpu()
