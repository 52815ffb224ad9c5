"""`distributed` on gloo ranks of one thread: times on two, and bytes on up to eight."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import tailrl_kernels as tk
from tailrl_kernels import distributed

from . import report
from .timing import peak_bytes, seconds_per_call

SIZE, SMALL_SHARD = 2**22, 2**18
RESULTS = Path("bench/results/ranks.json")


def calls(module: Any, size: int, start: int) -> dict[str, Callable[[], Any]]:
    """For a shard of so many rewards, which starts at that place in the batch."""
    flat, places = torch.rand(size), torch.arange(start, start + size)
    rewards, lengths = flat.view(-1, 16), torch.randint(4096, (size // 16, 16))
    by_id = partial(module.tailrl_advantage, flat)
    return {
        "tailrl_advantage, dense": partial(module.tailrl_advantage, rewards),
        "ascending ids, no group spans ranks": partial(by_id, group_ids=places // 16),
        "ascending ids, one spans each boundary": partial(by_id, group_ids=(places + 5) // 16),
        "hashed ids, likewise": partial(by_id, group_ids=(places + 5) // 16 * 0x5851F42D4C957F2D),
        "rlcpr_rewards": partial(module.rlcpr_rewards, rewards, lengths),
        "normalize_advantages": partial(module.normalize_advantages, rewards),
        "combine_rewards": partial(module.combine_rewards, flat.view(-1, 16, 4)),
    }


@contextmanager
def counting() -> Iterator[list[int]]:
    """Yields a list of the bytes that each collective delivers to this rank."""
    received: list[int] = []

    def counted(collective: Any, result: Any, *others: Any, **named: Any) -> Any:
        received.append(sum(x.nbytes for x in (result if isinstance(result, list) else [result])))
        return collective(result, *others, **named)

    with ExitStack() as stack:
        for name in ("all_gather", "all_reduce", "all_to_all_single"):
            stack.enter_context(
                mock.patch.object(dist, name, partial(counted, getattr(dist, name)))
            )
        yield received


def _slowest(call: Any) -> float:
    dist.barrier()
    seconds = torch.tensor(seconds_per_call(call, "cpu", 1))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _run(rank: int, ranks: int, store: str, found: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    rows: dict[str, dict[str, float]] = {}
    for name, call in calls(distributed, SMALL_SHARD, rank * SMALL_SHARD).items():
        with counting() as received:
            call()
        rows[name] = {
            f"received, {ranks}": sum(received),
            f"peak, {ranks}": peak_bytes(call, "cpu"),
        }
    for title, module in (("local", tk), ("distributed", distributed)) if ranks == 2 else ():
        for name, call in calls(module, SIZE, rank * SIZE).items():
            rows[name][title] = min(_slowest(call) for _ in range(15))
    if rank == 0:
        found.put(rows)
    dist.destroy_process_group()


def table(rows: dict[str, dict[str, float]]) -> str:
    def by_ranks(row: dict[str, float], what: str, unit: int, digits: int) -> str:
        return " / ".join(f"{row[f'{what}, {n}'] / unit:,.{digits}f}" for n in (2, 4, 8))

    cells = [
        [
            name,
            f"{row['local'] * 1e3:.1f} ms",
            f"**{row['distributed'] / row['local']:.1f}\N{MULTIPLICATION SIGN}**",
            by_ranks(row, "received", 2**10, 0),
            by_ranks(row, "peak", 2**20, 1),
        ]
        for name, row in rows.items()
    ]
    header = ["call", "local", "on two ranks", "KiB received on 2 / 4 / 8", "peak MiB on 2 / 4 / 8"]
    return report.markdown(header, cells)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rows: dict[str, dict[str, float]] = {}
    found = torch.multiprocessing.get_context("spawn").SimpleQueue()
    for ranks in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_run, (ranks, f"{folder}/store", found), ranks)
        rows = {name: rows.get(name, {}) | row for name, row in found.get().items()}
    print(table(rows))
    RESULTS.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
