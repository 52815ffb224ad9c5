"""Runs Axolotl's own command with the plug-in, on a CPU. `make test-releases` installs Axolotl."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM

from .. import exact
from ..lm import tiny
from .attached import RATE, SIZE, SUMS, check_gradient, score, tailrl

MODULE = "python_tests.integrations.axolotl_job"
BATCHES = []


def reward(prompts, completion_ids, **_):
    BATCHES.append((None, prompts, completion_ids))
    return [*map(score, completion_ids)]


def train(folder, **changes):
    """Trains one step from a YAML file, and returns the model that is saved."""
    from axolotl.cli.train import do_cli

    of_trl = {"reward_funcs": [f"{MODULE}.reward"], "num_generations": SIZE}
    settings = {
        "plugins": ["tailrl_kernels.integrations.axolotl.TailRLPlugin"],
        "rl": "grpo",
        "trl": of_trl | {"max_completion_length": 12} | changes.pop("trl", {}),
        "base_model": str(folder / "model"),
        "datasets": [{"path": str(folder / "sums.parquet"), "ds_type": "parquet"}],
        "dataset_num_proc": 1,
        "skip_prepare_dataset": True,
        "output_dir": str(folder / "out"),
        "micro_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "max_steps": 1,
        "save_steps": 1,
        "optimizer": "sgd",
        "learning_rate": RATE,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "max_grad_norm": 1e9,
        "bf16": False,
        "fp16": False,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | changes))
    BATCHES.clear()
    do_cli(str(folder / "config.yaml"))
    return AutoModelForCausalLM.from_pretrained(folder / "out")


def main(folder):
    tiny.model().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    SUMS.to_parquet(folder / "sums.parquet")

    check_gradient(train(folder), *BATCHES, tailrl)
    history = json.loads((folder / "out/checkpoint-1/trainer_state.json").read_text())
    first = history["log_history"][0]
    assert first["tailrl/best_of_1"] == pytest.approx(first["reward"])
    assert (folder / "out/_tailrl_rewards.jsonl").exists()

    model = train(folder, tailrl={"estimator": "pkpo", "estimator_options": {"k": 2}})
    check_gradient(model, *BATCHES, lambda rewards, _: exact.pkpo_advantage(rewards, 2, True))

    for changes, cause in [
        ({"tailrl": {"estimater": "pkpo"}}, "Did you mean 'estimator'"),
        ({"trl": {"use_data_producer": True}}, "asynchronous trainer"),
        ({"rl": "dpo"}, "needs `rl: grpo`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            train(folder, **changes)
    print("Axolotl trained with TailRL's gradient.")


if __name__ == "__main__":
    sys.modules[MODULE] = sys.modules[__name__]  # Axolotl imports the reward by its name.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(Path(scratch))
