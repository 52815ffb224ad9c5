"""What an adapter adds to a step of training, on 512 groups of 8 rollouts and one thread.

TRL's own work is replaced by its recorded results, so the time is all that TailRLTrainer adds:
grouping, the advantages, Best-of-k and the other metrics.
"""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tailrl_kernels import tailrl_advantage
from tailrl_kernels.integrations import lists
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

    def score(trainer: Any, inputs: Any) -> dict[str, Any]:
        trainer._generate(inputs)
        trainer._calculate_rewards(inputs, inputs, inputs, tokens)
        return {"advantages": None}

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


def _seconds(call: Callable[[], Any]) -> float:
    """Returns the median time of a call."""
    return statistics.median(timeit.repeat(call, number=1, repeat=200))


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    scores = torch.rand(GROUPS * SIZE, 2) / 2
    with_nones = scores.where(torch.rand_like(scores) < 0.9, torch.nan)
    dense = scores[:, 0].reshape(GROUPS, SIZE).contiguous()
    times = {
        "`tailrl_advantage` alone": _seconds(partial(tailrl_advantage, dense)),
        "`TailRLTrainer`, two reward functions": _trl_step(scores),
        "the same, where a tenth of the scores are `None`": _trl_step(with_nones),
        "the same, with the length penalty": _trl_step(scores, rlcpr=True),
        "`lists.advantages` of an array": _seconds(partial(lists.advantages, dense.numpy())),
        "`lists.advantages` of lists": _seconds(partial(lists.advantages, dense.tolist())),
    }
    kernel = next(iter(times.values()))
    rows = [[name, f"{1000 * x:.2f} ms", f"{x / kernel:.0f}"] for name, x in times.items()]
    print(markdown([f"{GROUPS} groups of {SIZE}", "time", "as a multiple of the first"], rows))


if __name__ == "__main__":
    main()
