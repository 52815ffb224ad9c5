"""Takes a small language model through one RLCPR batch, from entropies to TailRL advantages."""

import argparse
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import tailrl_kernels as tk
from tailrl_kernels import lm

from . import reasonings
from .questions import QUESTIONS

BATCH = 32


def _prompt(tokenizer: Any, question: str) -> list[int]:
    text = f"{question} Think it through briefly, then put the answer in \\boxed{{}}."
    if tokenizer.chat_template is None:
        return tokenizer.encode(f"{text}\n")
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]


def roll_out(model: Any, tokenizer: Any, prompts: list[list[int]], limit: int) -> list[list[int]]:
    """One sampled continuation of each prompt, without its end-of-text token."""
    end, rollouts = tokenizer.eos_token_id, []
    for first in trange(0, len(prompts), BATCH, desc="Rollouts"):
        batch = tokenizer.pad({"input_ids": prompts[first : first + BATCH]}, return_tensors="pt")
        output = model.generate(
            **batch.to(model.device),
            max_new_tokens=limit,
            do_sample=True,
            eos_token_id=end,
            pad_token_id=end,
        )
        rows = output[:, batch.input_ids.shape[1] :].tolist()
        rollouts += [row[: row.index(end)] if end in row else row for row in rows]
    return rollouts


def _numbers(values: Tensor, form: str) -> str:
    return " ".join(f"{value:{form}}" for value in values.tolist())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=32, help="prompts that the sampler draws")
    parser.add_argument("--rollouts", type=int, default=4, help="per prompt")
    parser.add_argument("--max-tokens", type=int, default=128, help="of reasoning")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token  # Some models have none of their own.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    if tokenizer.chat_template is not None:
        means = "{:.3f}, {:.3f}, {:.3f}".format(*reasonings.scores(model, tokenizer))
        print(f"Mean posterior after right, wrong and irrelevant reasoning: {means}")

    prompts = [_prompt(tokenizer, question) for question, _ in QUESTIONS]
    entropies = lm.direct_entropies(model, tokenizer, prompts).cpu()
    drawn = list(tk.RetentionSampler(entropies, arguments.groups))
    asked = [prompts[i] for i in drawn for _ in range(arguments.rollouts)]
    answers = [QUESTIONS[i][1] for i in drawn for _ in range(arguments.rollouts)]
    rollouts = roll_out(model, tokenizer, asked, arguments.max_tokens)
    posteriors = lm.answer_posteriors(model, tokenizer, asked, rollouts, answers)
    posteriors = posteriors.cpu().view(len(drawn), -1)
    lengths = torch.tensor([len(rollout) for rollout in rollouts]).view_as(posteriors)
    rewards, gated, delta, alpha = tk.rlcpr_rewards(posteriors, lengths)
    advantages = tk.tailrl_advantage(rewards, scale_by_group_size=True)

    bins = tk.entropy_bins(entropies)
    print(f"\nPrompts per entropy bin, surest first: {bins.bincount(minlength=3).tolist()}")
    print(f"Drawn from each bin: {bins[drawn].bincount(minlength=3).tolist()}")
    for g, index in enumerate(drawn):
        shortest, spread = lengths[g].min(), posteriors[g].max() - posteriors[g].min()
        print(
            f"\n{' '.join(QUESTIONS[index])} (entropy {entropies[index]:.2f})\n"
            f"  {'GATED' if gated[g, 0] else 'not gated'}: "
            f"shortest rollout {shortest} {'>' if shortest > delta else '<='} {delta:g}, "
            f"posterior range {spread:.4f} {'<' if spread.double() < alpha else '>='} {alpha:.4f}\n"
            f"  lengths    {_numbers(lengths[g], '7d')}\n"
            f"  posteriors {_numbers(posteriors[g], '7.3f')}\n"
            f"  rewards    {_numbers(rewards[g], '7.3f')}\n"
            f"  advantages {_numbers(advantages[g], '7.3f')}"
        )
    print(f"\n{int(gated[:, 0].sum())} of {len(drawn)} groups were gated.")


if __name__ == "__main__":
    main()
