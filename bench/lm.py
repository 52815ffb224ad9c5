"""What tailrl_kernels.lm costs: the time of scoring, the passes for entropies, and peak memory."""

import argparse
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)

from tailrl_kernels import lm

from .report import markdown
from .timing import peak_bytes, time_in_turn

TOKENS, VOCABULARY = 4096, 152_064
GROUPS, ROLLOUTS = 2, 16
# The tokens of a prompt, and the acceptable answers.
SCORING = {
    "prompts of 300 tokens": (300, ["25"]),
    "prompts of 60, three answers": (60, ["25", "twenty-five", "5^2"]),
}
_ROWS_AT_ONCE = 8  # As answer_posteriors has by default.
_WORDS = "the sum of both numbers is then added to what we found so far and we check it"


@contextmanager
def _passes(model: Any) -> Iterator[list[int]]:
    """Yields a list that gains the number of tokens, padding included, of each forward pass."""
    sizes: list[int] = []
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel())):
        yield sizes


def _distinct_tokens(rows: Sequence[Sequence[int]]) -> int:
    """Counts the tokens of rows, where a start that several share counts once."""
    return len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})


@torch.no_grad()
def _plain_passes(model: Any, rows: list[tuple[list[int], int]], all_logits: bool) -> list[float]:
    """RLPR's way: a forward pass over each row, whose last tokens are a reference and its closing.

    The rows are batched by length. Without `all_logits`, only the last positions get logits.
    """
    chances = [0.0] * len(rows)
    order = sorted(range(len(rows)), key=lambda i: len(rows[i][0]))
    for first in range(0, len(order), _ROWS_AT_ONCE):
        batch = {i: rows[i] for i in order[first : first + _ROWS_AT_ONCE]}
        width = max(len(ids) for ids, _ in batch.values())
        start = 0 if all_logits else min(len(ids) - count - 1 for ids, count in batch.values())
        padded = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in batch.values()])
        logits = model(padded, use_cache=False, logits_to_keep=width - start).logits
        for row, (i, (ids, count)) in zip(logits, batch.items(), strict=True):
            # As the score "mean", which leaves out the closing.
            before = row[len(ids) - count - 1 - start : len(ids) - 2 - start].softmax(-1)
            chances[i] = before[range(count - 1), ids[-count:-1]].mean().item()
    return chances


def _scoring(model: Any, tokenizer: Any, length: int, answers: list[str]) -> dict[str, float]:
    """Counts and times the scoring of replies of 50 to 150 tokens."""
    draw = random.Random(0)

    def text(words: int) -> str:
        """Returns words that are a token each."""
        return "".join(f" {word}" for word in draw.choices(_WORDS.split(), k=words))

    prompts = [x for _ in range(GROUPS) for x in [tokenizer.encode(text(length))] * ROLLOUTS]
    reasonings = [text(draw.randint(50, 150)) + " \\boxed{" for _ in prompts]
    replies = [tokenizer.encode(reasoning + "24}") for reasoning in reasonings]
    rows = [
        (prompt + tokenizer.encode(f"{reasoning}{answer}}}"), len(tokenizer.encode(answer)) + 1)
        for prompt, reasoning in zip(prompts, reasonings, strict=True)
        for answer in answers
    ]
    ours = partial(
        lm.answer_posteriors, model, tokenizer, prompts, replies, [answers] * len(prompts)
    )
    calls: dict[str, Callable[[], Any]] = {
        "ours": ours,
        "plain": partial(_plain_passes, model, rows, all_logits=True),
        "plain, last logits": partial(_plain_passes, model, rows, all_logits=False),
    }
    expected = torch.tensor(calls["plain, last logits"]()).view(len(prompts), -1).amax(1)
    torch.testing.assert_close(ours(score="mean"), expected, rtol=1e-3, atol=0)
    distinct = _distinct_tokens([ids[:-1] for ids, _ in rows])
    with _passes(model) as sizes:
        ours()
    seconds = time_in_turn(calls, "cpu", rounds=2)
    return {
        "tokens over distinct": sum(sizes) / distinct,
        "plain tokens over distinct": sum(len(ids) - 1 for ids, _ in rows) / distinct,
        **seconds,
    }


def _shallow_model() -> tuple[Any, Any]:
    """Returns a random model of two layers with a large vocabulary, and its tokenizer."""
    names = {str(i) if i != 9 else "}": i for i in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(names, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, **sizes, **heads))
    return model, PreTrainedTokenizerFast(tokenizer_object=words)


def _entropy_passes(model: Any, tokenizer: Any) -> int:
    """Counts the forward passes for 512 prompts of 20 to 400 tokens, with 4 new tokens each."""
    draw = random.Random(0)
    prompts = [draw.choices(range(10, VOCABULARY), k=draw.randint(20, 400)) for _ in range(512)]
    with _passes(model) as sizes:
        lm.direct_entropies(model, tokenizer, prompts, max_new_tokens=4, progress=False)
    return len(sizes)


def _peaks(model: Any, tokenizer: Any) -> dict[str, int]:
    """Returns the peak memory in MiB for a prompt of 4,096 tokens."""
    ids = torch.randint(1, VOCABULARY, (1, TOKENS))
    score = partial(lm.answer_posteriors, model, tokenizer)
    score([[1]], ["1"], ["3"])  # It indexes the vocabulary, once for a tokenizer.
    replies = [f"1 {i}" for i in range(10, 10 + ROLLOUTS)]
    calls: dict[str, Callable[[], Any]] = {
        "answer_posteriors": lambda: score(ids.tolist(), ["1 2"], ["3 4 5"]),
        "for a group of 16": lambda: score(ids.tolist() * ROLLOUTS, replies, ["3 4 5"] * ROLLOUTS),
        "direct_entropies": lambda: lm.direct_entropies(
            model, tokenizer, ids.tolist(), progress=False
        ),
        "a plain forward pass": torch.no_grad()(lambda: model(ids)),
    }
    return {name: round(peak_bytes(call, "cpu") / 2**20) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    torch.manual_seed(0)
    shallow = _shallow_model()
    peaks = _peaks(*shallow)
    print(markdown(["one prompt", *peaks], [["peak, MiB", *map(str, peaks.values())]]))
    passes = _entropy_passes(*shallow)
    print(f"\nThe entropies of 512 prompts take {passes} forward passes.\n")

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    scoring = {title: _scoring(model, tokenizer, *case) for title, case in SCORING.items()}
    rows = [
        [
            title,
            f"{found['tokens over distinct']:.2f} ({found['plain tokens over distinct']:.1f})",
            f"{found['ours']:.1f} s",
            *(
                f"{found[peer]:.1f} s, **{found[peer] / found['ours']:.1f}\N{MULTIPLICATION SIGN}**"
                for peer in ("plain", "plain, last logits")
            ),
        ]
        for title, found in scoring.items()
    ]
    head = ["tokens run, over the distinct ones", "ours", "RLPR's way", "… with the last logits"]
    print(markdown(["", *head], rows))
    results = {"MiB": peaks, "entropy passes": passes, "scoring": scoring}
    Path("bench/results/lm.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
