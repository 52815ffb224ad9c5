"""Huge sizes. Each gives its answer at once, or names a limit."""

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import evaluation, objectives
from tailrl_kernels._pipeline.registry import resolve

REWARDS, HUGE_MEAN = torch.rand(2, 8), objectives.top_mean(10**9, 10**9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.rank_advantage(REWARDS, HUGE_MEAN), "more than k"),
        (lambda: tk.reference.rank_advantage(REWARDS, HUGE_MEAN), "more than k"),
        (lambda: evaluation.best_of_k_curve(REWARDS, range(1, 10**9)), "at most 1,048,576 entries"),
        (lambda: tk.best_of_k(REWARDS, range(1, 10**30)), "k may have at most"),
        (lambda: tk.tail_probability(REWARDS, range(10**9)), "thresholds may have at most"),
        (lambda: evaluation.from_counts(samples=10**9, successes=[1]), "at most 268,435,456"),
        (lambda: resolve("(" * 10**5 + "best_of(1)" + ")" * 10**5), "at most 65,536 characters"),
        (lambda: resolve("-" * 60_000 + "best_of(1)"), "nested too deeply"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("shape", [(10**9, 0), (0, 10**9), (10**5, 0, 10**5)], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        tk.tailrl_advantage,
        tk.reference.grpo_advantage,
        evaluation.best_of_k_curve,
        lambda x: tk.rlcpr_rewards(x, x),
        lambda x: tk.tail_likelihood(x, x),
    ],
)
def test_an_empty_batch_with_huge_dimensions(call, shape):
    with pytest.raises(ValueError, match=r"is empty, but its other dimensions.*4,194,304"):
        call(torch.empty(shape))


def test_a_long_list_of_thresholds_is_rounded_as_a_short_one():
    rewards, levels = torch.tensor([0.7, 0.1, 3]), [0.7, 0.1, 2**24 + 1, 0]
    assert tk.tail_probability(rewards, levels * 100).equal(
        tk.tail_probability(rewards, levels).repeat(100)
    )
