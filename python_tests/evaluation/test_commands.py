"""The commands, and their Python entry point."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tailrl_kernels
from tailrl_kernels.__main__ import main
from tailrl_kernels.evaluation import evaluate_logs

from ..processes import python
from .test_tables import COLUMNS, FLAGS, TABLE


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
        in " ".join(shown.split())
    )
    assert "one seed cannot show" in " ".join(shown.split())
    shown = run("compare", poor, poor, "--against", good, twin, "--k", "1")
    assert "is behind" in " ".join(shown.split())
    assert "over problems and seeds" in " ".join(shown.split())
    assert len([*tmp_path.glob("*.png")]) == 2
    assert "error: in" in (shown := run("curve", good, "--step", "3", code=2))
    assert "there is no step 3, only [0, 5]" in shown
    assert "--against" in run("compare", good, twin, poor, code=2)


@pytest.mark.heavy
def test_the_script_and_the_module_tell_the_version():
    script = Path(sys.executable).with_name("tailrl-kernels")
    shown = subprocess.run([script, "--version"], capture_output=True, text=True, check=True).stdout
    assert shown == python("-m", "tailrl_kernels", "--version").stdout
    assert shown == f"tailrl-kernels {tailrl_kernels.__version__}\n"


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


def test_the_entry_point_is_what_the_command_prints(tmp_path, capsys):
    good, poor = saved(tmp_path, "a.csv", 3), saved(tmp_path, "b.csv", 1)
    report = evaluate_logs(good, [poor], reach=[0.5], **COLUMNS)
    assert report.result.difference.tolist() == pytest.approx([0.5, 0.5, 0])
    assert (report.steps, report.other_steps, list(report.curves)) == (
        [[5]],
        [[None]],
        [good, poor],
    )
    assert main(["compare", good, poor, "--reach", "0.5", *FLAGS]) == 0
    assert capsys.readouterr().out == f"{pickle.loads(pickle.dumps(report))}\n"
    assert len(evaluate_logs(good, good, **COLUMNS).curves) == 2


def test_names_never_reach_the_terminal_as_escapes(tmp_path, capsys):
    name = "\x1b]0;title\x07\x9b2J\n"
    (folder := tmp_path / name).mkdir()
    TABLE.rename(columns={"passed": name}).to_parquet(folder / f"{name}.parquet")
    TABLE.rename(columns={"text": name}).drop(columns="passed").to_csv(folder / f"{name}.csv")
    (folder / f"{name}.txt").touch()
    flags = ["--reward", name, "--group", "task_id"]
    assert main(["compare", str(folder), str(folder), *flags]) == 0
    assert main(["preview", str(folder), *flags]) == 0
    assert main(["curve", str(folder), "--reward", "other", "--group", name]) == 2
    assert main(["curve", str(folder / "missing")]) == 2
    with pytest.raises(SystemExit):
        main(["preview", str(folder), str(folder)])
    shown = "".join(capsys.readouterr())
    assert shown.count("title") > 10
    assert shown.replace("\n", "").isprintable()
    assert "2J\n" not in shown


@pytest.mark.heavy
def test_ctrl_c_during_a_query_gives_one_line(tmp_path):
    code = """if True:
        import sys
        from tailrl_kernels.__main__ import main
        from tailrl_kernels.evaluation._logs import samples

        def endless(connection):
            print("reading", flush=True)
            while True:
                connection.execute("select sum(hash(range)) from range(500000000)").fetchall()

        samples.groups = endless
        sys.exit(main(sys.argv[1:]))
    """
    command = [sys.executable, "-c", code, "curve", saved(tmp_path, "a.csv", 2), *FLAGS]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        try:
            assert process.stdout.readline() == "reading\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == (
                "interrupted\n",
                130,
            )
        finally:
            process.kill()
