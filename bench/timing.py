"""Timing and memory measurement."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

_SHORTEST_SAMPLE = 0.01  # Seconds. A quicker call is repeated within a sample.
_SHORT_CALL = 0.3


def seconds_per_call(call: Callable[[], Any], device: str, repeats: int) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def time_in_turn(
    calls: Mapping[str, Callable[[], Any]], device: str, rounds: int
) -> dict[str, float]:
    """The fewest seconds per call. The calls take turns, so that a noisy spell hits them all.

    A median will not do. A virtual machine takes back memory that has lain free, and a call whose
    result lands on such pages is several times slower, so short calls also run several in a row.
    """
    once = {name: seconds_per_call(call, device, 1) for name, call in calls.items()}
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            repeats = max(1, round(_SHORTEST_SAMPLE / once[name]))
            for _ in range(3 if once[name] < _SHORT_CALL else 1):
                best[name] = min(best[name], seconds_per_call(call, device, repeats))
    return best


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """How far a call raises the process's memory, its result included. The CPU's needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # Memory that malloc kept would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    result = call()
    peak = _status_bytes("VmHWM")
    del result
    return peak - before
