"""combine_rewards and normalize_advantages."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk
from tailrl_kernels._ops.scales import Normalization

from .. import exact
from ..batches import LAYOUTS, assert_close, assert_same_bits, make_batch

both = pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])


def test_known_values(op_device):
    rewards = torch.tensor([[0, 40, 5], [1, 60, 5]], device=op_device)
    assert_close(tk.combine_rewards(rewards), [-2, 2])
    assert_close(tk.combine_rewards(rewards, center=False), [4, 8])
    assert_close(tk.combine_rewards(rewards, [3, -0.5, 9], center=False), [-2, 3])
    assert_close(tk.normalize_advantages(rewards[:, 0] * -3), [0, -(2**0.5)])
    assert_close(tk.normalize_advantages(rewards[0] * 0), [0, 0, 0])


@both
@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.integers(0, 9), min_size=1, max_size=6),
    st.sampled_from([1.0, 0.6, 0.1]),
    st.booleans(),
)
def test_every_layout_with_missing_values(module, layout, sizes, share, center):
    batch, weights = make_batch(layout, sizes, "cpu"), [1, 0.25, -2]
    rewards = torch.stack([batch.rand("cpu", torch.float64) * 10**i + i for i in range(3)], -1)
    keywords, present = dict(batch.keywords), ~rewards.isnan()
    if share < 1:
        kept = keywords.get("mask", torch.tensor(True))[..., None]
        keywords["mask"] = present = kept & (torch.rand(rewards.shape) < share)
    rewards = rewards.where(present, math.nan)
    table = [[None if math.isnan(x) else x for x in row] for row in rewards.view(-1, 3).tolist()]
    groups = [[i for i in members if table[i] != [None] * 3] for members in batch.groups]
    want = [*map(float, exact.combine_rewards(table, groups, weights, center))]
    got = module.combine_rewards(rewards, weights, center=center, **keywords).flatten().tolist()
    assert got == pytest.approx(want, abs=1e-12 * max(map(abs, want), default=0))


def test_a_functions_units_and_offset_change_no_advantage():
    rewards = torch.rand(20, 8, 2, dtype=torch.float64)
    moved = rewards * torch.tensor([1e-200, 1e200], dtype=torch.float64) + torch.tensor([0, 3])
    mask = torch.rand(20, 8, 2) < 0.8
    got, want = (
        tk.tailrl_advantage(tk.combine_rewards(x, mask=mask), mask=mask.any(-1))
        for x in (moved, rewards)
    )
    torch.testing.assert_close(got, want)
    shifted = tk.combine_rewards(rewards + 100, mask=mask)
    torch.testing.assert_close(tk.tailrl_advantage(shifted, mask=mask.any(-1)), want)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_is_no_signal(module, dtype):
    def combined(*columns):
        return module.combine_rewards(torch.tensor(columns).T.to(dtype))

    right = [0.0, 1, 1, 0]
    cosine = [1 - 2**-24, 1, 1 + 2**-23, 1]
    assert combined(right, cosine).tolist() == combined(right, [1] * 4).tolist() == [-1, 1, 1, -1]
    assert not combined([0.3, 0.1, 0.4, 0.5], [0.6, 0.8, 0.5, 0.4]).any()
    for faint in ([1, 1, 1.00001, 1], [1e-9, 1e-9, 4e-9, 1e-9], [9e6, 9e6, 9e6 + 1, 9e6]):
        assert_close(combined(faint).float(), [-(3**-0.5), -(3**-0.5), 3**0.5, -(3**-0.5)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_functions_noise_erases_no_others_signal(op_device, dtype):
    right = torch.tensor([1.0, 0, 1, 0]).repeat(8, 1)
    for module in (tk, tk.reference):
        for dip in (6e-7, 1.2e-6, 2e-6, 1e-5):  # From rounding to just above it.
            for places in ([0, 1], [0, 2], [1, 3]):
                nearly_one = torch.ones(8, 4)
                nearly_one[0, places] -= dip
                rewards = torch.stack([right, nearly_one], -1)
                got = module.combine_rewards(rewards.to(op_device, dtype)).cpu()
                rewards = rewards if dip > 1e-6 else rewards[..., :1]
                table, groups = rewards.flatten(0, 1).tolist(), torch.arange(32).view(8, 4).tolist()
                want = exact.combine_rewards(table, groups, [1] * len(table[0]))
                assert got.flatten().tolist() == pytest.approx([*map(float, want)], abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_whole_numbers_are_never_rounding(op_device, dtype):
    rewards = torch.tensor([[20_000_000], [20_000_002]], dtype=dtype, device=op_device)
    for module in (tk, tk.reference):
        assert module.combine_rewards(rewards).tolist() == pytest.approx([-1, 1])


def test_functions_that_cancel_leave_no_rounding(op_device):
    first = torch.rand(5, 7, dtype=torch.float64)
    rewards = torch.stack([first, 3 - 0.7 * first], -1).float()
    assert not tk.combine_rewards(rewards.to(op_device)).any()


@both
def test_float64_keeps_what_float32_would_round_away(module):
    rewards = torch.tensor([[1.0], [1 + 1e-12]], dtype=torch.float64)
    assert module.combine_rewards(rewards).tolist() == pytest.approx([-1, 1])


def test_a_nearly_constant_function_rounds_no_other_away():
    rewards = torch.stack([torch.rand(8192, 16), torch.full((8192, 16), 100.0)], -1)
    rewards[0, 0, 1] = 99.99
    first = rewards[1:, :, 0].double()
    scale = rewards[..., 0].double().var(1, correction=0).mean().sqrt()
    got = tk.tailrl_advantage(tk.combine_rewards(rewards))[1:].double()
    torch.testing.assert_close(got, tk.reference.tailrl_advantage(first / scale), rtol=0, atol=1e-5)


@both
def test_a_tied_group_still_has_its_gradient(module):
    rewards = torch.tensor([[0.5, 0.5], [0, 1]], dtype=torch.float64)[..., None].requires_grad_()
    assert torch.autograd.gradcheck(module.combine_rewards, rewards)


def test_the_batchs_scale_keeps_tailrl_apart_from_grpo():
    rewards = torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 0]])
    got = tk.normalize_advantages(tk.tailrl_advantage(rewards))
    assert got.square().mean() == pytest.approx(1)
    assert got[0, 0] / got[1, 0] == pytest.approx(9)  # 3 in GRPO.


@both
@pytest.mark.parametrize("size", [5e-324, 1e-170, 1e160, 1e300])
def test_extreme_scales(module, size):
    got = module.normalize_advantages(torch.tensor([size, -size], dtype=torch.float64))
    assert got.tolist() == pytest.approx([1, -1], rel=1e-12)


def test_the_same_bits_with_any_number_of_threads(threads):
    rewards, results = torch.randn(50_001, 7, 2, dtype=torch.float64), []
    for count in (1, 2, 5):
        threads(count)
        results.append((tk.combine_rewards(rewards), tk.normalize_advantages(rewards)))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_split_of_a_batch_changes_its_scale(op_device, dtype):
    values = (torch.randn(9000, dtype=dtype) * 1.01 ** -torch.arange(9000.0)).to(op_device)
    whole = Normalization.checked(values)
    for cuts in ([1], [3, 900, 5000], [8999]):
        totals = sum(Normalization.checked(part).totals() for part in values.tensor_split(cuts))
        assert_same_bits(whole.finish(totals), tk.normalize_advantages(values))
    torch.testing.assert_close(
        tk.normalize_advantages(values), tk.reference.normalize_advantages(values)
    )


@pytest.mark.parametrize("functions", [1, 4, 6])
@pytest.mark.parametrize("center", [True, False])
def test_any_number_of_functions(device, functions, center):
    rewards, weights = torch.randn(5, 7, functions, device=device), torch.randn(functions).tolist()
    got, want = (m.combine_rewards(rewards, weights, center=center) for m in (tk, tk.reference))
    torch.testing.assert_close(got, want)


def test_integers_are_subtracted_before_they_are_rounded():
    assert tk.combine_rewards(torch.tensor([[2**60], [2**60 + 1]])).tolist() == [-1, 1]


@pytest.mark.parametrize("center", [True, False])
def test_gradients_with_missing_values_and_a_constant_function(center):
    combine = partial(tk.combine_rewards, center=center)
    rewards, mask = torch.rand(3, 4, 2, dtype=torch.float64), torch.rand(3, 4, 2) < 0.7
    weights = torch.rand(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        partial(combine, mask=mask), (rewards.requires_grad_(), weights)
    )
    in_weights = partial(combine, rewards.detach(), mask=mask)
    assert torch.autograd.gradcheck(in_weights, weights, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(in_weights, weights)
    assert torch.autograd.gradgradcheck(partial(tk.normalize_advantages, mask=mask), rewards)
    flat = torch.ones(4, 2, requires_grad=True)
    (tk.combine_rewards(flat).sum() + tk.normalize_advantages(flat * 0).sum()).backward()
    assert not flat.grad.any()


@both
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e31])
def test_bad_values(module, bad):
    rewards = torch.rand(2, 3, 2)
    with pytest.raises(ValueError, match="weights has a bad value at position 1"):
        module.combine_rewards(rewards, torch.tensor([1, bad]))
    rewards[1, 2, 0] = bad
    for function in (module.combine_rewards, module.normalize_advantages):
        with pytest.raises(ValueError, match=r"bad value at position \(1, 2, 0\)"):
            function(rewards)
        assert function(rewards, validate=False).isnan().all()
        assert function(rewards, mask=rewards < 2).isfinite().all()


@both
def test_bad_shapes_and_layouts(module):
    rewards = torch.rand(4, 2)
    for arguments, options, message in (
        ([rewards[0]], {}, "a last dimension of at least one reward function"),
        ([rewards, [1]], {}, "weights must have 2 entries"),
        ([rewards], {"mask": torch.ones(4, 3) > 0}, "mask must have shape"),
        ([rewards], {"offsets": torch.tensor([0, 8])}, "number of rollouts, 4, got 8"),
        ([rewards], {"group_ids": list("aaab"), "max_group_size": 2}, "id 'a' has 3"),
    ):
        with pytest.raises(ValueError, match=message):
            module.combine_rewards(*arguments, **options)
    assert (
        module.combine_rewards(rewards, offsets=torch.tensor([0, 8]), validate=False).isnan().all()
    )
    assert module.combine_rewards(torch.empty(0, 4, 2)).shape == (0, 4)
