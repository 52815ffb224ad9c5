"""Estimators as data."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk
from tailrl_kernels._backends import cpu
from tailrl_kernels._core import tables

from ..batches import LAYOUTS, assert_close, check_advantage, check_gradient, make_batch

NAME = "rank_advantage"


def between(survivors, n):
    """Like the others here, it also takes the decimals of the exact formula."""
    return (n + 3) / (survivors + 3)


def top_half(survivors, n):
    return (2 * survivors <= n) * n / survivors


def negative(survivors, n):
    return -survivors / n


@pytest.mark.flat
@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, layout):
    batch = make_batch(layout, [3, 0, 1, 16, 17, 130, 300, 2100, 12], device)
    rewards = (batch.rand(device) * 50).round() / 7 - 3
    check_advantage(NAME, rewards, batch, weights=between, center="masked" in layout)


@pytest.mark.parametrize("size", [1, 2, 4, 7, 16, 17, 33, 64, 100, 256, 500, 1024, 1025])
def test_every_size(device, size):
    rewards = torch.randn(3, size, device=device)
    check_advantage(NAME, rewards, weights=top_half, scale_by_group_size=True)
    check_advantage(NAME, rewards, weights=negative, center=False)


@pytest.mark.parametrize("size", [8, 100, 1500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_centring_loses_nothing_to_an_offset(device, dtype, size):
    noise = torch.rand(size, dtype=torch.float64)
    rewards = torch.stack([noise * 0 + 7, 1e6 + 9 * noise, noise.round()]).to(dtype).to(device)
    check_advantage(NAME, rewards, weights=between)
    assert not tk.rank_advantage(rewards[0], between).any()


@pytest.mark.parametrize("size", [12, 200, 1500])
def test_mixed_signs_are_accurate_against_the_terms_magnitudes(device, size):
    rewards = torch.randn(2, size, device=device)
    table = torch.randn(size, dtype=torch.float64, device=device)
    want = tk.reference.rank_advantage(rewards.double(), table)
    scale = tk.reference.rank_advantage(rewards.double(), table.abs()).abs().amax(-1, keepdim=True)
    assert ((tk.rank_advantage(rewards, table) - want).abs() <= 1e-5 * scale).all()


@pytest.mark.flat
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("layout", ["dense", "ids_masked"])
def test_gradient_with_ties(device, layout, center):
    batch = make_batch(layout, [3, 0, 1, 140, 21], device)
    check_gradient(NAME, (batch.rand(device) * 8).round(), batch, weights=top_half, center=center)


def test_gradient_of_a_large_group(device):
    rewards = (torch.rand(2500, dtype=torch.float64) * 100).round().to(device).requires_grad_()
    incoming = torch.randn_like(rewards)
    got, want = (
        torch.autograd.grad(m.rank_advantage(rewards, between), rewards, incoming)[0]
        for m in (tk, tk.reference)
    )
    assert (got - want).abs().max() <= 1e-12 * want.abs().max()


@given(st.sampled_from(LAYOUTS), st.lists(st.integers(0, 200), min_size=1, max_size=20))
def test_it_holds_tailrl_and_reinforce(fast_device, layout, sizes):
    batch = make_batch(layout, sizes, fast_device)
    rewards = batch.rand(fast_device, torch.float64)
    for weights, known in (
        (lambda s, n: 1 / s, tk.tailrl_advantage),
        (lambda s, n: 1, tk.reinforce_advantage),
    ):
        got = tk.rank_advantage(rewards, weights, **batch.keywords)
        torch.testing.assert_close(got, known(rewards, **batch.keywords), rtol=0, atol=1e-13)


@pytest.mark.flat
def test_a_table_of_several_rows(device):
    rewards, offsets = torch.tensor([[0, 1, 3, 2, 4], [0, 3, 3, 5, 5]], device=device)
    table, sizes = torch.tensor([1, 2, 3, 5, 7], device=device), offsets.new_tensor([3, 2])
    result = torch.ops.tailrl_kernels.rank_advantage(
        rewards, table, center=False, table_sizes=sizes, offsets=offsets
    )
    assert_close(result, [0, 2, 4, 14, 24])


def test_a_function_that_changes_is_never_stale(op_device):
    rewards, schedule = torch.tensor([0.0, 1, 3], device=op_device), {}

    def weights(survivors, n):
        return survivors ** -schedule["power"]

    for schedule["power"], expected in ((1, [-1, -0.5, 1.5]), (0, [-4 / 3, -1 / 3, 5 / 3])):
        assert_close(tk.rank_advantage(rewards, weights), expected)


@pytest.mark.flat
@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
@pytest.mark.parametrize("size", [3, 40, 1100])
def test_a_bad_weight_names_the_size_and_the_rank(device, module, size):
    def weights(survivors, n):
        return torch.where((n == size) & (survivors == 2), math.inf, 1.0)

    rewards, offsets = (
        torch.arange(size + 2.0, device=device),
        torch.tensor([0, 2, size + 2], device=device),
    )
    with pytest.raises(
        ValueError, match=rf"size {size} at rank {size - 1} \(2 survivor\(s\)\): inf"
    ):
        module.rank_advantage(rewards, weights, offsets=offsets)
    result = module.rank_advantage(rewards, weights, offsets=offsets, validate=False)
    assert_close(result, [-0.5, 0.5, *[math.nan] * size])


def test_a_bad_weight_for_a_size_that_no_group_has_is_no_error(device):
    rewards, mask = torch.tensor([[0, 1, 9], [1, 1, 0]], device=device)
    assert_close(
        tk.rank_advantage(rewards, lambda s, n: 1 / (n - 1), mask=mask > 0), [-0.5, 0.5, 0]
    )


@pytest.mark.flat
@pytest.mark.parametrize("sizes", [None, [3], [2**62, 2**62, 2], [-1, 4], []], ids=str)
def test_a_size_without_a_row(device, sizes):
    rewards = torch.ones(2, device=device)
    options = {"group_ids": ["x", "x"], "table_sizes": sizes and torch.tensor(sizes, device=device)}
    if sizes == []:
        options["table_sizes"] = torch.zeros(0, dtype=torch.int64, device=device)
    with pytest.raises(
        ValueError, match="no row for the size of the group with id 'x', which is 2"
    ):
        tk.rank_advantage(rewards, rewards.new_ones(3), **options)
    assert tk.rank_advantage(rewards, rewards.new_ones(3), **options, validate=False).isnan().all()


def test_the_table_is_linear_in_a_ragged_batch():
    sizes, asked = torch.tensor([0, 30_000, 7, 7, 20_000, 200]), []
    tk.rank_advantage(
        torch.rand(int(sizes.sum())),
        lambda s, n: asked.append(len(s)) or s,
        offsets=sizes.cumsum(0),
    )
    assert asked == [50_207]


@pytest.mark.parametrize("may_wait", [True, False], ids=["cpu", "as on a gpu"])
def test_the_table_is_linear_whatever_the_offsets(monkeypatch, may_wait):
    monkeypatch.setattr(tables, "may_wait", lambda _: may_wait)
    rewards, offsets, asked = torch.rand(64_000), torch.randperm(64_001), []
    result = tk.rank_advantage(
        rewards, lambda s, n: asked.append(len(s)) or s, offsets=offsets, validate=False
    )
    assert result.isnan().all()
    assert asked[0] <= 64_000
    with pytest.raises(ValueError, match="offsets must"):
        tk.rank_advantage(rewards, tk.objectives.best_of(2), offsets=offsets)


@pytest.mark.parametrize("may_wait", [True, False], ids=["cpu", "as on a gpu"])
@pytest.mark.parametrize("layout", [{}, {"offsets": torch.tensor([0, 200])}], ids=["dense", "flat"])
def test_vmap_over_masks_that_keep_different_numbers(monkeypatch, may_wait, layout):
    monkeypatch.setattr(tables, "may_wait", lambda _: may_wait)
    rewards, masks = torch.rand(3, 200), torch.arange(200) < torch.tensor([[200], [150], [199]])
    got = torch.vmap(lambda r, m: tk.rank_advantage(r, between, mask=m, validate=False, **layout))(
        rewards, masks
    )
    torch.testing.assert_close(got, tk.reference.rank_advantage(rewards, between, mask=masks))


@pytest.mark.parametrize("sizes", [[], [0], [5, 1, 5, 0, 2, -3, 99]], ids=str)
def test_the_table_that_a_gpu_builds_without_waiting(sizes):
    """The same PyTorch ops, on the CPU."""
    distinct = tables.distinct_without_waiting(torch.tensor(sizes, dtype=torch.int64), 9, 6)
    wanted = sorted({min(n, 9) for n in sizes if n > 0})
    assert distinct.tolist() == wanted + [0] * (6 - len(wanted))
    survivors, n = tables.entries(distinct, 20)
    assert ((survivors >= 1) & (survivors <= n)).all()
    values, starts = tables.index_rows(100 * n + survivors, distinct, 9)
    rows = {n: values[s : s + n].tolist() for n, s in enumerate(starts.tolist()) if n and s >= 0}
    assert rows == {n: [100 * n + s for s in range(1, n + 1)] for n in wanted}


@pytest.mark.parametrize("layout", ["dense", "dense_masked", "ids"])
def test_a_weight_function_compiles(layout):
    def call(rewards, keywords):
        return tk.rank_advantage(rewards, top_half, **keywords)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", [3, 9, 5]), ("fail_on_recompile", [2, 200, 4, 7])):
        batch = make_batch(layout, sizes, "cpu")
        rewards = batch.rand("cpu").requires_grad_()
        with torch.compiler.set_stance(stance):
            got = compiled(rewards, batch.keywords)
        want = call(rewards, batch.keywords)
        torch.testing.assert_close(
            *((x, torch.autograd.grad(x, rewards, want)) for x in (got, want))
        )


@pytest.mark.flat
@pytest.mark.parametrize("size", [16, 40, 200, 1000, 2500])
@pytest.mark.parametrize("layout", ["dense", "offsets"])
def test_huge_weights_whose_results_fit_float32(device, layout, size):
    batch = make_batch(layout, [size, size], device)
    rewards = torch.full((2, size), 1e30)
    rewards[0, 3], rewards[1] = 0, torch.rand(size)
    result = tk.rank_advantage(
        rewards.view(batch.shape).to(device),
        lambda survivors, n: torch.full_like(survivors, 1e8),
        **batch.keywords,
    )
    expected = (rewards.double() - rewards.double().mean(1, keepdim=True)) * 1e8
    error = (result.view(2, size).cpu() - expected).abs().amax(1)
    assert (error <= 1e-5 * expected.abs().amax(1)).all()


@given(st.data())
def test_the_cpu_indexes_a_table_as_pytorch_does(data):
    weights = data.draw(
        st.lists(st.sampled_from([1.0, -2.0, 1.0, 0.0, 1e31, math.nan]), max_size=12)
    )
    sizes = data.draw(st.none() | st.lists(st.integers(-2, 7), max_size=6))
    sizes = None if sizes is None else torch.tensor(sizes, dtype=torch.int64)
    arguments = torch.tensor(weights, dtype=torch.float64), sizes, data.draw(st.integers(0, 14))
    got, want = cpu.index_rows(*arguments), tables.index_rows(*arguments)
    assert got.starts[1:].tolist() == want.starts[1:].tolist()
