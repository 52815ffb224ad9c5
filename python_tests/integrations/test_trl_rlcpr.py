"""RLCPRTrainer, from a tiny model and a dataset."""

import hashlib
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig

import tailrl_kernels as tk
from tailrl_kernels import _backends, lm
from tailrl_kernels.integrations._trl.releases import trl_is_at_least
from tailrl_kernels.integrations.trl import RLCPRTrainer, TailRLTrainer

from ..lm import families, tiny
from ..processes import on_ranks

pytestmark = pytest.mark.usefixtures("model_device")

SUMS = Dataset.from_list(
    [{"prompt": f"{a}+{b}?", "answer": str(a + b)} for a in (1, 7, 30) for b in range(4)]
)
SETTINGS = {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 2,
    "max_completion_length": 12,
    "max_steps": 5,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def under_each_release(test):
    is_refused = not trl_is_at_least("0.26")
    return pytest.mark.trl_range(pytest.mark.skipif(is_refused, reason="TRL is too old")(test))


def trainer_for(folder, config=None, reward_funcs=None, **options):
    settings = SETTINGS | {"use_cpu": tiny.DEVICE == "cpu"} | (config or {})
    args = trl.GRPOConfig(str(folder), **settings)
    options = {"train_dataset": SUMS, "marker": tiny.MARKER, **options}
    return RLCPRTrainer(
        tiny.model(), reward_funcs, args, processing_class=tiny.tokenizer(), **options
    )


@under_each_release
def test_posteriors_come_from_the_current_policy_and_prompts_from_the_sampler(tmp_path):
    batches, expected = [], []

    def bonus(prompts, completion_ids, answer, **_):
        texts = ["".join(tiny.PIECES[i] for i in ids if i != 1) for ids in completion_ids]
        rows = zip(prompts, texts, answer, strict=True)
        plain = ["<pad>" not in text for text in texts]
        expected.append(
            [
                tiny.posterior(trainer.model, *row) if ok else None
                for row, ok in zip(rows, plain, strict=True)
            ]
        )
        batches.append(prompts)
        return [len(ids) / 12 for ids in completion_ids]

    trainer = trainer_for(
        tmp_path, {"reward_weights": [0.5]}, bonus, eval_dataset=SUMS.select(range(2))
    )
    monitor = trainer._tailrl.monitor
    with mock.patch.object(monitor, "add_training_batch", wraps=monitor.add_training_batch) as seen:
        trainer.train()
    assert len(seen.call_args_list) == 5
    found = torch.cat([call.args[0].posteriors.flatten() for call in seen.call_args_list]).tolist()
    wanted = [want for batch in expected for want in batch]
    assert any(wanted[-24:])
    assert [got for got, want in zip(found, wanted, strict=True) if want] == pytest.approx(
        [*filter(None, wanted)], rel=1e-3
    )
    first = trainer.state.log_history[0]
    total = first["rewards/posterior/mean"] + 0.5 * first["rewards/bonus/mean"]
    assert first["rlcpr/shaped_reward"] + first["rlcpr/mean_penalty"] == pytest.approx(
        total, rel=1e-4
    )

    entropies = lm.direct_entropies(
        tiny.model(), tiny.tokenizer(), SUMS["prompt"], marker=tiny.MARKER
    )
    sampler = tk.RetentionSampler(entropies, 12, seed=42, advance_epochs=True)
    drawn = [SUMS[i]["prompt"] for _ in range(2) for i in sampler for _ in range(2)]
    assert [prompt for batch in batches for prompt in batch] == drawn[:40]
    trainer.evaluate()
    assert 0 < trainer.state.log_history[-1]["eval_rewards/posterior/mean"] < 1


def test_a_whole_run_needs_no_triton(tmp_path, monkeypatch):
    monkeypatch.setattr(_backends, "_triton", mock.Mock(side_effect=AssertionError("on the GPU")))
    config = {"max_steps": 2, "scale_rewards": "batch"}
    trainer = trainer_for(tmp_path, config, baseline=True, eval_dataset=SUMS.select(range(2)))
    assert trainer.train().global_step == 2
    assert "eval_rlcpr/exact_match" in trainer.evaluate()
    assert trainer.model.device.type == tiny.DEVICE


def check_resuming(folder, config, **options):
    """From step 4, which is within the second or the third epoch."""
    config = {"save_strategy": "steps", "save_steps": 4, "max_steps": 7, **config}
    unbroken = trainer_for(folder / "unbroken", config, **options)
    before = [p.clone() for p in unbroken.model.parameters()]
    unbroken.train()
    assert not all(map(torch.equal, unbroken.model.parameters(), before))
    unbroken.accelerator.wait_for_everyone()
    resumed = trainer_for(folder / "resumed", config, **options)
    with mock.patch.object(lm, "direct_entropies", side_effect=AssertionError("measured again")):
        resumed.train(str(folder / "unbroken/checkpoint-4"))
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


@pytest.mark.filterwarnings("error:.*was trained with")
@under_each_release
@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_reaches_the_same_weights(tmp_path, lora):
    check_resuming(
        tmp_path, {}, peft_config=LoraConfig(r=2, target_modules=["v_proj"]) if lora else None
    )


@pytest.mark.extended
def test_two_ranks(tmp_path):
    assert on_ranks(2, __name__, tmp_path).stdout.count("rank finished") == 2


def test_resuming_with_another_estimator_or_from_an_older_checkpoint(tmp_path):
    config = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer_for(tmp_path, config).train()
    with pytest.warns(UserWarning, match="trained with estimator=tailrl, but this run has grpo"):
        trainer_for(tmp_path, {"max_steps": 2}, estimator="grpo").train(resume_from_checkpoint=True)
    for name in ("tailrl_kernels.json", "rlcpr_entropies.pt"):
        (tmp_path / "checkpoint-1" / name).unlink()
    with pytest.warns(UserWarning, match="has no entropies"):
        assert trainer_for(tmp_path, {"max_steps": 2}).train(True).global_step == 2


def test_entropies_are_cached_for_the_same_weights_and_prompts(tmp_path):
    with mock.patch.object(lm, "direct_entropies", wraps=lm.direct_entropies) as measured:
        for dataset, change, count in (
            (SUMS, 0, 1),
            (SUMS, 0, 1),
            (SUMS, 1, 2),
            (SUMS.select(range(8)), 1, 3),
        ):
            trainer = trainer_for(tmp_path, train_dataset=dataset)
            trainer.model.lm_head.weight.data += change
            next(iter(trainer.get_train_dataloader()))
            assert measured.call_count == count


@pytest.mark.parametrize(
    "change",
    [
        lambda t: setattr(t.model.config, "rms_norm_eps", 0.5),
        lambda t: t.model.model.embed_tokens.weight.data[-1].add_(1),
        lambda t: t._reader.end_tokens.add(5),
        lambda t: t.chat_template_kwargs.update(tail="="),
    ],
    ids=["config", "one embedding", "end tokens", "template"],
)
def test_entropies_are_measured_again_after_any_change(tmp_path, change):
    with mock.patch.object(lm, "direct_entropies", wraps=lm.direct_entropies) as measured:
        for edit in (lambda _: None, lambda _: None, change):
            trainer = trainer_for(tmp_path, train_dataset=CHATS)
            trainer.processing_class.chat_template += "{{ tail }}"
            edit(trainer)
            next(iter(trainer.get_train_dataloader()))
    assert measured.call_count == 2


@pytest.mark.filterwarnings("error:.*was trained with", "error:.*has no entropies")
def test_a_checkpoint_of_0_2_0_resumes_to_the_same_draws_and_settings(tmp_path):
    drawn, config = [], {"save_strategy": "steps", "save_steps": 2}

    def note(prompts, **_):
        drawn.append(prompts)
        return [0.0] * len(prompts)

    entropies = torch.arange(12.0)
    trainer_for(tmp_path, config, note, entropies=entropies).train()
    checkpoint, expected = tmp_path / "checkpoint-2", drawn[2:]
    prompts = hashlib.sha256(json.dumps([list(SUMS["prompt"])]).encode()).hexdigest()
    stored = {"version": 1, "entropies": entropies, "prompts": prompts}
    torch.save(stored, checkpoint / "rlcpr_entropies.pt")
    (checkpoint / "tailrl_kernels.json").write_text(
        """{"version": 1, "estimator": "tailrl",
        "estimator_options": {"scale_by_group_size": "True"},
        "rlcpr": {}, "rlcpr_posterior": "posterior", "baseline": "False", "retention": "True",
        "marker": "Marker(opening='[', closing=']', lead_in='=')"}"""
    )
    drawn.clear()
    resumed = trainer_for(tmp_path, config, note)
    with pytest.warns(UserWarning, match="goes on with|those rewards are corrected") as said:
        resumed.train(str(checkpoint))
    assert drawn == expected
    assert sum("goes on with" in str(each.message) for each in said) == 3
    for folder in (checkpoint, tmp_path / "checkpoint-4"):  # And from there again.
        again = trainer_for(tmp_path / "again", {}, note)
        with pytest.warns(UserWarning, match="goes on with"):
            again.train(str(folder))
        assert (again._settings.score, again._tailrl.pipeline.length_penalty.tie_tolerance) == (
            "mean",
            None,
        )
        assert again._tailrl.pipeline.format_weight == 0


def test_a_resumed_run_keeps_the_score_unless_it_names_one(tmp_path):
    config = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer_for(tmp_path, config, score="closed").train()
    for named, message in ((None, "goes on with score='closed'"), ("mean", "this run has 'mean'")):
        resumed = trainer_for(tmp_path, {"max_steps": 2}, score=named)
        with pytest.warns(UserWarning, match=message):
            resumed.train(True)
        assert resumed._settings.score == (named or "closed")
        assert f"score={resumed._settings.score!r}" in resumed._name


CHATS = SUMS.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})


def recording(drawn):
    return lambda answer, **_: drawn.append(answer) or [0.0] * len(answer)


@pytest.mark.filterwarnings("error:.*has no entropies")
def test_a_template_that_prints_the_date_resumes_to_the_same_draws(tmp_path):
    runs = {"1": [], "22": []}
    for day, drawn in runs.items():
        config = {"save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(tmp_path, config, recording(drawn), train_dataset=CHATS)
        trainer.processing_class.chat_template += day
        trainer.train(str(tmp_path / "checkpoint-2") if day == "22" else None)
    assert runs["22"] == runs["1"][2:]


def test_the_sampler_follows_a_replaced_dataset(tmp_path):
    drawn = []
    trainer = trainer_for(tmp_path, {}, recording(drawn), train_dataset=SUMS.select(range(4)))
    trainer.train()
    drawn.clear()
    trainer.train_dataset = SUMS
    trainer.train()
    assert {answer for batch in drawn for answer in batch} - set(SUMS[:4]["answer"])
    trainer.train_dataset = BLANKS
    with pytest.raises(ValueError, match="no usable reference"):
        trainer.train()
    given = trainer_for(tmp_path, entropies=torch.arange(12.0))
    given.train_dataset = SUMS.shuffle(seed=0)
    with pytest.raises(ValueError, match="entropies that were given are for the old one"):
        given.train()


@pytest.mark.filterwarnings("error:.*has no entropies")
@pytest.mark.parametrize("strategy", ["every_save", "all_checkpoints"])
def test_no_entropies_reach_the_hub(tmp_path, strategy):
    uploaded = []

    def upload(_, folder_path, ignore_patterns=None, **__):
        names = [str(file.relative_to(folder_path)) for file in Path(folder_path).rglob("*.*")]
        uploaded.extend(filter_repo_objects(names, ignore_patterns=ignore_patterns))
        return mock.Mock()

    (tmp_path / "rlcpr_entropies.pt").write_bytes(b"")  # Where an earlier release left it.
    config = {"push_to_hub": True, "hub_strategy": strategy, "hub_always_push": True}
    config |= {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    with (
        mock.patch.object(HfApi, "upload_folder", upload),
        mock.patch.object(RLCPRTrainer, "init_hf_repo"),
    ):
        trainer = trainer_for(tmp_path, config)
        trainer.hub_model_id, trainer.push_in_progress = "a/b", None
        with pytest.warns(UserWarning, match="is damaged.*measured again"):
            trainer.train()
        trainer.push_to_hub()
    assert "model.safetensors" in uploaded
    assert not [name for name in uploaded if "entropies" in name]
    trainer_for(tmp_path, {"max_steps": 2}).train(True)


@pytest.mark.parametrize("name", ["rlcpr_entropies.pt", "tailrl_kernels.json"])
def test_a_full_disk_leaves_the_old_file_and_a_damaged_one_is_named(tmp_path, name):
    trainer = trainer_for(tmp_path, {"save_strategy": "steps", "save_steps": 1, "max_steps": 1})
    trainer.train()
    file = tmp_path / "checkpoint-1" / name
    before = file.read_bytes()
    save = trainer._retention.save if name.endswith(".pt") else trainer._tailrl.save_into
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        save(file.parent)
    assert file.read_bytes() == before
    file.write_bytes(b"")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        trainer_for(tmp_path).train(True)


@pytest.mark.parametrize("kind", [TailRLTrainer, RLCPRTrainer])
def test_the_format_reward_sees_the_prompt_and_who_wrote_what(tmp_path, kind):
    tokenizer, replies = families.tokenizer(), ["so \\boxed{7}", "so</think>\\boxed{7}"]
    ids = [tokenizer.encode(reply) for reply in [*replies, *replies[1:] * 2]]
    masks = [[int(i < 3)] * len(own) for i, own in enumerate(ids)]
    rollouts = {"prompt_ids": [tokenizer.encode("Q\n<think>")] * 4, "completion_ids": ids}
    trainer = kind(
        families.model(tokenizer),
        [lm.format_reward, lambda completions, **_: lm.format_reward(completions)],
        trl.GRPOConfig(str(tmp_path), **SETTINGS),
        train_dataset=SUMS,
        processing_class=tokenizer,
        rollout_func=lambda *_: rollouts | {"logprobs": None, "env_mask": masks},
    )
    trainer.model.train()
    trainer._generate_and_score_completions([SUMS[0]] * 4)
    assert trainer._tailrl.scores[:, -2:].T.tolist() == [[0, 1, 1, 0]] * 2


def test_entropies_are_measured_at_the_first_draw_and_in_the_runs_precision(tmp_path):
    trainer, seen = trainer_for(tmp_path, {"bf16": True}), []
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits.dtype))
    loader = trainer.get_train_dataloader()
    assert not seen
    next(iter(loader))
    assert set(seen) == {torch.bfloat16}


def test_the_score_the_format_reward_and_trimming(tmp_path):
    batches = []

    def note(prompts, completion_ids, answer, completions, **_):
        options = {"marker": tiny.MARKER, "score": "joint"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = prompts, completion_ids, answer
            scores = lm.answer_posteriors(trainer.model, tiny.tokenizer(), *rows, **options)
        trimmed = int(str(caught[0].message).split()[3]) if caught else 0
        formats = lm.format_reward(completions, marker=tiny.MARKER)
        batches.append((scores.mean().item(), sum(formats) / 8, trimmed / 8))
        return [0.0] * 8

    lists = SUMS.map(lambda row: {"answer": [float(row["answer"]), 100.0]})
    trainer = trainer_for(
        tmp_path, {}, [lm.format_reward, note], score="joint", train_dataset=lists
    )
    trainer.model.config.max_position_embeddings = 16
    trainer.model.lm_head.weight.data[tiny.ids("[]")] *= 2
    trainer.train()
    names = "rewards/posterior/mean", "rewards/format_reward/mean", "rlcpr/trimmed_share"
    logged = [[step[name] for name in names] for step in trainer.state.log_history[:5]]
    torch.testing.assert_close(torch.tensor(logged), torch.tensor(batches), rtol=1e-3, atol=0)
    assert torch.tensor(logged).any(0).all()


BLANKS = SUMS.map(lambda row, i: {"answer": {3: None, 9: " "}.get(i, row["answer"])}, True)


def test_bad_references_are_named_or_dropped_before_anything_runs(tmp_path):
    message = r"in 2 of 12 rows: 3 \(None\), 9 \(' '\)"
    with pytest.raises(ValueError, match=f"train_dataset.*{message}.*drop_bad_answers=True"):
        trainer_for(tmp_path, train_dataset=BLANKS)
    with pytest.raises(ValueError, match=rf"eval_dataset\['b'\].*{message}"):
        trainer_for(tmp_path, eval_dataset={"a": SUMS, "b": BLANKS})
    with pytest.warns(UserWarning, match=f"{message}.*dropped"):
        trainer = trainer_for(
            tmp_path, train_dataset=BLANKS, drop_bad_answers=True, entropies=torch.arange(12)
        )
    kept = [0, 1, 2, 4, 5, 6, 7, 8, 10, 11]
    assert list(trainer.train_dataset) == list(SUMS.select(kept))
    assert trainer._retention.entropies.tolist() == kept
    assert trainer.train().global_step == 5


def test_a_stream_is_filtered_as_it_goes(tmp_path):
    options = {"train_dataset": BLANKS.to_iterable_dataset(), "retention": False}
    with pytest.warns(UserWarning, match="is a stream"):
        trainer_for(tmp_path, **options)
    assert trainer_for(tmp_path, drop_bad_answers=True, **options).train().global_step == 5


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"answer_column": "solution"}, "answer_column must be one of"),
        ({"shuffle_dataset": False}, {}, "shuffle_dataset=False asks for"),
        ({"num_generations": 8}, {}, "Raise generation_batch_size"),
        (
            {},
            {"train_dataset": SUMS.map(lambda _: {"answer": "['a', 'b']"})},
            r"0 \(.*saved as text",
        ),
        ({}, {"score": "sum"}, "score must be one of"),
        ({}, {"train_dataset": SUMS.add_column("image", ["a.png"] * 12)}, "scores text alone"),
        ({}, {"retention": {"rates": []}}, "retention has no option 'rates'"),
        ({}, {"entropies": torch.ones(3)}, "entropies must have 12 entries"),
        ({}, {"train_dataset": SUMS.to_iterable_dataset()}, "retention needs a train_dataset with"),
        ({"reward_weights": [1.0]}, {}, "one weight for each of the 0 reward_funcs"),
    ],
)
def test_bad_settings(tmp_path, config, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(tmp_path, config, **options)


if __name__ == "__main__":
    # On several CPU ranks, transformers loads the optimizer onto "cpu:0", which torch refuses.
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    check_resuming(Path(sys.argv[1]), {"ddp_backend": "gloo", "per_device_train_batch_size": 2})
    print("rank finished", flush=True)
