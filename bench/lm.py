"""Peak memory of tailrl_kernels.lm at 4,096 tokens and a vocabulary of 152k.

The model is random and shallow, so that logits are what there is to save.
"""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

from tailrl_kernels import lm

from .report import markdown
from .timing import peak_bytes

TOKENS, VOCABULARY = 4096, 152_064


def main() -> None:
    words = Tokenizer(
        models.WordLevel({str(i) if i != 9 else "}": i for i in range(VOCABULARY)}, "0")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, **sizes, **heads))
    ids = torch.randint(1, VOCABULARY, (1, TOKENS))
    calls: dict[str, Any] = {
        "answer_posteriors": lambda: lm.answer_posteriors(
            model, tokenizer, ids.tolist(), ["1 2"], ["3 4 5"]
        ),
        "with score=joint": lambda: lm.answer_posteriors(
            model, tokenizer, ids.tolist(), ["1 2"], ["3 4 5"], score="joint"
        ),
        "direct_entropies": lambda: lm.direct_entropies(
            model, tokenizer, ids.tolist(), progress=False
        ),
        "a plain forward pass": torch.no_grad()(lambda: model(ids)),
    }
    peaks = {name: round(peak_bytes(call, "cpu") / 2**20) for name, call in calls.items()}
    print(markdown(["one rollout", *peaks], [["peak, MiB", *map(str, peaks.values())]]))
    Path("bench/results/lm.json").write_text(json.dumps({"MiB": peaks}, indent=1) + "\n")


if __name__ == "__main__":
    main()
