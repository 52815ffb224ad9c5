"""What an adapter adds to a step of training, on 512 groups of 8 rollouts and one thread.

The trainers' own work is left out, so the time is all that the adapter adds: grouping, the
advantages, Best-of-k, the other metrics and TRL's log of rewards. Replies have one token where a
trainer wants advantages for each token, since `broadcast_to_tokens` has a benchmark of its own.
"""

import statistics
import sys
import tempfile
import timeit
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tailrl_kernels import tailrl_advantage
from tailrl_kernels.integrations import lists, skyrl, slime
from tailrl_kernels.integrations._verl import batch as verl
from tailrl_kernels.integrations.trl import TailRLTrainer

from .report import markdown

GROUPS, SIZE = 512, 8


def _trainer(folder: str, functions: int, **options: Any) -> TailRLTrainer:
    """Returns a trainer around the smallest model. Nothing is generated with it."""
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    sizes: dict[str, Any] = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=GROUPS * SIZE,
        num_generations=SIZE,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    return TailRLTrainer(
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, vocab_size=4, **sizes)),
        [lambda **_: []] * functions,
        config,
        train_dataset=Dataset.from_dict({"prompt": ["?"] * GROUPS}),
        processing_class=tokenizer,
        **options,
    )


def _trl_step(scores: torch.Tensor, **options: Any) -> float:
    """Returns the seconds that the trainer's hooks take for these scores."""
    inputs = [{"prompt": f"Question {i // SIZE}"} for i in range(len(scores))]
    tokens = [[1] * (1 + i * i % 97) for i in range(len(scores))]
    padded = torch.ones(len(tokens), 97, dtype=torch.int64)

    def score(trainer: Any, inputs: Any) -> dict[str, Any]:
        trainer._generate(inputs)
        trainer._calculate_rewards(inputs, inputs, inputs, tokens)
        return {"advantages": scores[:, 0], "completion_ids": padded}

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(folder, scores.shape[1], **options)
        trainer.model.train()
        with mock.patch.multiple(
            trl.GRPOTrainer,
            _generate=lambda self, prompts: (tokens, tokens, None),
            _calculate_rewards=lambda *_: scores,
            _generate_and_score_completions=score,
        ):
            return _seconds(partial(trainer._generate_and_score_completions, inputs))


def _verl_step(rewards: torch.Tensor) -> float:
    """Returns the seconds for a batch of verl's default trainer, whose rows have keys of text."""
    uids = np.array([str(uuid.UUID(int=i // SIZE)) for i in range(len(rewards))], dtype=object)
    tensors = {"token_level_rewards": rewards[:, None], "response_mask": torch.ones(len(uids), 1)}
    call = {
        "data": SimpleNamespace(batch=tensors, non_tensor_batch={"uid": uids}),
        "batch_keys": [f"{uid}_{i % SIZE}_0" for i, uid in enumerate(uids)],
        "config": {},
    }
    verl.current_step.set(verl.Step(is_padding=torch.zeros(len(uids), dtype=torch.bool)))
    return _seconds(partial(verl.compute, "tailrl", True, call, original=dict))


class _SkyRLTrainer:
    """Calls the adapter as SkyRL's trainer does."""

    def __init__(self) -> None:
        self.all_metrics: dict[str, float] = {}
        self.cfg = SimpleNamespace(
            generator=SimpleNamespace(n_samples_per_prompt=SIZE),
            trainer=SimpleNamespace(train_batch_size=GROUPS),
        )
        self.uids = np.array([str(i // SIZE) for i in range(GROUPS * SIZE)], dtype=object)
        self.mask = torch.ones(GROUPS * SIZE, 1)

    def compute_advantages_and_returns(self, rewards: torch.Tensor) -> None:
        settings = {"estimator": "tailrl", "options": None, "rlcpr": False}
        skyrl._estimate(settings, rewards[:, None], self.mask, self.uids)


@dataclass
class _SlimeSample:
    """The fields of slime's sample that the adapter reads."""

    group_index: int
    reward: float
    effective_response_length: int = 1
    rollout_id: int | None = None
    remove_sample: bool = False

    def get_reward_value(self, args: Any) -> float:
        return self.reward


class _SlimeManager:
    """Calls the adapter as slime's rollout manager does."""

    rollout_id = 0

    def _post_process_rewards(self, samples: list[_SlimeSample]) -> None:
        args = SimpleNamespace(n_samples_per_prompt=SIZE, calculate_per_token_loss=True)
        slime.advantages(args, samples)


def _slime_step(rewards: torch.Tensor) -> float:
    """Returns the seconds for slime's list of samples."""
    samples = [_SlimeSample(i // SIZE, reward) for i, reward in enumerate(rewards.tolist())]
    loggers: dict[str, Any] = {
        "slime.utils.logging_utils": SimpleNamespace(log=lambda *_, step_key: None),
        "slime.utils.metric_utils": SimpleNamespace(compute_rollout_step=lambda *_: 0),
    }
    with mock.patch.dict(sys.modules, loggers):
        return _seconds(partial(_SlimeManager()._post_process_rewards, samples))


def _seconds(call: Callable[[], Any]) -> float:
    """Returns the median time of a call."""
    return statistics.median(timeit.repeat(call, number=1, repeat=200))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    scores = torch.rand(GROUPS * SIZE, 2) / 2
    with_nones = scores.where(torch.rand_like(scores) < 0.9, torch.nan)
    flat = scores[:, 0].contiguous()
    dense = flat.reshape(GROUPS, SIZE)
    times = {
        "`tailrl_advantage` alone": _seconds(partial(tailrl_advantage, dense)),
        "`TailRLTrainer`, two reward functions": _trl_step(scores),
        "the same, where a tenth of the scores are `None`": _trl_step(with_nones),
        "the same, with the length penalty": _trl_step(scores, rlcpr=True),
        "verl": _verl_step(flat),
        "SkyRL": _seconds(partial(_SkyRLTrainer().compute_advantages_and_returns, flat)),
        "slime": _slime_step(flat),
        "`lists.advantages` of an array": _seconds(partial(lists.advantages, dense.numpy())),
        "`lists.advantages` of lists": _seconds(partial(lists.advantages, dense.tolist())),
    }
    kernel = next(iter(times.values()))
    rows = [[name, f"{1000 * x:.2f} ms", f"{x / kernel:.0f}"] for name, x in times.items()]
    print(markdown([f"{GROUPS} groups of {SIZE}", "time", "as a multiple of the first"], rows))


if __name__ == "__main__":
    main()
