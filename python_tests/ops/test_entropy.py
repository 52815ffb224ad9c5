import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk

from .. import exact
from ..batches import DTYPES, assert_close


def check_bins(entropies, quantiles):
    expected = exact.entropy_bins(entropies.tolist(), quantiles)
    bins = tk.entropy_bins(entropies, quantiles=quantiles)
    assert bins.dtype is torch.int64
    assert bins.tolist() == expected
    rates = [i / (len(quantiles) + 1) for i in range(len(quantiles) + 1)]
    weights = torch.tensor([1 - rates[b] for b in expected], dtype=torch.float64)
    result = tk.retention_probabilities(entropies, quantiles=quantiles, filter_rates=rates)
    tolerance = 1e-12 if entropies.dtype is torch.float64 else 1e-6
    torch.testing.assert_close(
        result.cpu().double(), weights / weights.sum(), rtol=tolerance, atol=0
    )


def test_known_cases(device):
    retention = tk.retention_probabilities(torch.tensor([0.0, 1, 2, 3], device=device))
    assert_close(retention, [1 / 3, 1 / 3, 0.7 / 3, 0.1])
    assert_close(tk.retention_probabilities(torch.full((8,), 0.7, device=device)), [1 / 8] * 8)
    bins = torch.ops.tailrl_kernels.entropy_bins(torch.randperm(100, device=device) / 7)
    assert bins.bincount().tolist() == [33, 34, 33]


@pytest.mark.compiled
@pytest.mark.smoke
@pytest.mark.parametrize(
    "quantiles",
    [[], [0.0], [1.0], [0, 0.07, 0.07, 0.55, 1], [i / 40 for i in range(41)]],
    ids=lambda q: f"{len(q)}-from-{q[:1]}",
)
def test_any_number_of_quantiles(device, quantiles):
    check_bins((torch.rand(5000, device=device) * 3).round(decimals=2), quantiles)


def test_quantiles_are_read_as_typed(device):
    """In floating point, 0.07 * 100 and 0.55 * 100 are just above whole numbers."""
    check_bins(torch.arange(100.0, device=device), [0.07, 0.55])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(device, dtype):
    check_bins((torch.rand(300) ** 4 * 100).floor().to(dtype).to(device)[::2], [0.33, 0.67])


def test_close_and_extreme_entropies(device):
    check_bins(2**62 + torch.randperm(50, device=device), [0.5])
    values = [0.0, -0.0, 5e-324, 1e300, 1.0, math.nextafter(1, 2), 1.0]
    check_bins(torch.tensor(values, dtype=torch.float64, device=device), [0.1, 0.4, 0.5, 0.8])


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=60), st.lists(st.integers(0, 20), max_size=12)
)
def test_any_tied_entropies(fast_device, values, twentieths):
    entropies = torch.tensor(values, device=fast_device) / 3
    check_bins(entropies, [t / 20 for t in sorted(twentieths)])


def test_many_entropies(fast_device):
    entropies = torch.rand(300_000).exponential_().to(fast_device)
    assert tk.entropy_bins(entropies).equal(tk.reference.entropy_bins(entropies))


@pytest.mark.parametrize("function", [tk.entropy_cdf, tk.reference.entropy_cdf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_cdf_is_strict(op_device, function, dtype):
    entropies = (torch.rand(40) * 5).floor().to(dtype)
    values = entropies.tolist()
    assert_close(
        function(entropies.to(op_device)), [sum(x < h for x in values) / 40 for h in values]
    )


@pytest.mark.parametrize("size", [1, 130, 1025, 5000])
def test_cdf_of_any_size(device, size):
    entropies = (torch.rand(size) * size / 3).floor() * (torch.randint(2, (size,)) * 2 - 1)
    entropies = entropies.where(entropies == 0, entropies.abs())  # Zeros of both signs tie.
    below = (entropies[None] < entropies[:, None]).sum(1)
    assert tk.entropy_cdf(entropies.to(device)).cpu().equal((below.double() / size).float())


@pytest.mark.parametrize("offset", [0.0, 2**62])
def test_cdf_of_many_entropies(fast_device, offset):
    entropies = torch.randint(50_000, (150_001,)) + offset
    below = torch.searchsorted(entropies.sort().values, entropies)
    assert tk.entropy_cdf(entropies.to(fast_device)).cpu().equal((below.double() / 150_001).float())


@pytest.mark.compiled
@pytest.mark.parametrize("value", [-1.0, math.nan, math.inf, 1e31])
@pytest.mark.parametrize("name", ["entropy_cdf", "entropy_bins", "retention_probabilities"])
def test_bad_entropies(device, name, value):
    entropies = torch.tensor([1.0, 2.0, value, 0.0], device=device)
    with pytest.raises(ValueError, match="entropies has a bad value at position 2"):
        getattr(tk, name)(entropies)
    result = getattr(tk, name)(entropies, validate=False)
    assert_close(result, [-1 if name == "entropy_bins" else math.nan] * 4)


def test_all_weights_zero(device):
    entropies = torch.ones(5, device=device)
    with pytest.raises(ValueError, match="filter_rates leave every prompt with a weight of 0"):
        tk.retention_probabilities(entropies, filter_rates=(1, 0, 0))
    assert (
        tk.retention_probabilities(entropies, filter_rates=(1, 0, 0), validate=False).isnan().all()
    )


@pytest.mark.parametrize("name", ["entropy_cdf", "entropy_bins", "retention_probabilities"])
def test_no_entropies(device, name):
    assert getattr(tk, name)(torch.empty(0, device=device)).shape == (0,)
