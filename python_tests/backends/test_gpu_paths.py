"""The GPU's paths that depend on what a batch is like: forecasts, ids, and wide dense groups."""

from functools import partial

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels._backends import cpu, on_backend
from tailrl_kernels._core.types import Harmonic, Layout, RankOptions

from ..batches import assert_same_bits, check_advantage, make_batch

pytestmark = pytest.mark.compiled

SIZE = 8208  # Just above a small batch.
RUNS, SHUFFLED = torch.arange(SIZE) // 16, torch.arange(SIZE) * 37 % SIZE // 16
BATCHES = {
    "runs": RUNS,
    "wider groups": RUNS // 3,
    "falling": -RUNS,
    "runs that 16 bits would merge": RUNS * 2**16,
    "shuffled": SHUFFLED,
    "shuffled, 32 bits": SHUFFLED * 2**16,
    "shuffled, 64 bits": SHUFFLED * 2**32,
    "one large group": RUNS.clamp(min=100),
}


def test_no_result_depends_on_the_batches_before(compiled_device):
    """Each batch has a trait that those before it lack, so each forecast is wrong at first."""
    rewards = torch.randn(SIZE).round(decimals=1).to(compiled_device)
    results = []
    for ids in BATCHES.values():
        named = {"group_ids": ids.to(compiled_device)}
        results.append(tk.tailrl_advantage(rewards, **named))
        want = tk.reference.tailrl_advantage(rewards.double(), **named)
        torch.testing.assert_close(results[-1].double(), want, rtol=0, atol=1e-5)
    assert_same_bits(tk.tailrl_advantage(rewards, group_ids=RUNS.to(compiled_device)), results[0])


@pytest.mark.parametrize("name", ["tail_probability", "diagnostics", "rlcpr_rewards"])
def test_other_functions_recover_from_a_wrong_forecast(compiled_device, name):
    values = torch.rand(SIZE, device=compiled_device)
    more = {"tail_probability": [0.5], "rlcpr_rewards": [(values * 999).long().flip(0)]}
    for ids in (RUNS, SHUFFLED // 3):
        arguments, named = [values, *more.get(name, [])], {"group_ids": ids.to(compiled_device)}
        got, want = (getattr(module, name)(*arguments, **named) for module in (tk, tk.reference))
        torch.testing.assert_close(got, want, equal_nan=True)


def test_a_known_batch_costs_one_wait_and_no_sort(compiled_device):
    rewards, ids = torch.randn(SIZE, device=compiled_device), RUNS.to(compiled_device)
    if (rank := on_backend(cpu.rank, rewards)) is cpu.rank:
        pytest.skip("about the GPU's launchers")
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, given=(), named=None):
            calls.append(function.__name__)
            return function(*given, **named or {})

    arguments = rewards, Layout(group_ids=ids), RankOptions(Harmonic(0.0), True, False), None, True
    rank(*arguments)
    with Spy():
        rank(*arguments)
    assert [c for c in calls if c in ("item", "tolist", "__int__", "__bool__", "sort")] == [
        "tolist"
    ]


@pytest.mark.parametrize(
    ("layout", "size", "dtype", "options"),
    [
        ("dense", 8192, torch.float32, {}),
        ("dense", 16384, torch.float32, {"center": False, "scale_by_group_size": True}),
        ("dense", 8193, torch.bfloat16, {"min_tail_probability": 0.01}),
        ("dense_masked", 4097, torch.float16, {"min_tail_probability": 0.3}),
        ("dense_masked", 12_001, torch.float32, {"scale_by_group_size": True}),
        ("dense_masked", 16384, torch.uint8, {"min_tail_probability": 1e-3}),
    ],
    ids=str,
)
def test_a_wide_group(compiled_device, layout, size, dtype, options):
    batch = make_batch(layout, [size] * 4, compiled_device)
    noise = torch.rand(size)
    rows = [torch.randn(size).abs() * 9, noise.round(), noise * 0 + 0.7, 200 + noise]
    rewards = torch.stack(rows).to(compiled_device, dtype)
    check_advantage("tailrl_advantage", rewards, batch, **options)


WEIGHTS = {
    "tailrl": tk.tailrl_advantage,
    "pkpo": partial(tk.pkpo_advantage, k=4),
    "worst of 4": partial(tk.rank_advantage, weights=tk.objectives.worst_of(4)),
}


@pytest.mark.parametrize(
    ("weights", "layout", "size"),
    [
        *(("tailrl", "dense", size) for size in (64, 256, 4096, 8192, 16384)),
        ("tailrl", "dense_masked", 12_001),
        ("tailrl", "offsets", 1000),
        ("pkpo", "dense", 1024),
        ("worst of 4", "dense", 256),
    ],
)
def test_a_higher_reward_never_gets_a_lower_advantage(compiled_device, weights, layout, size):
    """Most gaps here are far below an ulp of the result, as among a model's probabilities."""
    batch = make_batch(layout, [size] * (2**15 // size), compiled_device)
    for sign in (1, -1):
        rewards = sign * (-20 * batch.rand(compiled_device)).exp()
        result = WEIGHTS[weights](rewards, **batch.keywords).flatten()
        for group in batch.groups:
            rising = result[group][rewards.flatten()[group].argsort()]
            assert (rising.diff() >= 0).all()


def test_tiny_gaps_above_a_large_one_are_not_lost(compiled_device):
    rewards = torch.cat([1 + torch.rand(4096) / 999, -torch.ones(1)]).to(compiled_device)
    want = tk.reference.tailrl_advantage(rewards.double(), center=False)
    error = tk.tailrl_advantage(rewards, center=False) - want
    assert error.abs().max() <= 1e-6 * want.abs().max()


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("size", [5000, 16384])
def test_a_bad_value_spoils_its_own_wide_group(compiled_device, size, is_masked):
    rewards, mask = torch.randn(6, size), torch.rand(6, size) < (0.7 if is_masked else 2)
    rewards[:4, 77], mask[:, 77] = torch.tensor([torch.nan, torch.inf, -torch.inf, 2e30]), True
    mask[5] = not is_masked
    named = {"mask": mask.to(compiled_device)} if is_masked else {}
    result = tk.tailrl_advantage(rewards.to(compiled_device), validate=False, **named).cpu()
    assert torch.equal(result.isnan(), mask & (torch.arange(6) < 4)[:, None])
    assert not result[~mask].any()


@pytest.mark.parametrize("name", ["reinforce", "rloo", "grpo", "maxrl"])
def test_mean_based_estimators_over_the_whole_range_of_float32(compiled_device, name):
    noise = torch.rand(13, dtype=torch.float64)
    rows = [noise * 1e30, noise * 1e-30, 1e6 + noise, noise * 0 + 1e30, noise**-8, noise * 0]
    for options in [{}, {"eps": 0}, {"eps": 1e-35, "correction": 0}][: 3 if name == "grpo" else 1]:
        rewards = torch.stack(rows).to(compiled_device, torch.float32)
        check_advantage(f"{name}_advantage", rewards, **options)
