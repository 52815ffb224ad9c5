"""`tailrl-kernels evaluate`: which model is sampled, how often, and what is logged and printed."""

import json
import re
import shlex
import sys
from itertools import combinations
from statistics import fmean

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.trainer import grpo_trainer

from tailrl_kernels.__main__ import main
from tailrl_kernels.evaluation import evaluate_logs
from tailrl_kernels.integrations._trl.releases import trl_is_at_least

from ..lm import tiny
from ..processes import on_ranks
from .test_trl_launcher import LENGTH, refusal, write_config
from .test_trl_records import lines_of

HERE = "python_tests.integrations.test_trl_evaluate"
GREEDY = {"top_k": 1, "reward_funcs": [f"{HERE}.checksum"]}


def checksum(completion_ids, **_):
    return [hash(tuple(ids)) % 1024 / 1024 for ids in completion_ids]


def its_number(number, **_):
    return [x / 8 for x in number]


def unless_first(number, **_):
    return [None if x == 0 else 3.0 * x for x in number]


def greedy_scores(model):
    """What `checksum` gives the five test prompts, by transformers alone."""
    prompts = [torch.tensor([tiny.ids(f"{i}+1?")]) for i in range(5)]
    replies = [model.generate(x, max_new_tokens=6, do_sample=False)[0, 4:] for x in prompts]
    return checksum([reply.tolist() for reply in replies])


def scores_in(line):
    return [rewards[0] for _, rewards in sorted(zip(line["rows"], line["rewards"], strict=True))]


def evaluations_in(folder):
    return [line for line in lines_of(folder / "out") if line.get("split") == "eval"]


def evaluate(folder, *flags, splits=("test",), **settings):
    assert main(["evaluate", *write_config(folder, splits, **settings), *map(str, flags)]) == 0
    return evaluations_in(folder)


def table_in(text):
    return {int(k): float(x) for k, x in re.findall(r"^(\d+) +([-\d.]+) +\S+ to", text, re.M)}


def test_it_prints_the_curve_of_what_it_logs(tmp_path, capsys):
    [line] = evaluate(tmp_path, "--samples", 6, reward_funcs=LENGTH, disable_tqdm=False)
    out, err = capsys.readouterr()
    assert line["model"]["name"] == str(tmp_path / "model")
    assert len({x for group in line["rewards"] for x in group}) > 2
    exact = {
        k: fmean(max(x) for group in line["rewards"] for x in combinations(group, k))
        for k in (1, 2, 4, 6)
    }
    assert table_in(out) == pytest.approx(exact, abs=6e-4)
    assert "5 problems, with 6 samples of each" in out
    assert "30/30" in err
    assert main(shlex.split(out.splitlines()[-1])[1:]) == 0
    assert "5 groups of 6 rollouts" in capsys.readouterr().out


def check_groups(line, samples):
    """Each problem is there once, with its own samples alone."""
    assert sorted(line["rewards"]) == [[number / 8] * samples for number in range(5)]
    assert len(set(line["prompts"])) == 5


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("samples", "batch"), [(1, 8), (7, 4), (6, 4), (16, 4), (3, 64)])
def test_any_number_of_samples_goes_with_any_batch_size(tmp_path, samples, batch, streams):
    settings = {"per_device_eval_batch_size": batch, "dataset_streaming": streams}
    settings |= {"reward_funcs": [f"{HERE}.its_number"], "dataloader_drop_last": True}
    [line] = evaluate(tmp_path, "--samples", samples, **settings)
    check_groups(line, samples)


@pytest.mark.extended
def test_two_ranks_log_each_sample_once(tmp_path):
    settings = {"reward_funcs": [f"{HERE}.its_number"], "per_device_eval_batch_size": 4}
    flags = write_config(tmp_path, ("test",), ddp_backend="gloo", **settings)
    done = on_ranks(2, HERE, *flags, "--models", tmp_path / "model", tmp_path / "model")
    assert done.stdout.count("5 problems") == 6
    for line, samples in zip(evaluations_in(tmp_path), [6, 6, 6, 6, 1, 1], strict=True):
        check_groups(line, samples)


def test_a_subset_is_the_same_under_any_seed(tmp_path):
    for seed in (1, 2):
        lines = evaluate(tmp_path, "--problems", 3, reward_funcs=LENGTH, seed=seed)
    assert len(lines[0]["prompts"]) == 3
    assert set(lines[0]["prompts"]) == set(lines[1]["prompts"])
    assert [len(group) for group in lines[0]["rewards"]] == [4] * 3  # From num_generations.


def test_settings_of_training_ask_for_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    settings = {"push_to_hub": True, "report_to": "wandb", "deepspeed": "absent.json", "beta": 0.1}
    settings |= {"num_generations": 5, "generation_batch_size": 80, "rlcpr": True}
    settings |= {"eval_strategy": "steps", "load_best_model_at_end": True, "log_completions": True}
    [line] = evaluate(tmp_path, **settings, reward_funcs=[f"{HERE}.its_number"])
    check_groups(line, 5)
    assert [path.suffix for path in (tmp_path / "out").iterdir()] == [".jsonl"]


@pytest.mark.parametrize("uses_lora", [False, True])
def test_checkpoints_are_loaded_and_dated(tmp_path, capsys, uses_lora):
    settings = {"use_peft": uses_lora, "learning_rate": 0.05, "max_steps": 4}
    flags = write_config(tmp_path, ("train", "test"), reward_funcs=LENGTH, **settings)
    main(["train", *flags])
    folders = [tmp_path / x for x in ("model", "out/checkpoint-2", "out/checkpoint-4", "out")]
    lines = evaluate(tmp_path, "--models", *folders, **GREEDY, **settings)

    # transformers loads a LoRA folder with its base model.
    expected = [greedy_scores(AutoModelForCausalLM.from_pretrained(x)) for x in folders]
    assert len({*map(tuple, expected)}) == 3
    assert [*map(scores_in, lines)] == expected
    for step, scores in zip((0, 2, 4), expected, strict=False):
        assert evaluate_logs(tmp_path / "out", step=step).result.mean[0] == pytest.approx(
            fmean(scores)
        )

    # The commands that it suggests run.
    preview, compare = re.findall(r"^  tailrl-kernels (.*)", capsys.readouterr().out, re.M)
    assert main(shlex.split(preview)) == 0
    assert main([*shlex.split(compare), "--json"]) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found["difference"][0] == pytest.approx(fmean(expected[3]) - fmean(expected[0]))

    lines = evaluate(tmp_path, "--resume_from_checkpoint", "true", **GREEDY, **settings)
    assert scores_in(lines[-1]) == expected[2]


def save_adapter(folder, **options):
    base = tiny.model(seed=3)
    base.save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), config)
    model.save_pretrained(folder / "adapter")
    assert greedy_scores(model) != greedy_scores(base)
    return model


def test_an_adapter_brings_its_own_base_and_settings(tmp_path):
    model = save_adapter(tmp_path, lora_alpha=64)
    [line] = evaluate(tmp_path, "--model", tmp_path / "adapter", **GREEDY, use_peft=True, lora_r=8)
    assert scores_in(line) == greedy_scores(model)
    assert line["model"]["name"] == str(tmp_path / "adapter")


def test_an_adapter_that_lacks_weights_is_refused(tmp_path, capsys):
    save_adapter(tmp_path, lora_alpha=64)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(path.read_text().replace("v_proj", "q_proj"))
    flags = write_config(tmp_path, ("test",), reward_funcs=LENGTH)
    assert "does not fit" in refusal(capsys, "evaluate", *flags, "--model", tmp_path / "adapter")


def test_mistakes_are_found_before_any_sample(tmp_path, capsys):
    flags = ["evaluate", *write_config(tmp_path, reward_funcs=LENGTH)]
    assert "no split 'test'" in refusal(capsys, *flags)
    flags += ["--dataset_test_split", "train"]
    absent = tmp_path / "checkpoint-9"
    cause = refusal(capsys, *flags, "--models", tmp_path / "model", absent)
    assert f"there is no folder '{absent}'" in cause
    assert "has none" in refusal(capsys, *flags, "--resume_from_checkpoint", "true")
    assert "positive integer" in refusal(capsys, *flags, "--samples", 0)
    assert not (tmp_path / "out").exists()


def test_rlcpr_is_measured_by_exact_matches(tmp_path, capsys):
    marker = {"opening": "[", "closing": "]", "lead_in": "="}
    [line] = evaluate(tmp_path, "--samples", 6, trainer="rlcpr", marker=marker, retention=True)
    assert [len(group) for group in line["exact_matches"]] == [6] * 5
    assert all(0 <= x <= 1 for group in line["rewards"] for x in group)
    out = capsys.readouterr().out
    assert "matches the reference" in out
    assert table_in(out)[1] == pytest.approx(fmean(map(fmean, line["exact_matches"])), abs=1e-3)
    with pytest.raises(ValueError, match="the test split"):
        evaluate(tmp_path, trainer="rlcpr")


@pytest.mark.parametrize(
    ("bounds", "note"),
    [
        (None, "Not every reward function has reward_bounds"),
        ({"unless_first": [0, 20]}, "rewards from 0 to 20, by the trainer's reward_bounds"),
        ({"unless_first": [0, 10]}, "has 0 to 10 for 'unless_first', but its scores go from 3 to"),
    ],
)
def test_it_says_what_the_intervals_rest_on(tmp_path, capsys, bounds, note):
    evaluate(tmp_path, reward_funcs=[f"{HERE}.unless_first"], reward_bounds=bounds)
    out = capsys.readouterr().out
    assert table_in(out)[1] == 7.5
    assert note in " ".join(out.split())
    assert "as they have no reward: 4 samples" in " ".join(out.split())


class Engine:
    """Stands in for TRL's VLLMGeneration with a server: it has weights of its own."""

    started = 0

    def __init__(self, *, model, **_):
        Engine.started += 1
        self.model = model
        self.served = tiny.model(seed=9)
        self.return_sampling_mask = False

    def sleep(self):
        pass

    def sync_weights(self):
        self.served.load_state_dict(self.model.state_dict())

    def generate(self, prompts, num_generations, **_):
        replies = []
        for prompt in prompts[::num_generations]:
            ids = self.served.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
            replies += [ids[0, len(prompt) :].tolist()] * num_generations
        return prompts, replies, [[[0.0]] * len(ids) for ids in replies], None, None


@pytest.mark.skipif(not trl_is_at_least("1.20"), reason="the mock is of later releases' engine")
def test_one_vllm_engine_serves_each_model_in_turn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(grpo_trainer, "VLLMGeneration", Engine)
    monkeypatch.setattr(Engine, "started", 0)
    other = tiny.model(seed=4)
    tiny.tokenizer().save_pretrained(tmp_path / "other")
    other.save_pretrained(tmp_path / "other")
    flags = "--models", tmp_path / "model", tmp_path / "other", "--samples", 6
    settings = GREEDY | {"use_vllm": True, "vllm_mode": "server"}
    lines = evaluate(tmp_path, *flags, **settings)
    assert [*map(scores_in, lines)] == [greedy_scores(tiny.model()), greedy_scores(other)]
    assert all(len(set(group)) == 1 for line in lines for group in line["rewards"])
    assert Engine.started == 1

    other.config.rms_norm_eps = 0.1
    other.save_pretrained(tmp_path / "other")
    config = write_config(tmp_path, ("test",), **settings)
    assert "differ in rms_norm_eps" in refusal(capsys, "evaluate", *config, *flags)


def test_a_sampler_that_ends_in_training_mode_is_still_an_evaluation(tmp_path, monkeypatch):
    generate = grpo_trainer.GRPOTrainer._generate_single_turn

    def as_continuous_batching_does(self, *arguments, **keywords):
        result = generate(self, *arguments, **keywords)
        self.model.train()
        return result

    monkeypatch.setattr(
        grpo_trainer.GRPOTrainer, "_generate_single_turn", as_continuous_batching_does
    )
    [line] = evaluate(tmp_path, reward_funcs=[f"{HERE}.its_number"])
    check_groups(line, 4)


if __name__ == "__main__":
    for more in ("--samples 6", "--samples 6 --dataset_streaming", "--samples 1"):
        main(["evaluate", *sys.argv[1:], *more.split()])
