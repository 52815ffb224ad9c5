"""tail_likelihood, exact and with thresholds."""

import math
from decimal import Decimal

import pytest
import torch

import tailrl_kernels as tk

from ..batches import assert_accurate, assert_close, assert_same_bits, decimals


def exact_likelihood(log_probs, rewards, floor):
    total, below = Decimal(0), Decimal(0)
    for level in sorted(set(rewards)):
        tail = sum(p.exp() for p, r in zip(log_probs, rewards, strict=True) if r >= level)
        total += (level - below) * max(tail, Decimal(floor)).ln()
        below = level
    return total


@pytest.mark.parametrize("function", [tk.tail_likelihood, tk.reference.tail_likelihood])
@pytest.mark.parametrize("floor", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_tail_likelihood(op_device, function, dtype, floor):
    log_probs = torch.randn(3, 12)
    log_probs[1, 5] = -200
    log_probs = log_probs.log_softmax(-1)
    rewards = (torch.randn(12) * 2).round().index_fill(0, torch.tensor(5), 9)
    log_probs = log_probs.to(dtype).to(op_device).requires_grad_()
    result = function(log_probs, rewards.to(op_device), min_tail_probability=floor)
    for got, row in zip(result, log_probs, strict=True):
        want = exact_likelihood(decimals(row), decimals(rewards), floor)
        assert_accurate(decimals(got), [want], result.dtype)
    result.sum().backward()
    assert log_probs.grad.isfinite().all()


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_tail_likelihood_refuses_logits_and_takes_rounded_log_probs(module):
    logits, rewards = torch.tensor([2.0, 1, 3]), torch.tensor([0, 0.5, 1])
    for wrong in (logits, logits - 9, logits.softmax(0)):
        with pytest.raises(ValueError, match=r"log_probs must be normalised.*log_softmax"):
            module.tail_likelihood(wrong, rewards)
    rows = torch.stack([logits, logits.log_softmax(0)])
    assert_close(module.tail_likelihood(rows, rewards, validate=False), [math.nan, -0.3441418])
    for size in (2, 3, 55, 3000, 200_000):
        for spread in (0, 1, 10):
            rounded = (spread * torch.randn(8, size)).log_softmax(-1).bfloat16()
            assert module.tail_likelihood(rounded.float(), torch.rand(size)).isfinite().all()


def test_tail_likelihood_gradcheck():
    log_probs = torch.randn(2, 7, dtype=torch.float64).log_softmax(-1).requires_grad_()
    rewards = torch.randint(4, (2, 7))
    assert torch.autograd.gradcheck(lambda x: tk.tail_likelihood(x, rewards), log_probs)


def test_tail_likelihood_of_a_million_outcomes():
    size = 10**6
    log_probs = torch.full((size,), -math.log(size), dtype=torch.float64)
    expected = math.lgamma(size + 1) - size * math.log(size)  # The sum of log(s / size).
    result = tk.tail_likelihood(log_probs, torch.randperm(size) + 1)
    assert result.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_the_hessian_of_tail_likelihood_with_tied_rewards(module):
    rewards, log_probs = torch.tensor([0.0, 1, 1, 3]).double(), torch.randn(4).double()
    log_probs = log_probs.log_softmax(0)

    def formula(x):
        return (x[1:].logsumexp(0) + 2 * x[3]).sin()

    hessian = torch.autograd.functional.hessian
    found = hessian(lambda x: module.tail_likelihood(x, rewards).sin(), log_probs)
    torch.testing.assert_close(found, hessian(formula, log_probs))


@pytest.mark.parametrize("size", [1, 48, 49, 700])
@pytest.mark.parametrize("kind", [torch.float32, torch.float64, torch.int64])
def test_each_sort_and_its_gradient(fast_device, kind, size):
    logs = 8 * torch.randn(3, size, dtype=torch.float64)
    logs[0, 0] = -900
    logs = logs.log_softmax(-1).to(fast_device).requires_grad_()
    rewards = (50 * torch.randn(3, size, dtype=torch.float64)).to(kind).to(fast_device)
    rewards[0, 0] = 999
    got, want = (m.tail_likelihood(logs, rewards) for m in (tk, tk.reference))
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-11)
    slopes = [torch.autograd.grad(x.sum(), logs)[0] for x in (got, want)]
    torch.testing.assert_close(*slopes, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("floor", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("levels", [[0.5, 0.25, 0.25, 2, 7], [-1.0, 0.5], [9.0]], ids=str)
def test_thresholds_round_rewards_down(op_device, levels, dtype, floor):
    logs = torch.randn(2, 2100, dtype=dtype).index_fill(1, torch.tensor(5), -800).log_softmax(-1)
    rewards = (4 * torch.randn(2100)).round().clamp(max=6).div(4).index_fill(0, torch.tensor(5), 3)
    rounded = [
        max((t for t in levels if t <= r), default=min(0, *levels)) for r in rewards.tolist()
    ]
    logs, wide = logs.clone().to(op_device).requires_grad_(), logs.double().requires_grad_()
    got = tk.tail_likelihood(
        logs, rewards.to(op_device), thresholds=levels, min_tail_probability=floor
    )
    want = tk.reference.tail_likelihood(wide, torch.tensor(rounded), min_tail_probability=floor)
    slopes = torch.autograd.grad(got.sum(), logs)[0], torch.autograd.grad(want.sum(), wide)[0]
    share = 1e-12 if dtype is torch.float64 else 1e-5
    for ours, exact in ((got, want), slopes):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=share, atol=share)


@pytest.mark.parametrize("unused", [[-1e30], [-1e20, -1e12], [1e30], [-1e30, 0.7, 1e30]], ids=str)
def test_an_unused_threshold_changes_nothing(op_device, unused):
    probabilities = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]], device=op_device)
    logs, rewards = probabilities.log().requires_grad_(), probabilities.new_tensor([0, 0.5, 1])
    got = tk.tail_likelihood(logs, rewards, thresholds=[*unused, 0, 0.5, 1])
    assert got.tolist() == pytest.approx([math.log(0.1) / 2, math.log(0.54) / 2], rel=1e-6)
    want = tk.reference.tail_likelihood(logs, rewards)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logs) for x in (got, want)))


def test_thresholds_over_several_blocks_with_any_number_of_threads(threads):
    logs, rewards = torch.randn(2, 200_001).log_softmax(-1).requires_grad_(), torch.rand(200_001)
    results = []
    for count in (1, 2, 5):
        threads(count)
        value = tk.tail_likelihood(logs, rewards, thresholds=torch.arange(64) / 64)
        results.append((value, *torch.autograd.grad(value.sum(), logs)))
        assert_same_bits(results[-1], results[0])
    torch.testing.assert_close(
        value, tk.reference.tail_likelihood(logs, (64 * rewards).floor() / 64)
    )


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_bad_input_with_thresholds(module):
    logs, rewards = torch.randn(2, 9).log_softmax(-1), torch.rand(9)
    for arguments, levels, message in (
        ((logs + 1, rewards), [0.5], "must be normalised"),
        ((logs, rewards / 0), [0.5], "rewards has a bad value at position 0"),
        (
            (logs, rewards),
            torch.tensor([0.5, math.nan]),
            "thresholds has a bad value at position 1",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            module.tail_likelihood(*arguments, thresholds=levels)
        assert module.tail_likelihood(*arguments, thresholds=levels, validate=False).isnan().all()
    for levels in (100, [], torch.rand(2**14 + 1)):
        with pytest.raises(ValueError, match="thresholds must list from 1 to 16,384 reward levels"):
            module.tail_likelihood(logs, rewards, thresholds=levels)
    assert module.tail_likelihood(logs[:, :0], rewards[:0], thresholds=[1]).tolist() == [0, 0]
