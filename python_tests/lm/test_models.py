"""Tiny models of many architectures, each against plain forward passes of single rows."""

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from tailrl_kernels import lm

from . import tiny

pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error:.*all logits at once")

SIZES = {
    "vocab_size": len(tiny.PIECES),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
HEADS = ATTENTION | {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], **HEADS} | {
    f"linear_{name}": size
    for name, size in {
        "num_key_heads": 2,
        "num_value_heads": 2,
        "key_head_dim": 8,
        "value_head_dim": 8,
    }.items()
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 12,
}
ARCHITECTURES = {
    "bloom": {"n_head": 2},
    "cohere": ATTENTION,
    "falcon": {"num_attention_heads": 2},
    "falcon_h1": HEADS
    | {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "falcon_mamba": {"state_size": 4},
    "gemma2": HEADS | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "gemma3_text": HEADS | {"sliding_window": 4},
    "glm4": HEADS,
    "gpt2": {"n_head": 2},
    "gpt_neox": {"num_attention_heads": 2, "intermediate_size": 32},
    "gpt_oss": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "granite": ATTENTION | {"logits_scaling": 2.0},
    "jamba": ATTENTION
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "llama": ATTENTION,
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "mistral": ATTENTION | {"sliding_window": 4},
    "mixtral": ATTENTION | {"num_local_experts": 4, "output_router_logits": True},
    "mpt": {"n_heads": 2},
    "olmo2": ATTENTION,
    "opt": {"num_attention_heads": 2, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "phi3": ATTENTION
    | {
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 12,
        "max_position_embeddings": 48,
    },
    "qwen2": ATTENTION,
    "qwen3_5_text": LINEAR,
    "qwen3_moe": HEADS | EXPERTS,
    "rwkv": {},
}
PROMPTS = ["1?", "10+20?", "a?", "abc abc abc abc?", "b?", "1+2+3+4?"]
REPLIES = ["a", "b c", "cc[4]", "b", "", "a b c a b c"]
ANSWERS = ["3", "30", "abc", "12", "7", "10"]
# These share a start, a prompt and a reasoning, each of which has several lengths.
GROUPS = [
    (f"1+1=[2] {prompt}", reply, ["3", "30", "abc", "7", "c1"])
    for prompt in ("10+20?", "abc abc b?")
    for reply in ("a b c a b c", "cc 1+2 bb[4]", "b", "a b c a b c 1+2+3")
]


def built(name):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, **SIZES, **ARCHITECTURES[name])
    )
    with torch.no_grad():  # So that what a token sees matters.
        for weights in model.parameters():
            weights += 0.2 * torch.randn_like(weights)
    return model.eval().to(tiny.DEVICE)


@torch.no_grad()
def chances_after(model, tokens):
    ids = torch.tensor([tokens], device=tiny.DEVICE)
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output.logits[0, -len(tokens) :].double().softmax(-1)


def plain_joint(model, prompt, reply, answer):
    before = prompt + (reply.partition("[")[0] if "[" in reply else f"{reply}=") + "["
    chances = chances_after(model, tiny.ids(before + answer))[len(before) - 1 :]
    return chances[range(len(answer) + 1), tiny.ids(f"{answer}]")].prod().item()


def plain_entropy(model, prompt):
    tokens, entropies, depth = tiny.ids(f"{prompt}=["), [], 1
    while len(entropies) < 5:
        chances = chances_after(model, tokens)[-1]
        tokens.append(int(chances.argmax()))
        piece = tiny.PIECES[tokens[-1]]
        depth += (piece == "[") - (piece == "]")
        ends = depth == 0 or piece in ("<eos>", "<pad>")
        if not (ends and entropies):
            entropies.append(torch.special.entr(chances).sum().item())
        if ends:
            break
    return sum(entropies) / len(entropies)


def check(model, plain=None):
    plain, tokenizer, rows = plain or model, tiny.tokenizer(), (PROMPTS, REPLIES, ANSWERS)
    got = lm.answer_posteriors(model, tokenizer, *rows, marker=tiny.MARKER, score="joint")
    expected = [plain_joint(plain, *row) for row in zip(*rows, strict=True)]
    assert got.tolist() == pytest.approx(expected, rel=2e-4, abs=0)
    got = lm.answer_posteriors(
        model,
        tokenizer,
        *zip(*GROUPS, strict=True),
        marker=tiny.MARKER,
        score="joint",
        batch_size=3,
    )
    expected = [max(plain_joint(plain, *row, x) for x in answers) for *row, answers in GROUPS]
    assert got.tolist() == pytest.approx(expected, rel=2e-4, abs=0)
    got = lm.direct_entropies(
        model, tokenizer, PROMPTS, marker=tiny.MARKER, max_new_tokens=5, progress=False
    )
    assert got.tolist() == pytest.approx([plain_entropy(plain, p) for p in PROMPTS], rel=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.usefixtures("model_device")
def test_architectures(name):
    check(built(name))


def test_attention_alone_is_decoded_with_a_cache():
    model, widths = built("llama"), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    lm.direct_entropies(model, tiny.tokenizer(), ["1?"], marker=("[", "]]]]", "="), progress=False)
    assert widths[0] == 4
    assert set(widths[1:]) == {1}


def shapes_run(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    return shapes


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bloom"])
def test_what_texts_share_is_run_once(name):
    model, rows = built(name), [*zip(*GROUPS, strict=True)]
    shapes = shapes_run(model)
    lm.answer_posteriors(model, tiny.tokenizer(), *rows, marker=tiny.MARKER, batch_size=3)
    texts = [f"{p}{r.partition('[')[0]}=[{x}" for p, r, answers in GROUPS for x in answers]
    assert sum(shape.numel() for shape in shapes) < sum(map(len, texts)) / 4
    assert max(shape[0] for shape in shapes) == 3


def test_prompts_of_different_lengths_share_a_batch_of_entropies():
    model, prompts = built("llama"), ["1" * length for length in range(20, 401, 4)]
    shapes = shapes_run(model)
    lm.direct_entropies(model, tiny.tokenizer(), prompts, marker=tiny.MARKER, max_new_tokens=4)
    assert len(shapes) <= 16
    assert max(shape.numel() for shape in shapes) <= 8192


@given(st.data())
@settings(max_examples=20)
def test_padding_never_takes_a_batch_past_the_context(data):
    """GPT-2 has no position beyond its last."""
    config = AutoConfig.for_model("gpt2", **SIZES, n_head=2, n_positions=64, initializer_range=0.3)
    torch.manual_seed(0)
    model, rows = AutoModelForCausalLM.from_config(config).eval(), []
    for i, length in enumerate(data.draw(st.lists(st.integers(1, 58), min_size=2, max_size=3))):
        for letter in "abc":
            reply = letter * data.draw(st.integers(1, 59 - length))
            rows.append((str(i) * length, reply, ["1", "23"]))
    got = lm.answer_posteriors(
        model, tiny.tokenizer(), *zip(*rows, strict=True), marker=tiny.MARKER, score="joint"
    )
    expected = [max(plain_joint(model, *row, x) for x in answers) for *row, answers in rows]
    assert got.tolist() == pytest.approx(expected, rel=2e-4, abs=0)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False),
        peft.LoraConfig(
            r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
        ),
        peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["lora", "a trained head", "prompt tuning", "prefix tuning"],
)
@pytest.mark.usefixtures("model_device")
def test_adapters(adapter):
    check(peft.get_peft_model(built("llama"), adapter).eval())


def test_a_model_that_ignores_its_cache():
    def without_cache(_, arguments, keywords):
        return arguments, {k: v for k, v in keywords.items() if not isinstance(v, DynamicCache)}

    model = built("llama")
    model.register_forward_pre_hook(without_cache, with_kwargs=True)
    with pytest.warns(UserWarning, match="leaves its cache empty"):
        check(model)


def test_wrappers():
    model = built("llama")
    check(torch.nn.DataParallel(torch.compile(model)), model)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("T5ForConditionalGeneration", "it is an encoder-decoder model"),
        ("LlamaModel", "it has no head that predicts the next token"),
        ("LlamaForSequenceClassification", "it has no head that predicts the next token"),
        ("BertForMaskedLM", "it has no head that predicts the next token"),
        ("BertLMHeadModel", "its attention is not causal"),
        ("XLNetLMHeadModel", "its attention is not causal"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(kind, cause):
    kind = getattr(transformers, kind)
    with torch.device("meta"):
        model = kind(kind.config_class(num_hidden_layers=1))
    with pytest.raises(TypeError, match=f"cannot use {kind.__name__}: {cause}"):
        lm.direct_entropies(model, tiny.tokenizer(), ["1?"])


def test_the_context_bounds_a_direct_answer():
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gpt2", **SIZES, n_head=2, n_positions=4)
    )
    got = lm.direct_entropies(model.eval(), tiny.tokenizer(), ["1?"], marker=tiny.MARKER)
    expected = torch.special.entr(chances_after(model, tiny.ids("1?=["))[-1]).sum()
    assert got.item() == pytest.approx(expected.item())
    with pytest.raises(ValueError, match=r"prompt 1 has 5 tokens .* holds 4"):
        lm.direct_entropies(model, tiny.tokenizer(), ["1?", "12?"], marker=tiny.MARKER)
