"""The CPU's backward kernels for the scales and for tokens, against autograd in float64."""

import pytest
import torch

import tailrl_kernels as tk

from ..batches import LAYOUTS, assert_same_bits, make_batch

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def gradient(function, values, incoming, *others, **named):
    values = values.detach().requires_grad_()
    result = function(values, *others, **named)
    return torch.autograd.grad(result, values, incoming.to(result.dtype))[0]


def check(name, values, incoming, *others, **named):
    got = gradient(getattr(tk, name), values, incoming, *others, **named)
    want = gradient(getattr(tk.reference, name), values.double(), incoming, *others, **named)
    allowed = {torch.float64: 1e-12, torch.float32: 1e-6}.get(values.dtype, 1e-2)
    assert got.dtype is values.dtype
    assert (got - want).abs().max() <= allowed * want.abs().max()


@FLOATS
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_combined_rewards(fast_device, layout, center, dtype):
    batch = make_batch(layout, [3, 0, 1, 16, 600, 2, 7], fast_device)
    for functions in (1, 3, 4, 9):
        rewards = torch.rand(*batch.shape, functions, dtype=dtype).to(fast_device)
        weights = torch.randn(functions).tolist()
        named = batch.keywords | {"center": center}
        check("combine_rewards", rewards, batch.rand(fast_device) - 0.5, weights, **named)
        if "mask" in named:
            named["mask"] = torch.rand_like(rewards) < 0.6
            check("combine_rewards", rewards, batch.rand(fast_device), **named)


def test_combined_rewards_of_any_strides_and_type(fast_device):
    rewards = torch.rand(3, 40, device=fast_device).T
    incoming = torch.rand(40, 2, device=fast_device)[:, 0]
    named = {"group_ids": torch.randperm(40, device=fast_device) % 5}
    check("combine_rewards", rewards, incoming, mask=torch.rand_like(rewards) < 0.8, **named)
    check("combine_rewards", rewards.bfloat16(), incoming, **named)


@FLOATS
@pytest.mark.parametrize("size", [2, 19, 2048, 5000])
def test_normalised_advantages(fast_device, size, dtype):
    values, incoming = torch.randn(2, size, 3, dtype=dtype).to(fast_device).permute(0, 2, 1)
    for scale in (1e-20, 1, 1e20):
        check("normalize_advantages", values * scale, incoming)
    mask = torch.rand_like(values) < 0.7
    check("normalize_advantages", values.where(mask, torch.nan), incoming, mask=mask)


@FLOATS
@pytest.mark.parametrize("tokens", [1, 13, 3000])
def test_tokens(fast_device, tokens, dtype):
    advantages = torch.randn(9, dtype=dtype).to(fast_device)
    weights = torch.randint(3, (9, tokens), device=fast_device)
    incoming = torch.rand(9, tokens, dtype=dtype).to(fast_device)
    for mask in (weights, weights > 0, weights / 4):
        got = gradient(tk.broadcast_to_tokens, advantages, incoming / (mask != 0), mask)
        want = (incoming.double() * mask).sum(1).to(dtype)
        torch.testing.assert_close(
            got, want, atol=0, rtol=1e-6 if dtype is torch.float32 else 1e-13
        )


@FLOATS
def test_the_same_bits_with_any_number_of_threads(threads, dtype):
    rewards, incoming = torch.randn(2, 20_011, 7, 3, dtype=dtype)
    results = []
    for count in (1, 2, 5):
        threads(count)
        combined = gradient(tk.combine_rewards, rewards, incoming[..., 0], center=False)
        results.append((combined, gradient(tk.normalize_advantages, rewards, incoming)))
        assert_same_bits(results[-1], results[0])
