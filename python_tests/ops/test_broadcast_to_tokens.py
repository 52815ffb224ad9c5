import math

import pytest
import torch

import tailrl_kernels as tk

from ..batches import DTYPES, assert_close


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 7, 2100])
def test_every_mask_type(device, dtype, tokens):
    advantages = torch.randn(
        5, dtype=torch.float64 if tokens == 7 else torch.float32, device=device
    )
    mask = (torch.rand(5, tokens) * 2.5).to(dtype).to(device)
    result = tk.broadcast_to_tokens(advantages, mask)
    assert result.dtype is advantages.dtype
    assert_close(result, advantages.double()[:, None] * mask.double())


def test_strides_and_wide_weights(device):
    advantages = torch.arange(6, device=device)[::2]
    mask = torch.tensor([[1, 1, 2**40], [0, -3, 1]], device=device).T
    assert_close(tk.broadcast_to_tokens(advantages, mask), [[0, 0], [2, -6], [2.0**42, 4]])


def test_bad_values(device):
    advantages = torch.tensor([math.nan, 1, math.inf], device=device)
    mask = torch.tensor([[0.0, 0], [1, 0], [1, 0]], device=device)
    with pytest.raises(ValueError, match="advantages has a bad value at position 2: inf"):
        tk.broadcast_to_tokens(advantages, mask)
    result = tk.broadcast_to_tokens(advantages, mask, validate=False)
    assert_close(result, [[0, 0], [1, 0], [math.nan, 0]])
    assert_close(tk.broadcast_to_tokens(advantages[:2], mask[:2]), [[0, 0], [1, 0]])
    mask[1, 1] = math.nan
    with pytest.raises(ValueError, match=r"response_mask has a bad value at position \(1, 1\)"):
        tk.broadcast_to_tokens(advantages[:2], mask[:2])
    assert tk.broadcast_to_tokens(advantages, mask, validate=False)[1].isnan().all()


def test_gradient(device):
    advantages = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
    mask = torch.randint(3, (3, 4), device=device)
    assert torch.autograd.gradcheck(lambda a: tk.broadcast_to_tokens(a, mask), advantages)
