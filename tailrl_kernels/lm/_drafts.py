"""Writes a reference into a reply, as the reply writes its own answers. Text alone, no tokens."""

import re
from typing import NamedTuple

from ._markers import Marked, Marker, Span
from ._styles import is_same, items, plain, split_style

# After a closing, these may share its token, as in "}$.".
_PUNCTUATION = re.compile(r"[^\w<]{0,4}")


class Reply(NamedTuple):
    """A rollout's text, without its end tokens.

    Attributes:
        text: All of it.
        answers: The markers that count, in order.
        lead: What leads from its end to a reference, up to the marker's opening, if it has none.
    """

    text: str
    answers: list[Marked]
    lead: str = ""


class Slot(NamedTuple):
    """Where a draft has a marker with the reference, or one item of it."""

    start: int  # Of the marker's opening.
    reference: Span
    end: int  # Of the ending: the rest of the rollout's style, and the closing or the line break.


class Draft(NamedTuple):
    """A reply with the reference in the place of its final answer.

    Attributes:
        text: It goes on for a few characters after the last slot, which affect its tokens.
        reasoning: How many characters at its start are the rollout's, and come before any marker.
        slots: One, unless the rollout gave each item of its answer a marker.
        ends_the_reply: Whether the answer has no closing, so that only an end token follows.
    """

    text: str
    reasoning: int
    slots: list[Slot]
    ends_the_reply: bool


def _final_answers(reply: Reply, reference: str) -> list[tuple[Marked, str]]:
    """Pairs the markers of the reply's final answer with what the reference has for each.

    That is the last marker, with the whole reference. But where the reference lists items and the
    last markers hold one item each, they share them out, and the last takes any that are left.
    """
    spans = items(reference)
    count = 0
    for marked in reversed(reply.answers):
        if count == len(spans) or len(items(plain(marked.content))) > 1:
            break
        count += 1
    if count < 2:
        return [(marked, reference) for marked in reply.answers[-1:]]
    spans[count - 1 :] = [(spans[count - 1][0], len(reference))]
    parts = [plain(reference[start:end]) for start, end in spans]
    return list(zip(reply.answers[-count:], parts, strict=True))


def is_exact_match(reply: Reply, reference: str) -> bool:
    """Whether the reply's final answer equals the reference, apart from its style."""
    pairs = _final_answers(reply, reference)
    return bool(pairs) and all(is_same(marked.content, part) for marked, part in pairs)


def _appended(reply: Reply, reference: str, marker: Marker) -> Draft:
    """Returns the draft of a reply that has no answer, and so no style."""
    before = reply.text + reply.lead
    text = before + reference + marker.closing
    span = len(before), len(before) + len(reference)
    slot = Slot(len(before) - len(marker.opening), span, len(text))
    return Draft(text, len(reply.text), [slot], ends_the_reply=not marker.closing)


def _replaced(reply: Reply, reference: str, marker: Marker, keeps_spelling: bool) -> Draft:
    """Returns the draft of a reply that has an answer.

    With `keeps_spelling`, an answer that equals the reference stays as the rollout spelt it.
    """
    text = ""
    copied = 0  # How much of the reply the text stands for.
    slots = []
    for marked, part in _final_answers(reply, reference):
        style = split_style(marked.content, part)
        written = style.answer if keeps_spelling and is_same(marked.content, part) else part
        start = len(text) + marked.start - copied
        text += reply.text[copied : marked.inside.start] + style.before
        span = len(text), len(text) + len(written)
        has_line_break = not marker.closing and reply.text.startswith("\n", marked.end)
        copied = marked.end + 1 if has_line_break else marked.end
        text += written + style.after + reply.text[marked.inside.stop : copied]
        slots.append(Slot(start, span, len(text)))
    is_closed = bool(marker.closing) or has_line_break
    following = _PUNCTUATION.match(reply.text, copied)
    if is_closed and following:
        text += following[0]
    return Draft(text, slots[0].start, slots, ends_the_reply=not is_closed)


def drafts(reply: Reply, reference: str, marker: Marker) -> list[Draft]:
    """Returns the ways to write the reference after a reply's reasoning.

    One has the dataset's spelling. If the rollout's answer is the same in another spelling, such as
    1,080 for 1080, a second has that.
    """
    if not reply.answers:
        return [_appended(reply, reference, marker)]
    as_given = _replaced(reply, reference, marker, keeps_spelling=False)
    as_answered = _replaced(reply, reference, marker, keeps_spelling=True)
    return [as_given] if as_answered == as_given else [as_given, as_answered]
