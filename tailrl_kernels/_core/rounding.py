"""Tells rounding from signal. Dividing by a batch's scale would make the two look alike."""

import torch
from torch import Tensor


def rounding(values: Tensor) -> Tensor:
    """How far each reward may be from another that is meant to equal it: a few last places.

    Float64 values that float32 holds have passed through it. Whole numbers that differ are counts.
    """
    if not values.is_floating_point():
        return torch.zeros_like(values, dtype=torch.float32)
    values = values.detach() if values.dtype is torch.float64 else values.detach().float()
    size = values.abs()
    noise = size * torch.where((values.float() == values).all(), 2.0**-21, 2.0**-50)
    return torch.where((values == values.round()) & (size <= 2**24), noise.clamp(max=0.25), noise)
