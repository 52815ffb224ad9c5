"""Replies as models write them. Most tests read back the very text that the model was given."""

import re
import sys
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from tailrl_kernels import lm
from tailrl_kernels.lm._drafts import is_exact_match
from tailrl_kernels.lm._tokens import ReplyReader, Rollout

from . import families, tiny
from .families import FAMILIES

CHAT = [{"role": "user", "content": "3+4? Think in <think> tags, and end in \\boxed{}"}]
needs_trl = pytest.mark.skipif(sys.version_info < (3, 11), reason="the templates come with TRL")


def measured(tokenizer, prompt, reply, answer="7", model=None, **options):
    """The texts that the model is asked about."""
    model = model or families.model(tokenizer)
    with mock.patch.object(lm, "measure_with", wraps=lm.measure_with) as spy:
        lm.answer_posteriors(model, tokenizer, [prompt], [reply], [answer], **options)
    return spy.call_args.args[-1]


def scored_tokens(tokenizer, *arguments, **options):
    """Up to the reference's last token."""
    text = measured(tokenizer, *arguments, **options)[0]
    return list(text.ids[: text.reference[-1] + 1])


def scored_text(tokenizer, *arguments, **options):
    """Up to the answer, whose last token may hold a closing brace too."""
    return re.sub(r"}[.$]?$", "", tokenizer.decode(scored_tokens(tokenizer, *arguments, **options)))


def direct_text(tokenizer, prompt, **options):
    model = families.model(tokenizer)
    seen = families.inputs_of(model)
    lm.direct_entropies(model, tokenizer, [prompt], max_new_tokens=1, progress=False, **options)
    return tokenizer.decode(seen[0])


ANSWER = "The answer is \\boxed{"
FINAL = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>add"
NEXT = "<|end|><|start|>assistant"


@needs_trl
@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("qwen3_thinking_2507", "add</think>\\boxed{9}", "<think>\nadd</think>\\boxed{"),
        ("qwen3_thinking_2507", "so \\boxed{9}", f"so \\boxed{{9}}\n</think>\n\n{ANSWER}"),
        ("qwen3_thinking_2507", "\\boxed{9}</think>", f"\\boxed{{9}}</think>\n\n{ANSWER}"),
        ("qwen3_thinking_2507", "", f"<think>\n\n</think>\n\n{ANSWER}"),
        ("olmo3_think", "add\n</th", f"<think>add\n</think>\n\n{ANSWER}"),
        ("glm4_7", "add</think>so", f"<think>add</think>so\n{ANSWER}"),
        ("qwen3", "<think>add<|im_end|>", f"assistant\n<think>add\n</think>\n\n{ANSWER}"),
        ("qwen3", "add", f"assistant\nadd\n{ANSWER}"),
        ("qwen3_5_nothink", "", f"<think>\n\n</think>\n\n{ANSWER}"),
        ("mistral_medium_3_5", "[THINK]add", f"[THINK]add[/THINK]{ANSWER}"),
        ("gemma4", "<|channel>thought\nadd", f"thought\nadd<channel|>{ANSWER}"),
        ("gemma4", "<|channel>thought\nadd<channel|>", f"thought\nadd<channel|>{ANSWER}"),
        ("gptoss", "", f"{NEXT}{FINAL}{ANSWER}"),
        ("gptoss", ANALYSIS, f"{ANALYSIS}{NEXT}{FINAL}{ANSWER}"),
        ("gptoss", f"{ANALYSIS}{NEXT}<|channel|>", f"{ANALYSIS}{NEXT}{FINAL}{ANSWER}"),
        ("gptoss", f"{ANALYSIS}{NEXT}{FINAL}\\boxed{{9}}<|return|>", f"add{NEXT}{FINAL}\\boxed{{"),
        ("muse_spark", "", f"<|start|>assistant to=user<|message|>{ANSWER}"),
        ("inkling", "", f"<|message_model|><|content_text|>{ANSWER}"),
    ],
)
def test_the_reference_comes_after_the_thinking(template, reply, expected):
    tokenizer = families.tokenizer(template=template)
    for form in (reply, tokenizer.encode(reply)):
        assert scored_text(tokenizer, CHAT, form).endswith(f"{expected}7")
    if not reply:
        assert direct_text(tokenizer, CHAT).endswith(expected)


@needs_trl
def test_the_baseline_closes_the_thinking_too():
    tokenizer = families.tokenizer(template="deepseek_r1_distill")
    texts = measured(tokenizer, CHAT, "add</think>\\boxed{7}", baseline=True)
    assert {tokenizer.decode(text.ids).rpartition("<think>")[2] for text in texts} == {
        "\nadd</think>\\boxed{7}",
        f"\n\n</think>\n\n{ANSWER}7}}",
    }


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [("Use a <think> block.\n", False), ("Q\n<think>", True), ("Q\n<think>\nLet me", True)],
)
def test_plain_prompts_and_prefilled_replies(prompt, is_open):
    assert ("</think>" in direct_text(families.tokenizer(), prompt)) == is_open


APPENDED = object()
LONG = "but then again, that may not be so, and it is worth going over all of it once more, slowly"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("reply", "kept", "reward"),
    [
        ("I must end in \\boxed{}. 3+4=7, so \\boxed 7", APPENDED, 0),
        ("I must end in \\boxed{}. It is seven", APPENDED, 0),
        ("End in \\boxed{your answer}, so seven", APPENDED, 0),
        (f"I will write \\boxed{{ {LONG}", APPENDED, 0),
        ("so é 7", APPENDED, 0),
        ("so \\boxed{}.", APPENDED, 0),
        ("so \\boxed{\\text{ }}.", APPENDED, 0),
        ("so \\boxed{\\text{your answer}}", APPENDED, 0),
        ("so \\boxed{12", APPENDED, 0),
        ("so \\boxed{7} dollars for the 4 glasses.", "so ", 1),
        ("so \\boxed{5}? No, 3+4=9", "so ", 1),
        (f"so \\boxed{{5}} {LONG}", "so ", 1),
        ("so \\boxed{5}, in \\boxed{} as asked", "so ", 1),
        ("so \\boxed{5}, or \\boxed{12", "so ", 1),
        ("so $\\boxed{24}\\,\\text{m s}^{-1}$.", "so $", 1),
        ("so $\\boxed{\\frac{1}{2}}$ apples.", "so $", 1),
        ("so \\boxed{\\{1, 2\\} \\cup \\{3}", "so ", 1),
        ("\\boxed{5}, no, \\boxed{9}", "\\boxed{5}, no, ", 1),
        (" so é \\boxed{9}</s>", " so é ", 1),
    ],
)
def test_the_last_closed_marker_is_the_answer(family, reply, kept, reward):
    tokenizer = families.tokenizer(family)
    expected = f"{reply}\n{ANSWER}7" if kept is APPENDED else f"{kept}\\boxed{{7"
    prompt = tokenizer.encode("Q\n")
    running = tokenizer.encode(f"Q\n{reply}")
    for form in (reply, running[len(prompt) :]):
        assert scored_text(tokenizer, prompt, form).removeprefix("<s>").lstrip() == f"Q\n{expected}"
    assert lm.format_reward([reply, [{"role": "assistant", "content": reply}]]) == [reward] * 2


@pytest.mark.parametrize(
    ("ending", "reward"),
    [
        ("Step 2", 0),
        ("**Step 2: Add them**\nWe have", 0),
        ("2. Add them", 0),
        ("Final Solution\nWe multiply the sides.", 0),
        ("Setup\nWe first", 0),
        ("Final answer:", 0),
        ("# Details", 0),
        ("Lima", 1),
        ("Lima\nHope this helps!", 1),
        ("The Treaty of Paris", 1),
        ("24 square metres\nDone", 1),
        ("2.5", 1),
        ("9\nThat is 4 more than 5, as 4+5=9", 1),
        ("9\n#### Explanation\nWe add", 1),
    ],
)
def test_a_markdown_heading_is_no_answer(ending, reward):
    reply, marker = f"#### Step 1\nso\n#### {ending}", lm.Marker("#### ", "", "\n")
    assert lm.format_reward([reply], marker=marker) == [reward]
    kept = "#### Step 1\nso" if reward else reply
    assert f"{kept}\n#### 7" in scored_text(families.tokenizer(), "Q\n", reply, marker=marker)


@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ("add ", " so", None),
        ("add ", "", None),
        ("so \\boxed{9}", "", "so "),
        ("", "\\boxed{9}", 2),
    ],
)
def test_only_the_model_can_answer(before, after, kept, by_mask):
    tokenizer, tool = families.tokenizer(), "<tool_response>3+4 = \\boxed{7}</tool_response>"
    tool = "3+4 = \\boxed{7} " if by_mask else tool
    reply, options = before + tool + after, {}
    expected = {None: f"{reply.rstrip()}\n{ANSWER}", 2: f"{tool}\\boxed{{"}.get(kept, "so \\boxed{")
    if by_mask:
        parts = [tokenizer.encode(text) for text in (before, tool, after)]
        options = {"completion_masks": [[i != 1 for i, ids in enumerate(parts) for _ in ids]]}
        reply = [token for ids in parts for token in ids]
    else:
        assert lm.format_reward([reply]) == [kept is not None]
    assert scored_text(tokenizer, "Q\n", reply, **options) == f"Q\n{expected}7"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("inside", "is_answer", "is_right"),
    [
        ("<|im_end|>", False, False),
        ("\\text{<s><|end|>}", False, False),
        ("your answer<|start|>", False, False),
        ("25<|im_end|>", True, True),
        ("<|start|>25", True, True),
        ("7<|end|>", True, False),
    ],
)
def test_a_special_token_is_no_part_of_an_answer(family, inside, is_answer, is_right):
    tokenizer = families.tokenizer(family)
    prompt, text = tokenizer.encode("Q\n"), f"so \\boxed{{{inside}}}"
    ids = tokenizer.encode(f"Q\n{text}")[len(prompt) :]
    reply = ReplyReader(tokenizer, lm.Marker()).read(Rollout(prompt, ids))
    assert (bool(reply.answers), is_exact_match(reply, "25")) == (is_answer, is_right)
    scored = scored_text(tokenizer, prompt, ids, answer="25")
    assert re.search(
        r"Q\nso \\boxed{ ?25$" if is_answer else r"}\nThe answer is \\boxed{25$", scored
    )


def test_tokens_have_the_answers_that_a_verifier_finds_in_their_text():
    tokenizer, generator = tiny.tokenizer(), np.random.default_rng(0)
    reader = ReplyReader(tokenizer, tiny.MARKER)
    pieces = [tokenizer.pad_token_id, *tiny.ids("[]7? ")]
    for ids in generator.choice(pieces, (2000, 6)).tolist():
        text = tokenizer.decode(ids, skip_special_tokens=True)
        reply = reader.read(Rollout(tiny.ids("3+4?:"), ids))
        expected = re.findall(r"\[([^][]*7[^][]*)\]", text)
        assert [marked.content for marked in reply.answers] == expected


def test_a_tools_message_is_not_the_reply():
    call, tool = {"role": "assistant", "content": "add"}, {"role": "tool", "content": "\\boxed{7}"}
    assert lm.format_reward([[call, tool], [tool], [tool | {"role": "assistant"}, tool]]) == [
        0,
        0,
        1,
    ]


def test_an_answer_within_thinking_gets_no_format_reward():
    replies = ["<think>\\boxed{7}", "\\boxed{7}</think>so", "<think>a</think>\\boxed{7}"]
    assert lm.format_reward(replies) == [0, 0, 1]


def test_the_reasoning_after_an_empty_box_changes_the_score():
    tokenizer = families.tokenizer()
    replies = [f"I must end in \\boxed{{}}. 3+4={x}, so \\boxed {x}" for x in (7, 9)]
    a, b = lm.answer_posteriors(families.model(tokenizer), tokenizer, ["Q"] * 2, replies, [7, 7])
    assert a != b


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("marker", "reply", "expected"),
    [
        (
            ("<answer>", "</answer>"),
            "in <answer> tags: <answer>9</answer>",
            "in <answer> tags: <answer>7",
        ),
        (("#### ", "", "\n"), "so\n#### 9", "so\n#### 7"),
        (("#### ", "", "\n"), "#### 9\nStep 2", "#### 7"),
        (("**", "**"), "**add**, so **9**.", "**add**, so **7"),
        (("**", "**"), "**9**, so **add", "**7"),
    ],
)
def test_custom_markers(family, marker, reply, expected):
    text = scored_text(families.tokenizer(family), "Q\n", reply, marker=marker)
    assert text.partition("Q\n")[2].startswith(expected)
    assert "9" not in text


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_are_joined_as_running_text(family):
    tokenizer = families.tokenizer(family)
    for prompt, reply in (("Q\n", "so 7"), ("Q:", " so 7"), ("<s>Q\n", "add")):
        whole = f"{prompt}{reply}\n{ANSWER}25"
        expected = tokenizer.encode(whole, add_special_tokens=not whole.startswith("<s>"))
        got = scored_tokens(tokenizer, prompt, reply, "25")
        assert got[:-1] == expected[: len(got) - 1]
        assert tokenizer.decode(got).startswith(tokenizer.decode(expected))


@pytest.mark.parametrize("family", FAMILIES)
@given(st.text("adso 7+é", min_size=1, max_size=30))
def test_the_models_own_spelling_is_kept(family, text):
    tokenizer = families.tokenizer(family)
    prompt = tokenizer.encode("Q\n")
    spelled = [i for c in f"add {text}+" for i in tokenizer.encode(f"Q\n{c}")[len(prompt) :]]
    got = scored_tokens(
        tokenizer, prompt, [*spelled, *tokenizer.encode("Q\n=\\boxed{9}")[len(prompt) :]]
    )
    assert got[: len(prompt) + len(spelled)] == prompt + spelled
    assert tokenizer.decode(got).removesuffix("}").endswith(f"add {text}+=\\boxed{{7")


def test_every_end_token_gives_one_score():
    tokenizer = families.tokenizer()
    other = tokenizer.encode("~")[0]  # Only the generation config says that this one ends a reply.
    model = families.model(tokenizer, eos_token_id=[1, other])
    texts = [f"so 7{end}" for end in ("", "</s>", "<|im_end|>\n", "~", "<|im_end|></s></s>")]
    replies = [*texts, *map(tokenizer.encode, texts)]
    assert len(lm.answer_posteriors(model, tokenizer, ["Q"] * 10, replies, [7] * 10).unique()) == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("answer", ["25", "\\frac{1}{7}"])
def test_each_score_against_its_definition(family, answer):
    tokenizer = families.tokenizer(family)
    model, before = families.model(tokenizer), "Q\nso \\boxed{"
    ids = tokenizer.encode(f"{before}{answer}}}")
    texts = [tokenizer.decode(ids[: n + 1]).partition("Q")[2] for n in range(len(ids))]
    own = [n for n, text in enumerate(texts) if len(text) >= len(before)]
    own = own[: 1 + next(k for k, n in enumerate(own) if answer in texts[n])]
    chances = model(torch.tensor([ids])).logits[0].double().softmax(-1).detach()
    last = tokenizer.convert_ids_to_tokens(ids[-1])  # It has the brace, and any like it counts.
    closing = [i for piece, i in tokenizer.get_vocab().items() if piece.startswith(last)]
    plain = torch.stack([chances[n - 1, ids[n]] for n in own])
    closed = plain.clone()
    ending = chances[-2, closing].sum()
    closed[-1] = ending if own[-1] == len(ids) - 1 else closed[-1] * ending
    for score, expected in (
        ("mean", plain.mean()),
        ("closed", closed.mean()),
        ("joint", closed.prod()),
    ):
        got = lm.answer_posteriors(
            model, tokenizer, ["Q\n"], ["so \\boxed{9}"], [answer], score=score
        )
        assert got.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("reference", "text"),
    [
        (25.0, "25"),
        (np.float32(0.1), "0.1"),
        (1e-5, "0.00001"),
        (Decimal("2.50"), "2.50"),
        (Fraction(1, 3), "1/3"),
        (torch.tensor(7), "7"),
        (np.array(["7", " "]), "7"),
        ([None, 7], "7"),
        ("\\boxed{7}", "7"),
        *((form, "24") for form in ("$24$", "$$ 24 $$.", "\\(24\\)", "024", "24.0", ["$24$"])),
        ("Four sixes make $\\boxed{24}$.", "24"),
        ("So $\\boxed{\\frac{1}{2}}$. Or: $\\fbox{\\frac{1}{2}}$", "\\frac{1}{2}"),
        ("It is $\\boxed 2$.", "2"),
        ("4*6=<<4*6=24>>24\n#### 24", "24"),
        ("Add them.\n#### 1,080", "1080"),
        ("Add them.\n#### 24\nThe answer is: 24", "24"),
        ("#### Find the area\nIt is \\boxed{24}.", "24"),
        ("\\boxed{\\textbf{(C)}}", "C"),
        ("['24']", "24"),
        ("['$\\\\frac{1}{4}$']", "\\frac{1}{4}"),
        ("$x=1$ or $x=2$", "x=1 or x=2"),
        ("$\\$5$", "\\$5"),
        ("\\boxed{['a', 'b']}", "['a', 'b']"),
        *((same, same) for same in ("$5", "$5-$10", "[1, 2]", "0.5", "02134", "0", "C#", "1,080")),
    ],
)
def test_references_as_datasets_hold_them(reference, text):
    found = scored_text(families.tokenizer(), "Q", "a", reference)
    assert found.partition(ANSWER)[2] in (text, text.removesuffix("}"))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("['a', 'b']", "a list saved as text"),
        ("\\boxed{1}, \\boxed{2}", "2 different marked answers"),
    ],
)
def test_an_ambiguous_reference_is_refused(reference, cause):
    with pytest.raises(ValueError, match=cause):
        scored_text(families.tokenizer(), "Q", "a", reference)


@pytest.mark.parametrize("baseline", [False, True])
def test_the_best_of_a_list_counts(baseline):
    tokenizer = families.tokenizer()
    model, answers = families.model(tokenizer), ["1/2", 0.5, "\\frac{1}{2}"]
    with_it, without = (
        lm.answer_posteriors(model, tokenizer, ["Q"] * 3, [reply] * 3, answers).max()
        for reply in ("add 3", "")
    )
    got = lm.answer_posteriors(model, tokenizer, ["Q"], ["add 3"], [answers], baseline=baseline)
    assert got.item() == pytest.approx(max((with_it - baseline * without).item(), 0), rel=1e-4)


@pytest.mark.parametrize("by_config", [False, True])
def test_long_reasoning_loses_its_middle(by_config):
    tokenizer = families.tokenizer()
    model = families.model(tokenizer, max_position_embeddings=48 if by_config else 2048)
    options = {} if by_config else {"max_length": 48}
    replies = [f"<think>so{'z' * 99}</think>{'y' * 99}end\\boxed{{9}}", "short"]
    with pytest.warns(UserWarning, match="1 of 2 rollouts was trimmed to fit 48 tokens"):
        lm.answer_posteriors(
            model, tokenizer, ["Q"] * 2, replies, [7, 7], score="closed", **options
        )
    with pytest.warns(UserWarning, match="1 of 1"):
        ids = measured(tokenizer, "Q", replies[0], model=model, **options)[0].ids
    assert len(ids) == 48
    text = tokenizer.decode(ids).replace("z", "").replace("y", "")
    assert text == "Q<think>so</think>end\\boxed{7}"
    with pytest.raises(ValueError, match="do not fit in 48 tokens, even without reasoning"):
        lm.answer_posteriors(model, tokenizer, ["Q" * 47], ["a"], [7], **options)


@pytest.mark.parametrize(
    ("marker", "pieces", "counted"),
    [
        (lm.Marker(), ["\\", "frac", "{", "1", "}", "{", "7", "}", "}", "."], 8),
        (lm.Marker(), ["\\", "frac", "{", "1", "}{", "7", "}}", "."], 7),
        (lm.Marker(), ["\\", "{", "1", "\\", "}", "}", "."], 5),
        (lm.Marker(), ["}", "1"], 1),
        (lm.Marker(), ["猫", "}", "1"], 3),
        (lm.Marker(), ["2", "猫", "<|im_end|>", "1"], 4),
        (lm.Marker("【", "】"), ["猫", "】", "1"], 3),
        (lm.Marker(), ["2", "5", "<|im_end|>", "1"], 2),
        (lm.Marker("<answer>", "</answer>"), ["2", "5", "<", "/", "answer", ">", "1"], 2),
        (lm.Marker("#### ", ""), ["2", "5", "\n", "1"], 2),
    ],
)
def test_an_entropy_covers_the_whole_answer_and_no_more(marker, pieces, counted):
    tokenizer = families.tokenizer()
    model = families.model(tokenizer)
    script = [token for piece in pieces for token in tokenizer.encode(piece)]
    assert len(script) == sum(1 if piece.isascii() else 3 for piece in pieces)
    logits = torch.zeros(len(script), len(tokenizer), dtype=torch.float64)
    logits[range(len(script)), script] = 3.0 + torch.arange(len(script)).double()
    steps = iter(logits)
    model.lm_head.register_forward_hook(lambda *_: next(steps)[None, None])
    got = lm.direct_entropies(model, tokenizer, ["Q"], marker=marker, progress=False)
    expected = torch.distributions.Categorical(logits=logits).entropy()[:counted].mean()
    assert got.item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_processor_serves_for_text_alone():
    tokenizer = families.tokenizer()
    model, processor = families.model(tokenizer), SimpleNamespace(tokenizer=tokenizer)
    got, expected = (
        lm.answer_posteriors(model, t, ["Q"], ["a"], [7]) for t in (processor, tokenizer)
    )
    assert got == expected
    with pytest.raises(ValueError, match="scores text alone"):
        lm.direct_entropies(model, processor, [[{"role": "user", "content": [{"type": "image"}]}]])


@needs_trl
def test_a_processors_template_keeps_the_question():
    templated = families.tokenizer(template="idefics3")
    processor = SimpleNamespace(
        tokenizer=families.tokenizer(),
        chat_template=templated.chat_template,
        apply_chat_template=templated.apply_chat_template,
    )
    model = families.model(templated)
    seen = families.inputs_of(model)
    lm.direct_entropies(model, processor, [CHAT], max_new_tokens=1, progress=False)
    assert CHAT[0]["content"] in templated.decode(seen[0])


def test_entropies_need_no_fast_tokenizer():
    tokenizer = ByT5Tokenizer()
    assert direct_text(tokenizer, "Q\n") == f"Q\n{ANSWER}"
    with pytest.raises(TypeError, match="must be a fast one"):
        scored_text(tokenizer, "Q", "a")
