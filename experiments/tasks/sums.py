"""The last digit of a sum, for a tiny language model that reasons step by step, and rambles.

    3 + 4 + 7 + 2         is the prompt   "3472_?"
    7 4 6                 are the running totals' last digits
    hmm wait hmm          is rambling, one letter a word
    [6]                   is the answer

The supervised examples slip, stop early and ramble, so that training has all three to put right.
"""

import random
import re
import string
from functools import cache
from itertools import combinations_with_replacement, permutations
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from tailrl_kernels.lm import Marker

from ..harness.lab import Split
from ..harness.training import ascend

MOST_TERMS = 5
LONGEST_REPLY = 20
MARKER = Marker("[", "]", "")
SLIP, GIVE_UP = 0.1, 0.1  # The chances at each step of an example.

_FILLERS = "hw"
_PIECES = ["<pad>", "<eos>", *string.digits, *"_?[]", *_FILLERS]

Terms = tuple[int, ...]


def prompt(terms: Terms) -> str:
    return "".join(map(str, terms)).ljust(MOST_TERMS, "_") + "?"


def answer(terms: Terms) -> str:
    return str(sum(terms) % 10)


def verify(reply: str, expected: str) -> bool:
    """Only evaluation has a verifier. A reply that is cut off before its answer is wrong."""
    return re.findall(r"\[([^[\]]*)\]", reply)[-1:] == [expected]


@cache
def splits() -> dict[Split, list[Terms]]:
    """Equally many sums of each length. No sum is a reordering of one in another split."""
    generator = random.Random(0)
    result: dict[Split, list[Terms]] = {"train": [], "validation": [], "test": []}
    for count in range(2, MOST_TERMS + 1):
        bags = list(combinations_with_replacement(range(10), count))
        generator.shuffle(bags)
        cut = len(bags) // 5
        parts = zip(result, (bags[2 * cut :], bags[cut : 2 * cut], bags[:cut]), strict=True)
        for split, own in parts:
            orders = sorted({order for bag in own for order in permutations(bag)})
            result[split] += generator.choices(orders, k=256 if split == "train" else 128)
    return result


def example(terms: Terms, generator: random.Random) -> str:
    """A flawed reply. Longer sums ramble for longer."""
    totals = [terms[0]]
    for term in terms[1:]:
        if len(totals) > 1 and generator.random() < GIVE_UP:
            break
        slips = generator.random() < SLIP
        totals.append(generator.randrange(10) if slips else (totals[-1] + term) % 10)
    words = sum(generator.random() < 0.7 for _ in range(3 * (len(terms) - 1)))
    rambling = "".join(generator.choices(_FILLERS, k=words))
    return f"{''.join(map(str, totals[1:]))}{rambling}[{totals[-1]}]"


def tokenizer() -> Any:
    vocabulary = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(_PIECES)}, "?"))
    vocabulary.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    vocabulary.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<eos>"
    )


def model() -> Any:
    """A GPT-2 of two layers and 64 units."""
    sizes = {"n_embd": 64, "n_inner": 128, "n_layer": 2, "n_head": 4, "n_positions": 32}
    tokens = {
        "vocab_size": len(_PIECES),
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": None,
    }
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    options = {"activation_function": "relu", "initializer_range": 0.1}
    return GPT2LMHeadModel(GPT2Config(**sizes, **tokens, **no_dropout, **options))


def pretrain(steps: int) -> dict[str, Tensor]:
    """The weights that every run starts from."""
    torch.manual_seed(0)
    network, generator = model(), random.Random(0)
    held_out = {
        tuple(sorted(terms)) for split in ("validation", "test") for terms in splits()[split]
    }

    def text() -> list[int]:
        count = generator.randint(2, MOST_TERMS)
        while tuple(sorted(terms := tuple(generator.choices(range(10), k=count)))) in held_out:
            pass
        direct = generator.random() < 0.1
        reply = f"[{answer(terms)}]" if direct else example(terms, generator)
        return [*map(_PIECES.index, prompt(terms) + reply), 1]

    def imitation() -> Tensor:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text()) for _ in range(64)], True)
        inputs = {"input_ids": ids[:, :-1], "attention_mask": torch.ones_like(ids[:, :-1])}
        logits = network(**inputs, use_cache=False).logits[:, MOST_TERMS:]
        return -torch.nn.functional.cross_entropy(
            logits.mT, ids[:, MOST_TERMS + 1 :], ignore_index=0
        )

    ascend(network, imitation, 3e-3, steps, anneal=True)
    return network.state_dict()
