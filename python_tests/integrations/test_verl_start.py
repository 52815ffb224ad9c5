"""What happens before verl's workers start, and to the rows that they are sent. No Ray runs."""

import hashlib
import json
import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import peft
import pytest
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import assign_non_tensor

import tailrl_kernels as tk
from _tailrl_verl_plugin import CLOSING_TOKENS
from tailrl_kernels import lm
from tailrl_kernels.evaluation import read_log
from tailrl_kernels.integrations._verl import actor, rewards, sampler
from tailrl_kernels.integrations._verl import trainer as hooks
from tailrl_kernels.integrations._verl.engine import with_ends
from tailrl_kernels.integrations._verl.settings import marker_of
from tailrl_kernels.integrations.verl import compute_advantage
from tailrl_kernels.lm._scored import Scored
from tailrl_kernels.lm._tokens import ReplyReader

from ..lm import families, tiny
from .verl_settings import ANSWERS, FORMAT_REWARD, MARKER, overrides

POLICY = ["+algorithm.rlcpr_posterior=policy", "+algorithm.rlcpr_drop_bad_answers=true"]
SAMPLER = "+algorithm.rlcpr_sampler=true"
PROMPTS = [tiny.ids(f"{question}:") for question in ANSWERS]


def settings(folder, *extra):
    marker = [MARKER] * any("rlcpr_" in each or each in FORMAT_REWARD for each in extra)
    given = [*overrides(folder), "algorithm.adv_estimator=tailrl", *marker, *extra]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", given)
    OmegaConf.resolve(config)
    return config


def started(folder, *extra, processor=None):
    trainer = get_trainer_cls("sync")(config=settings(folder, *extra))
    trainer._init_tokenizer()
    trainer.processor = processor
    trainer._init_dataloader()
    return trainer


@pytest.fixture
def measured(monkeypatch):
    """The entropy task, run in this process."""
    spy = mock.Mock(
        side_effect=lambda config, *a: sampler._entropies_on_a_worker(
            config.actor_rollout_ref.model, *a
        )
    )
    monkeypatch.setattr(sampler, "_measure", spy)
    return spy


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["algorithm.adv_estimator=gdpo"], "gdpo reads rewards of its own"),
        (["+algorithm.rlcpr_score=sum"], "rlcpr_score must be one of"),
        (["actor_rollout_ref.model.use_fused_kernels=true"], r"logits.*rlcpr_score=mean"),
        (["data.shuffle=false"], "data.shuffle=false asks for"),
        (["actor_rollout_ref.rollout.n=1"], r"rollout\.n is 1"),
        (["+algorithm.rlcpr=true", "data.train_batch_size=1"], "Raise data.train_batch_size"),
        (["reward.custom_reward_function.path=mine.py"], "rlcpr_reward_weight=1 to add"),
        (["algorithm.filter_groups.enable=true"], "filter_groups drops groups"),
        (["+algorithm.rlcpr_score=closed", "actor_rollout_ref.actor.strategy=megatron"], "logits"),
        (["+actor_rollout_ref.actor.megatron.router_replay.mode=R3"], "router_replay"),
        (["algorithm.rlcpr_drop_bad_answers=false"], r"in 1 of 14 rows: 13 \(\[' '\]\).*drop them"),
        (["algorithm.rlcpr_posterior=reward"], "needs algorithm.rlcpr=true"),
    ],
)
def test_refusals_come_before_the_entropies(tmp_path, measured, extra, message):
    with pytest.raises(ValueError, match=message):
        started(tmp_path, *POLICY, SAMPLER, *extra)
    measured.assert_not_called()


def test_an_objective_on_the_command_line(tmp_path):
    with pytest.raises(
        ValueError, match=r"needs groups of 5, but actor_rollout_ref\.rollout\.n is 3"
    ):
        started(tmp_path, "algorithm.adv_estimator='best_of(1) + 0.5 * top_mean(2, 4)'")


def test_the_legacy_trainer_refuses_before_its_workers_start(tmp_path):
    with pytest.raises(RuntimeError, match=r"needs trainer\.use_v1=True"):
        RayPPOTrainer.init_workers(SimpleNamespace(config=settings(tmp_path, *POLICY)))


def test_rows_that_cannot_be_scored_are_dropped_before_steps_are_counted(tmp_path):
    limit = "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=9"
    with pytest.warns(UserWarning, match=r"in 7 of 14 rows: 7 \(too long"):
        trainer = started(tmp_path, *POLICY, limit)
    assert (len(trainer.train_dataset), trainer.steps_per_epoch) == (7, 1)


@pytest.mark.parametrize(
    ("extra", "weights"),
    [
        ([], (1, 0)),
        (FORMAT_REWARD, (0, 1)),
        ([*FORMAT_REWARD, "+algorithm.rlcpr_reward_weight=0.5"], (0, 0.5)),
        ([*FORMAT_REWARD, "+algorithm.rlcpr_format_weight=0.5"], (0.5, 0)),
    ],
)
def test_answering_is_rewarded_once(tmp_path, extra, weights):
    config = started(tmp_path, *POLICY, *extra).config
    assert (config.algorithm.rlcpr_format_weight, config.algorithm.rlcpr_reward_weight) == weights
    reward = partial(get_custom_reward_fn(config), ground_truth="7", extra_info={})
    assert [reward(data_source="sums", solution_str=text) for text in ("a[7]", "a 7")] == [1, 0]
    assert reward(data_source="sums", solution_str="a[8]") == bool(extra)  # By default, a match.
    if not extra:  # Where verl has a verifier, validation still shows it.
        assert reward(data_source="openai/gsm8k", solution_str="#### 7") == 1


def test_a_box_in_thinking_that_the_template_opened_is_no_answer(tmp_path):
    config, tokenizer = settings(tmp_path, *FORMAT_REWARD), families.tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}\n<think>"
    rewards.set_up(config, tokenizer)
    reward = get_custom_reward_fn(config)
    assert [reward(solution_str=text) for text in ("[7]", "</think>[7]")] == [0, 1]


def test_only_the_models_own_tokens_earn_the_format_reward(tmp_path, monkeypatch):
    trainer, stored = started(tmp_path, *FORMAT_REWARD), {}
    replies = [torch.tensor(tiny.ids("a[7]b"))] * 2
    masks = torch.tensor([[1, 0, 0, 0, 1], [1] * 5])
    fields = {"prompts": torch.tensor(PROMPTS[:2]), "responses": torch.stack(replies)}
    monkeypatch.setattr(tq, "kv_batch_get", lambda **_: fields | {"response_mask": masks})
    monkeypatch.setattr(tq, "kv_batch_put", lambda fields, **_: stored.update(fields))
    batch = SimpleNamespace(keys=["g_0_0", "g_1_0"], partition_id="train", tags=[{}, {}])
    hooks.around_advantages(trainer, "tailrl", lambda: None, batch, {})
    assert [row.sum() for row in stored["rm_scores"].unbind()] == [0, 1]


def checkpoint(folder, trainer=None):
    """As verl leaves one. Without a trainer, it has none of our files."""
    step = folder / "out/global_step_2"
    step.mkdir(parents=True, exist_ok=True)
    (step / "data.pt").touch()
    (folder / "out/latest_checkpointed_iteration.txt").write_text("2")
    if trainer is not None:
        trainer.global_steps = 2
        hooks.around_saving(trainer, "tailrl", lambda: None)
    return step


def test_a_resumed_run_keeps_what_it_does_not_name(tmp_path):
    def resumed(message, *extra):
        with pytest.warns(UserWarning, match=message):
            own = started(tmp_path, *POLICY, "+algorithm.rlcpr=true", *extra).config.algorithm
        return own.rlcpr_score, own.rlcpr_format_weight, own.rlcpr.tie_tolerance

    first = started(tmp_path, *POLICY, "+algorithm.rlcpr=true", "+algorithm.rlcpr_score=closed")
    checkpoint(tmp_path)
    assert resumed("goes on with score='mean'") == ("mean", 0, None)
    checkpoint(tmp_path, first)
    assert resumed("goes on with score='closed'") == ("closed", 1, 0.09)
    assert resumed("this run has 'mean'", "+algorithm.rlcpr_score=mean") == ("mean", 1, 0.09)


def test_a_resumed_length_penalty_keeps_its_rule_for_ties(tmp_path):
    checkpoint(tmp_path, started(tmp_path, "+algorithm.rlcpr.tie_tolerance=null"))
    with pytest.warns(UserWarning, match="goes on with tie_tolerance=None"):
        resumed = started(tmp_path, "+algorithm.rlcpr=true")
    assert resumed.config.algorithm.rlcpr == {"tie_tolerance": None}


@pytest.mark.parametrize("extra", [POLICY, [SAMPLER]])
def test_the_quickstarts_prompts_are_refused_with_a_setting_that_works(tmp_path, measured, extra):
    def ask(instruction):
        rows = pd.read_parquet(tmp_path / "sums.parquet")
        chat = [{"role": "user", "content": f"1+1? {instruction}"}]
        rows.assign(prompt=[chat] * len(rows)).to_parquet(tmp_path / "sums.parquet")

    overrides(tmp_path)
    unset = [*extra, "algorithm.rlcpr_marker=null"]
    ask('Output the final answer after "####".')
    with pytest.raises(ValueError, match=r"row 0 of data\.train_files.*####") as refusal:
        started(tmp_path, *unset)
    measured.assert_not_called()
    suggested = re.findall(r'"(\+algorithm.*?)"', str(refusal.value))
    markers = [marker_of(settings(tmp_path, f"+{x}").algorithm)[:2] for x in suggested]
    assert markers == [("#### ", ""), ("<answer>", "</answer>"), lm.Marker()[:2]]
    started(tmp_path, *unset, "algorithm.rlcpr_marker={}")  # The default, by name.
    ask("Put it in \\boxed{}.")
    assert len(started(tmp_path, *unset).train_dataset) >= 13


def test_a_template_that_prints_the_date_resumes_to_the_same_draws(tmp_path, measured):
    first = started(tmp_path, SAMPLER)
    step, tokenizer = checkpoint(tmp_path, first), tiny.tokenizer()
    tokenizer.chat_template += "31"
    tokenizer.save_pretrained(tmp_path / "model")
    expected = list(first.train_dataloader.sampler)
    assert list(started(tmp_path, SAMPLER).train_dataloader.sampler) == expected
    (step / "rlcpr_entropies.pt").write_bytes(b"")  # The copy beside it serves.
    assert list(started(tmp_path, SAMPLER).train_dataloader.sampler) == expected
    pd.read_parquet(tmp_path / "sums.parquet")[::-1].to_parquet(tmp_path / "sums.parquet")
    with pytest.raises(ValueError, match="from other rows"):
        started(tmp_path, SAMPLER)
    measured.assert_called_once()


def test_a_kl_term_is_told_its_weight(tmp_path):
    batch = torch.tensor([[0.25], [0.5]] * 2), torch.ones(4, 1), list("aabb")
    config = settings(tmp_path, "actor_rollout_ref.actor.use_kl_loss=true")
    with pytest.warns(UserWarning, match=r"kl_loss_coef weighs 2\.83 times.*(\+algorithm\S*) rest"):
        compute_advantage("tailrl", *batch, config.algorithm)
    config = settings(tmp_path, "+algorithm.estimator_options.batch_scale=true")
    assert compute_advantage("tailrl", *batch, config.algorithm)[0].abs().eq(1).all()


def test_a_marker_that_nothing_reads(tmp_path):
    with pytest.raises(ValueError, match="rlcpr_marker needs"):
        started(tmp_path, "++algorithm.rlcpr_marker.lead_in=a")


def test_a_processor_is_refused_only_for_images(tmp_path):
    processor = SimpleNamespace(tokenizer=tiny.tokenizer())
    assert len(started(tmp_path, *POLICY, processor=processor).train_dataset) == 13
    rows = pd.read_parquet(tmp_path / "sums.parquet")
    rows.assign(images=[[], ["a.png"]] * 7).to_parquet(tmp_path / "sums.parquet")
    with pytest.raises(ValueError, match="text alone, but row 1"):
        started(tmp_path, *POLICY, processor=processor)


def scorer(folder, *extra, processor=None):
    config = settings(folder, *POLICY, *extra)
    model_config = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    model_config.processor = processor
    return actor.Scorer(config, model_config, ReplyReader(tiny.tokenizer(), tiny.MARKER))


def test_the_rows_that_the_actor_gets(tmp_path):
    own = scorer(tmp_path, processor=SimpleNamespace(get_rope_index=None))
    texts = [Scored((2, 3, i), (2,)) for i in range(6)]
    assert own._row(texts[0], {})["position_ids"].tolist() == [[0, 1, 2]] * 4
    with mock.patch.object(own, "_through_actor", side_effect=lambda _, __, rows: rows) as sent:
        assert own._measure(None, SimpleNamespace(keys="abcd", partition_id=""), texts) == texts
    lengths = [[len(row.ids) for row in call.args[2]] for call in sent.call_args_list]
    assert lengths == [[3, 3, 3, 3], [3, 3, 128, 128]]


def test_the_actor_scores_each_row_with_its_own_ending(tmp_path):
    """The sets of tokens overlap, and the engine's own function stands between."""
    model, stored = tiny.model(), {}
    texts = [
        Scored((2, 3, 4, 5), reference=(2,), ending=(3,), last_tokens=(5, 6, 7)),
        Scored((0, 1, 4, 8, 6), reference=(1, 3), ending=(4,), last_tokens=(6,)),
        Scored((2, 3, 9), reference=(2,)),
    ]

    def put(fields, **_):
        stored["rows"] = fields["input_ids"].unbind()
        return SimpleNamespace(extra_info={})

    def outputs(output, arguments):
        labels = arguments["input_ids_rmpad_rolled"]
        return {"log_probs": output.logits[0].log_softmax(-1)[range(len(labels)), labels]}

    def compute_log_prob(batch):
        logits = torch.cat([model(row[None]).logits for row in stored["rows"]], 1)
        labels = {"input_ids_rmpad_rolled": torch.cat(stored["rows"]).roll(-1)}
        given = TensorDict({}, 3)
        assign_non_tensor(given, **batch.extra_info)
        found = with_ends(outputs, SimpleNamespace(logits=logits), labels, given, CLOSING_TOKENS)
        for name, values in found.items():
            rows = values.detach().split([len(row) for row in stored["rows"]])
            stored[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)

    queue = {"kv_batch_put": put, "kv_batch_get": lambda **_: stored, "kv_clear": mock.Mock()}
    with mock.patch.multiple(tq, **queue):
        worker = SimpleNamespace(compute_log_prob=compute_log_prob)
        got = scorer(tmp_path)._through_actor(worker, "train", texts)
    for text, found in zip(texts, got, strict=True):
        chances = model(torch.tensor([text.ids])).logits[0].double().softmax(-1)
        expected = [chances[i - 1, text.ids[i]] for i in text.positions]
        expected[-1] = chances[-2, list(text.last_tokens or text.ids[-1:])].sum()
        assert found == pytest.approx([x.log().item() for x in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("extra", "limit"),
    [
        ([], 40),
        (["actor_rollout_ref.actor.ulysses_sequence_parallel_size=2"], 80),
        (["actor_rollout_ref.rollout.log_prob_use_dynamic_bsz=false"], 2048),
    ],
)
def test_the_token_limit_is_the_micro_batchs_or_the_models(tmp_path, extra, limit):
    tokens = "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu=40"
    assert scorer(tmp_path, tokens, *extra).limit == limit


def test_entropies_follow_the_adapter_the_overrides_and_the_weights(tmp_path, measured):
    def check(model, count, *extra):
        started(tmp_path, SAMPLER, *extra)
        stored = torch.load(tmp_path / "out/rlcpr_entropies.pt")["entropies"]
        expected = lm.direct_entropies(model, tiny.tokenizer(), PROMPTS, marker=tiny.MARKER)
        torch.testing.assert_close(stored, expected)
        assert measured.call_count == count

    check(tiny.model(), 1)
    check(tiny.model(), 1)
    tiny.model(1).save_pretrained(tmp_path / "model")
    check(tiny.model(1), 2)
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.model(1), lora)
    adapted.save_pretrained(tmp_path / "lora")
    check(adapted, 3, f"actor_rollout_ref.model.lora_adapter_path={tmp_path}/lora")
    other = type(tiny.model()).from_pretrained(tmp_path / "model", rms_norm_eps=0.5)
    check(other, 4, "+actor_rollout_ref.model.override_config.rms_norm_eps=0.5")


def test_a_run_of_0_2_0_resumes_with_its_entropies_and_a_new_run_does_not(tmp_path, measured):
    def digest(*parts):
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    checkpoint(tmp_path)
    keys = {"prompts": digest(PROMPTS), "model": digest(f"{tmp_path}/model", tiny.MARKER)}
    entropies = torch.arange(14.0)
    torch.save({"version": 1, "entropies": entropies, **keys}, tmp_path / "out/rlcpr_entropies.pt")
    draws = started(tmp_path, SAMPLER).train_dataloader.sampler
    assert list(draws) == list(tk.RetentionSampler(entropies, 12))
    measured.assert_not_called()
    started(tmp_path, SAMPLER, "trainer.resume_mode=disable")
    measured.assert_called_once()


def test_the_trainer_waits_until_ray_shows_the_gpus_as_free(tmp_path):
    config = settings(tmp_path, "actor_rollout_ref.rollout.tensor_model_parallel_size=2")
    with mock.patch.object(sampler, "ray") as ray:
        ray.cluster_resources.return_value = {"GPU": 2}
        ray.available_resources.side_effect = [{"GPU": 2}, {}, {"GPU": 1}, {"GPU": 2}]
        ray.get.return_value = [torch.ones(14)]
        sampler._measure(config, PROMPTS, tiny.MARKER)
    assert ray.available_resources.call_count == 4


def test_validation_logs_the_unbiased_figures_beside_verls_own_estimator(tmp_path):
    trainer = started(tmp_path, "algorithm.adv_estimator=grpo", "+algorithm.tailrl_metrics=true")
    scores = {"reward": [1.0, 0, 0, 0, 1, 1]}
    metrics = trainer._val_metrics_update(["a"] * 4 + ["b"] * 2, list("ppppqq"), scores, [])
    assert metrics["val-core/a/reward/best@4/mean"] < 0.8
    assert [metrics[f"val-tailrl/a/best_of_{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert metrics["val-tailrl/b/worst_of_2"] == 1


def test_a_loss_by_sequence_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="seq-mean-token-mean divides each advantage"):
        started(tmp_path, "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean")


def test_failed_validation_sessions_count_as_in_verl(tmp_path):
    """Five of source a's eight sessions fail, and so all of problem q. Source b has no acc."""
    columns = {"reward": [1.0, 1.0, 1.0, 0.5], "acc": [True, True, True, None]}
    sessions = {("a", "p"): 4, ("a", "q"): 4, ("b", "r"): 4}
    metrics = started(tmp_path)._val_metrics_update(
        list("aaab"), list("pppr"), columns, [], expected_acc_counts=sessions
    )
    assert metrics["val-tailrl/a/best_of_1"] == metrics["val-core/a/acc/mean@4"] == 0.375
    assert metrics["val-tailrl/a/best_of_4"] == 0.5
    assert metrics["val-tailrl/b/best_of_1"] == metrics["val-core/b/reward/mean@1"] == 0.5


def test_validation_with_a_reward_function_that_has_a_key_named_reward(tmp_path):
    columns = {"reward": [1.0, 0.0, 7.0, 7.0]}  # verl appends the function's to the scores.
    metrics = started(tmp_path)._val_metrics_update(list("aa"), list("pp"), columns, [])
    assert metrics["val-tailrl/a/best_of_1"] == metrics["val-core/a/reward/mean@2"] == 0.5


def test_the_dumps_of_both_trainers_are_read(tmp_path):
    keys = ["p_0_0", "p_0_1", "p_1_0", f"pad{'0' * 32}_0_0"]
    write = get_trainer_cls("sync")._write_generations
    write(
        ["q", "q and a tool", "q", ""],
        [""] * 4,
        ["1"] * 4,
        [0, 1, 0.5, 0],
        {"uid": keys},
        tmp_path / "new",
        9,
    )
    for step in (9, 10):
        RayPPOTrainer._write_generations(
            ["q", "r", "q"], [""] * 3, ["1"] * 3, [1, 0, step], {}, tmp_path / "old", step
        )
    new, old = read_log(tmp_path / "new"), read_log(tmp_path / "old", step="last")
    assert (new.rewards.tolist(), new.group_ids.tolist()) == ([1, 0.5], [0, 0])
    assert (old.rewards.tolist(), old.group_ids.tolist()) == ([1, 0, 10], [0, 1, 0])
    assert new.problem_ids == old.problem_ids[::2]
    with pytest.raises(ValueError, match="there are several logs"):
        read_log(tmp_path)
