"""The GSM8K configs, on a tiny model and model-written rows in that dataset's form."""

import json

import pytest
from datasets import Dataset, load_dataset

from examples import gsm8k
from examples.gsm8k.__main__ import main as prepare
from tailrl_kernels.__main__ import main as command
from tailrl_kernels.integrations._trl.launcher import main as launch

from ..lm import tiny
from ..processes import ROOT

CONFIGS = {name: ROOT / f"examples/gsm8k/{name}.yaml" for name in ("tailrl", "grpo")}
# As on the Hub, the files belong to a configuration named main.
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
---
"""


def row(had, eaten):
    left = had - eaten
    return {
        "question": f"A baker has {had} rolls and sells {eaten}. How many rolls are left?",
        "answer": f"There are {had}-{eaten}=<<{had}-{eaten}={left}>>{left} rolls.\n#### {left}",
    }


@pytest.mark.parametrize(
    ("reply", "answer", "want"),
    [
        ("48 / 2 = 24, and 48 + 24 = 72.", "72", 1),
        ("She earns $1,200.00 a month.", "1200", 1),
        ("The answer is \\boxed{\\$1{,}200}", "1,200", 1),
        ("**Answer:** 1,250,000 dollars", "1,250,000", 1),
        ("It falls to -3 degrees.", "-3", 1),
        ("His balance is \N{MINUS SIGN}$30.", "-30", 1),
        ("So he reads pages 10-12", "12", 1),
        ("The sizes are 3,4,5", "5", 1),
        ("That leaves...5", "5", 1),
        ("It falls to -3 degrees.", "3", 0),
        ("It is 72, or perhaps 73.", "72", 0),
        ("The answer is 172.", "72", 0),
        ("The answer is 7.2", "2", 0),
        ("The answer is .5", "5", 0),
        ("I cannot tell.", "0", 0),
    ],
)
def test_the_reward(reply, answer, want):
    assert gsm8k.reward([[{"role": "assistant", "content": reply}]], [answer]) == [want]


def test_a_row_without_a_result_is_refused():
    with pytest.raises(ValueError, match="must end with '#### NUMBER', got 'It is 5'"):
        gsm8k.as_prompt({"question": "How many?", "answer": "It is 5"})


def test_the_twins_differ_in_one_line():
    lines = zip(*(path.read_text().splitlines() for path in CONFIGS.values()), strict=True)
    assert [(a, b) for a, b in lines if a != b] == [("estimator: tailrl", "estimator: native")]


def test_from_the_dataset_to_a_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    for split, sizes in (("train", range(10, 30)), ("test", range(30, 34))):
        rows = Dataset.from_list([row(had, had - had % 9) for had in sizes])
        rows.to_parquet(tmp_path / f"hub/main/{split}-00000-of-00001.parquet")
    (tmp_path / "hub/README.md").write_text(CARD)
    prepare(["--dataset", "hub"])
    saved = load_dataset(str(tmp_path / "build/gsm8k"))
    assert {name: len(own) for name, own in saved.items()} == {
        "train": 18,
        "validation": 2,
        "test": 4,
    }
    assert list(saved["test"]["answer"]) == ["3", "4", "5", "6"]

    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    small = "--model_name_or_path model --use_cpu --bf16 false --max_completion_length 4"
    small += " --max_steps 2 --eval_steps 1 --logging_steps 1 --gradient_accumulation_steps 2"
    for name, path in CONFIGS.items():
        launch(["--config", str(path), "--output_dir", name, *small.split()])
        checkpoint = tmp_path / name / "checkpoint-2"
        record = json.loads((checkpoint / "tailrl_kernels.json").read_text())
        assert record["estimator"] == ("tailrl" if name == "tailrl" else None)
        history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
        assert any(entry.get("grad_norm", 0) > 0 for entry in history)
    capsys.readouterr()
    assert command(["compare", *CONFIGS, "--reach", "0", "1", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert "split 'eval': step 2, 4 groups of 16 rollouts" in result["read"][0]
    assert result["steps"] == result["other_steps"] == [[0], [None]]
