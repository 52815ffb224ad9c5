"""Best-of-k in TRL's metrics, the logs on disk, and the configs."""

import fnmatch
import pickle
import sys
from itertools import combinations
from statistics import fmean

import peft
import pytest
import torch
import trl
from datasets import Dataset

from tailrl_kernels._reward_log import FILE
from tailrl_kernels.evaluation import read_log
from tailrl_kernels.integrations.trl import RLCPRConfig, TailRLConfig, TailRLTrainer

from ..lm import tiny
from ..processes import on_ranks
from .test_trl import WEIGHTS, Watched, scored_groups, totals
from .test_trl_records import lines_of

LOGGED = {"log_completions": True, "num_completions_to_print": 0}
STREAMS = {"accelerator_config": {"dispatch_batches": False}}
PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
PLAIN |= {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "logging_steps": 1}


def groups_of(batches, size=4):
    completions = [ids for batch, _ in batches for ids in batch]
    rewards = totals(completions, size)
    return [[float(rewards[i]) for i in group] for group in scored_groups(completions, size)]


def check_figures(logged, prefix, groups):
    for name, pick in (("best", max), ("worst", min)):
        for k in (1, 2, 4):
            # A group counts once for each rollout, as it does in TRL's `reward`.
            means = [fmean(map(pick, combinations(g, k))) for g in groups if len(g) >= k for _ in g]
            want = pytest.approx(fmean(means), abs=1e-6) if means else None
            assert logged.get(f"{prefix}tailrl/{name}_of_{k}") == want


def check_evaluation(folder):
    """Five prompts, in batches that they do not fill."""
    trainer = Watched(folder, {"per_device_eval_batch_size": 8})
    trainer.eval_dataset = trainer.eval_dataset.select(range(5))
    metrics = trainer.evaluate()
    groups = groups_of([([ids for batch, _ in trainer.batches for ids in batch][:20], None)])
    check_figures(metrics, "eval_", groups)
    if trainer.accelerator.is_main_process:
        log = read_log(folder)
        assert log.rewards.tolist() == pytest.approx([x for group in groups for x in group])
        assert len(set(log.problem_ids)) == len(groups)
        assert sorted(lines_of(folder)[-1]["rows"]) == [0, 1, 2, 3, 4]

    # A stream has no length and no numbers. Groups of 4 span the ranks' batches of 6.
    trainer = Watched(
        folder, {"per_device_eval_batch_size": 12 // trainer.args.world_size, **STREAMS}
    )
    trainer.evaluate(trainer.eval_dataset.select(range(5)).to_iterable_dataset())
    if trainer.accelerator.is_main_process:
        by_rows, streamed = lines_of(folder)[-2:]
        assert streamed["rows"] == [None] * 5
        assert sorted(streamed["contents"]) == sorted(by_rows["contents"])


def test_evaluation_is_exact(tmp_path):
    check_evaluation(tmp_path)


@pytest.mark.extended
def test_evaluation_is_exact_on_two_ranks(tmp_path):
    assert on_ranks(2, __name__, tmp_path).stdout.count("rank finished") == 2


def test_the_figures_are_of_the_total_before_the_penalty(tmp_path):
    config = {"multi_objective_aggregation": "normalize_then_sum"}
    trainer = Watched(tmp_path, config, rlcpr={"length_quantile": 0.1, "range_quantile": 0.9})
    trainer.train()
    for logged, batch in zip(trainer.state.log_history, trainer.batches, strict=False):
        check_figures(logged, "", groups_of([batch]))


def length(completion_ids, **_):
    return [len(set(ids)) / 6 for ids in completion_ids]


def small(kind, config, **options):
    prompts = Dataset.from_dict({"prompt": [f"{i}+1?" for i in range(8)]})
    return kind(tiny.model(), length, config, prompts, processing_class=tiny.tokenizer(), **options)


def test_a_native_baseline_trains_as_grpo_does(tmp_path):
    ours = small(TailRLTrainer, TailRLConfig(str(tmp_path), estimator="native", **PLAIN))
    ours.train()
    theirs = small(trl.GRPOTrainer, trl.GRPOConfig(str(tmp_path), **PLAIN))
    theirs.train()
    assert all(map(torch.equal, ours.model.parameters(), theirs.model.parameters()))
    logged = ours.state.log_history[0]
    assert logged["tailrl/best_of_1"] == pytest.approx(logged["reward"])


def test_the_log_is_complete_private_and_survives_a_resume(tmp_path):
    config = {
        "logging_steps": 3,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    first = Watched(tmp_path / "a", config)
    first.train()
    with (tmp_path / "a" / FILE).open("a") as file:
        file.write('{"version": 2, "spl')
    assert read_log(tmp_path / "a").steps.unique().tolist() == [1, 2, 3, 4]
    for folder in ("b", "a"):
        second = Watched(tmp_path / folder, config | {"max_steps": 3})
        second.train(str(tmp_path / "a/checkpoint-2"))
        groups, log = groups_of(first.batches[:2] + second.batches), read_log(tmp_path / folder)
        assert log.rewards.tolist() == pytest.approx([x for group in groups for x in group])
        assert log.group_ids.bincount().tolist() == [*map(len, groups)]
    Watched(tmp_path / "b", config | {"max_steps": 1}).train()
    assert read_log(tmp_path / "b").steps.unique().tolist() == [1]
    record = [line for line in lines_of(tmp_path / "b") if "split" in line][-1]
    assert list(record) == ["version", "split", "step", "rows", "prompts", "rewards", "functions"]
    assert all(len(name) == 15 and int(name, 16) for name in record["prompts"])
    assert [path.name for path in (tmp_path / "b").rglob("*.parquet")] == []
    assert fnmatch.fnmatch(FILE, "_*")


def test_a_peft_model_with_a_reference_adapter_resumes(tmp_path):
    def trained(folder, checkpoint=None):
        torch.manual_seed(1)
        lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.model(), lora)
        settings = PLAIN | {"max_steps": 3, "save_steps": 2, "beta": 0.1, "learning_rate": 0.01}
        prompts = Dataset.from_dict({"prompt": [f"{i}+1?" for i in range(8)]})
        config = trl.GRPOConfig(str(tmp_path / folder), **settings)
        trainer = TailRLTrainer(model, length, config, prompts, processing_class=tiny.tokenizer())
        trainer.train(checkpoint)
        return {name: (x.detach(), x.requires_grad) for name, x in model.named_parameters()}

    whole = trained("a")
    assert (tmp_path / "a/checkpoint-2/ref").is_dir()
    torch.testing.assert_close(trained("b", str(tmp_path / "a/checkpoint-2")), whole)


def test_trls_own_log(tmp_path):
    trainer = Watched(tmp_path, LOGGED | {"num_iterations": 2, "max_steps": 4})
    trainer.train()
    with pytest.raises(ValueError, match="--weights mean_reward=1 first_reward=1"):
        read_log(tmp_path / "completions")
    weights = dict(zip(["mean_reward", "first_reward"], WEIGHTS, strict=True))
    log, groups = read_log(tmp_path / "completions", weights=weights), groups_of(trainer.batches)
    assert log.rewards.tolist() == pytest.approx([x for group in groups for x in group])
    assert log.group_ids.bincount().tolist() == [*map(len, groups)]
    with pytest.raises(ValueError, match="'advantage' is not a reward function"):
        read_log(tmp_path / "completions", reward="advantage")


def test_a_verifiers_nones_are_failures_in_trls_own_log(tmp_path):
    columns = {"step": [1] * 8, "prompt": [*"aaaabbbb"], "completion": [*"12345678"]}
    columns |= {"correct": [1.0, *[None] * 7], "style": [0.5] * 8}
    Dataset.from_dict(columns).to_parquet(tmp_path / "completions_00001.parquet")
    with pytest.warns(UserWarning, match="4 of 8 rollouts, and 1 of 2 problems"):
        assert read_log(tmp_path, reward="correct").rewards.tolist() == [1, 0, 0, 0]


def test_a_configs_fields_and_the_keywords(tmp_path):
    flags = ["--output_dir", str(tmp_path), "--use_cpu", "--bf16", "false", "--estimator", "pkpo"]
    flags += ["--estimator_options", '{"k": 2}', "--num_generations", "4", "--rlcpr"]
    (config,) = trl.TrlParser(TailRLConfig).parse_args_and_config(flags)
    config = pickle.loads(pickle.dumps(config))
    settings = small(TailRLTrainer, config, estimator="pkpo")._tailrl.settings()
    assert (settings["estimator_options"]["k"], settings["rlcpr"]) == ("2", {})
    with pytest.raises(ValueError, match="estimator is 'pkpo' on the config, but 'tailrl' as"):
        small(TailRLTrainer, config, estimator="tailrl")
    with pytest.raises(TypeError, match="TailRLTrainer has no argument 'score'"):
        small(TailRLTrainer, RLCPRConfig(str(tmp_path), score="joint", **PLAIN))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (TailRLConfig, {}),
        (TailRLConfig, {"estimator": "tailrl"}),
        (TailRLConfig, {"estimator": "native", "rlcpr": {}}),
        (RLCPRConfig, {"score": "mean"}),
    ],
)
def test_trls_own_trainer_refuses_our_configs(tmp_path, kind, fields):
    for trainer in (trl.GRPOTrainer, type("Mine", (trl.GRPOTrainer,), {})):
        with pytest.raises(TypeError, match=r"would train plain GRPO.*TailRLTrainer"):
            small(trainer, kind(str(tmp_path), **fields, **PLAIN))
    native = TailRLConfig(str(tmp_path), estimator="native", **PLAIN)
    assert small(trl.GRPOTrainer, native).args is native


if __name__ == "__main__":
    check_evaluation(sys.argv[1])
    print("rank finished", flush=True)
