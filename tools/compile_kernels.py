"""Compiles every Triton configuration for real GPUs, without one. Fails on an error or a spill."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import triton

from bench import configurations
from bench.offline import compiling


def compile_call(job: tuple[str, int]) -> dict[str, str | None]:
    """Each kernel of one call, by hash, with its fault if it has one."""
    name, capability = job
    with compiling(capability) as compiled:
        configurations.calls()[name]()
    faults = {}
    for key, kernel in compiled.items():
        spilled = kernel.resources()[1]
        fault = f"{name}: {kernel.kernel.name} spills {spilled} bytes on sm_{capability}"
        faults[key] = fault if spilled else None
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="*", default=[80, 90, 100])
    capabilities = parser.parse_args().capabilities
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pool.map(compile_call, product(configurations.calls(), capabilities))
        kernels = {key: fault for result in results for key, fault in result.items()}
    faults = [fault for fault in kernels.values() if fault]
    targets = ", ".join(f"sm_{capability}" for capability in capabilities)
    print(
        *faults,
        f"Triton {triton.__version__} compiled {len(kernels)} kernels for {targets}.",
        sep="\n",
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
