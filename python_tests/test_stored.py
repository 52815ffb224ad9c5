"""The files in stored/ were written by the releases that their folders name. They never change."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import evaluation, lm
from tailrl_kernels.integrations._stored import Record

from .batches import assert_same_bits

STORED = Path(__file__).parent / "stored"
X = torch.tensor([[0.25, 0.0, 0.75], [0.5, 0.5, 0.625]])
LENGTHS = torch.tensor([[1, 2, 3], [7, 8, 9]])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_pickles_open_and_samplers_resume_to_the_same_draws(release):
    stored = pickle.loads((STORED / release / "objects.pickle").read_bytes())
    assert b"tailrl_kernels._" not in pickle.dumps(stored)
    resumed = tk.RetentionSampler(torch.arange(10.0).flip(0), 50)
    resumed.load_state_dict(stored["state"])
    assert list(resumed) == list(stored["sampler"]) == stored["rest"] == [0, 8, 8, 6, 6, 1, 4, 7]
    assert all(function is getattr(tk, name) for name, function in stored["functions"].items())
    torch.testing.assert_close(stored["rlcpr"], tk.rlcpr_rewards(X, LENGTHS))
    if release != "0.1.0":
        torch.testing.assert_close(stored["diagnostics"], tk.diagnostics(X), equal_nan=True)
        assert (type(stored["marker"]), stored["marker"]) == (lm.Marker, ("[", "]", "="))
        torch.testing.assert_close(stored["curve"][:2], evaluation.best_of_k_curve(X > 0.4)[:2])
    if release == "0.3.0":
        assert repr(stored["objective"]) == "best_of(1) + 0.5 * best_of(2)"
        figures = evaluation.preview(X).figures
        for measured in figures.values():
            del measured["moved_from_grpo"]  # That release did not measure it.
        torch.testing.assert_close(stored["preview"].figures, figures)
        assert "2 logged groups, of 3 rollouts" in str(stored["preview"])


def test_a_comparison_without_each_runs_score():
    stored = pickle.loads((STORED / "0.4.0/comparison.pickle").read_bytes())
    today = evaluation.compare_runs([[1, 1], [1, 0], [0, 0]], [[1, 0], [0, 0], [0, 0]])
    torch.testing.assert_close(stored[:8], today[:8])
    assert str(stored).splitlines()[1].split()[:2] == ["1", "+0.333"]


@pytest.mark.filterwarnings("ignore:.*for want of a reward")
def test_a_log_of_version_1():
    """An evaluation, three steps, and then two more from the checkpoint of the second."""
    lines = (STORED / "0.4.0/_tailrl_rewards.jsonl").read_text().split("\n")
    for split, steps, numbers in (
        ("train", [1, 2, 3, 4], [2, 3, 9, 10]),
        ("eval", [0, 2, 4], [0, 4, 11]),
    ):
        log = evaluation.read_log(STORED / "0.4.0", split=split)
        rows = [row for number in numbers for row in json.loads(lines[number])["rewards"]]
        assert log.rewards.tolist() == [x for row in rows for x in row if x is not None]
        assert log.steps.unique().tolist() == steps


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_exported_programs_run(release):
    program = torch.export.load(STORED / release / "program.pt2").module()
    advantages = tk.tailrl_advantage(tk.rlcpr_rewards(X, LENGTHS).rewards)
    assert_same_bits(program(X, LENGTHS), (advantages, tk.grpo_advantage(X), tk.best_of_k(X, 2)))


@pytest.mark.filterwarnings("error:.*was trained with", "ignore:.*those rewards are corrected")
def test_a_checkpoint_that_names_a_private_path_has_not_changed(tmp_path):
    saved = {"version": 1, "estimator": "tailrl_kernels._api.advantages.pkpo_advantage(k=2)"}
    (tmp_path / "tailrl_kernels.json").write_text(json.dumps(saved))
    Record(tmp_path).warn_of_changes({"estimator": "tailrl_kernels.pkpo_advantage(k=2)"})
    with pytest.warns(UserWarning, match="was trained with"):
        Record(tmp_path).warn_of_changes({"estimator": "tailrl_kernels.pkpo_advantage(k=3)"})
