"""The examples run, and the demo's policy learns."""

import json

import torch

import tailrl_kernels as tk
from examples import comparison_report, localization

from .processes import ROOT, python


def test_a_reward_is_the_overlap_with_the_true_box():
    scenes = localization.Scenes(torch.empty(1, 0), torch.tensor([[[1, 7], [2, 10]]]))
    assert localization.INTERVALS[[0, 9]].tolist() == [[0, 6], [18, 24]]
    rewards = scenes.rewards(torch.tensor([[[0, 9], [0, 0]]]))
    torch.testing.assert_close(rewards, torch.tensor([[5 * 4 / (48 + 36 - 20), 0]]))


def test_tailrl_trains_the_policy():
    train, _, test = localization.make_splits()
    policy = localization.Policy()
    before = localization.evaluate(policy, test, [4])["mean IoU"]
    localization.train(policy, train, localization.sampled(tk.tailrl_advantage, 16), 3e-3, 400)
    assert before < 0.2 < 0.45 < localization.evaluate(policy, test, [4])["mean IoU"]


def test_the_demo_reports_quality_and_speed():
    output = python("-m", "examples.demo", "--steps=5", "--groups=100").stdout
    assert "mean IoU" in output
    assert "speed-up" in output


def test_the_figures_can_be_drawn_from_the_saved_comparison(tmp_path):
    results = json.loads((ROOT / "docs/estimators/results.json").read_text())
    comparison_report.draw(results, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"cosines.png", "scores.png"}
    assert comparison_report.table(results) in (ROOT / "docs/estimators.md").read_text()
