"""How an answer is marked in a reply, and where."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from .._core.names import refuse_unknown
from ._brackets import closing_position
from ._styles import split_style

Span = tuple[int, int]

_PLACEHOLDER = re.compile(
    r"""
    [\s.…?_]* | \\[lc]?dots | \\\w+\{\s*\}
    | [<{\[]? ((your|final|the)[\ _])* answer ([\ _]here)? [>}\]:]?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What follows #### in a Markdown heading: more #, a numbered step, a colon, or a section's name.
_HEADING = re.compile(
    r"""
    \#.* | step | (step|part|case|stage|method)\ \(?(\d+|[a-z]|[ivx]+)\b.*
    | \d+[.)]\ +[*_]*[a-z].* | .*:[*_]*
    | ((the|final|detailed|step.by.step)\ )*
      (setup|solution|explanation|reasoning|approach|analysis|calculation|verification|summary
       |conclusion)s?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LINE = re.compile(r"[\s*]*[^\s*].*(?=\n)")  # The first that has more than Markdown's stars.


class Marker(NamedTuple):
    """How an answer is marked in a reply.

    Attributes:
        opening: The text before the answer.
        closing: The text after it. If this is empty, the answer ends with its line.
        lead_in: What comes before the opening, where the marker has to be appended to a reply.
    """

    opening: str = "\\boxed{"
    closing: str = "}"
    lead_in: str = "\nThe answer is "

    @classmethod
    def of(cls, given: Any) -> "Marker":
        """From a Marker, its fields by name, or an opening and a closing."""
        if isinstance(given, Mapping):
            refuse_unknown("marker", given, cls._fields, "field")
        try:
            marker = cls(**given) if isinstance(given, Mapping) else cls(*given)
        except TypeError:
            marker = None
        if marker is None or isinstance(given, str) or not all(isinstance(x, str) for x in marker):
            raise TypeError(f"marker must be a Marker(opening, closing, lead_in), got {given!r}")
        if not marker.opening.strip():
            raise ValueError("marker must have an opening that is not blank")
        return marker


class Marked(NamedTuple):
    """Where a reply has a closed marker with an answer in it."""

    start: int  # Of the marker's opening.
    inside: slice  # What the marker holds: the answer, in the rollout's style.
    end: int  # Of the marker's closing, or of its line.
    content: str  # The text of `inside` without special tokens, which a verifier never sees.


def answer_length(text: str, marker: Marker) -> int | None:
    """Returns the length of the answer that `text` starts with, or None if it is not closed."""
    if marker.closing:
        return closing_position(text, marker.closing)
    line = _LINE.match(text)
    return line and line.end()


def _is_an_answer(inside: str, marker: Marker) -> bool:
    """Whether what a marker holds is neither a placeholder nor the title of a Markdown heading."""
    answer = split_style(inside, reference="").answer
    starts_headings = not marker.closing and set(marker.opening.strip()) == {"#"}
    return not (_PLACEHOLDER.fullmatch(answer) or (starts_headings and _HEADING.fullmatch(answer)))


def _emphasis_around(reply: str, start: int, end: int) -> str:
    """Returns the Markdown emphasis that opens before a marker and ends its line: *Answer: B*."""
    line = reply[start:end]
    emphasis = line[len(line.rstrip("*_")) :]
    before = reply[reply.rfind("\n", 0, start) + 1 : start]
    return emphasis if emphasis and before.count(emphasis) % 2 == 1 else ""


def _without(tokens: Sequence[str], text: str) -> str:
    """Returns the text with each of the tokens taken out."""
    for token in tokens:
        text = text.replace(token, "")
    return text


def marked_answers(
    reply: str, marker: Marker, part: Span | None = None, special_tokens: Sequence[str] = ()
) -> list[Marked]:
    """Returns the answers in a reply or a part of it, in order. The last is the final answer.

    As for a verifier, neither the text after a marker nor special tokens within it are read.
    """
    first, last = part or (0, len(reply))
    opening = marker.opening.rstrip()
    starts = [
        found.start() for found in re.compile(re.escape(opening)).finditer(reply, first, last)
    ]
    if opening.strip() == marker.closing.strip():
        starts = starts[::2]
    answers = []
    for start, next_start in pairwise([*starts, last]):
        inside = start + len(opening)
        rest = reply[inside:next_start]
        if next_start == last and not marker.closing:
            rest += "\n"
        length = answer_length(rest, marker)
        if length is not None and _is_an_answer(_without(special_tokens, rest[:length]), marker):
            end = inside + length + len(marker.closing)
            closing = marker.closing or _emphasis_around(reply, start, end)
            held = slice(inside, end - len(closing))
            answers.append(Marked(start, held, end, _without(special_tokens, reply[held])))
    return answers
