"""The CPU's float32 kernels, on many tiles and on rewards that defeat their short keys."""

import numpy as np
import pytest
import torch

import tailrl_kernels as tk

from ..batches import assert_same_bits

# On each side of every size at which a kernel, or its number of rows, changes.
SIZES = [3, 4, 7, 8, 16, 24, 25, 32, 33, 41, 64, 65, 127, 128, 255, 256, 257, 600, 1024, 4095, 4096]
LONG_SIZES = [4097, 8192, 8193, 16384, 16385]
REWARDS = {
    "normal": torch.randn,
    "signed zeros": lambda n: torch.randint(-1, 2, (n,)) * torch.randn(n).sign(),
    "close pairs": lambda n: torch.randn(n // 2 + 1).repeat_interleave(2)[:n] * nearly_one(n),
    "a cluster and outliers": lambda n: nearly_one(n).where(torch.rand(n) > 0.02, 1e-20),
    "a negative cluster": lambda n: -nearly_one(n),
    "the widest range": lambda n: torch.randn(n).sign() * 10 ** (torch.rand(n) * 60 - 30),
}


def nearly_one(n):
    return 1 + torch.randint(64, (n,)) * 2.0**-23


def in_float64(rewards):
    """One group's TailRL advantages, by NumPy."""
    order = rewards.argsort()
    gaps = np.diff(rewards[order].astype(np.float64), prepend=rewards[order[:1]])
    omega = np.empty(len(rewards))
    omega[order] = (gaps / np.arange(len(rewards), 0, -1)).cumsum()
    return omega - omega.mean()


def check(rewards, mask, sizes, result):
    mask = torch.ones_like(rewards, dtype=torch.bool) if mask is None else mask
    assert not result[~mask].any()
    for group in zip(
        *(x.cpu().flatten().split(sizes) for x in (rewards, mask, result)), strict=True
    ):
        kept, got = group[0][group[1]].numpy(), group[2][group[1]].numpy()
        if len(kept):
            want = in_float64(kept)
            assert np.abs(got - want).max() <= 1e-5 * np.abs(want).max()
            steps, order = np.diff(got[kept.argsort()]), np.diff(np.sort(kept))
            assert (steps >= 0).all()
            assert not steps[order == 0].any()


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", REWARDS)
def test_dense_batches(fast_device, kind, is_masked):
    for size in SIZES:
        groups = 35 if size < 300 else 3
        rewards = REWARDS[kind](groups * size).view(groups, size).to(fast_device)
        mask = torch.rand_like(rewards) < torch.rand_like(rewards[:, :1]) if is_masked else None
        check(rewards, mask, size, tk.tailrl_advantage(rewards, mask=mask))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", REWARDS)
def test_ragged_batches(fast_device, kind, is_masked):
    sizes = torch.cat([torch.randint(largest, (60,)) for largest in (6, 40, 300)])
    sizes = torch.cat([sizes, torch.tensor(SIZES)])
    sizes = sizes[torch.randperm(len(sizes))]
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).to(fast_device)
    rewards = REWARDS[kind](int(sizes.sum())).to(fast_device)
    mask = torch.rand_like(rewards) < 0.7 if is_masked else None
    check(rewards, mask, sizes.tolist(), tk.tailrl_advantage(rewards, offsets=offsets, mask=mask))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("kind", REWARDS)
def test_long_groups(fast_device, kind, is_masked):
    rewards = torch.cat([REWARDS[kind](size) for size in LONG_SIZES]).to(fast_device)
    mask = torch.rand_like(rewards) < 0.9 if is_masked else None
    ids = torch.arange(len(LONG_SIZES)).repeat_interleave(torch.tensor(LONG_SIZES)).to(fast_device)
    result = tk.tailrl_advantage(rewards, group_ids=ids, mask=mask)
    check(rewards, mask, LONG_SIZES, result)
    order = torch.randperm(len(ids), device=fast_device)
    shuffled = {"group_ids": ids[order], "mask": mask[order] if is_masked else None}
    assert_same_bits(tk.tailrl_advantage(rewards[order], **shuffled), result[order])


@pytest.mark.parametrize(
    "weights", [tk.objectives.best_of(3), lambda s, n: 0.1 + 0 * s], ids=["mix", "flat"]
)
@pytest.mark.parametrize("size", [8192, 12_000, 16_384])
def test_long_groups_whose_rounding_errors_add_up(fast_device, size, weights):
    rewards = (torch.randperm(size, device=fast_device) + 0.0) * 0.3
    for name, option in (("rank_advantage", weights), ("pkpo_advantage", 2)):
        got, want = (getattr(x, name)(rewards, option) for x in (tk, tk.reference))
        assert (got - want).abs().max() <= 1e-6 * want.abs().max()


def test_a_bad_value_in_a_long_group_by_id(fast_device):
    ids = torch.randperm(20_000, device=fast_device) % 2
    rewards = torch.rand(20_000, device=fast_device)
    rewards[5] = torch.inf
    result = tk.tailrl_advantage(rewards, group_ids=ids, validate=False)
    assert_same_bits(result.isnan(), ids == ids[5])


@pytest.mark.parametrize("size", [8, 20, 40, 256, 700, 9000])
def test_a_group_gets_the_same_bits_beside_any_others(fast_device, size):
    """After a cluster, the next groups take the other sort."""
    rewards = torch.randn(100, size, device=fast_device)
    expected = tk.tailrl_advantage(rewards)
    rewards[::7] = REWARDS["a cluster and outliers"](15 * size).view(15, size)
    rewards[14, 1], rewards[21, -1], rewards[98, 0] = torch.nan, -torch.inf, 2e30
    result = tk.tailrl_advantage(rewards, validate=False)
    is_unchanged = torch.arange(100) % 7 > 0
    assert_same_bits(result[is_unchanged], expected[is_unchanged])
    assert result.isnan().sum(1).tolist() == [size * (i in (14, 21, 98)) for i in range(100)]
    assert_same_bits(tk.tailrl_advantage(rewards[1:4]), expected[1:4])


@pytest.mark.parametrize("size", [300, 1024, 9000])
@pytest.mark.parametrize("kind", REWARDS)
def test_gradients_keep_ties_in_order(fast_device, kind, size):
    rewards = REWARDS[kind](3 * size).view(3, size).to(fast_device).requires_grad_()
    mask, incoming = torch.rand_like(rewards) < 0.8, torch.randn_like(rewards)
    got, want = (
        torch.autograd.grad(module.tailrl_advantage(rewards, mask=mask), rewards, incoming)[0]
        for module in (tk, tk.reference)
    )
    assert (got - want).abs().max() <= 1e-6 * want.abs().max()
