"""Tables as people and their tools save them."""

import gzip
import json
import random
import tracemalloc
from math import comb

import pandas as pd
import pytest

from tailrl_kernels.__main__ import main
from tailrl_kernels._core.limits import LONGEST_ROW
from tailrl_kernels.evaluation import evaluate_logs, read_log
from tailrl_kernels.evaluation._logs import database

TABLE = pd.DataFrame(
    {"task_id": [7, 7, 8, 8, 9, 9], "text": 'a,"b"\n]', "passed": [1, 0, 0, 0, 1, 1]}
)
COLUMNS = {"reward": "passed", "group": "task_id"}
FLAGS = ["--reward", "passed", "--group", "task_id"]
LISTS = TABLE.astype({"passed": bool}).groupby("task_id").passed.agg(list).reset_index()
LINES = {"orient": "records", "lines": True}
SAVERS = {
    "plain.csv": lambda path: TABLE.to_csv(path),
    "excel.csv": lambda path: TABLE.astype({"passed": bool}).to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda path: path.write_text(f"Results\n\n{TABLE.to_csv()}\n,,,\n"),
    "upper.CSV": lambda path: TABLE.rename(columns=str.upper).to_csv(path),
    "floats.csv": lambda path: TABLE.astype({"task_id": float}).to_csv(path),
    "tabs.tsv": lambda path: TABLE.astype({"passed": float}).to_csv(
        path, sep="\t", float_format="%.3f"
    ),
    "packed.csv.gz": lambda path: TABLE.to_csv(path),
    "array.json": lambda path: TABLE.to_json(path, orient="records", indent=1),
    "lines.json": lambda path: TABLE.to_json(path, **LINES),
    "lines.jsonl": lambda path: TABLE.astype({"passed": bool}).to_json(path, **LINES),
    "packed.jsonl.gz": lambda path: TABLE.to_json(path, **LINES),
    "table.parquet": lambda path: TABLE.astype({"task_id": float}).to_parquet(path),
    "lists.csv": lambda path: LISTS.to_csv(path),
    "lists.jsonl": lambda path: LISTS.to_json(path, **LINES),
    "lists.parquet": lambda path: LISTS.to_parquet(path),
}


def save(table, path):
    if path.suffix == ".csv":
        table.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_dict("records")))
    return path


@pytest.mark.filterwarnings("ignore:.*all above the header")
@pytest.mark.parametrize("name", SAVERS)
def test_a_table_as_people_save_it(tmp_path, name):
    SAVERS[name](tmp_path / name)
    log = read_log(tmp_path / name, progress=True, **COLUMNS)
    assert (log.rewards.tolist(), log.problem_ids) == (TABLE.passed.tolist(), list("778899"))
    assert str(log) == "a table, with 'passed' by 'task_id': step 0, 3 groups of 2 rollouts"


@pytest.mark.parametrize(
    ("text", "problems", "rewards"),
    [
        ("task_id;passed\na;0,5\na;1,250\n", ["a", "a"], [0.5, 1.25]),
        ("task_id,passed\na,1\nsum,0\n", ["a", "sum"], [1, 0]),
        (
            "task_id,passed\n007,1\n7,0\nNA,1\n#1,0\n1.10,1\n",
            ["007", "7", "NA", "#1", "1.10"],
            [1, 0, 1, 0, 1],
        ),
        ("task_id,passed\n" + "a,1\n" * 30_000 + '"a",0\n', ["a"] * 30_001, [1] * 30_000 + [0]),
        ("task_id,passed\n[nan],1\n{1},0\n", ["[nan]", "{1}"], [1, 0]),
        ("task_id,passed\na,1\n|b|c|d|,0\n", ["a", "|b|c|d|"], [1, 0]),
    ],
    ids=["decimal commas", "sum", "ids stay text", "a late quote", "brackets", "bars"],
)
def test_cells_mean_what_they_say(tmp_path, text, problems, rewards):
    (tmp_path / "a.csv").write_text(text)
    log = read_log(tmp_path / "a.csv", **COLUMNS)
    assert (log.problem_ids, log.rewards.tolist()) == (problems, rewards)


HEADER = "task_id,passed\n"
ROW = '{"task_id": 1, "passed": 1}\n'
UNCLEAR = [
    ("a.csv", HEADER + "1,1\n1,\n", "row 2 has no value for 'passed'"),
    ("a.csv", HEADER + "1,1\n1,n/a\n", "row 2 has 'n/a' as its 'passed'"),
    ("a.csv", HEADER + '1,1\n1,"1,000"\n', "row 2 has '1,000' .* thousands"),
    ("a.csv", "task_id;passed\n1;1.000\n", r"row 1 has '1\.000' .* thousands"),
    ("a.csv", "step;task_id;passed\n1.000;1;1\n", r"'1\.000' as its 'step'.* thousands"),
    ("a.csv", "step,task_id,passed\n,1,1\n", "row 1 has None as its 'step'"),
    ("a.csv", HEADER + "1,0,5\n", "line 2 has 3 cells"),
    ("a.csv", HEADER + "1,1\n" * 9 + "1", "line 11 has 1 cells"),
    ("a.csv", HEADER + "1,1\n" * 30_000 + "1,0,5\n", "line 30002 has 3 cells"),
    ("a.csv", HEADER + "1,1\ntask_id,passed,more\n" + "2,1,0\n" * 9, "line 3 has 3 cells"),
    ("a.csv", HEADER + '1,1\n"2,0\n' + "3,1\n" * 9, "a quote is not closed"),
    ("a.csv", HEADER + "1,1\n" * 30_000 + '"2,0\n3,1\n', "a quote in line 30002 is not closed"),
    ("a.csv", HEADER + "1,1\r\n1,0\r\n", "two kinds of line end"),
    ("a.csv", HEADER + "1,1\n,1\n", "row 2 has no value for 'task_id'"),
    ("a.csv", "task_id,passed,passed\n1,1,0\n", "two columns named 'passed'"),
    ("a.csv", "task,passed\n1,1\n", r"no column 'task_id', only \['task', 'passed'\]"),
    ("a.csv", HEADER, "no rewards"),
    ("a.csv", "", "it is empty"),
    ("a.csv", (HEADER + "1,1\n").encode("utf-16"), "not UTF-8"),
    ("a.csv", (HEADER + "é,1\n").encode("cp1252"), "not UTF-8"),
    ("a.jsonl", ROW.encode("utf-16"), "not UTF-8"),
    ("a.json", f"[{ROW},{ROW[:9]}", "damaged or cut short"),
    ("a.jsonl", ROW + '{"task', "damaged or cut short before (line|record)"),
    ("a.jsonl", '{"task_id": 1, "ok": 1}', r"no column 'passed', only \['task_id', 'ok'\]"),
    ("a.jsonl", ROW + '{"error": "timeout"}', "row 2 has no value for 'passed'"),
    ("a.jsonl", '{"task_id": 1, "passed": [1, null]}', r"row 1 has '\[1,null\]'"),
    ("a.jsonl", '{"task_id": 1, "passed": NaN}', "row 1 has 'NaN'"),
    ("a.jsonl", '{"task_id": 1, "passed": {"acc": 1}}', r"name 'passed\.KEY'"),
    ("a.json", TABLE.to_json(), r"to_json\(orient='records'\)"),
    ("a.json", TABLE.assign(step=1).to_json(), r"to_json\(orient='records'\)"),
    ("a.json", json.dumps(TABLE.to_dict("list")), "a list for an id"),
    ("a.parquet", TABLE.to_parquet()[:-9], "cut short"),
    ("a.jsonl.gz", gzip.compress(ROW.encode() * 99)[:-15], "cut short"),
    ("a.xlsx", "", "must end with one of"),
]


@pytest.mark.parametrize(("name", "text", "message"), UNCLEAR, ids=range(len(UNCLEAR)))
def test_a_table_that_is_not_clear(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=f"in .*{name}': .*{message}") as refusal:
        read_log(tmp_path / name, **COLUMNS)
    assert "\n" not in str(refusal.value)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_long_rows(tmp_path, name):
    table = TABLE.assign(text=["x" * 2**23, *"abcde"])
    assert read_log(save(table, tmp_path / name), **COLUMNS).rewards.tolist() == [1, 0, 0, 0, 1, 1]
    table.loc[3, "text"] = "x" * (3 * LONGEST_ROW)
    with pytest.raises(ValueError, match=r"a row is longer than 32 MiB$"):
        read_log(save(table, tmp_path / name), **COLUMNS)


@pytest.mark.parametrize("seed", range(5))
def test_every_format_gives_the_exact_pass_at_k(tmp_path, seed):
    draw = random.Random(seed)
    ids = ["it's", 'a "b",\nc', "é;\t|", "0x10", "true", "-- ?", "x" * 60 + "1", "x" * 60 + "2"]
    rows = [
        (step, x, draw.random() < 0.4)
        for step in (2, 10)
        for x in ids
        for _ in range(draw.randint(3, 6))
    ]
    draw.shuffle(rows)
    table = pd.DataFrame(rows, columns=["Step", "task_id", "passed"])
    last = table[table.Step == 10].groupby("task_id").passed
    counts = list(zip(last.size(), last.sum(), strict=True))
    exact = [sum(1 - comb(n - c, k) / comb(n, k) for n, c in counts) / len(ids) for k in (1, 3)]
    paths = [save(table, tmp_path / f"a.{suffix}") for suffix in ("csv", "jsonl", "parquet")]
    for path in paths:
        report = evaluate_logs(path, paths[0], ks=[1, 3], **COLUMNS)
        assert report.curves[str(path)].mean.tolist() == pytest.approx(exact)
        assert report.result.difference.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_keys(tmp_path, name):
    rows = [{"doc": {"id": x.task_id}, "metric": {"acc": x.passed}} for x in TABLE.itertuples()]
    path = save(pd.DataFrame(rows).assign(**{"a.b/c": 0.5}), tmp_path / name)
    log = read_log(path, reward="metric.acc", group="doc.id")
    assert (log.rewards.tolist(), log.problem_ids) == (TABLE.passed.tolist(), list("778899"))
    assert read_log(path, reward="a.b/c", group="doc").group_ids.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_names_are_no_part_of_a_query(tmp_path, suffix):
    reward, group = "x\"; select 'a' --", "$path.*"
    table = TABLE.rename(columns={"passed": reward, "task_id": group})
    save(table.head(2), tmp_path / f"it's a.{suffix}")  # A pattern would find this one.
    path = save(table, tmp_path / f"it's [a].{suffix}")
    log = read_log(path, reward=reward, group=group, where={group: [7, 9, "' or true --"]})
    assert log.rewards.tolist() == [1, 0, 1, 1]


def test_a_chat_is_one_id_however_it_is_stored(tmp_path):
    chats = [[{"role": "user", "content": f"é {x}"}] for x in TABLE.task_id]
    chats[1] = [{"content": "é 7", "role": "user"}]
    chats[2] = chats[3] = [{"role": "user", "content": "é 8", "name": "a"}]
    paths = (save(TABLE.assign(task_id=chats), tmp_path / f"a.{x}") for x in ("jsonl", "parquet"))
    one, other = (read_log(path, **COLUMNS) for path in paths)
    assert (one.problem_ids, one.group_ids.tolist()) == (other.problem_ids, [0, 0, 1, 1, 2, 2])


def test_where_compares_values_as_ids(tmp_path):
    table = TABLE.assign(model=["v1", "v1.0"] * 3, heat=[1.0, 1.0, 0.5, 0.5, 1.0, 1.0], step=-1)
    path = save(table, tmp_path / "a.csv")
    for heat in (1, 1.0, "1.0"):
        log = read_log(path, where={"model": "v1.0", "heat": heat}, **COLUMNS)
        assert log.rewards.tolist() == [0, 1]


def test_the_database_downloads_nothing():
    with database.connect() as connection:
        query = "select value from duckdb_settings() where name like 'auto%known_extensions'"
        assert connection.execute(query).fetchall() == [("false",), ("false",)]


def test_partitions(tmp_path):
    folder = tmp_path / "step=99"  # A folder above the table is no partition of it.
    both = pd.concat([TABLE.assign(step=5, passed=0), TABLE.assign(step=10)])
    both.assign(task_id=both.task_id.map("a/{}".format)).to_parquet(
        folder, partition_cols=["step", "task_id"]
    )
    log = read_log(folder, step="last", **COLUMNS)
    assert (log.rewards.tolist(), log.steps.unique().tolist()) == (TABLE.passed.tolist(), [10])
    assert log.problem_ids[0] == "a/7"


def test_a_folder_names_what_it_did_not_read(tmp_path):
    save(TABLE.assign(step=1), tmp_path / "1.jsonl")
    (tmp_path / "2.jsonl").write_text(ROW + '{"task_id": 1, "pa')
    (tmp_path / "summary.json").write_text('{\n "passed": 0.5\n}')
    (tmp_path / "more.xlsx").touch()
    lines = evaluate_logs(tmp_path, **COLUMNS).read[0].splitlines()
    assert lines[0].endswith("step 1, 3 groups of 2 rollouts.")
    assert lines[1] == "  Read: '1.jsonl'."
    assert lines[2].startswith("  Not read: '2.jsonl': its JSON is damaged or cut short")
    assert lines[3] == "  Not read: 'summary.json': there is no column 'task_id', only ['passed']."
    assert lines[4] == "  Not read, as they are no tables: 'more.xlsx'."
    with pytest.warns(UserWarning, match=r"Not read: '2\.jsonl'"):
        read_log(tmp_path, **COLUMNS)


def test_a_table_that_is_there_in_two_formats(tmp_path):
    for name in ("a.csv", "a.csv.gz"):
        TABLE.to_csv(tmp_path / name)
    with pytest.raises(ValueError, match="one table in two formats"):
        read_log(tmp_path, **COLUMNS)


def test_a_problem_with_an_empty_list_is_counted(tmp_path):
    table = pd.DataFrame({"task_id": [1, 2, 3], "passed": [[1, 0], [], [0, 0]]})
    report = evaluate_logs(save(table, tmp_path / "a.jsonl"), **COLUMNS)
    assert report.result.mean.tolist() == [0.25, 0.5]
    assert "and 1 of 3 problems" in report.read[0]


def test_lm_evaluation_harness(tmp_path, capsys):
    for subject in ("law", "art"):
        rows = [
            {
                "doc_id": i,
                "doc_hash": f"{subject}{i}",
                "filter": name,
                "exact_match": float(i < hits),
            }
            for name, hits in (("strict-match", 1), ("flexible-extract", 8))
            for i in range(10)
        ]
        save(pd.DataFrame(rows), tmp_path / f"samples_{subject}.jsonl")
    (tmp_path / "results.json").write_text('{"results": {}}')

    def run(*flags):
        main(["curve", str(tmp_path), "--reward", "exact_match", "--json", *flags])
        return "".join(capsys.readouterr())

    assert "--where filter=VALUE" in run("--group", "doc_hash")
    assert "--group doc_hash" in run("--group", "doc_id", "--where", "filter=strict-match")
    assert "has 'flexible-extract', 'strict-match'" in run(
        "--group", "doc_hash", "--where", "filter=x"
    )
    for name, published in (("strict-match", 0.1), ("flexible-extract", 0.8)):
        result = json.loads(run("--group", "doc_hash", "--where", f"filter={name}"))
        assert (result["k"], result["mean"]) == ([1], [pytest.approx(published)])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_no_text_reaches_python(tmp_path, name):
    table = pd.DataFrame({"task_id": [f"{i // 4:x<100000}" for i in range(400)], "passed": 1})
    path = save(table, tmp_path / name)
    read_log(path, **COLUMNS)  # This imports DuckDB.
    tracemalloc.start()
    log, peak = read_log(path, **COLUMNS), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert log.group_ids.bincount().tolist() == [4] * 100
    assert peak < path.stat().st_size / 40
