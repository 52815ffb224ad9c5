"""How an answer is marked in a reply, and where. Pickles name this module."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_BRACKETS = {"}": "{", "]": "[", ")": "("}
_PLACEHOLDER = re.compile(
    r"[\s.…?_]*|\\[lc]?dots|[<{]?((your|final|the)[ _])*answer([ _]here)?[>}]?", re.IGNORECASE
)
# What may follow a final answer, such as a unit or a sign-off. More than this is reasoning.
_REMARK = re.compile(r"\D{0,80}")
_LONGEST_UNCLOSED = 80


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
    """The place of a reply's final answer."""

    start: int  # Of the marker's opening.
    is_answered: bool  # The marker is closed, and holds more than a placeholder.


def answer_length(text: str, marker: Marker) -> int | None:
    """Of the answer that `text` starts with, or None if it is not closed. Brackets nest."""
    if not marker.closing:
        line = re.match(r"\s*\S.*(?=\n)", text)
        return line and line.end()
    right = marker.closing[0]
    left, depth, is_escaped = _BRACKETS.get(right), 0, False
    for position, character in enumerate(text):
        if not is_escaped:
            if depth == 0 and text.startswith(marker.closing, position):
                return position
            if left is not None:
                depth = max(depth + (character == left) - (character == right), 0)
        is_escaped = right == "}" and character == "\\" and not is_escaped
    return None


def final_answer(reply: str, marker: Marker) -> Marked | None:
    """The last marker, unless the reply reasons on after it."""
    opening = marker.opening.rstrip()
    starts = [found.start() for found in re.finditer(re.escape(opening), reply)]
    if opening.strip() == marker.closing.strip():
        starts = starts[::2]
    if not starts:
        return None
    rest = reply[starts[-1] + len(opening) :]
    length = answer_length(rest if marker.closing else rest + "\n", marker)
    if length is None:  # The rollout was cut off, or the marker was only mentioned.
        return Marked(starts[-1], False) if len(rest) <= _LONGEST_UNCLOSED else None
    answer, after = rest[:length].strip(), rest[length + len(marker.closing) :]
    if _PLACEHOLDER.fullmatch(answer):
        return None if re.search(r"\w", after) else Marked(starts[-1], False)
    return Marked(starts[-1], True) if _REMARK.fullmatch(after) else None
