"""RLCPRTrainer with a sharded model on two gloo ranks, against one process.

accelerate shards only on GPUs, so the ranks tell it that they are such a job, on the CPU.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState

from tailrl_kernels import lm
from tailrl_kernels.integrations._trl.weights import shard
from tailrl_kernels.integrations.trl import RLCPRTrainer

from ..lm import tiny
from ..processes import on_ranks
from .test_trl_records import lines_of
from .test_trl_rlcpr import SUMS, trainer_for

# Long enough for a group to share them.
PROMPTS = SUMS.map(lambda row: {"prompt": "abc " * 9 + row["prompt"]})
ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def run(folder, config):
    """Trains on replies that depend only on the prompt. Returns what each step drew and earned."""

    def roll_out(prompts, _):
        ids = [tiny.ids(prompt) for prompt in prompts]
        replies = [["a b[1]", "c" * len(row)][i % 2] for i, row in enumerate(ids)]
        return {"prompt_ids": ids, "completion_ids": [*map(tiny.ids, replies)], "logprobs": None}

    config = {"max_steps": 4, "optim": "sgd", "max_grad_norm": 0.0, "learning_rate": 0.5, **config}
    trainer = trainer_for(folder, config, train_dataset=PROMPTS, rollout_func=roll_out)
    monitor = trainer._tailrl.monitor
    with mock.patch.object(monitor, "add_training_batch", wraps=monitor.add_training_batch) as seen:
        trainer.train()
    batches = [call.args[0] for call in seen.call_args_list]
    return trainer, {
        "entropies": trainer._retention.entropies,
        "draws": torch.tensor([[x.row for x in batch.problems] for batch in batches]),
        "rewards": torch.stack([batch.rewards for batch in batches]),
    }


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("fsdp1", marks=pytest.mark.extended),
        pytest.param("fsdp2", marks=pytest.mark.extended),
        pytest.param("zero3", marks=pytest.mark.slow),
    ],
)
def test_a_sharded_model_gives_the_rewards_and_draws_of_one_process(tmp_path, kind):
    if kind == "zero3" and not find_spec("deepspeed"):
        pytest.skip("make test-manual installs DeepSpeed")
    _, expected = run(tmp_path / "alone", {})
    torch.save(expected, tmp_path / "expected.pt")
    assert on_ranks(2, __name__, tmp_path, kind).stdout.count("rank finished") == 2


def test_zero_3_must_be_allowed_to_gather_the_weights(tmp_path):
    with (
        mock.patch.object(RLCPRTrainer, "_uses_zero_3", return_value=True),
        pytest.raises(ValueError, match="ds3_gather_for_generation=False rules out"),
    ):
        trainer_for(tmp_path, {"ds3_gather_for_generation": False})


def check_sharded(folder, kind):
    state = PartialState(cpu=True, backend="gloo")
    state.device = torch.device("cpu")  # Not "cpu:0", which no tensor is on.
    config = {"ddp_backend": "gloo", "per_device_train_batch_size": 2}
    if kind == "zero3":
        os.environ |= {"ACCELERATE_USE_DEEPSPEED": "true", "DS_ACCELERATOR": "cpu"}
        state.distributed_type = DistributedType.DEEPSPEED
        config["deepspeed"] = ZERO_3
    else:
        state.distributed_type = DistributedType.MULTI_GPU
        config["fsdp"] = True
        config["fsdp_config"] = {"version": int(kind[-1]), "sync_module_states": False}
    config["accelerator_config"] = {"use_configured_state": True}

    expected = torch.load(folder / "expected.pt")
    trainer, found = run(folder / "sharded", config)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    held, whole = (
        sum(shard(weights).numel() for weights in model.parameters())
        for model in (trainer.model, tiny.model())
    )
    assert held < 0.9 * whole
    assert trainer.evaluate(PROMPTS)["eval_rlcpr/answered_share"] == 0.5

    # The log knows the model at the start as one process does, and the evaluation is of the last.
    if state.is_main_process:
        alone, lines = (lines_of(folder / name) for name in ("alone", "sharded"))
        assert lines[0] == alone[0]
        assert lines[0]["fingerprint"] != lines[-2]["fingerprint"]
        assert lines[-2]["fingerprint"] == lines[-1]["model"]["fingerprint"]

    # Another run finds the entropies of the same shards. DeepSpeed allows one run in a process.
    if kind != "zero3":
        with mock.patch.object(lm, "direct_entropies", side_effect=AssertionError("measured")):
            assert run(folder / "sharded", config)[1]["draws"].equal(expected["draws"])


if __name__ == "__main__":
    check_sharded(Path(sys.argv[1]), sys.argv[2])
    print("rank finished", flush=True)
    torch.distributed.barrier()
    os._exit(0)  # FSDP's model keeps gloo's threads alive, and they can abort an orderly exit.
