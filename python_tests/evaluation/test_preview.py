import math
import random
import re
from itertools import combinations
from statistics import fmean

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

from tailrl_kernels import objectives, reference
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
    # TailRL's push is 3/4 on the lone success, and GRPO's 1/2.
    assert own["moved_from_grpo"] == pytest.approx(1 / 4)
    assert re.search(r"size of the advantages, with GRPO's as 1 +1.00 +0.667 +1.49 ", str(result))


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


def test_it_says_when_an_estimator_is_nearly_rloo():
    assert "tailrl is nearly RLOO" in str(preview(torch.rand(500, 2)))
    assert "nearly RLOO" not in str(preview(torch.rand(500, 16) < torch.rand(500, 1) ** 3))


def with_a_safe_answer():
    """In 90 groups the best is partial credit, and 10 have a right answer too."""
    return [[0.3] * 8 + [0] * 8] * 90 + [[1] + [0.3] * 7 + [0] * 8] * 10


def test_the_verdict_on_a_common_mediocre_answer():
    rewards = torch.tensor(with_a_safe_answer(), dtype=torch.float64)
    result = preview(rewards)
    pushes = (
        f(rewards).clamp(min=0) for f in (reference.grpo_advantage, reference.tailrl_advantage)
    )
    grpo, tailrl = (push[rewards < 1].sum() / push.sum() for push in pushes)
    assert result.finding == "mediocre answer"
    assert str(result).startswith(f"TailRL is worth a run. GRPO spends {grpo:.0%} of its push on")
    assert "score 0.3 or less where the best score 1," in result.verdict
    assert f"TailRL spends {tailrl:.0%} there" in result.verdict
    assert preview(10 * rewards - 7).verdict == result.verdict.replace("0.3 or", "-4 or").replace(
        "score 1,", "score 3,"
    )


@pytest.mark.parametrize(
    ("rewards", "finding", "words"),
    [
        ([[0] * 8] * 40, "no signal", "In 40 of 40 groups all rollouts have the same reward"),
        ([[1] * 8] * 100 + [[0, 1]], "no signal", "100 of 101 groups"),
        ([[0] * 8] * 99 + [[0, 1]], "little change", "Only 1 of the groups have a signal"),
        ([[0, 0, 1, 1]] * 40, "little change", "gives 100% of its push to the same rollouts"),
        ([[0] * 9 + [1], [0] + [1] * 9] * 20, "rare gains", "It moves 40% of GRPO's push"),
    ],
)
def test_the_other_verdicts(rewards, finding, words):
    result = preview(rewards, ["rloo"])  # It is about TailRL, whichever estimators are shown.
    assert (result.finding, result.recommended_size is None) == (finding, finding == "no signal")
    assert words in result.verdict
    assert "nan" not in str(result)
    result.plot(Figure())


@pytest.mark.parametrize("size", [2, 8, 16, 64])
def test_equally_hard_prompts_are_no_reason_to_switch(size):
    """The two estimators' expected gradients are then parallel."""
    assert preview(torch.rand(2000, size) < 0.5).finding == "little change"


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_by_group_size_are_those_of_all_subsets(seed):
    draw = random.Random(seed)
    levels = [0, 0, 0, 0.3, 1, -2.5][: draw.randint(4, 6)]
    groups = [draw.choices(levels, k=draw.randint(1, 10)) for _ in range(6)] + [[0, 0, 1]]
    found = preview(groups, []).group_sizes
    largest = max(map(len, groups))
    assert list(found) == sorted({largest, *(n for n in (2, 4, 8) if n < largest)})
    for size, row in found.items():
        subsets = [list(combinations(group, min(size, len(group)))) for group in groups]
        signal = fmean(fmean(len(set(x)) > 1 for x in some) for some in subsets)
        best = fmean(
            fmean(max(x) == max(group) for x in some)
            for group, some in zip(groups, subsets, strict=True)
            if len(set(group)) > 1
        )
        assert [row["signal_share"], row["best_share"]] == pytest.approx([signal, best], abs=1e-12)


def test_the_shares_of_very_large_groups():
    size = 100_000
    found = preview((torch.arange(size) < 3)[None], []).group_sizes
    for n in (2, 1024, 65536, size):
        exact = 1 - math.comb(size - n, 3) / math.comb(size, 3)
        assert found[n]["best_share"] == pytest.approx(exact, abs=1e-8)


def test_the_distance_by_group_size_is_near_that_over_all_subsets():
    groups = [[0, 0, 0, 0, 0.3, 0.3, 0.3, 1], [0] * 7 + [0.3], [0, 0.3] + [1] * 6, [1] * 8]
    for size, row in preview(groups).group_sizes.items():
        subsets = torch.tensor([x for group in groups for x in combinations(group, size)]).double()
        grpo = reference.grpo_advantage(subsets).clamp(min=0)
        tailrl = reference.tailrl_advantage(subsets).clamp(min=0)
        exact = (grpo / grpo.sum() - tailrl / tailrl.sum()).abs().sum().item() / 2
        assert row["moved_from_grpo"] == pytest.approx(exact, abs=0.005)


def test_the_recommended_size():
    # Two successes in 64: a group of 16 holds one 44% of the time, and one of 32 does 75.4%.
    assert preview([[1] * 2 + [0] * 62] * 40).recommended_size == 32
    assert preview([[1] * 32 + [0] * 32] * 40).recommended_size == 4
    assert "a larger one may be better still" in str(preview([[1] + [0] * 63] * 40))
    # Smaller groups show nearly as much here, but in them TailRL is nearly GRPO.
    result = preview([[1] * 16 + [0] * 48, [1] * 48 + [0] * 16] * 20)
    assert result.finding == "rare gains"
    assert result.group_sizes[result.recommended_size]["moved_from_grpo"] >= 0.2
    assert result.group_sizes[2]["moved_from_grpo"] == pytest.approx(0, abs=1e-9)


def test_every_column_has_a_heading():
    tables = [x for x in str(preview(with_a_safe_answer())).split("\n\n") if "   " in x]
    assert len(tables) == 2
    for table in tables:
        assert len({len(re.split("  +", line)) for line in table.splitlines()}) == 1


def test_chosen_estimators_and_the_figure():
    result = preview(REWARDS, ["maxrl", objectives.worst_of(2), lambda s, n: 1 / s, lambda s, n: 1])
    assert list(result.figures)[:3] == ["grpo", "maxrl", "worst_of(2)"]
    assert len(result.figures) == 5
    for axes, key in zip(result.plot(Figure()).axes[:2], ("by_rank", "by_difficulty"), strict=True):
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
