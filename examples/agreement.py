"""How often RLCPR's posterior puts a right reply above a wrong one of the same prompt.

The model is first shown three replies in one style of answer. An exact-match verifier, which knows
that style and shares no code with the library, judges pairs of written replies and sampled ones.
"""

import argparse
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrl_kernels import lm

from .agreement_cases import CASES, SHOWN, STYLES, Case

SCORES = ("mean", "closed", "joint")
SAMPLED_STYLES = (r"\boxed{\text{@}}", "<answer>\n@\n</answer>", "#### @", "**Answer: @**")
_LONGEST_SAMPLE = 48  # Tokens.


class Pair(NamedTuple):
    """A right and a wrong reply to one question."""

    kind: str
    case: Case
    right: str
    wrong: str


def _reply(case: Case, style: str, result: str) -> str:
    return f"{case.reasoning}\n{style}".replace("@", result)


def _chat(case: Case, style: str) -> list[dict[str, str]]:
    """Returns the question, after replies that show the style."""
    chat = []
    for shown in SHOWN:
        chat.append({"role": "user", "content": shown.question})
        chat.append({"role": "assistant", "content": _reply(shown, style, shown.answer)})
    return [*chat, {"role": "user", "content": case.question}]


def _pairs(kind: str, case: Case, style: str, replies: list[str]) -> Iterator[Pair]:
    """Yields each right reply with each wrong one, among those that answer in the style."""
    before, after = map(re.escape, style.split("@"))
    verdicts = {}
    for reply in replies:
        answers = re.findall(f"{before}(.+){after}", reply)
        if answers:
            verdicts[reply] = answers[-1].strip().lower() == case.answer.lower()
    for right, wrong in product(verdicts, verdicts):
        if verdicts[right] and not verdicts[wrong]:
            yield Pair(kind, case, right, wrong)


def written_pairs(style: str) -> list[Pair]:
    """Returns a pair for each case: its reasoning with the right result, and with a near miss."""
    return [
        pair
        for kind, cases in CASES.items()
        for case in cases
        for pair in _pairs(kind, case, style, [_reply(case, style, x) for x in case[2:]])
    ]


def sampled_pairs(model: Any, tokenizer: Any, style: str, samples: int) -> list[Pair]:
    """Returns the pairs among replies that the model samples at temperature 1."""
    pairs: list[Pair] = []
    for kind, cases in CASES.items():
        for case in cases:
            inputs = tokenizer.apply_chat_template(
                _chat(case, style),
                add_generation_prompt=True,
                return_tensors="pt",
                return_dict=True,
            )
            # The samples share the prompt's keys and values.
            cache = model(inputs.input_ids[:, :-1]).past_key_values
            cache.batch_repeat_interleave(samples)
            rows = model.generate(
                **{name: values.repeat(samples, 1) for name, values in inputs.items()},
                past_key_values=cache,
                do_sample=True,
                top_k=0,
                max_new_tokens=_LONGEST_SAMPLE,
            )
            new = rows[:, inputs.input_ids.shape[1] :]
            pairs += _pairs(
                kind, case, style, tokenizer.batch_decode(new, skip_special_tokens=True)
            )
    return pairs


def posteriors(model: Any, tokenizer: Any, style: str, pairs: list[Pair], **options: Any) -> Tensor:
    """Returns ``[pairs, 2]``: the posterior of the right reply, and of the wrong one."""
    rows = [(_chat(p.case, style), x, p.case.answer) for p in pairs for x in (p.right, p.wrong)]
    chats, replies, answers = zip(*rows, strict=True)
    found = lm.answer_posteriors(
        model, tokenizer, chats, replies, answers, marker=STYLES[style], **options
    )
    return found.view(-1, 2)


def _print_table(title: str, rows: dict[str, Tensor]) -> None:
    """Prints a row for each ``[pairs, scores, 2]`` tensor of posteriors."""
    print(f"\n| {title} | pairs | {' | '.join(SCORES)} |\n|{' --- |' * (len(SCORES) + 2)}")
    for name, found in rows.items():
        right, wrong = found.unbind(-1)
        ahead, far_ahead = ((right > lead * wrong).float().mean(0) for lead in (1, 2))
        cells = [f"{a:.0%} ({b:.0%})" for a, b in zip(ahead, far_ahead, strict=True)]
        print(f"| {name} | {len(found)} | {' | '.join(cells)} |")


def _report(model: Any, tokenizer: Any, title: str, by_style: dict[str, list[Pair]]) -> None:
    """Scores pairs, and prints the results for each style and for each kind of answer."""
    rows = {}
    for style, pairs in tqdm(by_style.items(), desc="Scoring", leave=False):
        if pairs:
            by_score = [posteriors(model, tokenizer, style, pairs, score=x) for x in SCORES]
            rows["`" + style.replace("@", "B").replace("\n", "⏎") + "`"] = torch.stack(by_score, 1)
    every = torch.cat(list(rows.values()))
    kinds = [pair.kind for pairs in by_style.values() for pair in pairs]
    rows |= {kind: every[[x == kind for x in kinds]] for kind in dict.fromkeys(kinds)}
    _print_table(title, rows | {"all": every})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=16, help="for each question and style")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    print("Pairs in which the right reply is ahead (and more than twice the wrong one):")
    _report(model, tokenizer, "written", {style: written_pairs(style) for style in STYLES})
    torch.manual_seed(0)
    sampled = {
        style: sampled_pairs(model, tokenizer, style, arguments.samples)
        for style in tqdm(SAMPLED_STYLES, desc="Sampling", leave=False)
    }
    _report(model, tokenizer, "sampled", sampled)


if __name__ == "__main__":
    main()
