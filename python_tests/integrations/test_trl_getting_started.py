"""The getting-started page runs from top to bottom, and shows what it says."""

import json
import re

from tailrl_kernels.evaluation._command import main

from ..test_docs import NEEDS_TRL, run_page


def test_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, results = run_page(NEEDS_TRL), []
    capsys.readouterr()
    for command in re.findall(
        r"^python -m tailrl_kernels (.*)", NEEDS_TRL.read_text(), re.MULTILINE
    ):
        assert main([*command.split(), "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    report, comparison = results
    assert report["groups"] == 100 * 16
    assert report["figures"]["tailrl"]["by_rank"][-1] > report["figures"]["grpo"]["by_rank"][-1]
    ours, theirs = (page[name]["eval_tailrl/best_of_1"] for name in ("tailrl", "grpo"))
    assert min(ours, theirs) > 0.15  # Guessing gets 0.05.
    assert abs(comparison["difference"][0] - (ours - theirs)) < 1e-9
    assert "56 groups of 64 rollouts" in comparison["read"][0]
    assert (tmp_path / "best_of_k.png").stat().st_size > 0
