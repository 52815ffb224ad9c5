"""The part of `torch.cuda` that a CPU build lacks, for the devices of device.cpp."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import _stand_in_device as native
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ptxsim.hook import MULTIPROCESSORS
from .driver import CAPABILITY

NAME = "a stand-in for an H100"
_COLLECTIVES = {
    "allreduce": "allreduce",
    "allgather": "allgather",
    "all_to_all_single": "alltoall_base",
}


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor. Reading it is no wait, and no graph records it."""
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), cpu, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=cpu)
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class Stream:
    """Only a number, since all work is done at once."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.cuda_stream = next(self._numbers)


class _Current(threading.local):
    stream = Stream()


_current = _Current()


@contextmanager
def _on_stream(stream: Stream) -> Iterator[None]:
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


@contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    """Unlike a real capture, it also does the work that it records."""
    native.capture_into(graph)
    try:
        with _on_stream(Stream()):
            yield
    finally:
        native.capture_into(None)


def _exchange_device(index: int) -> int:
    before = native.current_device()
    native.select_device(index)
    return before


def _set_device(device: Any) -> None:
    native.select_device(torch.cuda._utils._get_device_index(device))


def _through_host_memory(name: str, of_the_backend: str) -> Callable[..., Any]:
    """A process group's collective. A CPU build's gloo has none for `cuda` tensors."""
    original = getattr(dist.ProcessGroup, name)

    def collective(group: Any, *arguments: Any) -> Any:
        devices = {x.device for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on {devices}")
        if (device := devices.pop()).type == "cpu":
            return original(group, *arguments)
        backend = group._get_backend(device)
        return getattr(backend, of_the_backend)(*tree_map_only(Tensor, on_host, arguments))

    return collective


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **named: value


def install() -> None:
    major, minor = CAPABILITY
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    properties = SimpleNamespace(
        name=NAME, major=major, minor=minor, multi_processor_count=MULTIPROCESSORS
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": len(visible.split(",")) if visible else native.devices,
        "get_device_name": NAME,
        "get_device_capability": CAPABILITY,
        "get_device_properties": properties,
        # Random numbers come from the CPU's generator, so the devices have no state of their own.
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(["set_rng_state", "manual_seed", "manual_seed_all"]),
        **dict.fromkeys(["_lazy_init", "_sleep", "empty_cache"]),
    }
    functions = {name: _constant(answer) for name, answer in answers.items()} | {
        "current_device": lambda: native.current_device(),
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": partial(_exchange_device),  # Dynamo tells them apart.
        "synchronize": lambda device=None: native.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: native.warn_of_waits(mode == "warn"),
        "Stream": Stream,
        "stream": _on_stream,
        "current_stream": lambda device=None: _current.stream,
        "CUDAGraph": native.Graph,
        "graph": _capturing,
        "is_current_stream_capturing": lambda: native.is_capturing(),
    }
    vars(torch.cuda).update(functions)
    for name in ("get_rng_state", "set_rng_state"):  # Their own module calls them too.
        setattr(torch.cuda.random, name, functions[name])
    for name, of_the_backend in _COLLECTIVES.items():
        setattr(dist.ProcessGroup, name, _through_host_memory(name, of_the_backend))
    # Inductor launches its kernels in a way of its own, so graphs are traced but not compiled.
    torch.compile = partial(torch.compile, backend="aot_eager")
