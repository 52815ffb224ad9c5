"""Compiles the Triton kernels for real GPUs, without one. Fails on an error or a register spill.

Run it with TAILRL_KERNELS_BACKEND=triton. The calls launch every kernel, and every class of tile.
Layouts, types and options also specialise a kernel; each appears, but not in every combination.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any

import torch
import triton

import tailrl_kernels as tk

from . import ptxsim
from .ptxsim import roofline


def _backward(function: Callable[..., Any], rewards: torch.Tensor, **named: Any) -> None:
    function(rewards.clone().requires_grad_(), **named).sum().backward()


def calls() -> dict[str, Callable[[], Any]]:
    flat, tailrl, pkpo = torch.zeros(4096), tk.tailrl_advantage, partial(tk.pkpo_advantage, k=2)
    rows = flat.view(-1, 16)
    ids: dict[str, Any] = {"group_ids": flat.long(), "mask": flat == 0}
    found: dict[str, Callable[[], Any]] = {
        "TailRL with a floor, masked ids": partial(tailrl, flat, min_tail_probability=0.1, **ids),
        "PKPO and its gradient, N = 1024": partial(_backward, pkpo, flat.view(4, -1)),
        "PKPO and its gradient, N = 4096": partial(_backward, pkpo, flat.double()),
        "PKPO, masked bfloat16": partial(pkpo, rows.bfloat16(), mask=rows == 0),
        "Best-of-k, N = 64": partial(tk.best_of_k, flat.view(-1, 64), [1, 2]),
        "Best-of-k, int64, N = 4096": partial(tk.best_of_k, flat.long(), [1, 2]),
        "a table of weights, float64": partial(tk.rank_advantage, rows.double(), rows[0]),
        "GRPO and its gradient, masked ids": partial(_backward, tk.grpo_advantage, flat, **ids),
        "RLCPR, masked ids": partial(tk.rlcpr_rewards, flat, flat.long(), **ids),
        "RLCPR, given thresholds": partial(
            tk.rlcpr_rewards, rows, rows, length_threshold=1, range_threshold=1
        ),
        "diagnostics, masked ids": partial(tk.diagnostics, flat, **ids),
        "tails, int64, masked ids": partial(tk.tail_probability, flat.long(), 0.5, **ids),
        "entropy CDF": partial(tk.entropy_cdf, flat),
        "retention": partial(tk.retention_probabilities, flat),
        "bins, many quantiles": partial(tk.entropy_bins, flat.double(), quantiles=[0.5] * 20),
        "tokens": partial(tk.broadcast_to_tokens, flat[:2], flat.long().view(2, -1)),
    }
    return found | {f"N = {2**i}": partial(tailrl, flat.view(-1, 2**i)) for i in range(2, 11)}


def compile_call(job: tuple[str, str]) -> dict[str, str | None]:
    """Each kernel of one call, by hash, with its fault if it has one."""
    name, target = job
    with ptxsim.compiling(target) as kernels:
        calls()[name]()
    if not kernels:
        raise RuntimeError("nothing was compiled: set TAILRL_KERNELS_BACKEND=triton")
    faults = {}
    for key, kernel in kernels.items():
        spilled = roofline.resources(kernel.asm["cubin"])[1] if "cubin" in kernel.asm else 0
        faults[key] = (
            f"{name}: {kernel.name} spills {spilled} bytes on {target}" if spilled else None
        )
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help="such as 90 for sm_90, or gfx942")
    targets = parser.parse_args().targets
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pool.map(compile_call, product(calls(), targets))
        kernels = {key: fault for result in results for key, fault in result.items()}
    faults = [fault for fault in kernels.values() if fault]
    summary = (
        f"Triton {triton.__version__} compiled {len(kernels)} kernels for {', '.join(targets)}."
    )
    print(*faults, summary, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
