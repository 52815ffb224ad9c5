"""Through the real SkyRL: its registry, its configuration and its trainer's own method."""

import sys
import typing
from decimal import Decimal
from itertools import product
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
import typing_extensions

from tailrl_kernels.evaluation import evaluate_logs, read_log
from tailrl_kernels.integrations.skyrl import register

from .. import exact
from ..batches import assert_close

with pytest.MonkeyPatch.context() as patch:
    if sys.version_info < (3, 12):  # SkyRL hands typing's TypedDict to pydantic, which refuses it.
        patch.setattr(typing, "TypedDict", typing_extensions.TypedDict)
    from skyrl.backends.skyrl_train.training_batch import (
        TrainingInputBatch,
        pad_training_input_batch,
    )
    from skyrl.backends.skyrl_train.utils.ppo_utils import AdvantageEstimatorRegistry as Registry
    from skyrl.train.config import SkyRLTrainConfig
    from skyrl.train.trainer import RayPPOTrainer
    from skyrl.train.utils.trainer_utils import (
        calculate_per_dataset_metrics,
        dump_per_dataset_eval_results,
    )


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(Registry, "_functions", dict(Registry._functions))


def step(rows, name="tailrl", *overrides, last=None, padding=0):
    """Rows are (uid, reward, the model's tokens, the environment's), and are right-aligned."""
    uids, rewards, own, other = zip(*rows, strict=True)
    from_end = torch.arange(11, -1, -1)
    own, other = torch.tensor(own)[:, None], torch.tensor(other)[:, None]
    data = TrainingInputBatch(
        {
            "rewards": (from_end == 0) * torch.tensor(rewards)[:, None],
            "response_mask": (from_end < own + other).long(),
            "loss_mask": (from_end < own).float(),
            "values": None,
        }
    )
    data.metadata = {"uids": list(uids), "avg_response_length": 1}
    data.metadata |= {} if last is None else {"is_last_step": last}
    data = pad_training_input_batch(data, padding)
    trainer = RayPPOTrainer.__new__(RayPPOTrainer)
    steps = f"generator.step_wise_trajectories={last is not None}"
    trainer.cfg = SkyRLTrainConfig.from_cli_overrides(
        [f"trainer.algorithm.advantage_estimator={name}", steps, *overrides]
    )
    trainer.all_metrics = {}
    advantages = trainer.compute_advantages_and_returns(data)["advantages"]
    assert advantages.equal(advantages[:, -1:] * data["response_mask"])
    return advantages[:, -1], trainer.all_metrics


def root(survivors, n):
    return (survivors / n) ** -0.5


@pytest.mark.parametrize(
    ("arguments", "formula"),
    [
        ((), lambda r: exact.tailrl_advantage(r, scale_by_group_size=True)),
        (("pkpo", None, {"k": 2}), lambda r: exact.pkpo_advantage(r, 2, True)),
        (("ours", "2 * best_of(1)"), lambda r: [2 * a for a in exact.rloo_advantage(r)]),
        (("ours", "maxrl"), exact.maxrl_advantage),
        (
            ("ours", root),
            lambda r: exact.rank_advantage(r, lambda s, n: (n / s).sqrt(), True, True),
        ),
    ],
)
def test_uneven_groups(arguments, formula):
    register(*arguments)
    name = arguments[0] if arguments else "tailrl"
    Registry._functions[name] = cloudpickle.loads(cloudpickle.dumps(Registry.get(name)))  # As Ray.
    groups = {"a": [0.25, 1.0, 0.5], "b": [0.0, 0.75], "c": [0.5, 0.5]}
    got, metrics = step([(uid, r, 3, 1) for uid, rewards in groups.items() for r in rewards], name)
    assert_close(
        got, [float(x) for rewards in groups.values() for x in formula([*map(Decimal, rewards)])]
    )
    assert metrics["tailrl/no_signal_share"] == pytest.approx(1 / 3)


def test_the_gate_counts_a_trajectorys_own_tokens_over_all_its_steps():
    register(rlcpr={"length_threshold": 3, "range_threshold": 0.2})
    rows = [
        ("a", 0.0, 2, 0),
        ("a", 0.5, 2, 0),
        ("a", 0.625, 4, 6),
        ("a", 0.0, 3, 0),
        ("a", 0.5, 3, 0),
    ]
    got, metrics = step(rows, last=[False, True, True, False, True])
    first, second, third = map(
        float, exact.tailrl_advantage([*map(Decimal, (0.5, 0.625, -0.5))], True, True)
    )
    assert_close(got, [first, first, second, third, third])
    assert metrics["rlcpr/mean_penalty"] == pytest.approx(1 / 3)


def test_settings_that_train_on_nothing():
    with pytest.raises(ValueError, match="SkyRL already has an estimator 'maxrl'"):
        register("maxrl")
    register(rlcpr=True)
    rows = [("a", 0.5, 2, 0), ("b", 0.5, 2, 0)]
    with pytest.raises(TypeError, match="Did you mean 'rlcpr'"):
        register(rlpcr=True)
    with pytest.raises(ValueError, match=r"generator\.n_samples_per_prompt is 1"):
        step(rows, "tailrl", "generator.n_samples_per_prompt=1")
    with pytest.warns(UserWarning, match="zero_variance_filter"):
        step(rows, "tailrl", "trainer.algorithm.zero_variance_filter=true")
    with pytest.warns(UserWarning, match="sequence_mean divides each advantage by its rollout"):
        step(rows, "tailrl", "trainer.algorithm.loss_reduction=sequence_mean")
    with pytest.raises(ValueError, match="use_kl_in_reward must be off"):
        step(rows, "tailrl", "trainer.algorithm.use_kl_in_reward=true")


def test_the_default_kl_term_is_told_its_weight():
    register()
    register("scaled", "tailrl", {"batch_scale": True})
    rows = [(uid, reward, 2, 0) for uid in "ab" for reward in (0.25, 0.5)]
    with pytest.warns(UserWarning, match=r"kl_loss_coef weighs 2\.83 times.*batch_scale"):
        step(rows)
    assert_close(step(rows, "scaled")[0], [-1, 1] * 2)


def test_the_gate_never_runs_without_rollout_boundaries(monkeypatch):
    register(rlcpr={"length_threshold": 1, "range_threshold": 1})
    arguments = torch.tensor([[0.0, 0.5, 0.0], [0.0, 0.0, 0.625]]), torch.ones(2, 3), ["a", "a"]
    with pytest.raises(RuntimeError, match="rlcpr reads each rollout's own tokens"):
        Registry.get("tailrl")(*arguments)

    def compute_advantages_and_returns(self, batch):
        return Registry.get("tailrl")(*arguments)

    with pytest.raises(RuntimeError, match="rlcpr reads each rollout's own tokens"):
        compute_advantages_and_returns(None, None)
    monkeypatch.setattr(
        RayPPOTrainer, "compute_advantages_and_returns", compute_advantages_and_returns
    )
    with pytest.raises(RuntimeError, match="rlcpr reads each rollout's own tokens"):
        register("again", "tailrl", rlcpr=True)


def test_registering_again_as_a_ray_worker_does():
    register("ours", root)
    Registry._functions["ours"] = cloudpickle.loads(cloudpickle.dumps(Registry.get("ours")))
    register("ours", root)
    with pytest.raises(ValueError, match="already registered with other settings"):
        register("ours", root, rlcpr=True)


def test_a_baseline_has_skyrls_advantages_and_our_figures():
    register("logged_grpo", "grpo")
    rows = [("a", reward, 3, 0) for reward in (1.0, 0, 0, 0)]
    advantages, metrics = step(rows, "logged_grpo")
    torch.testing.assert_close(advantages, step(rows, "grpo")[0])
    assert [metrics[f"tailrl/best_of_{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]


@pytest.mark.parametrize("last", [None, [True] * 8])
def test_filtered_groups_count_and_padding_does_not(last):
    register()
    rows = [("a", 1.0, 3, 0), ("a", 0.0, 3, 0)]
    rows += [(uid, 0.0, 0, 3) for uid in "bbccdd"]  # zero_variance_filter has masked their tokens.
    advantages, metrics = step(rows, last=last, padding=3)
    assert advantages.tolist() == [1, -1] + [0] * 9
    assert [metrics[f"tailrl/best_of_{k}"] for k in (1, 2)] == [0.125, 0.25]
    assert metrics["tailrl/no_signal_share"] == 0.75


def test_its_dumps_are_read(tmp_path):
    tokenizer = SimpleNamespace(decode=str)
    for number, rewards in ((5, [0, 0, 0, 0]), (10, [[0, 1], [0.5], [0, 0], [0.25, 0.25]])):
        (folder := tmp_path / f"dumped_evals/global_step_{number}_evals").mkdir(parents=True)
        outputs = {"prompt_token_ids": [[1]] * 4, "response_ids": [[2]] * 4, "rewards": rewards}
        extras = [{"seed": seed} for seed in (1, 1, 2, 2)]
        dump_per_dataset_eval_results(
            folder, tokenizer, outputs, ["a/b"] * 4, ["e"] * 4, extras, {}
        )
    log = read_log(tmp_path, step="last")
    assert (log.rewards.tolist(), log.group_ids.tolist()) == ([1, 0.5, 0, 0.5], [0, 0, 1, 1])
    assert "SkyRL's evaluations, with 'score': 2 steps from 5 to 10" in str(read_log(tmp_path))


def dump(folder, rows, samples):
    """Writes rows of (uid, prompt, reward, is last turn) as SkyRL's step-wise evaluation does."""
    folder.mkdir(parents=True)

    def outputs(some):
        columns = {"prompt_token_ids": [x[1] for x in some], "rewards": [[0, x[2]] for x in some]}
        return columns | {"response_ids": ["reply"] * len(some)}

    last = [row for row in rows if row[3]]
    uids = [row[0] for row in last]
    metrics = calculate_per_dataset_metrics(outputs(last), uids, ["a/b.c"] * len(last), samples)
    same = [[value] * len(rows) for value in ("a/b.c", "env", {})]
    dump_per_dataset_eval_results(
        folder, SimpleNamespace(decode=str), outputs(rows), *same, metrics
    )
    return metrics["eval/a_b.c/avg_score"], metrics[f"eval/a_b.c/pass_at_{samples}"]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_step_wise_dump_gives_skyrls_own_figures(tmp_path, opening):
    rows = []
    for problem, rollout in product(range(12), range(4)):
        turns = 1 + (problem + rollout) % 3
        for turn in range(turns):
            chat = f"<user>Question {problem // 6}<bot>" + f"try {rollout}<user>no<bot>" * turn
            is_last = turn == turns - 1
            reward = float(problem % 4 == 0 and rollout == 1) if is_last else 0.125
            rows.append((str(problem), chat + opening, reward, is_last))
    expected = dump(tmp_path / "dumped_evals/global_step_3_evals", rows, samples=4)
    assert evaluate_logs(tmp_path, ks=[1, 4]).result.mean.tolist() == [*expected] == [1 / 16, 1 / 4]


def test_turns_that_cannot_be_joined_are_refused(tmp_path):
    rows = [("0", "Question", 0.0, False), ("0", "A summary of the chat", 1.0, True)] * 2
    dump(tmp_path / "eval_only", rows, samples=2)
    with pytest.raises(
        ValueError, match=r"4 rollouts with a mean of 0\.5, .* a mean of 1\. In a step"
    ):
        read_log(tmp_path)


def test_an_evaluation_that_skyrl_did_not_finish(tmp_path):
    for number in (1, 2):
        rows = [(str(i), f"Question {i % 3}", float(i == 0), True) for i in range(6)]
        dump(tmp_path / f"global_step_{number}_evals", rows, samples=1)
    (tmp_path / "global_step_2_evals/aggregated_results.jsonl").unlink()
    report = evaluate_logs(tmp_path)
    assert "step 1, 3 groups of 2 rollouts" in report.read[0]
    assert "'global_step_2_evals/a_b.c.jsonl': SkyRL did not finish" in report.read[0]
