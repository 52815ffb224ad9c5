import math
from fractions import Fraction

import pytest
import torch

import tailrl_kernels as tk

from ..batches import LAYOUTS, assert_close, assert_same_bits, make_batch

NAN = math.nan


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_known_case(op_device, module):
    advantages = torch.tensor([[3.0, -1, -1, -1], [0, 0, 0, 0]], device=op_device)
    assert_close(torch.stack(module.diagnostics(advantages)), [0.5, 3, 1.5**0.5, NAN, NAN])
    base = torch.full_like(advantages, 0.5)
    shaped, mask = base - (advantages == 3).float(), advantages != 0
    result = module.diagnostics(advantages, rewards=shaped, base_rewards=base, mask=mask)
    assert_close(torch.stack(result), [0, 3, 3**0.5, 0.25, 0.25])


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, layout):
    batch = make_batch(layout, [3, 0, 1, 16, 70, 300, 2100, 9], device)
    advantages = batch.rand(device) - 0.5
    advantages.view(-1)[batch.groups[3]] = 0
    values = [Fraction(x) for x in advantages.flatten().tolist()]
    groups = [[values[i] for i in group] for group in batch.groups if group]
    moving = [group for group in groups if any(group)]
    effective = [sum(map(abs, group)) ** 2 / sum(x * x for x in group) for group in moving]
    rms = math.sqrt(sum(x * x for group in groups for x in group) / sum(map(len, groups)))
    expected = [1 - len(moving) / len(groups), float(sum(effective) / len(moving)), rms]
    assert_close(torch.stack(tk.diagnostics(advantages, **batch.keywords)[:3]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_many_small_groups_on_any_threads(fast_device, threads, dtype):
    sizes = torch.randint(20, (30_003,))
    ids = torch.repeat_interleave(sizes)
    mask = torch.rand(len(ids)) < 0.7
    advantages = torch.randn(len(ids), dtype=dtype) * (ids % 5 > 0)
    kept = advantages[mask].double()
    counts, magnitudes, squares = (ids[mask].bincount(kept.abs() ** power) for power in range(3))
    expected = [
        1 - (squares > 0).sum().item() / (counts > 0).sum().item(),
        (magnitudes**2 / squares).nanmean().item(),
        kept.square().mean().sqrt().item(),
    ]
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).to(fast_device)
    results = []
    for count in (1, 5):
        threads(count)
        found = tk.diagnostics(
            advantages.to(fast_device), offsets=offsets, mask=mask.to(fast_device)
        )
        results.append(torch.stack(found[:3]))
    assert results[0].tolist() == pytest.approx(expected, rel=1e-6)
    assert_same_bits(*results)


@pytest.mark.flat
def test_batches_without_a_signal_or_with_a_bad_value(device):
    zeros = torch.zeros(4, device=device)
    assert_close(torch.stack(tk.diagnostics(zeros)[:3]), [1, 0, 0])
    offsets = torch.tensor([0, 9], device=device)
    for result in (
        tk.diagnostics(zeros[:0]),
        tk.diagnostics(zeros / 0),
        tk.diagnostics(zeros, offsets=offsets),
    ):
        assert torch.stack(result).isnan().all()
    with pytest.raises(ValueError, match="advantages has a bad value at position 0"):
        tk.diagnostics(zeros / 0, validate=True)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e30), (torch.float64, 1e300)])
def test_only_a_value_above_the_limit_is_bad(device, dtype, limit):
    advantages = torch.tensor([[limit, -limit, 2 * limit]], dtype=dtype, device=device)
    fine = tk.diagnostics(advantages, mask=advantages <= limit, validate=True)
    assert fine.advantage_rms.item() == pytest.approx(limit)
    assert torch.stack(tk.diagnostics(advantages)).isnan().all()
    with pytest.raises(ValueError, match=r"advantages has a bad value at position \(0, 2\)"):
        tk.diagnostics(advantages, validate=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reward_means_have_the_same_bits_on_any_threads(threads, dtype):
    advantages, shaped = torch.randn(20_000, 8), torch.randn(20_000, 8).mul(3).exp().to(dtype) / 3
    results = []
    for count in (1, 2, 5):
        threads(count)
        found = tk.diagnostics(advantages.double(), rewards=shaped, base_rewards=shaped * 2)
        results.append(torch.stack(found))
        assert_same_bits(results[-1], results[0])
    mean = math.fsum(shaped.flatten().tolist()) / shaped.numel()
    assert results[0][3:].tolist() == pytest.approx([mean, mean], rel=1e-13)


@pytest.mark.parametrize("singles", [20_000, 40_000, 100_000])
def test_many_groups_of_one_have_the_same_bits_on_any_threads(fast_device, threads, singles):
    """Whether ids count as runs or get sorted must not depend on where the threads' parts begin."""
    sizes = torch.tensor([16] * 12_500 + [1] * singles + [16] * 6_000)
    ids = torch.randperm(len(sizes)).repeat_interleave(sizes).to(fast_device)
    advantages = torch.randn(len(ids), dtype=torch.float64).exp().pow(3).to(fast_device)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(torch.stack(tk.diagnostics(advantages, group_ids=ids)))
        assert_same_bits(results[-1], results[0])
    rms = math.hypot(*advantages.tolist()) / math.sqrt(len(ids))
    assert results[0][2].item() == pytest.approx(rms, rel=1e-12)


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
def test_float64_values_whose_squares_are_out_of_range(device, module):
    for v in (1e-300, 1e-170, 1e160, 1e300):
        advantages = torch.tensor([[v, -v]], dtype=torch.float64, device=device)
        found = [x.item() for x in module.diagnostics(advantages)[:3]]
        assert found == pytest.approx([0, 2, v], rel=1e-12, abs=0)
    mixed = torch.tensor([[1e-170, -1e-170], [0, 0], [1e160, 0], [3, -3]], dtype=torch.float64)
    found = [x.item() for x in module.diagnostics(mixed.to(device))[:3]]
    assert found == pytest.approx([1 / 4, 5 / 3, 1e160 / 8**0.5], rel=1e-12)


@pytest.mark.parametrize("size", [2, 16, 48, 64, 65, 300])
def test_float32_values_whose_squares_are_out_of_range(fast_device, size):
    scales = torch.tensor([1e-30, 1e-13, 1.0, 0.0, 1e13, 1e28]).repeat(7)
    advantages = (torch.randn(len(scales), size) * scales[:, None]).to(fast_device)
    for rows in (advantages, advantages[::6]):
        want = torch.stack(tk.reference.diagnostics(rows.double())[:3]).tolist()
        found = torch.stack(tk.diagnostics(rows)[:3])
        assert found.tolist() == pytest.approx(want, rel=1e-6, abs=0)
