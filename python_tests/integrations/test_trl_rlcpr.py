"""RLCPRTrainer, from a tiny model and a dataset."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import tailrl_kernels as tk
from tailrl_kernels import lm
from tailrl_kernels.integrations.trl import RLCPRTrainer

from ..processes import on_ranks
from . import tiny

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


def trainer_for(folder, config=None, reward_funcs=None, **options):
    args = trl.GRPOConfig(str(folder), **SETTINGS | (config or {}))
    options = {"train_dataset": SUMS, "marker": tiny.MARKER, **options}
    return RLCPRTrainer(
        tiny.model(), reward_funcs, args, processing_class=tiny.tokenizer(), **options
    )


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
    with mock.patch.object(trainer, "_batch_advantages", wraps=trainer._batch_advantages) as seen:
        trainer.train()
    assert len(seen.call_args_list) == 5
    for call, wanted in zip(seen.call_args_list, expected, strict=True):
        pairs = [
            (got, want)
            for got, want in zip(call.args[0][:, 0].tolist(), wanted, strict=True)
            if want
        ]
        assert [got for got, _ in pairs] == pytest.approx([want for _, want in pairs], rel=1e-3)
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
    assert 0 < trainer.evaluate()["eval_rewards/posterior/mean"] < 1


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
@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_reaches_the_same_weights(tmp_path, lora):
    check_resuming(
        tmp_path, {}, peft_config=LoraConfig(r=2, target_modules=["v_proj"]) if lora else None
    )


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
            trainer.get_train_dataloader()
            assert measured.call_count == count


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"answer_column": "solution"}, "answer_column must be one of"),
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
