"""Takes a small language model through one RLCPR batch, from entropies to TailRL advantages."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import tailrl_kernels as tk

from .questions import QUESTIONS

DIRECT = "{} Answer with one word or number."
REASONED = "{} Think it through briefly, then answer."
LEAD_IN = "\nSo the answer is"
BATCH = 32


class Model:
    def __init__(self, name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token  # Some models have none of their own.
        self.network: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.network.to(self.device)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, text: str) -> list[int]:
        if self.tokenizer.chat_template is None:
            return self.tokenizer.encode(f"{text}\n")
        chat = [{"role": "user", "content": text}]
        return self.encode(
            self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )

    def generate(self, prompts: list[list[int]], limit: int, sample: bool) -> list[list[int]]:
        """One continuation of each prompt, without its end-of-text token."""
        batch = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self.device)
        end, width = self.tokenizer.eos_token_id, batch.input_ids.shape[1]
        output = self.network.generate(
            **batch, max_new_tokens=limit, do_sample=sample, eos_token_id=end, pad_token_id=end
        )
        return [row[: row.index(end)] if end in row else row for row in output[:, width:].tolist()]

    def log_probs(self, tokens: list[int], last: int) -> Tensor:
        """The distributions after each of the last `last` tokens."""
        ids = torch.tensor([tokens], device=self.device)
        return self.network(ids, logits_to_keep=last).logits[0].log_softmax(-1).cpu()

    def mean_entropy(self, prompt: list[int], answer: list[int]) -> Tensor:
        log_probs = self.log_probs(prompt + answer[:-1], max(len(answer), 1))
        return torch.special.entr(log_probs.exp()).sum(-1).mean()

    def posterior(self, context: list[int], answer: str) -> Tensor:
        """The probability of `answer` after a prompt and its reasoning."""
        target = self.encode(f" {answer}")
        log_probs = self.log_probs(context + self.encode(LEAD_IN) + target[:-1], len(target))
        scores = log_probs[range(len(target)), target]
        return tk.probability_reward(scores, torch.ones_like(scores, dtype=torch.bool))


def _continuations(
    model: Model, prompts: list[list[int]], limit: int, *, sample: bool, label: str
) -> Iterator[tuple[list[int], list[int]]]:
    """Each prompt with its continuation, generated a batch at a time under a progress bar."""
    with tqdm(desc=label, total=len(prompts)) as progress:
        for start in range(0, len(prompts), BATCH):
            batch = prompts[start : start + BATCH]
            yield from zip(batch, model.generate(batch, limit, sample), strict=True)
            progress.update(len(batch))


def direct_entropies(model: Model) -> Tensor:
    """For each question, the mean token entropy of an answer given without reasoning."""
    prompts = [model.prompt(DIRECT.format(question)) for question, _ in QUESTIONS]
    answered = _continuations(model, prompts, 8, sample=False, label="Entropies")
    return torch.stack([model.mean_entropy(prompt, answer) for prompt, answer in answered])


def roll_out(model: Model, drawn: list[int], count: int, limit: int) -> tuple[Tensor, Tensor]:
    """Posteriors and lengths, `[len(drawn), count]`, of sampled reasonings."""
    tasks = [QUESTIONS[index] for index in drawn for _ in range(count)]
    prompts = [model.prompt(REASONED.format(question)) for question, _ in tasks]
    rollouts = _continuations(model, prompts, limit, sample=True, label="Rollouts")
    posteriors, lengths = [], []
    for (prompt, reasoning), (_, answer) in zip(rollouts, tasks, strict=True):
        posteriors.append(model.posterior(prompt + reasoning, answer))
        lengths.append(len(reasoning))
    return torch.stack(posteriors).view(-1, count), torch.tensor(lengths).view(-1, count)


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
    model = Model(arguments.model)

    entropies = direct_entropies(model)
    drawn = list(tk.RetentionSampler(entropies, arguments.groups))
    posteriors, lengths = roll_out(model, drawn, arguments.rollouts, arguments.max_tokens)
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
