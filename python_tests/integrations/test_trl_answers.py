"""What RLCPRTrainer makes of its rollouts' answers: advantages, metrics, its log and warnings."""

import json
import re
import warnings
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset

import tailrl_kernels as tk
from tailrl_kernels import lm
from tailrl_kernels.evaluation import read_log
from tailrl_kernels.integrations.trl import TailRLTrainer

from ..lm import tiny
from ..processes import python
from .test_trl_rlcpr import SETTINGS, SUMS, trainer_for

ONE_STEP = {"max_steps": 1}


def scripted(folder, replies, config=None, functions=None, **options):
    """A trainer whose every group has these two replies, with @ for the right answer."""
    answers = dict(zip(SUMS["prompt"], SUMS["answer"], strict=True))

    def roll_out(prompts, _):
        texts = [replies[i % 2].replace("@", answers[x]) for i, x in enumerate(prompts)]
        ids = {"prompt_ids": prompts, "completion_ids": texts}
        return {name: [*map(tiny.ids, x)] for name, x in ids.items()} | {"logprobs": None}

    options = {"rlcpr": False, "retention": False, "eval_dataset": SUMS, **options}
    return trainer_for(folder, config, functions, rollout_func=roll_out, **options)


def one_step(trainer):
    """Returns the first group's posteriors and advantages, and the metrics."""
    trainer.model.train()
    output = trainer._generate_and_score_completions([trainer.train_dataset[0]] * 8)
    metrics = {name: values[0] for name, values in trainer._metrics["train"].items()}
    return trainer._tailrl.scores[:2, 0], output["advantages"][:2], metrics


@pytest.mark.parametrize("replies", [["a[@]", "bb[99]"], ["a[@]", "bb"], ["a", "bb"]])
@pytest.mark.parametrize("estimator", ["tailrl", "rloo"])
def test_only_a_missing_answer_counts_and_no_logged_reward_has_it(tmp_path, replies, estimator):
    posteriors, advantages, metrics = one_step(scripted(tmp_path, replies, estimator=estimator))
    lead = float(posteriors[0] - posteriors[1]) + (replies == ["a[@]", "bb"])
    assert advantages.tolist() == pytest.approx([lead, -lead], rel=1e-5)
    for name in ("reward", "tailrl/best_of_1"):
        assert metrics[name] == pytest.approx(posteriors.mean().item(), rel=1e-5)
    assert metrics["rlcpr/answered_share"] == sum("[" in reply for reply in replies) / 2
    is_right = "@" in replies[0]
    assert (metrics["rlcpr/exact_match"], metrics["rlcpr/pass_at_2"]) == (is_right / 2, is_right)


def test_an_exact_match_is_never_a_reward(tmp_path):
    assert one_step(scripted(tmp_path, ["a[@]", "a[99]"]))[1].tolist() == [0, 0]


def test_trls_own_advantages_count_a_missing_answer_too(tmp_path):
    trainer = scripted(tmp_path, ["a", "bb[99]"], estimator="native")
    posteriors, advantages, metrics = one_step(trainer)
    expected = tk.reference.grpo_advantage(posteriors - torch.tensor([1, 0]), eps=1e-4)
    torch.testing.assert_close(advantages, expected)
    assert metrics["tailrl/best_of_1"] == pytest.approx(posteriors.mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("functions", "config"),
    [
        (lm.format_reward, {}),
        (partial(lm.format_reward, marker=tiny.MARKER), {"reward_weights": [0.125]}),
    ],
)
def test_a_format_reward_of_the_users_replaces_ours(tmp_path, functions, config):
    trainer = scripted(tmp_path, ["a[99]", "a"], config, functions, estimator="rloo")
    posteriors, advantages, _ = one_step(trainer)
    lead = posteriors[0] - posteriors[1] + config.get("reward_weights", [1])[0]
    assert advantages[0].item() == pytest.approx(lead.item())


def test_compare_puts_a_run_that_is_half_right_ahead_of_one_that_only_answers(tmp_path):
    for name, replies in {"half": ["a[@]", "b"], "wrong": ["a[99]", "b[99]"]}.items():
        trainer = scripted(tmp_path / name, replies, ONE_STEP)
        trainer.train()
        metrics = trainer.evaluate()
        expected = [0.5, 0.5, 1] if name == "half" else [0, 0, 0]
        names = "exact_match", "pass_at_1", "pass_at_2"
        assert [metrics[f"eval_rlcpr/{x}"] for x in names] == expected
    runs = [tmp_path / "half", tmp_path / "wrong"]
    said = python("-m", "tailrl_kernels", "compare", *runs)
    assert "log of exact matches" in said.stdout + said.stderr
    assert re.search(r"half is ahead of .*wrong at k = .*2", " ".join(said.stdout.split()))
    assert read_log(runs[0], step="last").rewards.tolist() == [1, 0] * 12
    for options in ({"step": "last", "reward": "rewards"}, {}):
        assert 0 < read_log(runs[0], **options).rewards.max() < 0.5
    assert read_log(runs[0], reward="exact_matches").rewards.tolist() == [1, 0] * 4


def prompted(text, chat):
    def prompt(row):
        content = f"{row['prompt']} {text}"
        return {"prompt": [{"role": "user", "content": content}] if chat else content}

    return SUMS.map(prompt)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        'Output the final answer after "####".',
        "Put it in <answer> tags.",
        "End with [[X]].",
        "Put it in \boxed{}.",  # Python has made a backspace of the \b.
    ],
)
def test_prompts_that_ask_for_another_marker_are_refused(tmp_path, text, chat):
    with pytest.raises(
        ValueError, match=r"row 0 of train_dataset.*marker=lm.Marker\('#### ', ''\)"
    ):
        trainer_for(tmp_path, train_dataset=prompted(text, chat), marker=None).train()


def test_the_default_marker_needs_every_prompt_to_ask_for_it_or_to_be_named(tmp_path):
    boxed, config = prompted("Use \\boxed{}.", chat=True), {"max_steps": 1}
    for dataset, marker in ((boxed, None), (SUMS, lm.Marker())):
        trainer = trainer_for(tmp_path, config, train_dataset=dataset, marker=marker)
        assert trainer.train().global_step == 1
    mixed = Dataset.from_list([*boxed, prompted("Use ####.", chat=True)[0]])
    for dataset in (mixed, mixed.to_iterable_dataset()):
        with pytest.raises(ValueError, match=r"row 12 .* ends in '1\+0\? Use ####.'"):
            trainer_for(tmp_path, train_dataset=dataset, marker=None, retention=False).train()


@pytest.mark.parametrize(
    ("replies", "answer", "message"),
    [
        (["a:7", "b:7"], "7", r"no rollout has answered in \[…\] for 3 steps.* ends in 'a:7'"),
        (["a[7]", "b"], "123456789", "no posterior above 0.0001.* set score to closed"),
    ],
)
def test_a_run_without_a_signal_says_so(tmp_path, replies, answer, message):
    dataset = SUMS.map(lambda _: {"answer": answer})
    trainer = scripted(tmp_path, replies, {"max_steps": 2}, train_dataset=dataset)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=f".*{message}")
        trainer.train()
    with pytest.warns(UserWarning, match=message):
        one_step(trainer)


def test_a_resumed_length_penalty_keeps_its_rule_for_ties(tmp_path):
    def tolerance(rlcpr, resumes=True):
        config = SETTINGS | {"save_strategy": "steps" if not resumes else "no", "save_steps": 1}
        trainer = TailRLTrainer(
            tiny.model(),
            lambda completions, **_: [len(text) / 99 for text in completions],
            trl.GRPOConfig(str(tmp_path), **config | {"max_steps": 1 + resumes}),
            SUMS,
            processing_class=tiny.tokenizer(),
            rlcpr=rlcpr,
        )
        trainer.train(resumes or None)
        return trainer._tailrl.settings()["tie_tolerance"]

    tolerance(False, resumes=False)
    with pytest.warns(UserWarning, match="was trained with"):
        assert tolerance(True) == 0.09
    file = tmp_path / "checkpoint-1/tailrl_kernels.json"  # As it was without a default tolerance.
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rlcpr": {}, "rules": 3}))
    with pytest.warns(UserWarning, match="goes on with tie_tolerance=None") as said:
        assert tolerance(True) is None
    assert not any("corrected" in str(each.message) for each in said)
    with pytest.warns(UserWarning, match="was trained with tie_tolerance=None"):
        assert tolerance({"tie_tolerance": 0.2}) == 0.2
