"""Finds a reply's final answer in what the model itself wrote, outside its thinking."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._markers import Marked, Marker, final_answer
from ._thinking import thinking

Span = tuple[int, int]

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


def own_answer(
    reply: str, start: int, marker: Marker, others: Sequence[Span] | None = None
) -> Marked | None:
    """Returns the final answer from `start` on, outside the spans that others wrote.

    By default, the chat templates' tags show those.
    """
    if others is None:
        others = [found.span() for found in _NOT_THE_MODELS.finditer(reply)]
    edges = [0, *(edge for span in others for edge in span), len(reply)]
    by_the_model = [
        (max(a, start), b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b > start
    ]
    marked = final_answer("\n".join(reply[a:b] for a, b in by_the_model), marker)
    if marked is None:
        return None
    at = marked.start
    for a, b in by_the_model:
        if at < b - a:
            break
        at -= b - a + 1
    return marked._replace(start=a + at)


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
    marked = own_answer(text, thinking(prompt, text).end, marker)
    return marked is not None and bool(marked.answer)


class Replies(list[Any]):
    """A trainer's completions, which can be asked from their tokens whether they have an answer.

    Their text alone shows neither a thinking block that the prompt opened, nor who wrote what.
    """

    def __init__(self, texts: Any, answered: Callable[[Marker | None], list[bool]]) -> None:
        super().__init__(texts)
        self.answered = answered  # Given a marker, or None for the trainer's own.

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
