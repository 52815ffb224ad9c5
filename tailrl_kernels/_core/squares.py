"""Sums of squares that no order of additions changes, so threads and ranks may split them freely.

A square is cut into limbs of 26 bits at fixed binary places, and each place has an integer total.
A kernel takes a block of values at a time, and adds only the first few limbs of that block's
largest square. So the first few limbs of the whole batch are exact, however it was split, and
those alone are read. Totals of shards are joined by adding them.

A row of totals is int64: the count of values, the count of faults, and then the limbs.
"""

import math

import torch
from torch import Tensor

LENGTH = 168
LIMB_OF_ONE = 88  # The index of the limb that counts in ones. Each next one counts in 2^26 of it.


def limbs_for(dtype: torch.dtype) -> int:
    """Returns how many limbs of a total are exact, and so are read, for values of this type."""
    return 4 if dtype is torch.float64 else 3


def totals_of(values: Tensor, count: int, is_bad: bool) -> Tensor:
    """Returns the row of totals for float64 values on the CPU, computed with PyTorch's ops."""
    totals = [count, int(is_bad)] + [0] * (LENGTH - 2)
    if not is_bad and values.any():
        top = (math.frexp(values.abs().max())[1] - 1) // 13
        rest = (values * 2.0 ** (-7 * top) * 2.0 ** (-6 * top)).square()
        for i in range(4):
            totals[LIMB_OF_ONE + top - i] = int(rest.long().sum())
            rest = rest.frac() * 2**26
    return torch.tensor(totals, device="cpu")
