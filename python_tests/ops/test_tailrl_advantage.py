import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk

from ..batches import (
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_same_bits,
    check_advantage,
    check_gradient,
    make_batch,
)

NAME = "tailrl_advantage"
NAN = math.nan
# On each side of every size at which a kernel changes its method.
SIZES = [1, 2, 3, 4, 5, 8, 9, 12, 13, 16, 17, 32, 33, 64, 100, 128, 129, 256, 512, 1000, 1024, 1025]
RAGGED = [3, 0, 1, 16, 17, 0, 2, 130, 64, 5, 5, 300, 1024, 2100, 12, 40]


@pytest.mark.flat
@pytest.mark.parametrize(
    ("rewards", "dtype", "layout", "expected"),
    [
        ([0, 1, 3], torch.float32, {}, [-1, -0.5, 1.5]),
        ([100, 100.5, 101], torch.bfloat16, {}, [-1 / 3, -1 / 12, 5 / 12]),
        ([-2, -1], torch.bfloat16, {}, [-0.5, 0.5]),
        ([5], torch.float32, {}, [0]),
        ([1, 3, 5], torch.float32, {"offsets": [0, 2, 2, 3]}, [-1, 1, 0]),
        ([0, 5, 1, 5], torch.float32, {"group_ids": [-1, 7, -1, 7]}, [-0.5, 0, 0.5, 0]),
        ([-2, NAN, -1], torch.float32, {"mask": [True, False, True]}, [-0.5, 0, 0.5]),
        ([-2, NAN, -1], torch.float32, {"mask": [False, False, False]}, [0, 0, 0]),
        ([2**62, 2**62 + 1], torch.int64, {}, [-0.5, 0.5]),
        ([-(2**63), 2**63 - 1], torch.int64, {}, [-(2.0**63), 2.0**63]),
        ([-(2**63), 7, 1 - 2**63], torch.int64, {"mask": [True, False, True]}, [-0.5, 0, 0.5]),
    ],
)
def test_known_cases(device, rewards, dtype, layout, expected):
    layout = {name: torch.tensor(value, device=device) for name, value in layout.items()}
    rewards = torch.tensor(rewards, dtype=dtype, device=device)
    assert_close(tk.tailrl_advantage(rewards, **layout), expected)
    assert_close(torch.ops.tailrl_kernels.tailrl_advantage(rewards, **layout), expected)


@pytest.mark.parametrize("size", SIZES)
def test_every_size(device, size):
    check_advantage(NAME, torch.randn(19 if size < 200 else 2, size, device=device))


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, layout, dtype):
    batch = make_batch(layout, RAGGED, device)
    rewards = (batch.rand(device, dtype) * 50).round() / 7 - 3
    if "mask" in batch.keywords:
        rewards[~batch.keywords["mask"]] = NAN
    check_advantage(NAME, rewards, batch)


@pytest.mark.parametrize("size", [8, 11, 16, 200, 2500])
def test_masked_dense_groups(device, size):
    batch = make_batch("dense_masked", [size] * 3, device)
    check_advantage(NAME, batch.rand(device), batch, scale_by_group_size=True)


@pytest.mark.parametrize("size", [8, 37])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(device, dtype, size):
    rewards = torch.randn(5, size) * 30
    rewards = (
        rewards > 0 if dtype is torch.bool else rewards.abs() if dtype is torch.uint8 else rewards
    )
    check_advantage(NAME, rewards.to(dtype).to(device), center=size == 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_read_exactly(fast_device, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(fast_device)
    expected = values.float().where(values.float().abs() <= 1e30, NAN)
    result = tk.tailrl_advantage(values[:, None], center=False, validate=False)
    assert_same_bits(result[:, 0], expected)


@pytest.mark.flat
@pytest.mark.parametrize(
    "options",
    [
        {"center": False},
        {"scale_by_group_size": True},
        {"min_tail_probability": 0.1},
        {"min_tail_probability": 0.3, "center": False, "scale_by_group_size": True},
        {"min_tail_probability": 1.0},
    ],
    ids=str,
)
def test_options(device, options):
    # 10, 30 and 1100 put a rank exactly on the floor.
    batch = make_batch("offsets", [10, 1, 7, 30, 140, 1100], device)
    check_advantage(NAME, batch.rand(device) - 0.3, batch, **options)


@pytest.mark.parametrize(
    "size", [8, *(pytest.param(n, marks=pytest.mark.compiled) for n in (100, 1500))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hard_distributions(device, dtype, size):
    noise = torch.rand(size, dtype=torch.float64)
    huge = 1e300 if dtype is torch.float64 else 1e30
    outlier = (torch.arange(size) == 3).double()
    rewards = torch.stack(
        [
            noise * 0 + 0.7,
            1e6 + noise,
            noise.round(),
            noise.sort().values,
            noise**-8 % 1e25,
            (noise * 2 - 1) * huge,
            noise / huge,
            1 - outlier,
            torch.where(noise < 0.5, 0.0, -0.0) + outlier.where(outlier > 0, -0.0),
        ]
    ).to(dtype)
    check_advantage(NAME, rewards.to(device))
    assert not tk.tailrl_advantage(rewards[0].to(device)).any()


@pytest.mark.compiled
def test_ties_at_the_top_are_identical(device):
    result = tk.tailrl_advantage(torch.tensor([0, 0.1, 0.2, 0.4, 0.4], device=device))
    assert result[3] == result[4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.extended
def test_the_largest_published_group(fast_device, dtype):
    rewards = torch.rand(262_144, dtype=dtype).round(decimals=5).to(fast_device)
    check_advantage(NAME, rewards, min_tail_probability=1e-4)


_SEVERAL_WINDOWS = {}  # The reference takes long, and every instruction set gets the same batch.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.extended
@pytest.mark.huge
def test_groups_that_are_scanned_in_several_windows(fast_device, dtype):
    rewards = torch.rand(2, 40_001, dtype=dtype).round(decimals=4).to(fast_device).requires_grad_()
    mask, incoming = torch.rand_like(rewards) < 0.9, torch.randn_like(rewards)

    def everything(module):
        results = [
            module.tailrl_advantage(rewards, mask=mask),
            module.pkpo_advantage(rewards, 3, mask=mask),
            module.rank_advantage(rewards, lambda s, n: (s / n).sqrt(), mask=mask),
        ]
        gradients = [torch.autograd.grad(x, rewards, incoming)[0] for x in results]
        return [*results, *gradients, module.best_of_k(rewards, [*range(1, 19), 30_000], mask=mask)]

    if (key := (fast_device, dtype)) not in _SEVERAL_WINDOWS:
        _SEVERAL_WINDOWS[key] = everything(tk.reference)
    for got, want in zip(everything(tk), _SEVERAL_WINDOWS[key], strict=True):
        assert (got - want).abs().max() <= (
            1e-5 if dtype is torch.float32 else 1e-9
        ) * want.abs().max()


@pytest.mark.parametrize("size", [4, 16, 40, 300])
def test_flushing_subnormals_changes_nothing(fast_device, size):
    rewards = torch.rand(40_000 // size, size, device=fast_device).round()
    rewards[::2] *= 1e-40
    expected = tk.tailrl_advantage(rewards), tk.grpo_advantage(rewards, eps=0)
    torch.set_flush_denormal(True)
    try:
        got = tk.tailrl_advantage(rewards), tk.grpo_advantage(rewards, eps=0)
        assert torch.tensor(1e-30) * 1e-10 == 0  # The caller's mode is back.
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, expected)


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", ["dense", "offsets_masked", "ids"])
def test_gradient_with_ties(device, layout, dtype):
    batch = make_batch(layout, [3, 0, 1, 140, 16, 21], device)
    rewards = (batch.rand(device, dtype) * 8 - 4).round()  # Has both 0 and -0.
    check_gradient(NAME, rewards, batch)


@pytest.mark.parametrize(
    "options",
    [{"center": False}, {"scale_by_group_size": True, "min_tail_probability": 0.25}],
    ids=str,
)
def test_gradient_with_options(device, options):
    batch = make_batch("dense_masked", [12] * 4, device)
    check_gradient(NAME, batch.rand(device), batch, **options)


@pytest.mark.flat
@pytest.mark.parametrize("name", [NAME, "pkpo_advantage"])
def test_gradient_of_large_groups(device, name):
    batch = make_batch("ids_masked", [1000, 2500], device)
    rewards = (batch.rand(device, torch.float64) * 100).round().requires_grad_()
    incoming, arguments = torch.randn_like(rewards), [] if name == NAME else [5]
    got, want = (
        torch.autograd.grad(f(rewards, *arguments, **batch.keywords), rewards, incoming)[0]
        for f in (getattr(tk, name), getattr(tk.reference, name))
    )
    assert (got - want).abs().max() <= 1e-12 * want.abs().max()


REWARDS = st.lists(st.integers(-(2**12), 2**12).map(lambda i: i / 64), min_size=1, max_size=40)


@given(REWARDS, st.integers(-1000, 1000), st.randoms(use_true_random=False))
def test_identity_1(device, values, shift, random):
    n = len(values)
    order = random.sample(range(n), n)
    r = torch.tensor(values, dtype=torch.float64, device=device)
    plain, shifted, scaled, shuffled = tk.tailrl_advantage(
        torch.stack([r, r + shift, r * 4, r[order]])
    )
    assert tk.tailrl_advantage(r, center=False).mean().item() == pytest.approx(max(values) / n)
    assert abs(plain.sum()) <= 1e-12 * n * plain.abs().max()
    torch.testing.assert_close(shifted, plain, rtol=0, atol=1e-12 * plain.abs().max().item())
    assert_same_bits(scaled, plain * 4)
    assert_same_bits(shuffled, plain[order])
    assert (plain[r.argsort()].diff() >= 0).all()


@given(
    st.sampled_from(LAYOUTS), st.lists(st.integers(0, 150), min_size=1, max_size=30), st.booleans()
)
def test_any_batch(fast_device, layout, sizes, center):
    batch = make_batch(layout, sizes, fast_device)
    check_advantage(NAME, (batch.rand(fast_device) * 20).round() / 3, batch, center=center)


@pytest.mark.slow
def test_more_than_two_to_the_31_rewards(fast_device):
    rewards = torch.zeros(2**27 + 1, 16, dtype=torch.int8, device=fast_device)
    rewards[-1] = torch.randperm(16)
    result = tk.tailrl_advantage(rewards)
    assert_close(result[-1], tk.reference.tailrl_advantage(rewards[-1]))
    assert result[:-1].amax() == result[:-1].amin() == 0
