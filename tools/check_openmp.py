"""Fails if importing tailrl_kernels loads an OpenMP runtime beside torch's."""

import importlib
import re
import sys
from pathlib import Path


def _runtimes_after(module: str) -> set[str]:
    print("Imported", importlib.import_module(module).__file__)
    return set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))


if __name__ == "__main__":
    torchs, both = _runtimes_after("torch"), _runtimes_after("tailrl_kernels")
    print("OpenMP runtimes:", *both)
    sys.exit(0 if len(both) == 1 and both == torchs else "tailrl_kernels must use torch's alone")
