"""Times tailrl_kernels.distributed on two gloo ranks of one thread, against the local call."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import tailrl_kernels as tk
from tailrl_kernels import distributed

from . import report
from .timing import seconds_per_call

SIZE, RANKS = 2**22, 2


def _slowest(call: Any) -> float:
    dist.barrier()
    seconds = torch.tensor(seconds_per_call(call, "cpu", 1))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _run(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    rewards = torch.rand(SIZE // 16, 16)
    rows: list[dict[str, Any]] = []
    ids = torch.arange(SIZE) // 16 + rank * SIZE
    cases: list[tuple[str, str, tuple[Any, ...], dict[str, Any]]] = [
        ("dense", "tailrl_advantage", (rewards,), {}),
        ("ids", "tailrl_advantage", (rewards.flatten(),), {"group_ids": ids}),
        ("dense", "rlcpr_rewards", (rewards, torch.randint(4096, rewards.shape)), {}),
    ]
    for layout, name, given, named in cases:
        seconds = {}
        for title, module in (("local", tk), ("distributed", distributed)):
            call = partial(getattr(module, name), *given, **named)
            seconds[title] = min(_slowest(call) for _ in range(15))
        row: dict[str, Any] = {
            "section": "two ranks",
            "case": f"{name}, {layout}",
            "seconds": seconds,
        }
        rows.append(row | {"work": {}, "bytes": {}})
    if rank == 0:
        results = {"size": SIZE, "rows": rows}
        print(report.tables(results))
        Path("bench/results/ranks.json").write_text(json.dumps(results, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (f"{folder}/store",), RANKS)
