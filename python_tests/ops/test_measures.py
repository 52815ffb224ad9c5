import math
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
    edges = torch.tensor([2.0**63, -(2.0**63), -(2.0**60)], dtype=torch.float64)
    ends = [2**63 - 1, -(2**63), -(2**60) - 1, -(2**60) + 1]
    assert shares(edges, ends) == [1 / 3, 2 / 3, 2 / 3, 1 / 3]
    assert shares(torch.tensor([-1, 0]), [-0.5, -1.5]) == [0.5, 1]
    assert shares(big, [2**60 + 1, 0]) == [0.25, 0.75]
    assert shares(torch.tensor([2.0**24 + 4]), 2**24 + 3) == 1
    with pytest.raises(ValueError, match="which float64 would round"):
        shares(big, [2**60 + 1, 0.5])


@pytest.mark.parametrize("nans_first", [False, True])
def test_thresholds_of_nan_spoil_only_their_own_columns(device, nans_first):
    thresholds = torch.cat([torch.arange(20.0), torch.full((40,), math.nan)])
    expected = torch.cat([(9 - thresholds[:20]).clamp(min=0) / 10, thresholds[20:]])
    if nans_first:
        thresholds, expected = thresholds.flip(0), expected.flip(0)
    rewards = torch.arange(10, device=device)
    assert_close(tk.tail_probability(rewards, thresholds.to(device), validate=False), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("size", [1, 5, 63, 64, 65, 2048, 2049])
def test_tail_probability_of_many_groups(fast_device, size, dtype):
    rewards = torch.randint(-3, 4, (4100 // size + 2, size)).to(dtype)
    mask = torch.rand(rewards.shape) < 0.7
    if dtype.is_floating_point:
        rewards[~mask] = torch.nan
        rewards[-1, -1], mask[-1, -1] = -torch.inf, True
    above = (rewards[..., None] > torch.tensor([-1, 2.5])) & mask[..., None]
    want = above.sum(1).double() / mask.sum(1, keepdim=True).clamp(min=1)
    want[-1] = torch.nan if dtype.is_floating_point else want[-1]
    named = {"mask": mask.to(fast_device), "validate": False}
    assert_close(tk.tail_probability(rewards.to(fast_device), [-1, 2.5], **named), want)
