"""Sums in PyTorch's ops whose bits do not depend on the number of threads."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 1024
_LONGEST = 16384


def row_sums(values: Tensor) -> Tensor:
    """Adds up the last dimension, in blocks.

    torch would split one long sum among its threads, and so round it their way.

    A traced sum is left whole: its length may be a symbol, and its compiler picks the order.
    """
    is_traced = torch.compiler.is_compiling() or not isinstance(values.shape[-1], int)
    while not is_traced and values.shape[-1] > _LONGEST:
        values = pad(values, (0, -values.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK)).sum(-1)
    return values.sum(-1)


def row_norms(rows: Tensor) -> Tensor:
    """Returns each row's Euclidean norm. No square overflows or vanishes."""
    unit = pad(rows.abs(), (0, 1)).amax(-1).clamp(min=torch.finfo(rows.dtype).tiny)
    return unit * row_sums((rows / unit[..., None]).square()).sqrt()
