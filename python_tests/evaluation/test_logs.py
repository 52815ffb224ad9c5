"""Tables and the commands. python_tests/integrations reads what the real trainers write."""

import json
import tracemalloc

import pandas as pd
import pytest

from tailrl_kernels.evaluation import _files, read_log
from tailrl_kernels.evaluation._command import main

from ..processes import python

TABLE = pd.DataFrame(
    {"task_id": [7, 7, 8, 8, 9, 9], "text": 'a,"b"\n]', "passed": [1, 0, 0, 0, 1, 1]}
)
COLUMNS = {"reward": "passed", "group": "task_id"}
FLAGS = ["--reward", "passed", "--group", "task_id"]
SAVERS = {
    "plain.csv": lambda path: TABLE.to_csv(path),
    "excel.csv": lambda path: TABLE.astype({"passed": bool}).to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda path: path.write_text(f"Results\n\n{TABLE.to_csv()}\n,,,\n"),
    "upper.csv": lambda path: TABLE.rename(columns=str.upper).to_csv(path),
    "tabs.tsv": lambda path: TABLE.to_csv(path, sep="\t"),
    "array.json": lambda path: TABLE.to_json(path, orient="records", indent=1),
    "lines.json": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "lines.jsonl": lambda path: TABLE.astype({"passed": bool}).to_json(
        path, orient="records", lines=True
    ),
    "table.parquet": lambda path: TABLE.astype({"task_id": float}).to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_as_people_save_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_files, "_BLOCK", 16)
    SAVERS[name](tmp_path / name)
    log = read_log(tmp_path / name, progress=True, **COLUMNS)
    assert (log.rewards.tolist(), log.problem_ids) == (TABLE.passed.tolist(), list("778899"))
    assert str(log) == "a table, with 'passed' by 'task_id': step 0, 3 groups of 2 rollouts"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "task_id,passed\n1,1\n1,\n", "line 3 has '' as its 'passed'"),
        ("a.csv", "task_id;passed\n1;0,5\n", "line 2 has '0,5' as its 'passed'"),
        ("a.csv", "task_id,passed\n1,0,5\n", "line 2 has 3 cells"),
        ("a.csv", "task_id,passed\n,1\n", "line 2 has no value for 'task_id'"),
        ("a.csv", "task_id,passed,passed\n1,1,0\n", "two columns named 'passed'"),
        ("a.csv", "task,passed\n1,1\n", "the first line is 'task,passed'"),
        ("a.csv", "task_id,passed\n", "no rewards"),
        ("a.json", '[{"task_id": 1, "passed": 1},', "entry 2 is not JSON, or is cut short"),
        ("a.jsonl", '{"task_id": 1, "passed": 1}\n{"task', "line 2 is not JSON"),
        ("a.jsonl", '{"task_id": 1, "ok": 1}', r"line 1 has no 'passed', only \['task_id', 'ok'\]"),
        ("a.csv", "task_id,passed\n1,1\nTotal,1\n", "line 3 starts with 'total'"),
        ("a.xlsx", "", "must end with one of"),
    ],
)
def test_a_table_that_is_not_clear(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"in .*{name}: .*{message}"):
        read_log(tmp_path / name, **COLUMNS)


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_no_text_is_kept(tmp_path, name):
    table = pd.DataFrame({"task_id": [f"{i // 4:x<100000}" for i in range(400)], "passed": 1})
    path = tmp_path / name
    table.to_csv(path) if name == "a.csv" else table.to_json(
        path, orient="records", lines=name == "a.jsonl"
    )
    tracemalloc.start()
    log, peak = read_log(path, **COLUMNS), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log.group_ids.bincount().tolist() == [4] * 100
    assert peak < path.stat().st_size / 4


def saved(folder, name, hits):
    """Forty problems. At step 5 each has so many successes in four samples, and before it none."""
    rows = [
        (step, i, j < hits * (step == 5)) for step in (0, 5) for i in range(40) for j in range(4)
    ]
    pd.DataFrame(rows, columns=["step", "task_id", "passed"]).to_csv(folder / name)
    return str(folder / name)


def test_the_commands(tmp_path, capsys):
    def run(*arguments, code=0):
        assert main([*arguments, *FLAGS]) == code
        return "".join(capsys.readouterr())

    good, twin, poor = (saved(tmp_path, *x) for x in (("a.csv", 3), ("b.csv", 3), ("c.csv", 1)))
    shown = run("preview", good, "--plot", str(tmp_path / "preview.png"))
    assert "2 steps from 0 to 5, 80 groups of 4 rollouts" in shown
    assert json.loads(run("preview", good, "--json"))["figures"]["tailrl"]["no_signal_share"] == 0.5
    assert json.loads(run("curve", poor, "--json"))["mean"] == [0.25, 0.5, 1]
    assert json.loads(run("curve", poor, "--json", "--step", "0", "--bounds", "0", "1"))[
        "mean"
    ] == [0, 0, 0]
    shown = run("compare", good, poor, "--plot", str(tmp_path / "curves.png"))
    assert (
        f"{good} is ahead of {poor} at k = 1, 2. These problems do not tell the two apart at k = 4."
        in shown
    )
    assert "one seed cannot show" in shown
    shown = run("compare", poor, poor, "--against", good, twin, "--k", "1")
    assert "is behind" in shown
    assert "over problems and seeds" in shown
    assert len([*tmp_path.glob("*.png")]) == 2
    assert "error: in" in (shown := run("curve", good, "--step", "3", code=2))
    assert "there is no step 3, only [0, 5]" in shown
    assert "--against" in run("compare", good, twin, poor, code=2)


def test_the_steps_to_reach_a_score(tmp_path, capsys):
    def run(*arguments, code=0):
        assert main([*map(str, arguments), *FLAGS]) == code
        return "".join(capsys.readouterr())

    def save(name, scores):
        """Problem 0 has three samples and 1 has one, so the mean over samples would differ."""
        rows = [(t, i, x + 0.125 - i / 4) for t, x in scores.items() for i in (0, 0, 0, 1)]
        pd.DataFrame(rows, columns=["step", "task_id", "passed"]).to_csv(tmp_path / name)
        return tmp_path / name

    fast = save("a.csv", {100: 0.625, 0: 0.25, 20: 0.75, 9: 0.5})
    slow = save("b.csv", {0: 0.25, 20: 0.25, 100: 0.5})
    reach = "--bounds", 0, 1, "--reach", 0.25, 0.5, 0.55, 0.8
    found = json.loads(run("compare", fast, slow, "--against", slow, slow, *reach, "--json"))
    assert found["steps"] == [[0, 0], [9, 100], [20, None], [None, None]]
    assert found["other_steps"] == [[0, 0], [100, 100], [None, None], [None, None]]
    found = json.loads(run("curve", fast, "--step", 9, *reach, "--json"))
    assert found["steps"] == [[0], [9], [None], [None]]
    assert run("compare", fast, slow, *reach).splitlines()[-2].split() == ["0.55", "20", "never"]
    assert "at several steps" in run("curve", save("c.csv", {5: 0.5}), *reach, code=2)
    TABLE.assign(step=[1, 1, 2, 2, 2, 2]).to_csv(tmp_path / "d.csv")
    assert "differ between steps 1 and 2" in run("curve", tmp_path / "d.csv", *reach, code=2)


@pytest.mark.heavy
def test_from_the_shell(tmp_path):
    path = saved(tmp_path, "a.csv", 2)
    assert "Best-of-k is 0.5 " in python("-m", "tailrl_kernels", "curve", path, *FLAGS).stdout
    refused = python("-m", "tailrl_kernels", "curve", path, check=False)
    assert refused.returncode == 2
    assert "--reward COLUMN --group COLUMN" in refused.stderr
