"""Thinking blocks and channels. An answer counts, and is scored, only outside them."""

import re
from typing import NamedTuple


class _Format(NamedTuple):
    """How one family of models marks its thinking."""

    opening: str
    closing: str  # What the answer follows.
    bridge: str  # What leads from unfinished thinking to the answer.
    is_channel: bool = False  # The opening starts any turn, and a header then says what kind.


def _channel(opening: str, next_message: str, closing: str) -> _Format:
    """Returns the format of a model that thinks in a message of its own."""
    return _Format(opening, closing, next_message + closing, is_channel=True)


_FORMATS = (
    _Format("<think>", "</think>", "\n</think>\n\n"),
    _Format("[THINK]", "[/THINK]", "[/THINK]"),  # Mistral
    _Format("<seed:think>", "</seed:think>", "</seed:think>"),
    _Format("<|channel>thought", "<channel|>", "<channel|>"),  # Gemma 4
    _channel(  # gpt-oss
        "<|end|><|start|>assistant", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
    ),
    _channel("<|eot|><|start|>assistant", "<|eom|><|start|>assistant", " to=user<|message|>"),
    _channel("<|message_model|>", "<|end_message|><|message_model|>", "<|content_text|>"),
)
CLOSINGS = tuple(each.closing for each in _FORMATS)
TAGS = re.compile(
    "|".join(re.escape(tag) for f in _FORMATS for tag in (f.bridge, f.closing, f.opening))
)


class Thinking(NamedTuple):
    """Where a reply's thinking ends."""

    end: int  # Where in the reply the answer may start.
    bridge: str  # What must be appended first. Empty if the thinking is closed.


def _left_open(prompt: str, form: _Format, special_tokens: tuple[str, ...]) -> bool:
    """Whether the template or a prefilled reply left a thinking block open at the prompt's end.

    An instruction that only names the tag opens nothing.
    """
    before, found, after = prompt.rpartition(form.opening)
    if not found or form.closing in after:
        return False
    if form.is_channel or not after.strip():
        return True
    starts_a_line = before.endswith(("\n", *special_tokens))
    return starts_a_line and not any(token in after for token in special_tokens)


def _unwritten(reply: str, bridge: str) -> str:
    """Returns the rest of a bridge that the reply was cut off in."""
    written = max(n for n in range(len(bridge)) if reply.endswith(bridge[:n]))
    return bridge[written:]


def thinking(prompt: str, reply: str, special_tokens: tuple[str, ...] = ()) -> Thinking:
    """Finds where a reply's thinking ends, in any of the known formats."""
    end = 0
    for form in _FORMATS:
        opened, closed = reply.rfind(form.opening), reply.rfind(form.closing)
        if opened > closed or (closed < 0 and _left_open(prompt, form, special_tokens)):
            is_at_header = form.is_channel and (prompt + reply).endswith(form.opening)
            bridge = form.closing if is_at_header else _unwritten(reply, form.bridge)
            return Thinking(len(reply), bridge)
        if closed >= 0:
            end = max(end, closed + len(form.closing))
    return Thinking(end, "")
