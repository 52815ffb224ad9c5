"""Loads the compiled kernels for the best instruction set, or for the one that is asked for."""

import importlib
import os

import torch  # noqa: F401 (the kernels run on the threads of its OpenMP library)

try:
    native = importlib.import_module("tailrl_kernels._C")
except ImportError as error:
    raise ImportError(
        f"the compiled part of tailrl_kernels did not load ({error}). Reinstall the package; in a "
        "source checkout, which hides an installed copy, use `pip install -e .`"
    ) from error

instruction_set = os.environ.get("TAILRL_KERNELS_CPU") or list(native.instruction_sets)[-1]
if instruction_set not in native.instruction_sets:
    raise ValueError(
        f"TAILRL_KERNELS_CPU must be one of {', '.join(native.instruction_sets)} on this machine, "
        f"got {instruction_set!r}"
    )
kernels = native.instruction_sets[instruction_set]
