"""PKPO and the mean-based estimators, and the identities that tie them to TailRL."""

from itertools import combinations, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk

from ..batches import (
    DTYPES,
    LAYOUTS,
    MEAN_BASED,
    assert_close,
    check_advantage,
    check_gradient,
    make_batch,
)


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MEAN_BASED)
def test_mean_based_in_every_layout(device, name, layout):
    batch = make_batch(layout, [3, 0, 1, 2, 16, 70, 300, 2100, 9], device)
    check_advantage(name, (batch.rand(device) * 20).round() / 7, batch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MEAN_BASED)
def test_mean_based_in_every_type(device, name, dtype):
    check_advantage(name, (torch.rand(4, 9) * 3).floor().to(dtype).to(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("name", MEAN_BASED)
def test_mean_based_on_hard_distributions(device, name, dtype):
    noise, first = torch.rand(1100, dtype=torch.float64), torch.arange(1100) == 0
    if dtype is torch.int64:
        rewards = torch.stack([2**62 + (noise * 4).long(), first * 2**62, first * 0 + 2**55 + 1])
    else:
        huge = 1e300 if dtype is torch.float64 else 1e30
        rows = [noise * 0, noise * 0 + 0.7, 1e6 + noise, noise * huge, noise / huge, first + 1e-9]
        rewards = torch.stack(rows).to(dtype)
    check_advantage(name, rewards.to(device), **({"eps": 0} if name == "grpo_advantage" else {}))


@pytest.mark.flat
@pytest.mark.parametrize("options", [{"eps": 0.5}, {"correction": 0}, {"correction": 2}], ids=str)
def test_grpo_options(device, options):
    batch = make_batch("offsets", [1, 2, 3, 8], device)
    check_advantage("grpo_advantage", batch.rand(device, torch.float64), batch, **options)
    batch = make_batch("offsets", [1, 3, 8], device)  # A pair's gradient is all cancellation.
    check_gradient("grpo_advantage", batch.rand(device, torch.float64), batch, **options)


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MEAN_BASED)
def test_mean_based_gradient(device, name, dtype):
    batch = make_batch("ids_masked", [1, 5, 16, 70], device, always_kept=3)
    check_gradient(name, batch.rand(device, dtype), batch)


@pytest.mark.parametrize("name", ["grpo_advantage", "maxrl_advantage"])
def test_gradient_of_an_all_zero_group_is_finite(device, name):
    rewards = torch.zeros(4, device=device, requires_grad=True)
    getattr(tk, name)(rewards)[0].backward()
    slope = 1e6 if name == "grpo_advantage" else 0
    assert_close(rewards.grad, [0.75 * slope, *[-0.25 * slope] * 3])


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pkpo_in_every_layout(device, layout):
    batch = make_batch(layout, [3, 0, 16, 17, 130, 1100, 7], device, always_kept=3)
    rewards = (batch.rand(device) * 40).round() / 7 - 2
    check_advantage("pkpo_advantage", rewards, batch, k=3, scale_by_group_size="ids" in layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize(("size", "k"), [(16, 16), (1024, 2), (4096, 1024)])
def test_pkpo_with_large_binomials(device, size, k, dtype):
    check_advantage("pkpo_advantage", (torch.rand(size) * 1e5).to(dtype).to(device), k=k)


@pytest.mark.flat
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pkpo_gradient(device, dtype):
    batch = make_batch("offsets_masked", [4, 0, 16, 140], device, always_kept=4)
    rewards = (batch.rand(device, dtype) * 9).round()
    check_gradient("pkpo_advantage", rewards, batch, k=4, scale_by_group_size=True)


@pytest.mark.parametrize("k", [2, 3, 7])
def test_pkpo_against_all_subsets(device, k):
    """A rollout earns what it adds to the best of the rest of each subset that it is in."""
    rewards = [0.5, -1.0, 2.0, 0.5, 3.25, 0.0, 1.0]
    subsets = list(combinations(range(7), k))

    def best(members):
        return max(rewards[i] for i in members)

    expected = [
        sum(best(s) - best(set(s) - {i}) for s in subsets if i in s) / len(subsets)
        for i in range(7)
    ]
    assert_close(tk.pkpo_advantage(torch.tensor(rewards, device=device), k), expected)


@given(st.lists(st.booleans(), min_size=1, max_size=16))
def test_identity_2_on_binary_rewards(device, outcomes):
    rewards = torch.tensor(outcomes, device=device)
    assert_close(
        tk.tailrl_advantage(rewards, scale_by_group_size=True), tk.maxrl_advantage(rewards)
    )


def test_identity_2_on_pairs(device):
    pairs = torch.randn(50, 2, device=device)
    assert_close(tk.tailrl_advantage(pairs, scale_by_group_size=True), tk.rloo_advantage(pairs))


@pytest.mark.parametrize("size", [2, 5, 18])
def test_identity_3(device, size):
    rewards = torch.randn(6, size, dtype=torch.float64, device=device)
    parts = rewards / size + sum(tk.pkpo_advantage(rewards, k) / k for k in range(2, size + 1))
    torch.testing.assert_close(
        tk.tailrl_advantage(rewards, center=False), parts, rtol=0, atol=1e-13
    )


def small_policy(device):
    logits = torch.tensor([0.3, -1.0, 0.8, -0.4], dtype=torch.float64, device=device)
    rewards = torch.tensor([0.2, 1.5, -0.5, 0.7], dtype=torch.float64, device=device)
    return logits.requires_grad_(), rewards


def harmonic_best_of_k(logits, rewards, last_k):
    """The sum of Best-of-k / k, from the policy's distribution function."""
    ascending, order = rewards.sort()
    cdf = torch.nn.functional.pad(logits.softmax(0)[order].cumsum(0), (1, 0))
    return sum((ascending * (cdf**k).diff()).sum() / k for k in range(1, last_k + 1))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("size", [2, 4])
def test_identity_4_over_all_draws(device, size, center):
    logits, rewards = small_policy(device)
    draws = torch.tensor(list(product(range(4), repeat=size)), device=device)
    log_probs = logits.log_softmax(0)[draws]
    chances = log_probs.detach().sum(1, keepdim=True).exp()
    surrogate = (chances * tk.tailrl_advantage(rewards[draws], center=center) * log_probs).sum()
    objective = harmonic_best_of_k(logits, rewards, size - center)
    got, want = (torch.autograd.grad(value, logits)[0] for value in (surrogate, objective))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-13)


def test_identity_4_in_the_limit():
    logits, rewards = small_policy("cpu")
    (limit,) = torch.autograd.grad(tk.tail_likelihood(logits.log_softmax(0), rewards), logits)
    errors = [
        (torch.autograd.grad(harmonic_best_of_k(logits, rewards, n), logits)[0] - limit).norm()
        for n in (4, 32, 512)
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 1e-12


@pytest.mark.parametrize("size", [2**14, 2**14 + 1, 2**23])
@pytest.mark.parametrize("place", [0, -1])
def test_grpo_with_one_outlier_in_a_huge_group(fast_device, size, place):
    rewards = torch.full((size,), 0.3, device=fast_device)
    rewards[place] = 1.1
    result = tk.grpo_advantage(rewards, eps=0)
    top = (size - 1) / size**0.5  # Whatever the two values are.
    assert result[place].item() == pytest.approx(top, rel=1e-6)
    assert result[1].item() == pytest.approx(-top / (size - 1), rel=1e-6)
