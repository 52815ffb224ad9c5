"""What `compare` shows: both scores, two steps of one run, and bounds that the log knows."""

import json
import re

import pytest
from matplotlib.figure import Figure

from tailrl_kernels.__main__ import main
from tailrl_kernels.evaluation import best_of_k_curve, compare_runs, evaluate_logs
from tailrl_kernels.evaluation._curves import plot_difference

from .test_commands import saved
from .test_histories import write
from .test_tables import COLUMNS, FLAGS


def rows_of(text):
    return [re.split(r"  +", line) for line in text.splitlines() if re.match(r"k  |\d+  ", line)]


def evaluation(functions, step=0, **more):
    """A line of our log. Each function is its weight, its two groups of scores, and any bounds."""
    logged = [
        {"name": f"f{i}", "weight": weight, "scores": scores} | ({"bounds": x[0]} if x else {})
        for i, (weight, scores, *x) in enumerate(functions)
    ]
    totals = [
        [sum(x["weight"] * (x["scores"][i][j] or 0) for x in logged) for j in (0, 1)]
        for i in (0, 1)
    ]
    line = {"version": 2, "split": "eval", "step": step, "rows": [0, 1], "prompts": ["a", "b"]}
    return line | {"contents": ["a", "b"], "rewards": totals, "functions": logged, **more}


def test_the_table_has_both_scores_and_a_saving_only_where_it_is_ahead(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "good.csv", 3)
    saved(tmp_path, "poor.csv", 1)
    head, *rows = rows_of(str(evaluate_logs("good.csv", "poor.csv", **COLUMNS)))
    assert head == ["k", "good.csv", "poor.csv", "difference", "95% interval", "saving in samples"]
    assert [row[:4] for row in rows] == [
        ["1", "0.750", "0.250", "+0.500"],
        ["2", "1.000", "0.500", "+0.500"],
        ["4", "1.000", "1.000", "+0.000"],
    ]
    # At k = 4 two samples do for four, but the runs are not told apart there.
    assert [row[5:] for row in rows] == [[], ["2x (1 for 2)"], []]
    assert "saving" not in str(evaluate_logs("poor.csv", "good.csv", **COLUMNS))


def test_the_plot_has_the_paired_difference():
    result = compare_runs([[1, 1], [1, 0], [0, 0]] * 20, [[1, 0], [0, 0], [0, 0]] * 20)
    axes = Figure().subplots()
    plot_difference(result, axes)
    assert pytest.approx([1 / 3, 1 / 3]) in [list(line.get_ydata()) for line in axes.lines]
    edges = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert set(edges) == {*result.low.tolist(), *result.high.tolist()}


def test_two_steps_of_one_run(tmp_path, capsys):
    run = saved(tmp_path, "a.csv", 3)
    assert main(["compare", run, "--against-step", "0", *FLAGS]) == 0
    head, first, *_ = rows_of(capsys.readouterr().out)
    assert (head[1:3], first[1:4]) == (["step 5", "step 0"], ["0.750", "0.000", "+0.750"])
    assert main(["compare", run, "--step", "0", "--against-step", "5", "--json", *FLAGS]) == 0
    assert json.loads(capsys.readouterr().out)["difference"][0] == -0.75
    seeds = evaluate_logs([run, saved(tmp_path, "b.csv", 1)], against_step=0, **COLUMNS)
    assert seeds.result.difference[0] == 0.5
    assert main(["compare", run, *FLAGS]) == 2
    assert "--against-step" in capsys.readouterr().err


def test_two_models_in_one_log_by_their_names(tmp_path):
    lines = [
        evaluation([(1, [[x, 0], [0, 0]])], model={"name": name, "fingerprint": name * 15})
        for name, x in (("a", 1), ("b", 0))
    ]
    write(tmp_path, lines)
    report = evaluate_logs(tmp_path, where={"checkpoint": "a"}, against_where={"checkpoint": "b"})
    assert list(report.curves) == ["checkpoint=a", "checkpoint=b"]
    assert report.result.difference.tolist() == [0.25, 0.5]


HITS = [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("functions", "options", "bounds"),
    [
        ([(1, HITS, [0, 5])], {}, (0, 5)),
        ([(1, HITS), (0.5, HITS)], {}, (0, 1.5)),
        ([(2, HITS, [0, 5]), (-1, HITS, [-2, 3])], {}, (-3, 12)),
        ([(1, HITS), (1, [[-0.5, 0], [0, 0]])], {}, (-1, 2)),
        ([(1, HITS), (1, [[4, 4], [None, 5]], [4, 5])], {}, (0, 6)),  # A None adds 0.
        ([(1, HITS), (1, [[7, 0], [0, 0]], [0, 9])], {"reward": "f1"}, (0, 9)),
        ([(1, HITS), (1, HITS)], {"weights": {"f0": 3, "f1": 1}}, (0, 4)),
        ([(1, HITS, [0, 5])], {"bounds": (0, 2)}, (0, 2)),
    ],
)
def test_the_log_knows_the_bounds(tmp_path, functions, options, bounds):
    write(tmp_path, [evaluation(functions)])
    found = evaluate_logs(tmp_path, **options).result
    expected = evaluate_logs(tmp_path, **options | {"bounds": bounds}).result
    assert (
        found.low.tolist() + found.high.tolist() == expected.low.tolist() + expected.high.tolist()
    )
    wider = evaluate_logs(tmp_path, **options | {"bounds": (bounds[0], bounds[1] + 1)}).result
    assert wider.high[0] > found.high[0]


def test_bounds_that_the_log_lacks_or_contradicts_are_asked_for(tmp_path):
    write(tmp_path, [evaluation([(1, HITS), (1, [[7, 0], [0, 0]])])])
    with pytest.raises(ValueError, match="Pass bounds"):
        evaluate_logs(tmp_path)
    write(tmp_path, [evaluation([(1, [[7, 0], [0, 0]], [0, 5])])])
    with pytest.raises(ValueError, match="has 0 to 5 for 'f0', but its scores go from 0 to 7"):
        evaluate_logs(tmp_path)
    expected = best_of_k_curve([[7, 0], [0, 0]], bounds=(0, 9))
    assert evaluate_logs(tmp_path, bounds=(0, 9)).result.high.tolist() == expected.high.tolist()
