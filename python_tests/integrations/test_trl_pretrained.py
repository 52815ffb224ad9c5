"""The experiment on a pretrained model: its tasks, and its loop against transformers and TRL."""

import math
from collections import Counter
from itertools import product
from statistics import fmean

import pytest
import torch
from datasets import Dataset

from experiments import preview
from experiments.harness import command, report
from experiments.harness.lab import Entrant
from experiments.harness.training import Setting
from experiments.pretrained import protocol
from experiments.tasks import language_model
from experiments.tasks.addition import LONGEST_REPLY, NO_PARTIAL_CREDIT, TASKS, splits
from experiments.tasks.language_model import Policy
from tailrl_kernels.integrations.trl import TailRLConfig, TailRLTrainer

from ..experiments.test_experiments import assert_disjoint, check_page

RARE, OFTEN = TASKS["rarely right"], TASKS["often right"]


def tiny_policy():
    return Policy(*protocol.load_model(quick=True), protocol.TRAINED_LAYERS)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def exact_log_prob(model, prompt, reply):
    rows = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :].log_softmax(1)
    return sum(row[token].item() for row, token in zip(rows, reply, strict=False))


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        *[(text, 1) for text in ("73\n", "73\n\n1")],
        *[(text, 0.3) for text in ("64+9\n", "9+64\n", "70+3\n")],
        *[(text, 0) for text in ("73", "730\n", "74\n", "64+8\n", "64+9=", "\n73\n", "73 or")],
    ],
)
def test_the_verifier(reply, reward):
    assert RARE.prompt((64, 9)).endswith("\n64+9=")
    assert RARE.reward((64, 9), reply) == reward
    assert OFTEN.prompt((64, 9)).endswith("\n64 + 9 =")
    assert OFTEN.reward((64, 9), f" {reply}") == (reward == 1)


def test_the_control_differs_only_in_the_partial_credit():
    control = TASKS[NO_PARTIAL_CREDIT]
    assert control.prompt((64, 9)) == RARE.prompt((64, 9))
    assert [control.reward((64, 9), reply) for reply in ("73\n", "64+9\n")] == [1, 0]


def test_no_problem_is_in_two_splits_or_among_the_examples():
    assert [len(set(own)) for own in splits().values()] == [256, 128, 423]
    assert_disjoint([{tuple(sorted(problem)) for problem in own} for own in splits().values()])
    for task, own in product(TASKS.values(), splits().values()):
        assert not [p for p in own if task.question.format(*p) in task.examples]


@pytest.mark.parametrize("kept", [60_000, 30])
def test_the_tree_gives_the_log_probs_of_a_plain_pass(kept, monkeypatch):
    monkeypatch.setattr(language_model, "_KEPT", kept)
    policy, model = tiny_policy(), protocol.load_model(quick=True)[0].double()
    for seed in range(3):  # The later batches find some of their prefixes known.
        prompts = [policy.encode(RARE.prompt(p)) for p in [(64, 9), (64, 1), (10 + seed, 1)]]
        replies = [list(x.elements()) for x in policy.sample(prompts, 6, 5, seeded(seed))]
        pairs = zip(prompts, replies, strict=True)
        exact = [[exact_log_prob(model, prompt, reply) for reply in own] for prompt, own in pairs]
        torch.testing.assert_close(policy.log_probs(prompts, replies), torch.tensor(exact))


def test_replies_are_drawn_with_the_models_probabilities():
    policy, model = tiny_policy(), protocol.load_model(quick=True)[0].double()
    prompt, count = policy.encode("1+1="), 10**6
    (drawn,) = policy.sample([prompt], count, 2, seeded())
    assert drawn.total() == count
    assert set(drawn) == {(1,)} | {(a, b) for a, b in product(range(15), repeat=2) if a != 1}
    for reply, number in drawn.items():
        mean = count * math.exp(exact_log_prob(model, prompt, reply))
        assert abs(number - mean) < 4.5 * math.sqrt(mean)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_cutting_wrong_replies_short_keeps_the_chance_of_the_sum(task):
    policy, model = tiny_policy(), protocol.load_model(quick=True)[0].double()
    problems, count = [(64, 9), (10, 1), (99, 9)], 4 * 10**6
    for problem, number in zip(
        problems, protocol.successes(policy, task, problems, count, seeded()), strict=True
    ):
        texts = task.prompt(problem), task.best(problem)
        mean = count * math.exp(exact_log_prob(model, *map(policy.encode, texts)))
        assert abs(number - mean) < 4.5 * math.sqrt(mean) + 1


class Sevens:
    """A task that a tiny random model can learn."""

    prompt = staticmethod(OFTEN.prompt)

    @staticmethod
    def reward(_, reply):
        return reply.count("7") / LONGEST_REPLY


@pytest.mark.parametrize("method", protocol.ESTIMATORS)
def test_the_loop_learns_and_a_reset_forgets(method):
    policy, (setting,) = tiny_policy(), Entrant(None, method).coarse([0.02])
    first = torch.stack(list(protocol.train(policy, Sevens, setting, 20, seeded())))
    assert first[0].mean() + 0.1 < first[-3:].mean()
    policy.reset()
    assert torch.equal(next(protocol.train(policy, Sevens, setting, 20, seeded())), first[0])


@pytest.mark.parametrize(
    ("method", "estimator", "quick"),
    [
        ("TailRL", "tailrl", True),
        ("GRPO", "grpo", True),
        ("RLOO + entropy", "rloo", True),
        ("best_of", "best_of(4)", True),
        pytest.param("TailRL", "tailrl", False, marks=pytest.mark.extended),
    ],
)
def test_the_gradient_is_the_trainers(method, estimator, quick, tmp_path):
    """TRL samples a batch and takes a step with its defaults. Our loop gets the same replies."""
    task, batch, theirs = (Sevens if quick else RARE), [], []
    model, tokenizer = protocol.load_model(quick)
    trained = model.requires_grad_(False).model.layers[-protocol.TRAINED_LAYERS :]
    trained.requires_grad_()
    tokenizer.eos_token = tokenizer.tokenize("\n")[0]
    policy = Policy(*protocol.load_model(quick), protocol.TRAINED_LAYERS)

    def reward(prompts, completion_ids, problem, **_):
        for prompt, ids, own in zip(prompts, completion_ids, problem, strict=True):
            batch.append((prompt, tuple(ids), task.reward(own, policy.decode(ids))))
        return [x[2] for x in batch]

    for parameter in trained.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: theirs.append((p, p.grad.clone())))
    config = TailRLConfig(
        str(tmp_path),
        estimator=estimator,
        num_generations=16,
        per_device_train_batch_size=32,
        max_completion_length=LONGEST_REPLY,
        max_steps=1,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    assert (config.max_grad_norm, config.lr_scheduler_type, config.weight_decay) == (1, "linear", 0)
    rows = Dataset.from_list([{"prompt": task.prompt(p), "problem": p} for p in [(20, 1), (64, 9)]])
    TailRLTrainer(model, reward, config, rows, processing_class=tokenizer).train()

    prompts, replies, rewards = zip(*batch, strict=True)
    assert len(set(rewards)) > 2  # With two levels, the estimators differ only in scale.
    assert max(Counter(replies).values()) > 1 or quick
    groups = [policy.encode(prompt) for prompt in prompts[::16]], [replies[:16], replies[16:]]
    setting = Setting(method, 0.0, 4 if method == "best_of" else None)
    protocol.loss(policy, setting, *groups, torch.tensor(rewards).view(2, 16)).backward()
    want = torch.cat([dict(theirs)[p].flatten() for p in trained.parameters()])
    found = torch.cat([p.grad.flatten() for p in policy.trained.parameters()])
    assert (found - want).norm() < (1e-5 if quick else 1e-3) * want.norm()  # 30 layers of float32.


@pytest.mark.parametrize("name", ["pretrained", "preview"])
def test_the_page_has_the_tables_of_the_saved_data(name):
    check_page(name)


@pytest.mark.parametrize(
    ("finding", "in_mean", "at_large_k", "verdict"),
    [
        ("mediocre answer", 20, None, "right"),
        ("mediocre answer", 2, 20, "**wrong**"),
        ("rare gains", 0, 7, "right"),
        ("rare gains", 20, 20, "**wrong**"),
        ("little change", 1, 1, "right"),
        ("little change", 1, 7, "**wrong**"),
        ("little change", 1, None, "not measured"),
    ],
)
def test_a_preview_is_judged_by_what_training_showed(finding, in_mean, at_large_k, verdict):
    assert preview.judge(finding, in_mean, at_large_k) == verdict


def pass_at(k, evaluation):
    n = evaluation["samples"]
    return fmean(1 - math.comb(n - c, k) / math.comb(n, k) for c in evaluation["successes"])


def test_the_saved_figures_follow_from_the_saved_counts():
    results, found = command.read("pretrained"), {}
    for row in results["rows"]:
        task, runs = row["condition"], [run["evaluations"] for run in row["runs"]]
        curve = results["curves"][task][row["method"]]
        found[task, row["method"]] = [fmean(pass_at(k, x[-1]) for x in runs) for k in curve["k"]]
        assert curve["mean"] == pytest.approx(found[task, row["method"]], abs=1e-4)
        assert curve["steps"] == [
            [next((x["step"] for x in run if pass_at(1, x) >= level), None) for run in runs]
            for level in protocol.LEVELS[task]
        ]
    for (task, other), theirs in found.items():
        if other != "TailRL":
            lead = [a - b for a, b in zip(found[task, "TailRL"], theirs, strict=True)]
            assert results["leads"][task][other]["difference"] == pytest.approx(lead, abs=1e-4)


def test_every_method_was_tuned_alike_and_the_run_kept_to_six_core_hours():
    results = command.read("pretrained")
    assert results["seconds"] * results["workers"] < 6 * 3600
    for row in results["rows"]:
        assert len(row["search"]) == (6 if row["condition"] in TASKS else 3)
        best = max(row["search"], key=lambda trial: trial[-1]["Pass@1"])
        assert best[:3] == [row["rate"], row["k"], row["bonus"]]


@pytest.mark.parametrize(
    ("method", "nothing", "mostly_copies"),
    [("TailRL", 25, False), ("RLOO + entropy", 7, True), ("GRPO", 1, True)],
)
def test_the_pages_shares_of_the_last_training_rollouts(method, nothing, mostly_copies):
    rows = command.read("pretrained")["rows"]
    (row,) = report.select(rows, condition="rarely right", method=method)
    sums, copies = (
        report.by_seed(row, count)[:, -24:].mean() / (protocol.PROMPTS * protocol.ROLLOUTS)
        for count in ("sums", "consolations")
    )
    assert round(100 * (1 - sums - copies)) == nothing
    assert (copies > 0.5) == mostly_copies


@pytest.mark.extended
@torch.no_grad()
def test_the_untrained_model_copies_as_often_as_the_page_says():
    policy = Policy(*protocol.load_model(quick=False), protocol.TRAINED_LAYERS)
    problems = splits()["test"]
    prompts = [policy.encode(RARE.prompt(problem)) for problem in problems]
    copies = [[policy.encode(f"{a}+{b}\n")] for a, b in problems]
    assert policy.log_probs(prompts, copies).exp().mean().item() == pytest.approx(0.6, abs=0.02)
