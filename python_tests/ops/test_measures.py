import math
from decimal import Decimal
from itertools import combinations

import pytest
import torch

import tailrl_kernels as tk

from .. import exact
from ..batches import DTYPES, LAYOUTS, assert_accurate, assert_close, decimals, make_batch


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
def test_best_of_k_in_every_layout(device, layout):
    batch, ks = make_batch(layout, [4, 16, 17, 130, 1100, 9], device, always_kept=4), [4, 1, 2]
    rewards = batch.rand(device) - 0.2
    result, values = tk.best_of_k(rewards, ks, **batch.keywords), decimals(rewards)
    assert result.shape == (6, 3)
    for got, group in zip(result, batch.groups, strict=True):
        want = [exact.best_of_k([values[i] for i in group], k) for k in ks]
        assert_accurate(decimals(got), want, torch.float32)


def test_best_of_k_against_all_subsets(device):
    rewards = [0.5, -1.0, 2.0, 0.5, 3.25, 0.0, 1.0]
    expected = [sum(map(max, combinations(rewards, k))) / math.comb(7, k) for k in range(1, 8)]
    assert_close(tk.best_of_k(torch.tensor(rewards, device=device), range(1, 8)), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_best_of_k_is_pass_at_k(device, dtype):
    solved = torch.arange(20) < torch.tensor([[[0], [3]], [[19], [20]]])
    expected = [[0, 1 - math.comb(17, 5) / math.comb(20, 5)], [1, 1]]
    assert_close(tk.best_of_k(solved.to(dtype).to(device), 5), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_best_of_k_with_large_binomials(device, dtype):
    rewards = torch.rand(4096, dtype=dtype, device=device) ** 50
    for got, k in zip(tk.best_of_k(rewards, [1024, 1]), [1024, 1], strict=True):
        assert_accurate(decimals(got), [exact.best_of_k(decimals(rewards), k)], dtype)


def test_best_of_many_k_is_exact_for_equal_rewards(device):
    rewards = torch.full((3, 40), 0.7, dtype=torch.float64, device=device)
    assert (tk.best_of_k(rewards, list(range(1, 41))) == 0.7).all()


@pytest.mark.flat
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("more", [0, 60])
def test_tail_probability_in_every_layout(device, more, layout):
    batch = make_batch(layout, [4, 0, 1, 130, 9, 2100][: 5 if "dense" in layout else 6], device)
    rewards = (batch.rand(device) * 4).round()
    levels = [2, -1, 4, 0.5, 2, *(torch.randint(-2, 10, (more,)) / 2).tolist()]
    values = rewards.flatten().tolist()
    expected = [
        [sum(values[i] > t for i in group) / max(len(group), 1) for t in levels]
        for group in batch.groups
    ]
    assert_close(tk.tail_probability(rewards, levels, **batch.keywords), expected)
    assert_close(tk.tail_probability(rewards, 2, **batch.keywords), [row[0] for row in expected])


def test_a_bad_value_late_in_a_large_group_or_among_the_thresholds(device):
    rewards = torch.ones(2, 2500, device=device)
    rewards[1, -1] = math.inf
    levels = torch.tensor([0, math.nan], device=device)
    shares = tk.tail_probability(rewards, levels, validate=False)
    assert shares.nan_to_num(-1).tolist() == [[1, -1], [-1, -1]]
    with pytest.raises(ValueError, match="thresholds"):
        tk.tail_probability(rewards[0], levels)


@pytest.mark.compiled
def test_tail_probability_compares_exactly(device):
    def shares(rewards, thresholds):
        if isinstance(thresholds, torch.Tensor):
            thresholds = thresholds.to(device)
        return tk.tail_probability(rewards.to(device), thresholds).tolist()

    big = torch.tensor([2**60, 2**60 + 1, -(2**63), 2**63 - 1])
    assert shares(torch.tensor([0.1, 0.2]), 0.1) == 0.5
    assert shares(big, [2.0**60, -1e20, 1e20, -(2.0**63)]) == [0.5, 1, 0, 0.75]
    assert shares(big, torch.tensor([2**60 + 1])) == [0.25]
    assert shares(torch.tensor([2.0**60, 1e25]), big) == [0.5, 0.5, 1, 0.5]
    assert shares(big, []) == []
    assert shares(torch.tensor([0.1]), torch.tensor([0.1, 1e200, -1e200], dtype=torch.float64)) == [
        1,
        0,
        1,
    ]
    assert shares(torch.tensor([2.0**60]).double(), [2**60 - 1, 2**60]) == [1, 0]
    assert shares(torch.tensor([-1, 0]), [-0.5, -1.5]) == [0.5, 1]
    assert shares(big, [2**60 + 1, 0]) == [0.25, 0.75]
    assert shares(torch.tensor([2.0**24 + 4]), 2**24 + 3) == 1
    with pytest.raises(ValueError, match="which float64 would round"):
        shares(big, [2**60 + 1, 0.5])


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


@pytest.mark.parametrize("nans_first", [False, True])
def test_thresholds_of_nan_spoil_only_their_own_columns(device, nans_first):
    thresholds = torch.cat([torch.arange(20.0), torch.full((40,), math.nan)])
    expected = torch.cat([(9 - thresholds[:20]).clamp(min=0) / 10, thresholds[20:]])
    if nans_first:
        thresholds, expected = thresholds.flip(0), expected.flip(0)
    rewards = torch.arange(10, device=device)
    assert_close(tk.tail_probability(rewards, thresholds.to(device), validate=False), expected)


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_the_hessian_of_tail_likelihood_with_tied_rewards(module):
    rewards, log_probs = torch.tensor([0.0, 1, 1, 3]).double(), torch.randn(4).double()
    log_probs = log_probs.log_softmax(0)

    def formula(x):
        return (x[1:].logsumexp(0) + 2 * x[3]).sin()

    hessian = torch.autograd.functional.hessian
    found = hessian(lambda x: module.tail_likelihood(x, rewards).sin(), log_probs)
    torch.testing.assert_close(found, hessian(formula, log_probs))
