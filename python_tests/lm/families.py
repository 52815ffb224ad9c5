"""Small tokenizers of each family that language models use, trained here, and a model for them."""

import string
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

FAMILIES = ("bytes", "bytes with trimmed offsets", "metaspace", "prepended space")
SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start|>", "<|end|>", "<|channel|>"),
    *("<|message|>", "<|return|>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]"),
]
CORPUS = [
    "The answer is \\boxed{7}.\nThe answer is \\boxed{25}$ so 7 add 3+4=7, so \\boxed{-5}",
    "\\frac{1}{7}} \\boxed{\\frac{1}{2}} <answer>7</answer> #### 25\n\n**7** I must end in",
] * 20 + list(string.printable)


@cache
def _trained(family):
    core = Tokenizer(models.BPE())
    alphabet = list(string.printable + "é")
    if family.startswith("bytes"):
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.post_processor = processors.ByteLevel(trim_offsets="trimmed" in family)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    size = len(alphabet) + len(SPECIAL) + 70
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=size, **options))
    if family == "prepended space":  # As Llama 2's.
        core.pre_tokenizer = None
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    return core.to_str()


def tokenizer(family="bytes", template=None):
    """`template` names one of the real chat templates that TRL ships."""
    result = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(family)), bos_token="<s>", eos_token="</s>"
    )
    if template:
        folder = Path(find_spec("trl").origin).parent / "chat_templates"
        result.chat_template = (folder / f"{template}.jinja").read_text()
    return result


def model(for_tokenizer, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = {"vocab_size": len(for_tokenizer), "bos_token_id": 0, "eos_token_id": 1, **options}
    return LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes, **config)
    )


def inputs_of(network):
    """A list that gains each row of tokens that the model is given."""
    seen = []
    network.register_forward_pre_hook(
        lambda _, __, given: seen.extend(given["input_ids"].tolist()), with_kwargs=True
    )
    return seen
