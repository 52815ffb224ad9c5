"""The examples run, and the demo's policy learns."""

import pytest

import tailrl_kernels as tk
from experiments.tasks import localization

from ..processes import python

pytestmark = pytest.mark.heavy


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
