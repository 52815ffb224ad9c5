"""The getting-started page runs from top to bottom, and shows what it says."""

import json
import re
import runpy
import shlex
import sys

import pytest

from tailrl_kernels.__main__ import main

from ..processes import ROOT

PAGE = (ROOT / "docs/getting-started.md").read_text()


def blocks(opening):
    return re.findall(rf"^```{opening}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def headings(text):
    return [re.split(r"  +", x)[:3] for x in text.splitlines() if re.match("(k|group size)  ", x)]


@pytest.mark.extended
def test_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, text in blocks(r'\w+ title="(\w+\.\w+)"'):
        (tmp_path / name).write_text(text)
    printed = ""
    results = []
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
            continue
        assert main(arguments) == 0
        printed += capsys.readouterr().out
        if arguments[0] in ("preview", "compare"):
            assert main([*arguments, "--json"]) == 0
            results.append(json.loads(capsys.readouterr().out))

    preview, with_start, with_grpo = results
    assert preview["finding"] == "mediocre answer"
    assert preview["recommended_size"] <= 16
    assert with_start["other_mean"][-1] > 3 * with_start["other_mean"][0]  # The curve is steep.
    assert with_start["low"][0] > 0
    assert with_grpo["mean"] == with_start["mean"]
    assert "step 6, 40 groups of 16 rollouts" in with_grpo["read"][1]
    assert (tmp_path / "best_of_k.png").stat().st_size > 0
    heads = headings("".join(blocks("text")))
    assert len(heads) == 4
    assert all(head in headings(printed) for head in heads)
