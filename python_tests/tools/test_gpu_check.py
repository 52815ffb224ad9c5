"""The script that a GPU machine runs. `make test-stand-in` runs the whole of it."""

import io
import re
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from tools import gpu_check
from tools.gpu_check import Stage

from ..processes import ROOT, python

pytestmark = pytest.mark.heavy

CASES = """
import os, signal, pytest
def note(name): print(name, file=open(os.environ["NOTES"], "a"))
@pytest.mark.parametrize("n", range(4))
def test_many(n):
    note(n)
    if n == 2 and "CRASH" in os.environ: os.kill(os.getpid(), signal.SIGKILL)
@pytest.mark.common
def test_common():
    note("common")
    assert "CRASH" not in os.environ
"""


def plan(folder, workers=1, cases=CASES):
    (folder / "test_cases.py").write_text(cases)
    own = ["-c", str(ROOT / "pyproject.toml"), f"--queue={folder / 'tests'}"]
    command = [*gpu_check.PYTEST, *own, str(folder / "test_cases.py")]
    timing = [
        sys.executable,
        "-c",
        "import os; print('timed', file=open(os.environ['NOTES'], 'a'))",
    ]
    return [
        Stage("tests", 300, {f"tests {i}": command for i in range(workers)}, False),
        Stage("sanitizers", 300, {"memcheck": ["absent-sanitizer"]}, False, "absent-sanitizer"),
        Stage("timings", 300, {"timings": timing}),
    ]


def test_a_second_run_goes_on_where_the_first_stopped(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("NOTES", str(notes := tmp_path / "notes"))
    monkeypatch.setenv("CRASH", "1")
    first = gpu_check.check(plan(tmp_path), tmp_path, "one GPU")
    assert notes.read_text().split() == ["common", "0", "1", "2", "timed"]
    assert first["cases"]["tests"] == {"failed": 1, "passed": 2, "never ended": 1, "not run": 1}
    assert "test_many[3]" in (tmp_path / "not-run.txt").read_text()
    assert gpu_check.report(first) == 1
    assert "[tests 0] FAILURE: E " in capsys.readouterr().out

    notes.unlink()
    monkeypatch.delenv("CRASH")
    second = gpu_check.check(plan(tmp_path, workers=2), tmp_path, "one GPU")
    assert sorted(notes.read_text().split()) == ["2", "3", "common"]
    assert second["cases"]["tests"] == {"passed": 5}
    assert gpu_check.report(second) == 0
    assert "Steps not run: sanitizers." in capsys.readouterr().out

    notes.unlink()
    late = [stage._replace(deadline=15) for stage in plan(tmp_path)]  # Too late to start a case.
    third = gpu_check.check(late, tmp_path, "another GPU")
    assert notes.read_text().split() == ["timed"]
    assert "passed" not in third["cases"]["tests"]
    assert gpu_check.report(third) == 1
    assert "FAILED: no case ran." in capsys.readouterr().out


def test_a_run_that_skips_every_case_fails(tmp_path):
    cases = "import pytest\ndef test_one(): pytest.skip()"
    summary = gpu_check.check(plan(tmp_path, cases=cases)[:1], tmp_path, "a GPU")
    assert summary["cases"]["tests"] == {"skipped": 1}
    assert gpu_check.report(summary) == 1


HANGING_CASES = """
import os, time
def test_quick(): pass
def test_hangs():
    print("hanging", file=open(os.environ["NOTES"], "a"), flush=True)
    time.sleep(600)
"""


def test_a_case_that_hangs_fails_the_run(tmp_path, monkeypatch, capsys):
    notes, timer = tmp_path / "notes", threading.Timer
    monkeypatch.setenv("NOTES", str(notes))

    def once_it_hangs(seconds, kill, arguments):
        """The deadline comes then, however slow this machine is."""

        def wait_and_kill():
            while not notes.exists():
                time.sleep(0.1)
            monkeypatch.setattr(gpu_check, "time", SimpleNamespace(time=lambda: 1e18))
            kill(*arguments)

        return timer(0, wait_and_kill)

    monkeypatch.setattr(threading, "Timer", once_it_hangs)
    summary = gpu_check.check(plan(tmp_path, cases=HANGING_CASES)[:1], tmp_path, "a GPU")
    assert summary["steps"]["tests 0"]["outcome"] == "cut off"
    assert summary["cases"]["tests"] == {"passed": 1, "never ended": 1}
    assert gpu_check.report(summary) == 1
    assert re.search("tests, never ended: .*test_hangs", capsys.readouterr().out)


def test_a_case_that_is_still_compiling_is_left_for_the_next_run(tmp_path, capsys):
    cases = """
import time, types, triton
from tools import case_queue
def test_quick(): pass
def test_compiles():
    case_queue.time = types.SimpleNamespace(time=lambda: 1e18, monotonic_ns=time.monotonic_ns)
    triton.knobs.compilation.listener(times=types.SimpleNamespace(total=1))
    assert False
"""
    summary = gpu_check.check(plan(tmp_path, cases=cases)[:1], tmp_path, "a GPU")
    assert summary["cases"]["tests"] == {"passed": 1, "not run": 1}
    assert gpu_check.report(summary) == 0
    assert "Nothing failed so far." in capsys.readouterr().out


@pytest.mark.parametrize(("silence", "outcome"), [(600, "cut off"), (0.5, "hung")])
def test_a_step_is_killed_at_its_deadline(monkeypatch, silence, outcome):
    monkeypatch.setattr(gpu_check, "_LONGEST_SILENCE", silence)
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    step = gpu_check.run_step("slow", command, io.StringIO(), time.time(), False)
    assert step["outcome"] == outcome
    cases = {"cases": {"tests": {"passed": 1}}, "bad cases": [], "passed in this run": 1}
    assert gpu_check.report({"steps": {"slow": step}} | cases) == (outcome == "hung")


def test_its_tests_are_collected_without_the_packages_that_a_gpu_machine_may_lack(tmp_path):
    code = """
import sys, pytest
sys.modules.update(dict.fromkeys("pandas sklearn tqdm transformers trl verl".split()))
sys.exit(pytest.main(["--collect-only", "-p", "no:xdist", *sys.argv[1:]]))
"""
    collected = python("-c", code, *gpu_check.PYTEST[3:], f"--queue={tmp_path}").stdout
    assert "test_cuda.py" in collected
