"""Finds a reply's final answer in what the model itself wrote, outside its thinking."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._markers import Marked, Marker, Span, marked_answers
from ._thinking import thinking

# How chat templates wrap what a tool, or a user, says within a rollout.
_OTHERS = (
    ("<tool_response>", "</tool_response>"),
    ("<|tool_response>", "<tool_response|>"),
    ("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    ("<\uff5ctool\u2581output\u2581begin\uff5c>", "<\uff5ctool\u2581output\u2581end\uff5c>"),
    ("<|start|>functions.", "<|end|>"),
    *((f"<|im_start|>{role}", "<|im_end|>") for role in ("tool", "user")),
    *((f"<|start_header_id|>{role}", "<|eot_id|>") for role in ("ipython", "tool", "user")),
)
_NOT_THE_MODELS = re.compile(
    "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in _OTHERS), re.DOTALL
)


def spans_of_others(reply: str) -> list[Span]:
    """Returns the spans that a tool or a user wrote, as the chat templates' tags show them."""
    return [found.span() for found in _NOT_THE_MODELS.finditer(reply)]


def answers_outside(
    reply: str, marker: Marker, excluded: Sequence[Span], special_tokens: Sequence[str] = ()
) -> list[Marked]:
    """Returns the answers that lie outside the excluded spans, which may overlap."""
    answers = []
    position = 0
    for start, end in (*sorted(excluded), (len(reply), len(reply))):
        if position < start:
            part = position, min(start, len(reply))
            answers += marked_answers(reply, marker, part, special_tokens)
        position = max(position, end)
    return answers


def answers_in_text(prompt: str, reply: str, marker: Marker) -> list[Marked]:
    """Returns the answers of a reply that is known only as text."""
    thought = 0, thinking(prompt, reply).end
    return answers_outside(reply, marker, [thought, *spans_of_others(reply)])


def has_answer(prompt: str, reply: Any, marker: Marker) -> bool:
    """Whether a reply has a final answer.

    It is text, or a chat whose assistant's last message counts.
    """
    text = reply
    if isinstance(reply, list | tuple) and reply and isinstance(reply[-1], Mapping):
        by_the_model = [
            message for message in reply if message.get("role", "assistant") == "assistant"
        ]
        text = (by_the_model[-1].get("content") or "") if by_the_model else ""
    if not isinstance(text, str):
        raise TypeError(f"each of completions must be text or chat messages, got {reply!r:.80}")
    return bool(answers_in_text(prompt, text, marker))


class Replies(list[Any]):
    """A trainer's completions, which can be asked from their tokens whether they have an answer.

    Their text alone shows neither a thinking block that the prompt opened, nor who wrote what.
    """

    def __init__(self, texts: Any, answered: Callable[[Marker | None], list[bool]]) -> None:
        super().__init__(texts)
        self.answered = answered  # Given a marker, or None for the trainer's own.

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
