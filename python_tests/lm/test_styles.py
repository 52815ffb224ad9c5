"""The reference is written as the rollout writes its answers, and matched as a verifier would."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tailrl_kernels import lm
from tailrl_kernels.lm._drafts import Reply, is_exact_match
from tailrl_kernels.lm._replies import answers_in_text
from tailrl_kernels.lm._tokens import ReplyReader

from . import families
from .families import FAMILIES
from .test_text import measured

BOXED, TAGS = lm.Marker(), lm.Marker("<answer>", "</answer>")
HASHES, LABEL = lm.Marker("#### ", ""), lm.Marker("Answer: ", "")
STYLES = [
    *((BOXED, rf"\boxed{{{inside}}}") for inside in ("@", " @ ", r"\text{@}", r"\textbf{(@)}")),
    *((BOXED, rf"\boxed{{{inside}}}") for inside in ("x = @", r"\$@", r"@\%", r"\,@\,", "@.")),
    *((TAGS, f"<answer>{inside}</answer>") for inside in ("\n@\n", " $@$ ", r"\boxed{@}", '"@"')),
    (TAGS, "<answer>The answer is **@**.</answer>"),
    *((HASHES, line) for line in ("####@", "#### @.", "#### **@**", "####  @\r\n", "#### $@")),
    *(
        (LABEL, line)
        for line in ("**Answer: @**", "**Answer:** @", "**Answer:** **@**", "**Answer:**\n@\n")
    ),
    *(
        (LABEL, line)
        for line in ("*Answer: @*", "__Final Answer: @__\n", "Answer: [@]", "Answer: '@'")
    ),
    (lm.Marker("**", "**"), "**Answer: @**"),
    (lm.Marker("【", "】"), "【 @ 】"),
]


def matches(text, reference, marker=BOXED):
    return is_exact_match(Reply(text, answers_in_text("", text, marker)), reference)


def written(reply, reference, family="bytes", **options):
    """Each text that is scored, after the prompt."""
    tokenizer = families.tokenizer(family)
    texts = measured(tokenizer, "Q\n", reply, reference, **options)
    return [tokenizer.decode(t.ids, skip_special_tokens=True).partition("Q\n")[2] for t in texts]


@pytest.mark.parametrize(("marker", "style"), STYLES)
@pytest.mark.parametrize("other", ["9", "70", "7.5", "7 1/2", "7*2", "-7", r"\sqrt{7}", "7 or 8"])
def test_only_the_style_of_a_wrong_answer_is_kept(marker, style, other):
    right, wrong = (f"so {style.replace('@', answer)}" for answer in ("7", other))
    assert written(wrong, "7", marker=marker) == [right.rstrip()]
    assert (matches(right, "7", marker), matches(wrong, "7", marker)) == (True, False)


@given(st.sampled_from(STYLES), st.from_regex(r"[B-Z1-9][b-z0-9]{0,4}( [B-Z]{2})?", fullmatch=True))
def test_a_right_reply_is_scored_as_it_stands(style, answer):
    marker, reply = style[0], f"so {style[1].replace('@', answer)}"
    assert written(reply, answer, marker=marker) == [reply.rstrip()]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("marker", "before", "ending", "following"),
    [
        (BOXED, "\\boxed{ ", " }", ""),
        (BOXED, "\\boxed{\\text{", "}}", "$."),
        (TAGS, "<answer>\n", "\n</answer>", ""),
        (LABEL, "**Answer: ", "**\n", ""),
    ],
)
def test_the_whole_ending_is_scored(family, marker, before, ending, following):
    """From the token with the B to any token that completes the ending."""
    tokenizer = families.tokenizer(family)
    model, start = families.model(tokenizer), f"Q\nso {before}"
    ids = tokenizer.encode(f"{start}B{ending}{following}")

    def reaches(tokens, text):
        return tokenizer.decode(tokens).removeprefix("<s>").lstrip().startswith(text)

    first, last = (
        next(n for n in range(len(ids)) if reaches(ids[: n + 1], text))
        for text in (f"{start}B", f"{start}B{ending}")
    )
    alike = [i for i in range(len(tokenizer)) if reaches([*ids[:last], i], f"{start}B{ending}")]
    if tokenizer.decode(ids[last]) == "\n" and not marker.closing:  # Or the reply may end there.
        alike += ReplyReader(tokenizer, marker).end_tokens
    chances = model(torch.tensor([ids])).logits[0].double().softmax(-1).detach()
    expected = chances[range(first - 1, last - 1), ids[first:last]].prod()
    expected *= chances[last - 1, alike].sum()
    reply = f"so {before}C{ending}{following} Done"
    got = lm.answer_posteriors(
        model, tokenizer, ["Q\n"], [reply], ["B"], marker=marker, score="joint"
    )
    assert got.item() == pytest.approx(expected.item(), rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("reply", "reference", "expected", "is_right"),
    [
        ("[2] and [3]", "2, 3", "[2] and [3]", True),
        ("[4] and [ 5 ]", "2, 3", "[2] and [ 3 ]", False),
        ("[2] or [3]", "x=2 or x=3", "[x=2] or [x=3]", True),
        ("[2] and [3]", "2, 3, and 5", "[2] and [3, and 5]", False),
        ("[2] and [3], so [2, 4]", "2, 3", "[2] and [3], so [2, 3]", False),
        ("[2, 3]? No, [3]", "2, 3", "[2, 3]? No, [2, 3]", False),
        ("[2] and [3]", "(2, 3)", "[2] and [(2, 3)]", False),
        ("[1] and [80]", "1,080", "[1] and [1,080]", False),
    ],
)
def test_items_go_to_the_markers_that_the_rollout_gave_them(reply, reference, expected, is_right):
    reply, expected = (x.replace("[", "\\boxed{").replace("]", "}") for x in (reply, expected))
    assert written(reply, reference)[0] == expected
    assert matches(reply, reference) == is_right


def test_each_item_is_scored_with_its_closing_and_the_text_between_is_not():
    tokenizer = families.tokenizer()
    reply = f"\\boxed{{4}} and {'z' * 99} \\boxed{{5}}"
    with pytest.warns(UserWarning, match="trimmed"):
        (text,) = measured(tokenizer, "Q\n", reply, "2, 3", max_length=40)
    assert tokenizer.decode([text.ids[i] for i in text.positions]) == "2}3}"
    assert len(text.ids) == 40


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("007", "7"),
        ("7.0", "7"),
        ("1,080", "1080"),
        ("(2,3)", "(2, 3)"),
        ("Oxygen", "oxygen"),
        ("1{,}080", "1080"),
        ("\\left( \\dfrac{1}{2}, 3 \\right)", "(\\frac{1}{2},3)"),
        ("50", "50\\%"),
        ("\\$5", "$5"),
    ],
)
def test_another_spelling_of_the_reference_is_scored_too(answer, reference):
    reply = f"\\boxed{{{answer}}}"
    assert written(reply, reference) == [f"\\boxed{{{reference}}}", reply]
    assert matches(reply, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("y = 3", "x = 3"),
        ("71/2", "7 1/2"),
        ("[2, 3]", "(2, 3)"),
        ("\\{2\\}", "2"),
        ("(a)(b)", "a)(b"),
        ("A*", "A"),
        ("f'", "f"),
        ("7!", "7"),
        ("0.3...", "0.3"),
        ("5\\text{ million}", "5"),
        ("2134", "02134"),
    ],
)
def test_what_changes_the_meaning_is_no_style(answer, reference):
    reply = f"\\boxed{{{answer}}}"
    assert written(reply, reference) == [f"\\boxed{{{reference}}}"]
    assert not matches(reply, reference)


def test_a_line_ends_with_the_models_turn():
    reply = "#### 9<|im_end|><|im_start|>user\nSure?<|im_end|>"
    assert written(reply, "7", marker=HASHES) == ["#### 7"]
