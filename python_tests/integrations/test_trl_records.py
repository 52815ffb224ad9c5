"""What the trainers' log records, in real runs of a tiny model."""

import errno
import json
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset, concatenate_datasets
from PIL import Image
from transformers import AutoModelForCausalLM

from tailrl_kernels._reward_log import FILE, prompt_hash
from tailrl_kernels.evaluation import evaluate_logs, read_log
from tailrl_kernels.integrations._trl.weights import fingerprint
from tailrl_kernels.integrations.trl import TailRLTrainer

from ..lm import tiny

pytestmark = pytest.mark.filterwarnings("ignore:in .*(Not read|evaluated|same prompt)")

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
SETTINGS |= {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "save_steps": 2}
SETTINGS |= {"learning_rate": 0.01, "logging_steps": 1}
SUMS = Dataset.from_dict({"prompt": [f"{i}+1?" for i in range(12)], "number": range(12)})


def lines_of(folder):
    lines = Path(folder, FILE).read_text().splitlines()
    return [json.loads(line) for line in lines if line.endswith("}")]


def length(completion_ids, **_):
    return [len(set(ids)) / 6 for ids in completion_ids]


def correct(number, **_):
    """Every fourth problem is solved, in the first of its four rollouts."""
    return [float(x % 4 == 0 and i % 4 == 0) for i, x in enumerate(number)]


def constant(value):
    return lambda prompts, **_: [value] * len(prompts)


def make(folder, rewards=length, dataset=SUMS, model=None, kind=TailRLTrainer, **settings):
    config = trl.GRPOConfig(str(folder), **SETTINGS | settings)
    model = tiny.model() if model is None else model
    return kind(model, rewards, config, dataset, dataset, processing_class=tiny.tokenizer())


def test_each_function_of_a_whole_evaluation(tmp_path):
    make(tmp_path, [length, correct], reward_weights=[0.5, 0.25], log_completions=True).evaluate()
    assert evaluate_logs(tmp_path, reward="correct", ks=[1, 4]).result.mean.tolist() == [
        1 / 16,
        1 / 4,
    ]
    weighted = read_log(tmp_path, weights={"length": 0.5, "correct": 0.25})
    assert weighted.rewards.tolist() == pytest.approx(read_log(tmp_path).rewards.tolist())
    with pytest.raises(ValueError, match=r"the log has \['length', 'correct'\]"):
        read_log(tmp_path, reward="corect")


def test_problems_that_a_function_skips_are_counted(tmp_path):
    def few(number, **_):
        return [0.5 if x < 2 else None for x in number]

    make(tmp_path, [length, few]).evaluate()
    report = evaluate_logs(tmp_path, reward="few", bounds=(0, 1))
    assert "40 of 48 rollouts, and 10 of 12 problems" in report.read[0]


@pytest.mark.parametrize("settings", [{}, {"dataloader_num_workers": 1}, {"num_iterations": 2}])
def test_the_rows_are_those_that_the_reward_function_saw(tmp_path, settings):
    seen = []

    def watched(number, completion_ids, **columns):
        assert not any("tailrl" in name for name in columns)
        seen.append(number[::4])
        return length(completion_ids)

    make(tmp_path, watched, **settings).train()
    resumed = make(tmp_path, watched, max_steps=9, **settings)
    resumed.train(True)
    resumed.evaluate()
    logged = [row for line in lines_of(tmp_path) for row in line.get("rows", ())]
    assert logged == [row for rows in seen for row in rows]


def test_rows_are_known_where_unused_columns_are_removed(tmp_path):
    def watched(prompts, **columns):
        assert "number" not in columns
        return [0.0] * len(prompts)

    make(tmp_path, watched, remove_unused_columns=True).evaluate()
    (line,) = lines_of(tmp_path)
    assert line["prompts"] == [prompt_hash(SUMS[row]["prompt"]) for row in line["rows"]]


def test_twelve_pictures_with_two_questions(tmp_path):
    def solved(picture, **_):
        return [float(x.getpixel((0, 0)) % 2 == 0 and i % 4 < 3) for i, x in enumerate(picture)]

    pictures = [Image.new("L", (2, 2), shade) for shade in range(12)]
    dataset = Dataset.from_dict({"prompt": ["1?"] * 6 + ["2?"] * 6, "picture": pictures})
    make(tmp_path / "a", solved, dataset).evaluate()
    make(tmp_path / "b", solved, dataset.shuffle(seed=1), seed=7).evaluate()
    assert evaluate_logs(tmp_path / "a", ks=[4]).result.mean.tolist() == [0.5]
    one, two = (read_log(tmp_path / name) for name in "ab")
    pairs = [Counter(zip(x.problem_ids, x.rewards.tolist(), strict=True)) for x in (one, two)]
    assert pairs[0] == pairs[1]

    # With one rollout a row, pictures stay apart, and copies of the set give Pass@k.
    for copies in (1, 4):
        stored = concatenate_datasets([dataset] * copies)
        make(tmp_path / f"{copies}", solved, stored, num_generations_eval=1).evaluate()
        assert f"12 groups of {copies} rollouts" in evaluate_logs(tmp_path / f"{copies}").read[0]


def test_a_second_benchmark_does_not_replace_the_first(tmp_path):
    trainer = make(tmp_path, correct)
    trainer.evaluate(SUMS.select(range(4)))
    trainer.evaluate(SUMS.select(range(3, 11)).map(lambda row: {"number": 4}))
    with pytest.raises(ValueError, match=r"several datasets .* on 4 rows.* on 8 rows") as refusal:
        evaluate_logs(tmp_path)
    labels = re.findall(r"dataset=(\w+)", str(refusal.value))
    scores = [evaluate_logs(tmp_path, where={"dataset": x}).result.mean[-1] for x in labels]
    assert scores == [0.25, 1]


@pytest.mark.parametrize("saved", ["run/checkpoint-2", "run/checkpoint-4", "final"])
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_trained_model_is_evaluated_at_its_own_step(tmp_path, saved, with_lora):
    run = tmp_path / "run"
    model = tiny.model()
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    make(run, constant(0.25), model=model).evaluate()
    trainer = make(
        run, model=model, max_steps=4, save_strategy="no" if saved == "final" else "steps"
    )
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    if with_lora:
        loaded = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / saved, is_trainable=True)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / saved, dtype=torch.bfloat16)
    make(run, constant(0.75), model=loaded).evaluate()
    log = read_log(run, split="eval")
    found = dict(zip(log.steps.tolist(), log.rewards.tolist(), strict=True))
    assert found == {0: 0.25, 2 if saved.endswith("2") else 4: 0.75}


def test_checkpoints_that_are_evaluated_into_another_folder(tmp_path):
    make(tmp_path / "run", max_steps=4).train()
    for step in (4, 2):
        checkpoint = str(tmp_path / f"run/checkpoint-{step}")
        make(tmp_path / "scores", constant(step / 4), model=checkpoint).evaluate()
    report = evaluate_logs(tmp_path / "scores", reach=[0.5, 1], bounds=(0, 1))
    assert (report.steps, "checkpoint-4'" in report.read[0]) == ([[2], [4]], True)


def test_models_that_the_run_never_had_must_be_chosen(tmp_path):
    for reward in (0.25, 0.75):
        model = tiny.model()
        model.lm_head.weight.data += reward
        make(tmp_path, constant(reward), model=model).evaluate()
    with pytest.raises(ValueError, match="several checkpoints were evaluated") as refusal:
        read_log(tmp_path)
    labels = re.findall(r"checkpoint=(\w+)", str(refusal.value))
    assert [read_log(tmp_path, where={"checkpoint": x}).rewards[0] for x in labels] == [0.25, 0.75]


def test_the_best_model_is_evaluated_at_its_own_step(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_tailrl/best_of_1"}

    def falling(completion_ids, trainer_state, **_):
        return [x / 100 + 1 / (2 + trainer_state.global_step) for x in length(completion_ids)]

    trainer = make(tmp_path, falling, max_steps=4, eval_strategy="steps", eval_steps=2, **best)
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    assert read_log(tmp_path, split="test").steps.unique().tolist() == [2]


def test_a_resume_after_a_start_that_forgot_to(tmp_path):
    make(tmp_path, constant(0.25), max_steps=4).train()
    make(tmp_path, constant(0.5), max_steps=1, save_strategy="no").train()
    make(tmp_path, constant(0.75), max_steps=5).train(True)
    assert read_log(tmp_path).rewards[::8].tolist() == [0.25] * 4 + [0.75]


def test_a_full_disk_costs_one_line(tmp_path):
    real_open = Path.open

    def fills_up(path, mode="r", *arguments, **keywords):
        if path.name == FILE and trainer.state.global_step == 1:
            with real_open(path, "ab") as file:
                file.write(b'{"version": 2, "split": "tr')
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **keywords)

    trainer = make(tmp_path, max_steps=3)
    with mock.patch.object(Path, "open", fills_up), pytest.warns(UserWarning, match="No space"):
        trainer.train()
    assert read_log(tmp_path).steps.unique().tolist() == [1, 3]


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("batch", [48, 16])
def test_a_plain_grpo_run_pairs_with_ours(tmp_path, as_chat, batch):
    """TRL keeps as many of an evaluation's last rows as a batch of training has."""
    dataset = SUMS
    if as_chat:
        dataset = SUMS.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    for kind, reward in ((TailRLTrainer, 1.0), (trl.GRPOTrainer, 0.25)):
        settings = {
            "log_completions": kind is trl.GRPOTrainer,
            "per_device_train_batch_size": batch,
        }
        trainer = make(tmp_path / kind.__name__, constant(reward), dataset, kind=kind, **settings)
        trainer.train()
        trainer.evaluate()
    runs = tmp_path / "TailRLTrainer", tmp_path / "GRPOTrainer"
    report = evaluate_logs(*runs, split="eval")
    assert report.result.difference.tolist() == [0.75] * 3
    assert f"{batch // 4} groups of 4" in report.read[1]
    assert ("8 of its 12 problems" in report.read[0]) == (batch == 16)


def test_a_prompt_with_an_image_has_one_hash_in_both_logs(tmp_path):
    prompt = [{"role": "system", "content": "Look."}, {"role": "user", "content": "What is it?"}]
    prepared = trl.data_utils.prepare_multimodal_messages(prompt, images=[Image.new("L", (2, 2))])
    logged = trl.trainer.utils.strip_images_from_messages(prepared)
    table = {"prompt": [logged] * 2, "completion": ["a", "b"], "correct": [1.0, 0.0]}
    Dataset.from_dict(table, on_mixed_types="use_json").to_parquet(
        tmp_path / "completions_00001.parquet"
    )
    assert read_log(tmp_path).problem_ids == [prompt_hash(prompt)] * 2


def test_the_fingerprint_sees_one_weight_and_no_cast():
    model, accelerator = tiny.model(), Accelerator(cpu=True)
    before = fingerprint(model, accelerator)
    assert fingerprint(model.bfloat16(), accelerator) == before
    model.lm_head.weight.data[3, 3] *= 1.02
    assert fingerprint(model, accelerator) != before


def test_the_fingerprint_survives_what_trl_does_to_an_adapter():
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model, accelerator = peft.get_peft_model(tiny.model(), lora).bfloat16(), Accelerator(cpu=True)
    before = fingerprint(model, accelerator)
    model.merge_adapter()  # As before each update of vLLM.
    model.unmerge_adapter()
    model.add_adapter("ref", lora)
    assert fingerprint(model, accelerator) == before
