"""`tailrl-kernels train`, and the module that `accelerate launch` runs."""

import json

import numpy as np
import pytest
import trl
import yaml
from datasets import Dataset

from tailrl_kernels.__main__ import main
from tailrl_kernels.evaluation import evaluate_logs
from tailrl_kernels.integrations._trl.launcher import main as launch
from tailrl_kernels.integrations._trl.releases import trl_is_at_least
from tailrl_kernels.integrations.trl import TailRLTrainer

from ..lm import tiny
from ..processes import python
from .test_trl_records import lines_of

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
SETTINGS |= {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "save_steps": 2}
LENGTH = ["python_tests.integrations.test_trl_records.length"]


def write_config(folder, splits=("train",), **settings):
    """Saves a tiny model, a dataset with five rows to test on, and a YAML file."""
    tiny.model().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    for split in splits:
        numbers = range(5) if split == "test" else range(5, 13)
        rows = [{"prompt": f"{i}+1?", "answer": str(i + 1), "number": i} for i in numbers]
        Dataset.from_list(rows).to_parquet(folder / f"data/{split}.parquet")
    paths = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out"}
    settings = SETTINGS | {key: str(folder / name) for key, name in paths.items()} | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return ["--config", str(folder / "config.yaml")]


def recorded(folder):
    return json.loads((folder / "out/checkpoint-2/tailrl_kernels.json").read_text())


def steps_in(folder):
    return [(line["split"], line["step"]) for line in lines_of(folder / "out") if "split" in line]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([*map(str, arguments)])
    return capsys.readouterr().err.splitlines()[-1]


def test_flags_override_the_file(tmp_path):
    marker = {"opening": "[", "closing": "]", "lead_in": "="}
    flags = write_config(tmp_path, trainer="rlcpr", marker=marker, retention=False, score="mean")
    launch([*flags, "--score", "joint"])
    assert [recorded(tmp_path)[key] for key in ("score", "retention")] == ["'joint'", "False"]
    assert trl.GRPOTrainer is TailRLTrainer.__base__


@pytest.mark.extended
def test_the_launcher_under_accelerate(tmp_path):
    flags = write_config(tmp_path, estimator="best_of(2)", reward_funcs=LENGTH)
    launcher = ["accelerate.commands.launch", "--cpu", "--num_processes=1"]
    python("-m", *launcher, "-m", "tailrl_kernels.integrations.trl", *flags)
    assert recorded(tmp_path)["estimator"] == "best_of(2)"


def test_do_train_and_do_eval_are_obeyed(tmp_path):
    flags = write_config(tmp_path, ("train", "test"), reward_funcs=LENGTH, max_steps=3)
    launch([*flags, "--do_train", "false", "--do_eval", "true"])
    assert steps_in(tmp_path) == [("eval", 0)]
    assert [path.suffix for path in (tmp_path / "out").iterdir()] == [".jsonl"]
    launch([*flags, "--do_eval", "true"])
    assert steps_in(tmp_path)[1:] == [("train", 1), ("train", 2), ("train", 3), ("eval", 3)]


@pytest.mark.trl_range
@pytest.mark.skipif(not trl_is_at_least("1.15"), reason="the command refuses this TRL")
@pytest.mark.parametrize("word", ["true", "True"])
def test_true_resumes_from_the_last_checkpoint(tmp_path, word):
    flags = write_config(tmp_path, reward_funcs=LENGTH)
    main(["train", *flags, "--resume_from_checkpoint", "false"])
    main(["train", *flags, "--resume_from_checkpoint", word, "--max_steps", "3"])
    assert steps_in(tmp_path) == [("train", 1), ("train", 2), ("train", 3)]


def test_declared_bounds_reach_the_commands(tmp_path):
    flags = write_config(tmp_path, reward_funcs=LENGTH, reward_weights=[2.0])
    main(["train", *flags, "--reward_bounds", '{"length": [0, 3]}'])
    assert "rewards from 0 to 6, by the trainer's" in evaluate_logs(tmp_path / "out").read[0]
    for bounds, cause in [
        ({"lenght": [0, 1]}, "but the reward functions are"),
        ({"length": [1, 0]}, "low below high"),
        ({"length": 1}, "must be a pair"),
        ([0, 1], "must map names"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            main(["train", *flags, "--reward_bounds", json.dumps(bounds)])


def test_rows_that_a_mixture_holds_out_are_never_trained_on(tmp_path):
    mixture = {"datasets": [{"path": str(tmp_path / "data")}], "test_split_size": 0.5}
    flags = write_config(tmp_path, dataset_name=None, reward_funcs=LENGTH, **mixture)
    for seed, command in enumerate(["evaluate", "train", "evaluate"]):
        np.random.seed(seed)  # As in a new process.
        main([command, *flags, "--seed", str(seed)])
    first, *trained, last = (set(x["prompts"]) for x in lines_of(tmp_path / "out") if "split" in x)
    assert first == last
    assert len(first) == len(set().union(*trained) - first) == 4


def test_an_estimator_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_estimators.py").write_text("from tailrl_kernels import rloo_advantage as mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("unused")  # So that the path is restored.
    flags = write_config(tmp_path, reward_funcs=LENGTH, estimator="my_estimators.mine")
    main(["train", *flags])
    assert recorded(tmp_path)["estimator"] == "my_estimators.mine"


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"estimater": "pkpo"}, [], "Unknown arguments from config file: ['--estimater'"),
        ({"trainer": "ppo"}, [], "trainer must be tailrl or rlcpr"),
        ({"do_train": False}, [], "nothing to do"),
        ({}, ["--do_predict"], "do_predict is not supported"),
        ({}, ["--samples", "4"], "are for `tailrl-kernels evaluate`"),
        ({}, ["--do_eval"], "no split 'test' to evaluate on"),
        ({}, ["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, settings, flags, cause):
    config = write_config(tmp_path, reward_funcs=LENGTH, **settings)
    assert cause in refusal(capsys, "train", *config, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_help_starts_with_our_options(capsys, command):
    assert main([command, "--help"]) == 0
    ours, of_trl = capsys.readouterr().out.split("The settings of TRL follow.")
    assert len(ours.splitlines()) < 60
    for option in ("--config", "--models", "--samples", "--trainer", "--estimator", "--marker"):
        assert option in ours
    assert "--learning_rate" in of_trl
