"""How an answer is marked in a reply, and where."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._core.names import refuse_unknown

_BRACKETS = {"}": "{", "]": "[", ")": "("}
_PLACEHOLDER = re.compile(
    r"[\s.…?_]*|\\[lc]?dots|[<{]?((your|final|the)[ _])*answer([ _]here)?[>}]?", re.IGNORECASE
)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
# Digits that are no new result: in a unit, a formula, a set phrase or an aside without doubt.
_NO_RESULT = re.compile(
    r"""
    (?<![\d\s)])\s?[\^_]\s?[{(]?[-\N{MINUS SIGN}]?\d+ | (?<=[^\W\d])-?\d+
    | \b(per|out\ of|base|mod|modulo|nearest)\ \d[\d.,]* | \d+\ ?(decimal|significant|d\.?p|s\.?f)
    | ^[^\d(\n]* \( (?![^)]*\b(no|not|or|but|wait|maybe|actually)\b) [^()=?]* \)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LONGEST_REMARK = 80
_HEADING = re.compile(
    r"""
    [*_]* (\#.* | step | (step|part|case|stage|method)\ \(?(\d+|[a-z]|[ivx]+)\b.*
    | \d+[.)]\ +[*_]*[a-z].* | .*:[*_]*)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECTION = re.compile(
    r"solution|explanation|reasoning|approach|analysis|calculation|verification|summary|conclusion",
    re.IGNORECASE,
)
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
    """The place of a reply's final answer."""

    start: int  # Of the marker's opening.
    answer: str = ""  # Empty unless the marker is closed, and holds more than a placeholder.


def answer_length(text: str, marker: Marker) -> int | None:
    """Returns the length of the answer that `text` starts with, or None if it is not closed.

    Brackets nest.
    """
    if not marker.closing:
        line = re.match(r"\s*\S.*(?=\n)", text)
        return line and line.end()
    right = marker.closing[0]
    left = _BRACKETS.get(right)
    depth = 0
    is_escaped = False
    for position, character in enumerate(text):
        if not is_escaped:
            if depth == 0 and text.startswith(marker.closing, position):
                return position
            if left is not None:
                depth = max(depth + (character == left) - (character == right), 0)
        is_escaped = right == "}" and character == "\\" and not is_escaped
    return None


def _is_remark(after: str, answer: str) -> bool:
    """Whether the text after an answer is only a unit or a sign-off.

    A new number, or an equation, is more reasoning.
    """
    numbers = set(_NUMBER.findall(_NO_RESULT.sub("", after[:_LONGEST_REMARK])))
    is_new = not numbers <= set(_NUMBER.findall(answer)) or (bool(numbers) and "=" in after)
    return len(after) <= _LONGEST_REMARK and not is_new


def _is_heading(title: str, below: str) -> bool:
    """Whether a line that starts with a marker such as #### is a Markdown heading.

    That shows in its title, or in a text below that is no sign-off.
    """
    words = re.findall(r"[^\W\d]{2,}", re.sub(r"\\\w+", "", title))
    below = below.strip()
    if _HEADING.fullmatch(title):
        return True
    if not below or not words or title[0].isdigit():
        return False
    return len(words) > 2 or bool(_SECTION.search(title)) or below[-1] not in ".!"


def final_answer(reply: str, marker: Marker) -> Marked | None:
    """Returns the reply's last marker, or None if it has none or reasons on after it."""
    opening = marker.opening.rstrip()
    starts = [found.start() for found in re.finditer(re.escape(opening), reply)]
    if opening.strip() == marker.closing.strip():
        starts = starts[::2]
    if not starts:
        return None
    rest = reply[starts[-1] + len(opening) :]
    length = answer_length(rest if marker.closing else rest + "\n", marker)
    if length is None:  # The rollout was cut off, or the marker was only mentioned.
        return Marked(starts[-1]) if len(rest) <= _LONGEST_UNCLOSED else None
    answer = rest[:length].strip()
    after = rest[length + len(marker.closing) :]
    if _PLACEHOLDER.fullmatch(answer):
        return None if re.search(r"\w", after) else Marked(starts[-1])
    if not marker.closing and set(opening.strip()) == {"#"} and _is_heading(answer, after):
        return None
    return Marked(starts[-1], answer) if _is_remark(after, answer) else None
