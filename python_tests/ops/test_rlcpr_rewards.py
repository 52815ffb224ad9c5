import math
from decimal import Decimal
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk

from .. import exact
from ..batches import DTYPES, LAYOUTS, assert_close, assert_groups, make_batch, rows

pytestmark = pytest.mark.by_batch_size


def check_rlcpr(posteriors, lengths, batch, **options):
    result = tk.rlcpr_rewards(posteriors, lengths, **options, **batch.keywords)
    base = options.get("base_rewards", posteriors).flatten().tolist()
    flat_p, flat_lengths = posteriors.flatten().to(result.rewards.dtype), lengths.flatten().tolist()
    groups = [tuple(group) for group in batch.groups if group]
    ranges = {g: Fraction((flat_p[list(g)].max() - flat_p[list(g)].min()).item()) for g in groups}
    kept = [flat_lengths[i] for group in groups for i in group]
    delta = options.get(
        "length_threshold", exact.quantile(kept, options.get("length_quantile", 0.5))
    )
    alpha = options.get(
        "range_threshold", exact.quantile(ranges.values(), options.get("range_quantile", 0.5))
    )
    gated = {g for g in groups if min(flat_lengths[i] for i in g) > delta and ranges[g] < alpha}

    def rewards(group):
        own = [Decimal(flat_lengths[i]) for i in group]
        slope = Decimal(options.get("strength", 1)) * (tuple(group) in gated)
        low, span = min(own), max(max(own) - min(own), 1)
        return [
            Decimal(base[i]) - slope * (x - low) / span for i, x in zip(group, own, strict=True)
        ]

    assert result.gated.flatten().nonzero()[:, 0].tolist() == sorted(i for g in gated for i in g)
    assert_groups(result.rewards, batch, rewards)
    for got, want in ((result.length_threshold, delta), (result.range_threshold, alpha)):
        assert (got.dtype, got.shape) == (torch.float64, ())
        assert got.item() == pytest.approx(float(want), rel=1e-15)
    return len(gated)


def tied_batch(batch, device):
    """bfloat16 posteriors, and lengths of which many are at the limit."""
    posteriors, lengths = torch.zeros(batch.shape), torch.zeros(batch.shape, dtype=torch.int64)
    for number, group in enumerate(batch.groups):
        posteriors.view(-1)[group] = 1 - torch.rand(len(group)) * 0.02 * (1 + number % 5)
        lengths.view(-1)[group] = torch.randint(300, (len(group),)) + 400 * (number % 3)
    return posteriors.bfloat16().to(device), lengths.clamp(max=1000).to(device)


def test_known_case(device):
    posteriors = torch.tensor([[0.1, 0.9], [0.50, 0.51]], device=device, requires_grad=True)
    result = tk.rlcpr_rewards(posteriors, torch.tensor([[1, 2], [100, 200]], device=device))
    assert_close(result.rewards, [[0.1, 0.9], [0.50, -0.49]])
    assert result.gated.tolist() == [[False, False], [True, True]]
    assert result.length_threshold == 51
    assert not any(x.requires_grad for x in result)


def test_the_quantile_is_read_as_typed(device):
    lengths = torch.arange(91, device=device)[:, None]
    result = tk.rlcpr_rewards(lengths * 0.0, lengths, length_quantile=0.7, range_threshold=1)
    assert result.length_threshold == 63
    assert result.gated[:, 0].tolist() == [length > 63 for length in range(91)]


@pytest.mark.parametrize("q", [0.0, 1.0, 0.5, 0.1 + 0.2, 1 / 3, 1e-300, 1.2345678901234567e-5])
def test_awkward_quantiles(device, q):
    posteriors = torch.arange(31.0, device=device)[:, None] * torch.tensor(
        [0, 1 / 32], device=device
    )
    lengths = (100 - torch.arange(62, device=device)).view(31, 2)
    check_rlcpr(posteriors, lengths, rows(lengths), length_quantile=q, range_quantile=q)


@pytest.mark.smoke
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(device, layout):
    batch = make_batch(layout, [1100, 0, 1, 16, 70, 300, *[2, 3, 5] * 5, 6], device)
    options = {"length_quantile": 0.3, "range_quantile": 0.8, "strength": 0.25}
    assert check_rlcpr(*tied_batch(batch, device), batch, **options) > 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(device, dtype):
    posteriors = (torch.rand(30, 2) * 1.5).clamp(max=1).to(dtype).to(device)
    lengths = (torch.rand(30, 2) ** 3 * 100).floor().to(dtype).to(device)
    check_rlcpr(posteriors, lengths, rows(lengths), length_quantile=0.1, range_quantile=0.9)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("delta", "alpha", "opens"),
    [
        (10, 0.5, False),
        (9, 0.25, False),
        (math.nextafter(10, 0), math.nextafter(0.25, 1), True),
        (-1, 2, True),
        (1e25, 2, False),
        (0, -1, False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_equality_does_not_open_the_gate(device, dtype, delta, alpha, opens, as_tensor):
    if as_tensor:
        delta, alpha = torch.tensor([delta, alpha], dtype=torch.float64, device=device)
    posteriors = torch.tensor([0.5, 0.75], device=device)
    lengths = torch.tensor([10, 12], dtype=dtype, device=device)
    for function in (tk.rlcpr_rewards, torch.ops.tailrl_kernels.rlcpr_rewards):
        rewards, gated, *thresholds = function(
            posteriors, lengths, length_threshold=delta, range_threshold=alpha
        )
        assert gated.tolist() == [opens] * 2
        assert rewards.tolist() == [0.5, 0.75 - opens]
        assert thresholds == [delta, alpha]


def test_huge_lengths_are_not_rounded(device):
    lengths = 2**60 + torch.tensor([[0, 1], [2, 5]], device=device)
    posteriors = torch.tensor([[0, 1], [0.5, 0.5]], device=device)
    assert check_rlcpr(posteriors, lengths, rows(lengths)) == 1
    assert check_rlcpr(posteriors, lengths, rows(lengths), length_threshold=2.0**60) == 1
    for delta, gated in ((2**60 + 1, 1), (2**60 + 2, 0)):
        assert check_rlcpr(posteriors, lengths, rows(lengths), length_threshold=delta) == gated
    floats = torch.full((2, 2), 2.0**60, device=device)
    for delta, gated in ((2**60 - 1, 1), (2**60, 0)):
        assert check_rlcpr(posteriors, floats, rows(lengths), length_threshold=delta) == gated


@pytest.mark.compiled
@pytest.mark.smoke
@pytest.mark.parametrize("largest", [1, 8191, 8192, 65_534, 65_535, 2**26, 2**39, 2**52, 2**63 - 1])
def test_quantiles_of_lengths_of_every_width(device, largest):
    """Few lengths far apart, so that the two around a quantile differ from their first digit."""
    lengths = torch.cat([torch.randint(largest, (19,)), torch.tensor([largest])]).view(10, 2)
    posteriors = torch.rand(10, 2, dtype=torch.float64, device=device)
    for q in (0.0, 0.37, 0.99):
        options = {"length_quantile": q, "range_quantile": q}
        check_rlcpr(posteriors, lengths.to(device), rows(lengths), **options)


@pytest.mark.compiled
def test_quantiles_of_a_batch_of_several_programs(device):
    lengths = torch.randint(70_000, (40, 1)) + torch.randint(9, (40, 1000))
    posteriors = (torch.rand(40, 1000) * torch.rand(40, 1)).to(device)
    assert check_rlcpr(posteriors, lengths.to(device), rows(lengths)) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_base_rewards(device, dtype):
    batch = make_batch("dense_masked", [4] * 20, device)
    base = batch.rand(device, dtype) * 10 - 5
    assert check_rlcpr(*tied_batch(batch, device), batch, base_rewards=base) > 0


@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.integers(1, 9), min_size=1, max_size=40),
    st.integers(0, 20),
    st.integers(0, 20),
)
def test_any_tied_batch(fast_device, layout, sizes, twentieths, range_twentieths):
    batch = make_batch(layout, sizes, fast_device, always_kept=1)
    quantiles = {"length_quantile": twentieths / 20, "range_quantile": range_twentieths / 20}
    check_rlcpr(*tied_batch(batch, fast_device), batch, **quantiles)


def test_a_large_batch(fast_device):
    lengths = (torch.rand(50_000, 1) * 1e6 + torch.rand(50_000, 4) * 100).to(fast_device)
    posteriors = torch.rand_like(lengths)
    got, want = (f(posteriors, lengths) for f in (tk.rlcpr_rewards, tk.reference.rlcpr_rewards))
    assert got.gated.any()
    torch.testing.assert_close(got, want, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("posteriors", value) for value in (1.5, -0.1, math.nan)),
        *(("lengths", value) for value in (-1.0, math.inf)),
        ("base_rewards", math.nan),
    ],
)
def test_bad_values(device, argument, value):
    inputs = {
        n: torch.full((3, 2), 0.5, device=device) for n in ("posteriors", "lengths", "base_rewards")
    }
    inputs[argument][1, 1] = value
    with pytest.raises(ValueError, match=rf"{argument} has a bad value at position \(1, 1\)"):
        tk.rlcpr_rewards(**inputs)
    own_group = [[0.5, 0.5], [math.nan] * 2, [0.5, 0.5]]
    result = tk.rlcpr_rewards(**inputs, validate=False)
    is_local = argument == "base_rewards"
    assert_close(result.rewards, own_group if is_local else [[math.nan] * 2] * 3)
    assert result.length_threshold.isnan() != is_local
    fixed = tk.rlcpr_rewards(**inputs, length_threshold=0, range_threshold=0, validate=False)
    assert_close(fixed.rewards, own_group)
    mask = inputs[argument] == 0.5
    assert_close(tk.rlcpr_rewards(**inputs, mask=mask).rewards, mask * 0.5)


@pytest.mark.by_batch_size
def test_a_bad_base_reward_leaves_the_condition_as_it_was(device):
    posteriors, lengths = torch.full((2, 2), 0.5), torch.tensor([[10, 20], [10, 20]])
    base = torch.tensor([[1, math.nan], [1, 1]])
    result = tk.rlcpr_rewards(
        posteriors.to(device),
        lengths.to(device),
        base_rewards=base.to(device),
        length_threshold=5,
        range_threshold=0.25,
        validate=False,
    )
    assert result.gated.all()
    assert_close(result.rewards, [[math.nan] * 2, [1, 0]])


@pytest.mark.parametrize("name", ["length_threshold", "range_threshold"])
def test_a_bad_threshold(device, name):
    ones, bad = torch.ones(2, 2, device=device), {name: torch.tensor(math.nan, device=device)}
    with pytest.raises(ValueError, match=f"{name} has a bad value: nan"):
        tk.rlcpr_rewards(ones, ones, **bad)
    assert tk.rlcpr_rewards(ones, ones, **bad, validate=False).rewards.isnan().all()


def test_a_batch_without_rollouts_has_no_thresholds(device):
    ones = torch.ones(2, 2, device=device)
    result = tk.rlcpr_rewards(ones, ones, mask=ones < 0)
    assert not result.rewards.any()
    assert result.length_threshold.isnan()
    assert result.range_threshold.isnan()


@pytest.mark.parametrize("function", [tk.probability_reward, tk.reference.probability_reward])
def test_probability_reward(op_device, function):
    log_probs = torch.tensor(
        [[0.5, 0.25, math.nan], [1, 1, 1], [1, 0.1, 0.1]], device=op_device
    ).log()
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]], device=op_device)
    assert_close(function(log_probs, mask), [0.375, 0, 0.4])
    baseline = torch.tensor([0.125, 0.5, 0.9], device=op_device)
    assert_close(function(log_probs, mask.bool(), baseline=baseline), [0.25, 0, 0])
    assert_close(function(log_probs, mask, baseline=0.25), [0.125, 0, 0.15])
    with pytest.raises(ValueError, match="baseline has a bad value at position 2"):
        function(log_probs, mask, baseline=baseline * 2)
    log_probs[2, 1] = 0.5
    with pytest.raises(ValueError, match=r"log_probs has a bad value at position \(2, 1\): 0.5"):
        function(log_probs, mask)
    assert_close(function(log_probs, mask, validate=False), [0.375, 0, math.nan])
