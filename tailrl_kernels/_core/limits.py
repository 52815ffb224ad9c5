"""The limits on values and sizes. csrc/ gets the first two from here when it is built."""

import torch

LARGEST_FLOAT32 = 1e30
LARGEST_FLOAT64 = 1e300
LARGEST_INT64 = 2**63 - 1
LARGEST_EMPTY = 2**22  # The product of an empty tensor's other dimensions.
LONGEST_LIST = 2**20  # Of k, or of thresholds.
MOST_BINS = 2**14  # Thresholds of tail_likelihood.
LONGEST_OBJECTIVE = 2**16  # Characters of its text.
MOST_COUNTED_SAMPLES = 2**28  # That from_counts spells out.
LONGEST_ROW = 2**25  # Bytes, in a table that is read.
SMALL_BATCH = 8192  # Up to so many rollouts and groups, a flat batch is one launch on a GPU.

_AS_STORED = torch.tensor(LARGEST_FLOAT32, dtype=torch.float32, device="cpu").item()


def largest_value(dtype: torch.dtype) -> float:
    """Returns the magnitude above which a value is bad. float32's is rounded as that type rounds
    it.
    """
    return LARGEST_FLOAT64 if dtype is torch.float64 else _AS_STORED
