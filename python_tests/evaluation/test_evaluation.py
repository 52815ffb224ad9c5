"""Best-of-k curves, their bands, and the paired comparison."""

import math
import sys
import warnings
from itertools import combinations
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

from tailrl_kernels.evaluation import best_of_k_curve, compare_runs, from_counts, plot_curves

from ..batches import assert_same_bits

SAMPLES = {"b": [0.5, 0.0, 1.0, 0.25], "a": [0.0, 0.75, 0.75], "c": [1.0, -1.0, 0.5, 0.0, 0.0]}
FRAME = pd.DataFrame(
    [(name, reward) for name, rewards in SAMPLES.items() for reward in rewards],
    columns=["problem", "reward"],
).sample(frac=1, random_state=0)


def by_enumeration(k):
    return fmean(fmean(map(max, combinations(rewards, k))) for rewards in SAMPLES.values())


def solved(chances, samples=32):
    return torch.rand(len(chances), samples) < chances[:, None]


HOLDERS = {
    "pandas": lambda column: column,
    "nullable pandas": lambda column: column.convert_dtypes(),
    "categories": lambda column: column.astype("category"),
    "objects": lambda column: column.astype(object),
    "NumPy": lambda column: np.array(column.tolist()),
    "NumPy, backwards": lambda column: np.array(column.tolist())[::-1],
    "lists": lambda column: column.tolist(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_mean_is_that_over_all_subsets(holder):
    rewards, ids = map(HOLDERS[holder], (FRAME.reward, FRAME.problem))
    curve = best_of_k_curve(rewards, group_ids=ids)
    assert curve.k.tolist() == [1, 2, 3]
    assert curve.mean.tolist() == pytest.approx([*map(by_enumeration, (1, 2, 3))], abs=1e-12)
    assert ((curve.low < curve.mean) & (curve.mean < curve.high)).all()
    assert pd.DataFrame(curve._asdict()).k.tolist() == [1, 2, 3]


@pytest.mark.flat
def test_every_layout_gives_the_same_curve(op_device):
    rows = [SAMPLES[name] for name in "abc"]
    flat = torch.tensor([x for row in rows for x in row], device=op_device)
    padded = pd.DataFrame(map(pd.Series, rows))
    expected = best_of_k_curve(FRAME.reward, [3, 1], group_ids=FRAME.problem)
    for rewards, layout in (
        (flat, {"offsets": [0, 3, 7, 12]}),
        (flat, {"group_ids": torch.tensor([-1] * 3 + [5] * 4 + [9] * 5), "max_group_size": 5}),
        (padded, {"mask": padded.notna()}),
    ):
        torch.testing.assert_close(best_of_k_curve(rewards, np.array([3, 1]), **layout), expected)


def test_a_problem_with_too_few_samples_is_named():
    with pytest.raises(ValueError, match="k is 4, but the problem 'a' has only 3 sample"):
        best_of_k_curve(FRAME.reward, [1, 4], group_ids=FRAME.problem)
    with pytest.raises(ValueError, match=r"problem 0 has only 2 sample.* in other"):
        compare_runs(torch.rand(5, 8), torch.rand(5, 2), [4])


@pytest.mark.parametrize(
    ("rewards", "options", "error", "message"),
    [
        ([[1, 0], 1], {}, ValueError, "different lengths"),
        ({"a": [1], "b": [0]}, {"group_ids": ["a", "b"]}, ValueError, "already grouped"),
        ({"id": ["a", "b"], "r": [0, 1]}, {}, TypeError, "pass its reward column"),
        ({"task_id": [7, 8], "reward": [0, 1]}, {}, ValueError, "pass its reward column"),
        (pd.DataFrame({"task_id": [7, 8], "r": [0, 1]}), {}, ValueError, "pass its reward column"),
        ([0, 1, 1], {}, ValueError, "one flat column.*group_ids"),
        (torch.ones(3, 4, 2), {}, ValueError, "pass seeds=True; drop a last dimension of 1"),
        ([[0, 10], [0, 0]], {}, ValueError, "from 0 to 10.*Pass bounds"),
        (FRAME.reward, {"group_ids": FRAME.problem[:5]}, ValueError, "different indexes"),
        ([[[1]]], {"seeds": True, "mask": [[[True]]] * 2}, ValueError, "an entry for each seed"),
        ({"a": 0.5, "b": 1.0}, {}, TypeError, "must list that problem's rewards"),
        ([[1, 0], [1]], {"mask": [[True], [True, True]]}, ValueError, "same problems and samples"),
        (pd.Series([True, None], dtype="boolean"), {}, TypeError, "got <NA>. Leave missing"),
        ([1, 0], {"group_ids": [("a", 1), ("a", None)]}, TypeError, "tuples of group_ids must be"),
        ([[1], [0]], {"mask": [[False], [False]]}, ValueError, "no problems with a sample"),
        ([[2], [0]], {"bounds": (0, 1)}, ValueError, "the rewards go from 0 to 2"),
        ([[1], [0]], {"bounds": 1}, TypeError, "bounds must be a pair"),
        ([[1], [0]], {"interval": "se"}, ValueError, "interval must be one of"),
        ([[1], [0]], {"interval": "standard_error", "confidence": 0.9}, ValueError, "neither"),
        ([["1", "0"]], {}, TypeError, "must hold numbers, got '1'"),
        ([[1, None]], {}, TypeError, "must hold numbers, got None"),
        (pd.Series([1, None]), {"group_ids": ["a", "b"]}, ValueError, "position 1: nan"),
        ([1, 0], {"group_ids": pd.Series(["a", None])}, TypeError, "all strings or all integers"),
        ([1, 0], {"group_ids": ["a", math.nan]}, TypeError, "all strings or all integers"),
        ([1, 0], {"group_ids": "problem"}, ValueError, "one id for each sample"),
        ([1, 0], {"offsets": [0, 3]}, ValueError, "offsets must end at"),
        ([1, 0], {"group_ids": ["a", "a"], "max_group_size": 1}, ValueError, "id 'a' has 2"),
        ([], {"group_ids": []}, ValueError, "no problems"),
        ([[1], [0]], {"confidence": 95}, ValueError, "confidence must be in"),
        ([[1], [0]], {"confidence": 1}, ValueError, "below 1"),
        ([[1], [0]], {"ks": [0]}, ValueError, "k must be at least 1"),
    ],
)
def test_bad_input(rewards, options, error, message):
    with pytest.raises(error, match=message):
        best_of_k_curve(rewards, **options)


CLEAN = torch.tensor([1.0, 0, 0, 0, 1, 1]), torch.tensor([0, 2, 6])
SAVED = {"b": [False, False, True, True], "a": [True, False]}
CHATS = [[{"role": "user", "content": text}] * len(text) for text in ["a"] * 2 + ["bb"] * 4]
NULLS = pd.Series([True, False, None, False, False, True, True], dtype="boolean")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rewards", "options"),
    [
        (SAVED, {}),
        ([[1, 0], (0, 0, 1, 1)], {}),
        ([torch.tensor([1, 0]), np.array([0, 0, 1, 1])], {}),
        (pd.Series(SAVED), {}),
        ([[1, None, 0], [0, 0, 1, 1]], {"mask": [[True, False, True], [True] * 4]}),
        (np.ma.masked_invalid([[1, 0, math.nan, math.nan], [0, 0, 1, 1]]), {}),
        (CLEAN[0], {"group_ids": [("gsm", 7)] * 2 + [("math", 7)] * 4}),
        (CLEAN[0], {"group_ids": pd.MultiIndex.from_arrays([["x"] * 6, [1, 1, 2, 2, 2, 2]])}),
        *(
            (NULLS.astype(kind), {"group_ids": list("aaabbbb"), "mask": NULLS.notna()})
            for kind in ("boolean", "Int64", "Float64", object)
        ),
        ([torch.tensor([1.0, 0], requires_grad=True), torch.tensor([0, 0, 1, 1]).bfloat16()], {}),
        ([[*torch.tensor([1.0, 0]).bfloat16()], [0, 0, 1, 1]], {}),
        (CLEAN[0], {"group_ids": CHATS}),
        (CLEAN[0], {"group_ids": pd.DataFrame({"step": 1, "prompt": [*map(np.array, CHATS)]})}),
        (pd.Series(CLEAN[0]).sort_values(), {"group_ids": pd.Series(list("aabbbb"))}),
        (from_counts(samples=[2, 4], successes=np.array([1, 2])), {}),
        (from_counts(samples={"a": 2, "b": 4}, successes=pd.Series({"b": 2.0, "a": 1.0})), {}),
    ],
)
def test_results_as_people_save_them(rewards, options):
    expected = best_of_k_curve(CLEAN[0], offsets=CLEAN[1])
    assert expected.mean.tolist() == pytest.approx([0.5, 11 / 12])
    torch.testing.assert_close(best_of_k_curve(rewards, **options), expected)


def test_a_problem_without_samples_is_left_out_and_counted():
    rest = {name: SAMPLES[name] for name in "ab"}
    layout = {"group_ids": FRAME.problem, "mask": FRAME.problem != "c"}
    with pytest.warns(UserWarning, match="1 of 3 problems have no sample.* the problem 'c'"):
        curve = best_of_k_curve(FRAME.reward, **layout)
    torch.testing.assert_close(curve, best_of_k_curve(rest))
    with pytest.warns(UserWarning, match="1 of 3 problems have no sample in one of the runs"):
        result = compare_runs(FRAME.reward + 1, SAMPLES, bounds=(-1, 2), **layout)
    assert result.difference.tolist() == pytest.approx([1, 1, 1])


def test_counts_that_cannot_be():
    with pytest.raises(ValueError, match="problem 1 has 5 successes in 4 samples"):
        from_counts(samples=4, successes=[1, 5])
    with pytest.raises(TypeError, match="successes must be an integer"):
        from_counts(samples=4, successes=[0.25])
    with pytest.raises(ValueError, match="the same problems"):
        from_counts(samples={"a": 4}, successes={"b": 1})


def test_the_standard_error_of_published_tables():
    rewards, other = torch.rand(2, 9, 4, dtype=torch.float64)
    for result, scores in (
        (best_of_k_curve(rewards, [4], interval="standard_error"), rewards.amax(1)),
        (
            compare_runs(rewards, other, [4], interval="standard_error"),
            rewards.amax(1) - other.amax(1),
        ),
    ):
        mean, error = scores.mean().item(), scores.std().item() / 3
        assert [result.low.item(), result.high.item()] == pytest.approx(
            [mean - error, mean + error]
        )


def test_rewards_that_show_no_range():
    with pytest.warns(
        UserWarning, match="are all -1.* assumes that they range from -1 to 1.*bounds"
    ):
        assumed = best_of_k_curve(-torch.ones(10, 4))
    with pytest.warns(UserWarning, match="are all 5.* is infinite"):
        assert best_of_k_curve(torch.full((10, 4), 5), bounds="observed").high.isinf().all()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        unsolved = best_of_k_curve(torch.zeros(10, 4, dtype=torch.bool))
        torch.testing.assert_close(best_of_k_curve(-torch.ones(10, 4), bounds=(-1, 1)), assumed)
        given = best_of_k_curve(torch.full((10, 4), 5), bounds=(5, 15))
    torch.testing.assert_close(given.high, 5 + 10 * unsolved.high)
    assert (unsolved.high > 0.2).all()


def test_pass_or_fail_rewards_give_the_same_bands_on_any_scale():
    first, second = (solved(p, 8).double() for p in torch.rand(2, 6) ** 2)
    unit, scaled = (
        compare_runs(first, second),
        compare_runs(5 + 10 * first, 5 + 10 * second, bounds=(5, 15)),
    )
    torch.testing.assert_close((scaled.low, scaled.high), (10 * unit.low, 10 * unit.high))
    unit, scaled = best_of_k_curve(first), best_of_k_curve(5 + 10 * first, bounds=(5, 15))
    torch.testing.assert_close((scaled.low, scaled.high), (5 + 10 * unit.low, 5 + 10 * unit.high))


def test_with_one_pass_or_fail_sample_a_problem_the_band_is_wilsons():
    curve, n, p, t = best_of_k_curve([[1]] * 2 + [[0]] * 28), 30, 2 / 30, 2.0452
    reach = t * math.sqrt(p * (1 - p) / n + t * t / (4 * n * n))
    wilson = [(p + t * t / (2 * n) + side * reach) / (1 + t * t / n) for side in (-1, 1)]
    assert [curve.low.item(), curve.high.item()] == pytest.approx(wilson, rel=2e-3)


def test_pass_or_fail_rewards_need_no_allowance_for_unseen_problems():
    rewards = torch.tensor([[0.0, 1.0]] * 100)
    assert best_of_k_curve(rewards, [1]).low > 0.485
    assert best_of_k_curve(torch.full((100, 2), 0.5), [1], bounds=(0, 1)).low < 0.485


def test_bounds_allow_for_the_rounding_of_float32():
    curve = best_of_k_curve(torch.tensor([[0.0, 0.1], [0.1, 0.1]]), [2], bounds=(0, 0.1))
    assert curve.high.item() == pytest.approx(0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_problem_that_either_run_lacks_is_left_out_of_both(sign):
    runs = [{"a": [1], "b": [0], "c": [1]}, {"a": [0], "b": [0], "c": []}][::sign]
    with pytest.warns(UserWarning, match="1 of 3 problems have no sample"):
        assert compare_runs(*runs).difference.tolist() == [sign / 2]


def test_neither_edge_falls_as_k_grows():
    for rewards in (*(solved(p**3) for p in torch.rand(40, 6)), *torch.randn(40, 5, 32).exp()):
        curve = best_of_k_curve(rewards, [32, *range(1, 32)], bounds="observed")
        low, mean, high = (x.roll(-1) for x in (curve.low, curve.mean, curve.high))
        assert (torch.stack([low, high]).diff() >= 0).all()
        assert ((low <= mean + 1e-12) & (mean <= high + 1e-12)).all()


def test_without_validation_a_bad_value_gives_nan():
    assert best_of_k_curve([[1, math.nan], [0, 1]], validate=False).mean.isnan().all()


def test_one_problem_has_no_interval():
    with pytest.warns(UserWarning, match="one problem"):
        curve = best_of_k_curve([[0, 1, 3]], [2], bounds=(0, 3))
    assert curve.mean.item() == pytest.approx(7 / 3)
    assert curve.low.isnan().all()


def test_rows_that_numpy_cannot_take():
    rows = [torch.tensor([1.0, 0], requires_grad=True), torch.zeros(2).bfloat16()]
    assert best_of_k_curve(rows).mean.tolist() == [0.25, 0.5]


def test_columns_and_tables_are_paired_by_index():
    counts = pd.Series([4, 0, 1, 3, 2])
    same = [from_counts(samples=4, successes=x) for x in (counts, counts[::-1])]
    table = pd.DataFrame(np.array(same[0]), columns=[f"sample_{i}" for i in range(4)])
    for pair in (same, same[::-1], (table, table[::-1]), (table, table.to_numpy())):
        result = compare_runs(*pair, interval="standard_error")
        assert not result.high.any()
    with pytest.raises(ValueError, match="1 of those in rewards are not in other, such as 4"):
        compare_runs(*(from_counts(samples=4, successes=counts.drop(i)) for i in (0, 4)))


def test_results_print_as_tables():
    rewards = [[1, 0], [0, 0]]
    lines = [line.split()[:2] for line in str(best_of_k_curve(rewards)).splitlines()]
    assert lines == [["k", "Best-of-k"], ["1", "0.250"], ["2", "0.500"]]
    row = str(compare_runs(rewards, rewards)).splitlines()[2]
    assert row.split()[:4] == ["2", "0.500", "0.500", "+0.000"]


def coverage(bands, truth):
    low, high = (torch.stack([getattr(band, end) for band in bands]) for end in ("low", "high"))
    return ((low <= truth) & (truth <= high)).double().mean(0)


def pass_at(ks, a, b):
    """The mean Pass@k of problems whose chances follow Beta(a, b)."""
    return torch.tensor([1 - math.prod((b + i) / (a + b + i) for i in range(k)) for k in ks])


@pytest.mark.parametrize(
    ("problems", "a", "b", "confidence", "most"),
    [
        (200, 0.5, 1.0, 0.95, 0.98),
        (200, 0.5, 1.0, 0.8, 0.86),
        (30, 0.5, 1.0, 0.95, 1),
        (5, 0.5, 1.0, 0.95, 1),
        (30, 0.02, 1.0, 0.95, 1),  # Often nothing is solved.
        (30, 2.0, 1.0, 0.95, 1),  # Often everything is, by k = 32.
    ],
)
def test_the_band_covers_pass_at_k(problems, a, b, confidence, most):
    ks, chances = [1, 4, 32], torch.distributions.Beta(a, b).sample((600, problems))
    bands = [best_of_k_curve(solved(p), ks, confidence=confidence) for p in chances]
    covered = coverage(bands, pass_at(ks, a, b))
    assert confidence - 0.03 <= covered.min() <= covered.max() <= most, covered


@pytest.mark.parametrize(("problems", "least"), [(10, 0.92), (100, 0.93)])
def test_the_band_covers_skewed_graded_rewards(problems, least):
    """A problem's rewards are uniform up to a scale that is exponential."""
    rewards = torch.empty(600, problems, 1).exponential_() * torch.rand(600, problems, 8)
    covered = coverage(
        [best_of_k_curve(x, [1, 8], bounds="observed") for x in rewards],
        torch.tensor([1 / 2, 8 / 9]),
    )
    assert least <= covered.min() <= covered.max() <= 0.99, covered


def test_with_many_problems_the_band_is_the_textbook_one():
    rewards = torch.randn(20_000, 2, dtype=torch.float64)
    curve, scores = best_of_k_curve(rewards, [2], bounds="observed"), rewards.amax(1)
    reach = 1.96 * scores.std().item() / math.sqrt(len(scores))
    assert [(curve.mean - curve.low).item(), (curve.high - curve.mean).item()] == pytest.approx(
        [reach, reach], rel=0.02
    )


def test_the_paired_band_covers_and_is_narrower_than_either_runs():
    chances = torch.distributions.Beta(0.5, 1.0).sample((300, 200))
    results = [compare_runs(solved(p), solved(p * 0.8, 16), [1, 2]) for p in chances]
    # E[p] is 1/3 and E[p^2] is 1/5.
    covered = coverage(results, torch.tensor([0.2 / 3, 0.4 / 3 - 0.36 / 5]))
    assert 0.92 <= covered.min() <= covered.max() <= 0.995, covered
    alone = best_of_k_curve(solved(chances[0]), [1, 2])
    assert (results[0].high - results[0].low < 0.7 * (alone.high - alone.low)).all()


@pytest.mark.parametrize(("seeds", "spread"), [(2, 1.0), (3, 0.5), (5, 1.0), (3, 0.0)])
def test_the_interval_allows_for_problems_and_seeds(seeds, spread):
    """A seed moves the log-odds of every problem alike."""

    def chances(trials, seeds, problems):
        return (
            2 * torch.randn(trials, 1, problems) + spread * torch.randn(trials, 2 * seeds, 1)
        ).sigmoid()

    rewards = torch.rand(300, 2 * seeds, 100, 4) < chances(300, seeds, 100)[..., None]
    truth = torch.tensor([0.5, 1 - ((1 - chances(10**6, 1, 1)) ** 4).mean()])
    curves = [best_of_k_curve(x[:seeds], [1, 4], seeds=True) for x in rewards]
    leads = [compare_runs(*x.chunk(2), [1, 4], seeds=True) for x in rewards]
    assert min(coverage(curves, truth).min(), coverage(leads, 0).min()) >= 0.92
    # An interval that knew the spread of its estimate would be 2 * 1.96 of that wide.
    quantile = stats.t.ppf(0.975, seeds - 1)
    for results in (curves, leads):
        _, means, lows, highs = (
            torch.stack(x) for x in zip(*(r[:4] for r in results), strict=True)
        )
        assert ((highs - lows).mean(0) < 2 * 1.2 * quantile * means.std(0)).all()
    assert curves[0].mean[0] == pytest.approx(rewards[0, :seeds].double().mean())


def exactly(hits, samples=1024):
    return torch.arange(samples) < torch.tensor(hits)[:, None]


def test_twice_the_chance_takes_half_the_samples():
    result = compare_runs(exactly([32] * 1000), exactly([16] * 1000), [16, 64])
    assert result.difference[0].item() == pytest.approx(
        (math.comb(1008, 16) - math.comb(992, 16)) / math.comb(1024, 16)
    )
    assert result.other_samples.tolist() == [16, 63]
    assert result.samples.tolist() == [8, 32]
    assert result.saving.tolist() == [2, 63 / 32]


@pytest.mark.parametrize("copies", [1, 20])
def test_a_flat_curve_is_not_charged_for_samples_that_it_does_not_need(copies):
    """The other run has its 0.6 by k = 8, and creeps to 0.605 at k = 1024. This one needs 4."""
    other = exactly(([512] * 120 + [1] + [0] * 79) * copies)
    result = compare_runs(exactly(([512] * 130 + [0] * 70) * copies), other, [1024])
    assert 1 <= result.saving.item() <= 2.5
    assert result.level.item() > 0.52


def test_a_run_saves_nothing_over_itself_and_may_never_match_another():
    rewards = solved(torch.rand(50) ** 4, 64)
    same = compare_runs(rewards, rewards)
    assert same.saving.tolist() == [1] * 7
    assert not same.difference.any()
    never = compare_runs(torch.zeros(50, 4), torch.ones(50, 4))
    assert never.samples.isinf().all()
    assert not never.saving.any()


def test_runs_are_paired_by_id():
    other = FRAME.sort_values("problem", ascending=False)
    ids = {"group_ids": FRAME.problem, "other_group_ids": other.problem}
    result = compare_runs(FRAME.reward + 1, other.reward, bounds=(-1, 2), **ids)
    assert result.difference.tolist() == pytest.approx([1, 1, 1])
    with pytest.raises(ValueError, match="both group_ids and other_group_ids"):
        compare_runs(FRAME.reward, list(SAMPLES.values()), group_ids=FRAME.problem)
    ids["other_group_ids"] = other.problem.replace("b", "z")
    with pytest.raises(ValueError, match="1 of those in rewards are not in other, such as 'b'"):
        compare_runs(FRAME.reward, other.reward, **ids)
    with pytest.raises(ValueError, match=r"rewards has \(3,\) and other has \(4,\)"):
        compare_runs(torch.rand(3, 2), torch.rand(4, 2))


def test_the_plot_shows_each_curve_and_its_band():
    curves = {name: best_of_k_curve(torch.rand(9, 4), [4, 1, 2]) for name in ("_old", "$1$")}
    axes = plot_curves(curves, Figure().subplots())
    shown = [(text.get_text(), text.get_parse_math()) for text in axes.get_legend().texts]
    assert shown == [("_old", False), ("$1$", False)]
    for curve, line, area in zip(curves.values(), axes.lines, axes.collections, strict=True):
        assert_same_bits(torch.tensor(line.get_ydata()), curve.mean[[1, 2, 0]])
        assert set(area.get_paths()[0].vertices[:, 1]) == {
            *curve.low.tolist(),
            *curve.high.tolist(),
        }


def test_the_plot_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"tailrl-kernels\[plot\]"):
        plot_curves({"run": best_of_k_curve(torch.rand(3, 2))})
