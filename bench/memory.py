"""Peak bytes per float32 reward on the CPU, the result included."""

import ctypes
import json
from functools import partial
from pathlib import Path

import torch

import tailrl_kernels as tk

from .report import markdown
from .timing import peak_bytes

_ARENA_MAX = -8  # For mallopt. Another thread's arena would keep freed memory, and reuse it unseen.
SIZE = 2**22


def main() -> None:
    ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)
    shapes = {
        "groups of 16": (SIZE // 16, 16),
        "one group of 2^22": (SIZE,),
        "of 2^22 + 1": (SIZE + 1,),  # One more reward doubles the sorting network.
    }
    calls = {
        "tailrl_advantage": partial(tk.tailrl_advantage),
        "best_of_k, 16 values of k": partial(tk.best_of_k, k=[*range(1, 17)]),
        "tail_probability": partial(tk.tail_probability, thresholds=0.5),
    }
    found: dict[str, dict[str, float]] = {name: {} for name in calls}
    for name, function in calls.items():
        for title, shape in shapes.items():
            call = partial(function, torch.rand(shape))
            call()
            found[name][title] = round(peak_bytes(call, "cpu") / SIZE, 1)
    rows = [[name, *map(str, row.values())] for name, row in found.items()]
    print(markdown(["bytes per reward", *shapes], rows))
    Path("bench/results/memory.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
