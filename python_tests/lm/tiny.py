"""A tokenizer of characters and a random model, small enough to train in a test."""

import math
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tailrl_kernels.lm import Marker

PIECES = ["<pad>", "<eos>", *string.digits, *"abc+=?[] :"]
MARKER = Marker("[", "]", "=")
DEVICE = "cpu"  # The `model_device` fixture changes it.


def tokenizer():
    vocabulary = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}, "?"))
    vocabulary.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    vocabulary.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=vocabulary,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def model(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(PIECES), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes, **tokens)
    ).to(DEVICE)


def ids(text):
    return [PIECES.index(character) for character in text]


def text(tokens):
    return "".join(PIECES[i] for i in tokens)


@torch.no_grad()
def probability(network, before, answer):
    """The joint score, from one plain forward pass."""
    tokens = torch.tensor([ids(before + answer)], device=DEVICE)
    chances = network(tokens).logits[0].double().softmax(-1)
    own = [chances[len(before) + i - 1, token].item() for i, token in enumerate(ids(answer + "]"))]
    return math.prod(own)


def posterior(network, prompt, completion, answer):
    """None for a completion with a marker, which is for the tests of text to judge."""
    if "[" in completion:
        return None
    return probability(network, f"{prompt}{completion.rstrip()}=[", answer)
