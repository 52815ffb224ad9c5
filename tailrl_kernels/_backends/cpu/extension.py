"""Loads the compiled kernels for the best instruction set, or for the one that is asked for."""

import importlib
import os

import torch  # First, since the kernels run on the threads of its OpenMP library.

try:
    native = importlib.import_module("tailrl_kernels._C")
except ImportError as error:
    raise ImportError(
        f"the compiled part of tailrl_kernels did not load ({error}). Reinstall the package; in a "
        "source checkout, which hides an installed copy, use `pip install -e .`"
    ) from error

# The numbers are those of DType in csrc/arguments.h.
native.learn_dtypes(
    {
        torch.float32: 0,
        torch.float64: 1,
        torch.float16: 2,
        torch.bfloat16: 3,
        torch.bool: 4,
        torch.uint8: 4,
        torch.int8: 5,
        torch.int16: 6,
        torch.int32: 7,
        torch.int64: 8,
    }
)

instruction_set = os.environ.get("TAILRL_KERNELS_CPU") or list(native.instruction_sets)[-1]
if instruction_set not in native.instruction_sets:
    raise ValueError(
        f"TAILRL_KERNELS_CPU must be one of {', '.join(native.instruction_sets)} on this machine, "
        f"got {instruction_set!r}"
    )
kernels = native.instruction_sets[instruction_set]
