"""How often the 95% intervals hold the truth, and that they are no wider than they must be."""

import pytest
import torch
from scipy import stats

from bench.coverage import KINDS, coverage
from bench.verdicts import CASES, rates
from tailrl_kernels.evaluation import best_of_k_curve, compare_runs
from tailrl_kernels.evaluation._errors import confidence_for_each

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("problems", [10, 30, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_the_band_holds(kind, problems):
    torch.manual_seed(problems)
    assert coverage(KINDS[kind], problems, trials=300).min() >= 0.92


@pytest.mark.parametrize(
    ("name", "trials"),
    [
        ("500 of 16", 3000),
        pytest.param("1,319 of 256", 500, marks=pytest.mark.extended),
        pytest.param("500 of 16, three seeds that differ", 500, marks=pytest.mark.extended),
    ],
)
def test_the_verdict_holds_for_all_k_and_has_more_power_than_bonferronis(name, trials):
    torch.manual_seed(0)
    case = CASES[name]
    assert 0.01 <= rates(case, 0, trials).ours <= 0.06
    power = rates(case, case.lead, trials=300)
    assert power.ours > power.bonferroni > 0.1


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.999])
def test_the_confidence_for_each_k_against_a_simulation(confidence):
    torch.manual_seed(0)
    steps = torch.randn(400_000, 6, dtype=torch.float64) * torch.tensor([1, 1, 0.5, 0.5, 0.2, 0])
    scores = steps.cumsum(1)
    order = [3, 0, 5, 1, 4, 2]
    for_each = confidence_for_each(scores[:, order], [2**i for i in order], confidence)
    strays = (scores / scores.std(0)).abs().amax(1) > stats.norm.isf((1 - for_each) / 2)
    assert 0.85 < strays.double().mean() / (1 - confidence) < 1.1


def with_means(means, problems=1000):
    """Seeds whose problems differ at random, but whose means are exactly these."""
    noise = 0.1 * torch.rand(len(means), problems, 1, dtype=torch.float64)
    return torch.tensor(means).double().view(-1, 1, 1) + noise - noise.mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([0.36, 0.40, 0.44], [0.24, 0.28, 0.32]), ([0.4, 0.45], [0.24, 0.25, 0.28, 0.32, 0.4])],
)
def test_where_only_seeds_differ_the_interval_is_welchs(ours, theirs):
    torch.manual_seed(0)
    result = compare_runs(with_means(ours), with_means(theirs), seeds=True, bounds=(0, 1))
    welch = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    assert [result.low.item(), result.high.item()] == pytest.approx([*welch], abs=1e-4)
    curve = best_of_k_curve(with_means(theirs), seeds=True, bounds=(0, 1))
    student = stats.ttest_1samp(theirs, 0).confidence_interval()
    assert [curve.low.item(), curve.high.item()] == pytest.approx([*student], abs=1e-4)


def test_where_only_problems_differ_more_seeds_add_nothing():
    torch.manual_seed(0)
    rewards = torch.rand(2, 1, 300, 4) < 0.4
    one, three = (compare_runs(*rewards.expand(2, n, -1, -1), seeds=True) for n in (1, 3))
    torch.testing.assert_close(three[:4], one[:4])
