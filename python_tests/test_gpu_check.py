"""The script that a GPU machine runs. `make rehearse-gpu-check` runs the whole of it."""

import io
import sys
import time

from tools import gpu_check

from .processes import ROOT, python


def test_a_killed_step_has_already_shown_its_failures(tmp_path, capsys):
    cases = tmp_path / "test_cases.py"
    cases.write_text(
        "import os, signal\n"
        "def test_wrong(): assert 1 + 1 == 3\n"
        "def test_killed(): os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    command, log = (
        [*gpu_check.PYTEST, "-p", "python_tests.conftest", f"--rootdir={ROOT}", str(cases)],
        io.StringIO(),
    )
    assert (
        gpu_check.run_step("tests", command, log, time.monotonic() + 300, False)["outcome"]
        != "passed"
    )
    for output in (capsys.readouterr().out, log.getvalue()):
        assert "[tests] FAILURE: E   assert (1 + 1) == 3" in output


def test_a_step_is_killed_at_its_deadline():
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert gpu_check.run_step("slow", command, io.StringIO(), 0, False)["outcome"] == "timed out"


def test_its_tests_are_collected_without_the_packages_that_a_gpu_machine_may_lack():
    code = """
import sys, pytest
sys.modules.update(dict.fromkeys("pandas sklearn tqdm transformers trl verl".split()))
sys.exit(pytest.main(["--collect-only", "-p", "no:xdist", *sys.argv[1:]]))
"""
    collected = python("-c", code, *gpu_check.PYTEST[3:]).stdout
    assert "test_cuda.py" in collected
