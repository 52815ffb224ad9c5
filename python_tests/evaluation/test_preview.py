import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

from tailrl_kernels import objectives
from tailrl_kernels.evaluation import preview

# TailRL gives these [3, -1, -1, -1], [1/3, 1/3, 1/3, -1] and zeros.
REWARDS = [[1, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


def test_the_figures_of_a_small_batch():
    result = preview(REWARDS)
    assert (list(result.figures), result.groups) == (["grpo", "rloo", "tailrl", "best_of(2)"], 3)
    own, grpo = result.figures["tailrl"], result.figures["grpo"]
    assert own["by_rank"] == pytest.approx([2 / 8, 1 / 6, 1 / 6, 10 / 24])
    assert own["by_difficulty"] == pytest.approx([6 / 8, 2 / 8, 0])
    assert grpo["by_difficulty"] == pytest.approx([0.5, 0.5, 0])
    names = "no_signal_share", "effective_rollouts", "scale", "largest", "cosine_to_grpo"
    expected = [1 / 3, 3, (40 / 3 / 6) ** 0.5, 3, 8 / (40 / 3 * 6) ** 0.5]
    assert [own[name] for name in names] == pytest.approx(expected, rel=1e-5)
    assert "tailrl: Its advantages are 1.5 times GRPO's" in str(result)


def test_a_log_in_any_order_with_missing_rewards():
    rows = [(step, "q", r) for step, group in enumerate(REWARDS) for r in [*group, None]]
    log = pd.DataFrame(rows, columns=["step", "prompt", "reward"]).sample(frac=1, random_state=0)
    got = preview(log.reward, group_ids=log[["step", "prompt"]], mask=log.reward.notna())
    assert got == preview(REWARDS)


def test_prompts_of_equal_difficulty_share_alike():
    own = preview([[0, 2], [1, 1], [1, 1]]).figures["tailrl"]
    assert own["by_difficulty"] == pytest.approx([1 / 3] * 3)
    assert own["by_rank"] == pytest.approx([1 / 4] * 4)


def test_the_largest_advantage_may_be_a_negative_one():
    assert preview([[1, 1, 1, 0]]).figures["tailrl"]["largest"] == pytest.approx(1)


def test_it_says_when_switching_would_change_little():
    pairs = torch.rand(500, 2)
    assert "tailrl: Switching from RLOO would change little" in str(preview(pairs))
    assert "tailrl: Switching from GRPO or RLOO would change little" in str(preview(pairs > 0.5))
    assert "tailrl: Its" in str(preview(torch.rand(500, 16) < torch.rand(500, 1) ** 3))
    assert "rloo: Its" in str(preview(torch.rand(500, 16) * torch.rand(500, 1) ** 3))
    assert "switching would change nothing" in str(preview(torch.ones(4, 4)))


def test_chosen_estimators_and_the_figure():
    result = preview(REWARDS, ["maxrl", objectives.worst_of(2), lambda s, n: 1 / s, lambda s, n: 1])
    assert list(result.figures)[:3] == ["grpo", "maxrl", "worst_of(2)"]
    assert len(result.figures) == 5
    for axes, key in zip(result.plot(Figure()).axes, ("by_rank", "by_difficulty"), strict=True):
        heights = [[bar.get_height() for bar in bars] for bars in axes.containers]
        assert heights == [own[key] for own in result.figures.values()]
    with pytest.raises(ValueError, match=r"best_of\(4\) needs groups of 5"):
        preview(REWARDS, ["best_of(4)"])
    with pytest.raises(TypeError, match="estimators must be a list"):
        preview(REWARDS, "tailrl")


def test_rewards_without_groups_name_the_cause():
    with pytest.raises(ValueError, match="every group has one rollout"):
        preview([0, 1, 1], group_ids=list("abc"))
    with pytest.raises(ValueError, match="one flat column"):
        preview([0, 1, 1])
