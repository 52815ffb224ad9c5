"""Takes a small language model through one RLCPR batch, from entropies to TailRL advantages."""

import argparse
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


class Model:
    def __init__(self, name: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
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

    def generate(self, prompt: list[int], limit: int, count: int, sample: bool) -> list[list[int]]:
        """Continuations, without their end-of-text tokens."""
        ids, end = torch.tensor([prompt] * count, device=self.device), self.tokenizer.eos_token_id
        options = {"max_new_tokens": limit, "do_sample": sample, "eos_token_id": end}
        output = self.network.generate(
            ids, attention_mask=torch.ones_like(ids), pad_token_id=end, **options
        )
        rows = output[:, len(prompt) :].tolist()
        return [row[: row.index(end)] if end in row else row for row in rows]

    def log_probs(self, tokens: list[int], last: int) -> Tensor:
        """The distributions after each of the last `last` tokens."""
        ids = torch.tensor([tokens], device=self.device)
        return self.network(ids, logits_to_keep=last).logits[0].log_softmax(-1).cpu()

    def direct_entropy(self, question: str) -> Tensor:
        """The mean token entropy of an answer given without reasoning."""
        prompt = self.prompt(DIRECT.format(question))
        (answer,) = self.generate(prompt, 8, 1, sample=False)
        log_probs = self.log_probs(prompt + answer[:-1], max(len(answer), 1))
        return torch.special.entr(log_probs.exp()).sum(-1).mean()

    def roll_out(self, question: str, answer: str, count: int, limit: int) -> tuple[Tensor, Tensor]:
        """The answer's probability after each of `count` reasonings, and their lengths."""
        prompt, target = self.prompt(REASONED.format(question)), self.encode(f" {answer}")
        reasonings = self.generate(prompt, limit, count, sample=True)
        contexts = [prompt + reasoning + self.encode(LEAD_IN) for reasoning in reasonings]
        scores = torch.stack([self.log_probs(c + target[:-1], len(target)) for c in contexts])
        scores = scores[:, range(len(target)), target]
        posteriors = tk.probability_reward(scores, torch.ones_like(scores, dtype=torch.bool))
        return posteriors, torch.tensor([len(reasoning) for reasoning in reasonings])


def _numbers(values: Tensor, form: str) -> str:
    return " ".join(f"{value:{form}}" for value in values.tolist())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=16, help="prompts that the sampler draws")
    parser.add_argument("--rollouts", type=int, default=4, help="per prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="of reasoning")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Model(arguments.model)

    entropies = torch.stack([model.direct_entropy(q) for q, _ in tqdm(QUESTIONS, "Entropies")])
    drawn = list(tk.RetentionSampler(entropies, arguments.groups))
    groups = [
        model.roll_out(question, answer, arguments.rollouts, arguments.max_tokens)
        for question, answer in tqdm([QUESTIONS[index] for index in drawn], "Rollouts")
    ]
    posteriors, lengths = (torch.stack(column) for column in zip(*groups, strict=True))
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
