"""Compiles the Triton kernels for real GPUs, without one.

It fails on an error, a register spill or too much shared memory. Run it with
TAILRL_KERNELS_BACKEND=triton. The cases launch every kernel, and every class of tile. The generated
tests hold many more variants to the same limits, on sm_90.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

import torch
import triton

import tailrl_kernels as tk
from tailrl_kernels._selfcheck import OPS, Case, results

from . import ptxsim
from .ptxsim import sass

_FLOOR, _GIVEN = ("min_tail_probability",), ("length_threshold", "range_threshold")
_ALL_CLASSES = ("validate",)  # Without it there is no forecast of the groups' sizes.
CASES = [
    *(Case("tailrl_advantage", width=2**i) for i in range(2, 15)),
    *(Case("tailrl_advantage", width=n, is_backward=True) for n in (16, 256, 1024, 4096)),
    *(Case("tailrl_advantage", is_masked=True, width=n) for n in (16, 256, 1024)),
    *(Case("tailrl_advantage", _FLOOR, is_masked=True, width=n) for n in (2**13, 2**14)),
    Case("tailrl_advantage", _ALL_CLASSES, "many offsets"),
    Case("tailrl_advantage", _FLOOR + _ALL_CLASSES, "many group_ids", is_masked=True),
    Case("tailrl_advantage", _FLOOR, "group_ids", is_masked=True, is_backward=True),
    Case("pkpo_advantage", width=1024, is_backward=True),
    Case("pkpo_advantage", dtype=torch.float64, width=4096, is_backward=True),
    Case("pkpo_advantage", is_masked=True, dtype=torch.bfloat16),
    Case("best_of_k", width=64),
    Case("best_of_k", (), "offsets"),
    Case("best_of_k", dtype=torch.int64, width=4096),
    Case("rank_advantage", dtype=torch.float64),
    Case("grpo_advantage", _ALL_CLASSES, "many group_ids", is_masked=True, is_backward=True),
    Case("rlcpr_rewards", _ALL_CLASSES, "many group_ids", is_masked=True),
    Case("rlcpr_rewards", (), "group_ids", is_masked=True, dtype=torch.float64),
    Case("rlcpr_rewards", _GIVEN),
    Case("grpo_advantage", (), "many group_ids"),
    Case("diagnostics", _ALL_CLASSES, "many group_ids", is_masked=True),
    Case("tail_probability", _ALL_CLASSES, "many offsets", is_masked=True, dtype=torch.int64),
    Case("combine_rewards", _ALL_CLASSES, "many group_ids", is_masked=True),
    Case("combine_rewards", ("center",), dtype=torch.float64, width=1500),
    # These two validate what their kernels wrote, and no kernel runs here.
    Case("tail_likelihood", ("thresholds", "validate"), is_backward=True),
    Case("normalize_advantages", ("validate",)),
    Case("entropy_cdf", width=1500),
    Case("retention_probabilities"),
    Case("entropy_bins", dtype=torch.float64),
    Case("broadcast_to_tokens", dtype=torch.int64, width=2048),
]
CASES += [Case(op) for op in OPS if all(case.op != op for case in CASES)]


MOST_SHARED_BYTES = 48 * 1024  # What every GPU gives a program without an opt-in.


def resource_fault(kernel: Any) -> str | None:
    """What a compiled kernel takes too much of, if anything."""
    spilled, shared = 0, kernel.metadata.shared
    if "cubin" in kernel.asm:
        used = sass.resources(kernel.asm["cubin"])
        spilled, shared = used.stack, shared + used.shared
    if spilled:
        return f"{kernel.name} spills {spilled} bytes"
    if shared > MOST_SHARED_BYTES:
        return f"{kernel.name} takes {shared} bytes of shared memory"
    return None


def compile_call(job: tuple[Case, str]) -> dict[str, str | None]:
    """Each kernel of one call, by hash, with its fault if it has one."""
    case, target = job
    with ptxsim.compiling(target) as launches:
        results(tk, case, "cpu")
    if not launches:
        raise RuntimeError("nothing was compiled: set TAILRL_KERNELS_BACKEND=triton")
    faults = {kernel.hash: resource_fault(kernel) for kernel, _ in launches}
    return {key: fault and f"{case} on {target}: {fault}" for key, fault in faults.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", help="such as 90 for sm_90, or gfx942")
    targets = parser.parse_args().targets
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pool.map(compile_call, product(CASES, targets))
        kernels = {key: fault for result in results for key, fault in result.items()}
    faults = [fault for fault in kernels.values() if fault]
    summary = (
        f"Triton {triton.__version__} compiled {len(kernels)} kernels for {', '.join(targets)}."
    )
    print(*faults, summary, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
