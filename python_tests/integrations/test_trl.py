"""Real training steps of a tiny model, watching the advantages that reach the loss."""

import sys
from decimal import Decimal
from functools import wraps

import pytest
import torch
import trl
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import gather_object
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import tailrl_kernels as tk
from tailrl_kernels import objectives
from tailrl_kernels.integrations.trl import TailRLTrainer

from .. import exact
from ..lm import tiny
from ..processes import on_ranks

pytestmark = pytest.mark.usefixtures("model_device")

WORDS = ["<pad>", "<eos>", *"abcdefghij"]
WEIGHTS = [0.75, 0.25]
ONE_GROUP = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}


def mean_token(ids):
    return None if ids[0] % 4 == 3 else sum(ids) % 16 / 16


def first_token(ids):
    return None if ids[0] % 2 else ids[0] / 16


def filled(completions, size):
    """A missing score is 0, unless its function skipped the group, or all skipped the rollout."""
    table, result = [(mean_token(ids), first_token(ids)) for ids in completions], []
    for i, row in enumerate(table):
        columns = zip(*table[i - i % size :][:size], strict=True)
        applies = [row != (None, None) and set(column) != {None} for column in columns]
        result.append(
            [(x or 0) if is_used else None for x, is_used in zip(row, applies, strict=True)]
        )
    return result


def totals(completions, size):
    """TRL's own: a missing score adds 0. Without any, a rollout has no total."""
    return [
        None
        if row == [None, None]
        else sum(Decimal(w) * Decimal(x or 0) for x, w in zip(row, WEIGHTS, strict=True))
        for row in filled(completions, size)
    ]


def advantages_of(trainer, by_function, lengths):
    """What a step makes of these rewards."""
    adapter = trainer._tailrl
    return adapter.pipeline.advantages(adapter.batch(by_function, lengths))[0].float()


class Watched(TailRLTrainer):
    """Keeps, for each generated batch, the completions of all ranks and what the loss then saw."""

    def __init__(self, folder, config=None, **options):
        vocabulary = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
        vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=vocabulary,
            pad_token="<pad>",
            eos_token="<eos>",
            model_input_names=["input_ids", "attention_mask"],
        )
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **tokens))
        self.batches = []

        def mean_reward(completion_ids, **_):
            self.batches.append((gather_object(list(completion_ids)), []))
            return [mean_token(ids) for ids in completion_ids]

        def first_reward(completion_ids, **_):
            return [first_token(ids) for ids in completion_ids]

        settings = {
            "per_device_train_batch_size": 12,
            "per_device_eval_batch_size": 6,
            "gradient_accumulation_steps": 2,
            "num_generations": 4,
            "max_completion_length": 10,
            "max_steps": 2,
            "logging_steps": 1,
            "reward_weights": WEIGHTS,
            "use_cpu": tiny.DEVICE == "cpu",
            "bf16": False,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        prompts = Dataset.from_dict({"prompt": [f"{a} {b}" for a in "abcd" for b in "efg"]})
        super().__init__(
            model,
            [mean_reward, first_reward],
            trl.GRPOConfig(str(folder), **settings | (config or {})),
            train_dataset=prompts,
            eval_dataset=prompts.select(range(6)),
            processing_class=tokenizer,
            **options,
        )

    def _generate_and_score_completions(self, inputs):
        """Numbers the rows, which TRL shuffles and splits on their way to the loss."""
        rows = torch.arange(len(inputs)) + self.accelerator.process_index * len(inputs)
        return super()._generate_and_score_completions(inputs) | {"row": rows}

    def compute_loss(self, model, inputs, *arguments, **keywords):
        rows = zip(inputs["row"].tolist(), inputs["advantages"].tolist(), strict=True)
        self.batches[-1][1].extend(rows)
        return super().compute_loss(model, inputs, *arguments, **keywords)


def scaled_tailrl(rewards):
    return exact.tailrl_advantage(rewards, scale_by_group_size=True)


def scored_groups(completions, size):
    groups = (range(start, start + size) for start in range(0, len(completions), size))
    rewards = totals(completions, size)
    return list(filter(None, ([i for i in g if rewards[i] is not None] for g in groups)))


def gate(completions, groups, rewards):
    """Applies RLCPR to `rewards`, and returns what should be logged."""
    lengths = [len(ids) for ids in completions]
    ranges = [max(rewards[i] for i in g) - min(rewards[i] for i in g) for g in groups]
    delta = exact.quantile([lengths[i] for g in groups for i in g], 0.1)
    alpha, gated = exact.quantile(ranges, 0.9), 0
    for group, spread in zip(groups, ranges, strict=True):
        low, high = min(lengths[i] for i in group), max(lengths[i] for i in group)
        if low > delta and spread < alpha:
            gated += 1
            for i in group:
                rewards[i] -= Decimal(lengths[i] - low) / max(high - low, 1)
    return [gated / len(groups), float(delta), float(alpha)]


def check_batches(trainer, size, formula=scaled_tailrl, rlcpr=False):
    assert trainer.batches
    logs, ranks = [], trainer.accelerator.num_processes
    for completions, seen in trainer.batches:
        groups, rewards = scored_groups(completions, size), totals(completions, size)
        if rlcpr:
            logs.append(gate(completions, groups, rewards))
        expected = [0.0] * len(completions)
        for group in groups:
            for i, advantage in zip(group, formula([rewards[i] for i in group]), strict=True):
                expected[i] = float(advantage)
        assert len(dict(seen)) == len(completions) // ranks
        assert dict(seen) == pytest.approx({row: expected[row] for row, _ in seen}, abs=1e-5)
    assert list(trainer._logs["advantages"])[-len(expected) :] == pytest.approx(expected, abs=1e-5)
    return logs


def check_rlcpr_training(folder, config):
    options = {"length_quantile": 0.1, "range_quantile": 0.9, "tie_tolerance": None}
    trainer = Watched(folder, {"mask_truncated_completions": True, **config}, rlcpr=options)
    trainer.train()
    expected = check_batches(trainer, 4, rlcpr=True)
    names = ["rlcpr/gated_share", "rlcpr/length_threshold", "rlcpr/range_threshold"]
    logged = [[step[name] for name in names] for step in trainer.state.log_history[:2]]
    assert logged == [pytest.approx(step) for step in expected]
    assert any(step[0] > 0 for step in expected)


@pytest.mark.filterwarnings("error:a group mixes")
def test_training_with_missing_rewards(tmp_path):
    trainer = Watched(tmp_path)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    check_batches(trainer, 4)
    assert None in totals(trainer.batches[0][0], 4)
    assert not trainer.model.lm_head.weight.equal(before)


@pytest.mark.parametrize("size", [1, 3])
def test_evaluation(tmp_path, size):
    trainer = Watched(tmp_path, {"num_generations_eval": size})
    trainer.evaluate()
    check_batches(trainer, size)


@pytest.mark.filterwarnings("ignore:groups with fewer")
@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        (
            "pkpo",
            {"k": 3},
            lambda r: exact.pkpo_advantage(r, 3, True) if len(r) > 2 else [0] * len(r),
        ),
        ("maxrl", None, exact.maxrl_advantage),
        ("grpo", {"eps": 0.1}, lambda r: exact.grpo_advantage(r, eps=0.1)),
    ],
)
def test_other_estimators(tmp_path, name, options, formula):
    trainer = Watched(tmp_path, estimator=name, estimator_options=options)
    trainer.train()
    check_batches(trainer, 4, formula)


@pytest.mark.filterwarnings("ignore:groups with fewer")
@pytest.mark.parametrize("estimator", ["worst_of(2)", objectives.worst_of(2)])
def test_an_objective(tmp_path, estimator):
    trainer = Watched(tmp_path, estimator=estimator)
    trainer.train()

    def formula(r):
        return [len(r) * a for a in exact.left_out(r, 2, min)] if len(r) > 2 else [0] * len(r)

    check_batches(trainer, 4, formula)


def check_batch_statistics(folder, config, formula=scaled_tailrl, **options):
    trainer = Watched(folder, config, **options)
    trainer.train()
    for completions, seen in trainer.batches:
        groups, rewards = scored_groups(completions, 4), totals(completions, 4)
        if "multi_objective_aggregation" in config:
            rewards = exact.combine_rewards(filled(completions, 4), groups, WEIGHTS)
        found = {
            i: a for g in groups for i, a in zip(g, formula([rewards[i] for i in g]), strict=True)
        }
        rms = (sum(a * a for a in found.values()) / len(found)).sqrt()
        expected = {row: float(found.get(row, 0) / rms) for row, _ in seen}
        assert dict(seen) == pytest.approx(expected, abs=1e-5)
    assert trainer.state.log_history[0]["tailrl/advantage_rms"] == pytest.approx(1)


NORMALIZE_THEN_SUM = {"multi_objective_aggregation": "normalize_then_sum"}


@pytest.mark.parametrize("config", [{"scale_rewards": "batch"}, NORMALIZE_THEN_SUM])
def test_batch_statistics(tmp_path, config):
    check_batch_statistics(tmp_path, config)


def advantages_for(folder, functions, config=None, **options):
    """Of two equal groups, from each function's scores in one."""
    trainer = Watched(folder, {"reward_weights": [1, 1]} | (config or {}), **options)
    trainer.model.train()
    scores = torch.tensor(
        [[torch.nan if x is None else x for x in own] for own in functions]
    ).float()
    return advantages_of(trainer, scores.T.repeat(2, 1), torch.ones(8))[:4].tolist()


@pytest.mark.parametrize("config", [{"scale_rewards": "batch"}, NORMALIZE_THEN_SUM])
def test_rounding_is_not_scaled_up(tmp_path, config):
    for shift in (0, -0.9, 100):
        functions = [0.3, 0.1, 0.4, 0.5], [x + shift for x in (0.6, 0.8, 0.5, 0.4)]
        assert advantages_for(tmp_path, functions, config) == [0] * 4
    for faint in ([1, 1, 1.00001, 1], [1e-9, 1e-9, 4e-9, 1e-9]):
        got = advantages_for(tmp_path, (faint, [0.0] * 4), config)
        assert got == pytest.approx([-(3**-0.5), -(3**-0.5), 3**0.5, -(3**-0.5)])


@pytest.mark.parametrize("config", [{}, NORMALIZE_THEN_SUM], ids=["sum", "normalized"])
def test_a_none_never_ranks_above_its_functions_scores(tmp_path, config):
    def ranks(*functions, weights=(1, 1)):
        got = advantages_for(tmp_path, functions, config | {"reward_weights": list(weights)})
        return [sorted(set(got)).index(x) for x in got]

    assert ranks([1, None, None, None], [0.5] * 4) == [1, 0, 0, 0]
    assert ranks([-2.5, -3, None, -2], [1] * 4) == [1, 0, 0, 2]
    assert ranks([2.5, 3, None, 2], [1] * 4, weights=(-1, 1)) == [1, 0, 0, 2]
    assert ranks([2, 3, None, 3], [7, 8, 9, 6], weights=(1, 0)) == [1, 2, 0, 2]
    assert ranks([None] * 4, [-7, -8, None, -6], weights=(1, 1)) == [1, 0, 2, 3]  # It gets 0.


def test_a_rare_success_among_nones_has_trls_own_total(tmp_path):
    assert advantages_for(tmp_path, ([1, None, None, None], [0.5] * 4)) == [3, -1, -1, -1]


@pytest.mark.parametrize("estimator", ["tailrl", "native"])
def test_best_of_1_is_trls_reward(tmp_path, estimator):
    trainer = Watched(tmp_path, {"reward_weights": [0.75, -0.25]}, estimator=estimator)
    trainer.train()
    assert None in totals(trainer.batches[0][0], 4)
    for step in trainer.state.log_history[:2]:
        assert step["tailrl/best_of_1"] == pytest.approx(step["reward"], abs=1e-6)


def test_a_large_count_hides_no_other_function(tmp_path):
    assert advantages_for(tmp_path, ([2e7, 2e7 + 2] * 2, [0] * 4)) == [-2, 2] * 2
    assert advantages_for(tmp_path, ([1e6] * 4, [0, 0.125] * 2)) == [-0.125, 0.125] * 2


def test_combined_rewards_keep_their_mean_where_it_matters(tmp_path):
    got = advantages_for(tmp_path, ([0, 1, 0, 0], [5] * 4), NORMALIZE_THEN_SUM, estimator="maxrl")
    assert got == pytest.approx([-(3**-0.5), 3**0.5, -(3**-0.5), -(3**-0.5)])


@pytest.mark.filterwarnings("error:.*restores GRPO")
def test_a_loss_term_is_told_its_weight_once(tmp_path):
    functions, bonus = ([0.3, 0.3, 0.4, 0.4], [0] * 4), {"entropy_coef": 0.01}
    for quiet in ({}, bonus | {"scale_rewards": "batch"}, bonus | {"scale_rewards": "none"}):
        advantages_for(tmp_path, functions, quiet)
    with pytest.warns(UserWarning, match=r'entropy_coef weighs 8\.66 times.*scale_rewards="batch"'):
        advantages_for(tmp_path, functions, bonus)
    advantages_for(tmp_path, ([0, 0, 0, 1], [0] * 4), bonus)


@pytest.mark.filterwarnings("error:.*divides each advantage")
def test_a_loss_by_sequence_is_warned_of(tmp_path):
    Watched(tmp_path), Watched(tmp_path, {"loss_type": "grpo"}, estimator="grpo")
    with pytest.warns(UserWarning, match="loss_type='grpo' divides each advantage"):
        Watched(tmp_path, {"loss_type": "grpo"})


def test_misspelt_and_misplaced_settings(tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'estimator'"):
        Watched(tmp_path, estimater="rloo")
    with pytest.raises(TypeError, match="no argument 'score'"):
        Watched(tmp_path, score="joint")


def test_grpo_follows_scale_rewards_as_in_trl(tmp_path):
    check_batch_statistics(
        tmp_path, {"scale_rewards": "batch"}, exact.reinforce_advantage, estimator="grpo"
    )
    trainer = Watched(tmp_path, {"scale_rewards": "none"}, estimator="grpo")
    trainer.train()
    check_batches(trainer, 4, exact.reinforce_advantage)


def test_rlcpr(tmp_path):
    check_rlcpr_training(tmp_path, {})


def test_rlcpr_with_one_function_as_the_posterior(tmp_path):
    thresholds = {"length_threshold": 0, "range_threshold": 0.3}
    trainer = Watched(
        tmp_path, estimator="reinforce", rlcpr=thresholds, rlcpr_posterior="mean_reward"
    )
    trainer.model.train()
    by_function = torch.tensor([[0.5, 4], [0.75, 0], [torch.nan, 2], [torch.nan, torch.nan]])
    rewards = torch.tensor([1.375, 0.5625 - 1, 0.5])
    result = advantages_of(trainer, by_function, torch.tensor([3, 5, 9, 1]))
    torch.testing.assert_close(result, torch.cat([rewards - rewards.mean(), torch.zeros(1)]))


def test_only_the_models_own_tokens_are_length(tmp_path):
    def rollouts(prompts, trainer):
        own, tool = [2, 3, 4, 1], [2, 3, *[5] * 6, 4, 1]
        masks = [[1] * 4, [1, 1, *[0] * 6, 1, 1]]
        return {
            "prompt_ids": [[2]] * 2,
            "completion_ids": [own, tool],
            "logprobs": None,
            "env_mask": masks,
        }

    config = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "num_generations": 2,
        "reward_weights": [1, 0],
    }
    gate = {"length_threshold": 0, "range_threshold": 1}
    trainer = Watched(tmp_path, config, rlcpr=gate, rollout_func=rollouts)
    trainer.reward_funcs[0] = lambda **_: [0.5, 0.625]
    trainer.model.train()
    output = trainer._generate_and_score_completions([{"prompt": "a"}, {"prompt": "a"}])
    assert output["advantages"].tolist() == [-0.125, 0.125]
    figures = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert (figures["rlcpr/gated_share"], figures["rlcpr/shaped_reward"]) == (1, 0.5625)
    assert (figures["tailrl/effective_rollouts"], figures["tailrl/advantage_rms"]) == (2, 0.125)


def test_a_sampler_whose_groups_mix_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(Watched, "_get_train_sampler", lambda *_: list(range(12)) * 2)
    with pytest.warns(UserWarning, match="mixes different prompts.* the sampler must repeat"):
        Watched(tmp_path, {"max_steps": 1}).train()


def test_a_users_own_estimator(tmp_path):
    trainer = Watched(tmp_path, estimator=lambda survivors, n: 1 / survivors)
    trainer.train()
    check_batches(trainer, 4)


def test_rewards_that_rlcpr_cannot_take(tmp_path):
    gate, lengths = {"length_threshold": 0, "range_threshold": 1}, torch.arange(1, 5)
    trainer = Watched(tmp_path, rlcpr=gate)
    trainer.model.train()
    with pytest.raises(ValueError, match=r"but got 2\. .* rlcpr_posterior"):
        advantages_of(trainer, torch.full((4, 2), 2.0), lengths)


@pytest.mark.parametrize("estimator", ["tailrl", "own"])
def test_only_a_users_own_estimator_runs_on_the_trainers_device(tmp_path, estimator):
    seen = []

    def own(rewards, *, group_ids, mask):
        seen.extend(x.device.type for x in (rewards, group_ids, mask))
        return tk.tailrl_advantage(
            rewards, group_ids=group_ids, mask=mask, scale_by_group_size=True
        )

    trainer = Watched(tmp_path, estimator=own if estimator == "own" else estimator)
    assert trainer._tailrl.pipeline.estimator.runs_on_the_cpu == (estimator != "own")
    trainer.train()
    check_batches(trainer, 4)
    assert set(seen) == ({tiny.DEVICE} if estimator == "own" else set())


@pytest.mark.extended
def test_two_gloo_ranks_that_share_a_group(tmp_path):
    assert on_ranks(2, __name__, tmp_path).stdout.count("rank finished") == 2


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (
            {},
            {"estimator": "best_of(4)"},
            r"best_of\(4\) needs groups of 5, but num_generations is 4",
        ),
        (ONE_GROUP | {"scale_rewards": "batch"}, {}, "then GRPO. Raise generation_batch_size"),
        (ONE_GROUP | NORMALIZE_THEN_SUM, {}, "then GRPO. Raise generation_batch_size"),
        (ONE_GROUP, {"rlcpr": True}, "would ever apply. Raise generation_batch_size"),
        ({"reward_weights": [0, 0]}, {}, "reward_weights are all 0"),
        ({}, {"rlcpr": {"tie_tolerence": 0.1}}, "Did you mean 'tie_tolerance'"),
        ({}, {"estimator": "ppo"}, "estimator must be one of"),
        ({}, {"estimator": "pkpo", "estimator_options": {"k": 5}}, "num_generations is 4"),
        ({}, {"rlcpr": {"strength": -1}}, "strength must be in"),
        ({}, {"rlcpr": True, "rlcpr_posterior": "other"}, "rlcpr_posterior must be one of"),
    ],
)
def test_bad_settings(tmp_path, config, options, message):
    with pytest.raises(ValueError, match=message):
        Watched(tmp_path, config, **options)


def test_tensor_parallelism_is_refused(tmp_path, monkeypatch):
    def build(trainer, *arguments, **keywords):
        """Real tensor parallelism needs GPUs, so it appears only once TRL has set itself up."""
        original(trainer, *arguments, **keywords)
        monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(tp_size=2))

    original = trl.GRPOTrainer.__init__
    monkeypatch.setattr(trl.GRPOTrainer, "__init__", wraps(original)(build))
    with pytest.raises(ValueError, match=r"does not support tensor parallelism.*tp_size=2"):
        Watched(tmp_path)


@pytest.mark.parametrize("name", ["_save_checkpoint", "_get_train_sampler"])
def test_a_version_whose_overridden_methods_have_changed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(trl.GRPOTrainer, name, lambda self, other: None)
    with pytest.raises(RuntimeError, match=f"has no {name}"):
        Watched(tmp_path)


def test_a_version_whose_hooks_have_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_and_score_completions", lambda self, inputs: {})
    with pytest.raises(RuntimeError, match="no longer derives 'advantages'"):
        Watched(tmp_path).train()
    monkeypatch.delattr(trl.GRPOTrainer, "_calculate_rewards")
    with pytest.raises(RuntimeError, match=r"has no _calculate_rewards.* trl>=0.22.2,<2"):
        Watched(tmp_path)


if __name__ == "__main__":
    # Each rank generates 10 completions, so the third group of 4 is split between them.
    split = {"per_device_train_batch_size": 5, "ddp_backend": "gloo"}
    watched = Watched(sys.argv[1], split)
    watched.train()
    check_batches(watched, 4)
    check_rlcpr_training(sys.argv[1], split)
    print("rank finished", flush=True)
