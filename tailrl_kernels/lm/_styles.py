"""Tells an answer from the style that it is written in, such as the ``\\text{ }`` around a B."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ._brackets import closing_position

_FONTS = ("text", "textbf", "textit", "textrm", "texttt", "mathrm", "mathbf", "mbox", "boxed")
# Around a whole answer, these never change what it means.
_PAIRS = (
    *((mark, mark) for mark in ("**", "*", "`", "$$", "$")),
    ("\\(", "\\)"),
    ("\\[", "\\]"),
    *((f"\\{font}{{", "}") for font in _FONTS),
)
_BRACKETS = ("(", ")"), ("{", "}")  # Around one item. With a comma they make a tuple or a set.
# All that follow are style unless the reference has them too, as "'a'", "x = 3" or "Inc." do.
_QUOTES = *((mark, mark) for mark in ('"', "'", "__", "_")), ("“", "”"), ("\u2018", "\u2019")
_LISTS = (("[", "]"),)  # Around one item.
_PREFIXES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\*\*",
        r"((the|final|correct) )*answer( is\b:?|(\*\*)?:)",
        r"[a-z] ?=",
        r"\\?\$|[€£]",
        r"\\displaystyle\b|\\[,;! ]",
    )
)
_SUFFIXES = tuple(
    re.compile(rf"(?:{pattern})\Z")
    for pattern in (
        r"\*\*",
        r"(?<=^[A-Za-z])\)",
        r"(?<!\.)[.。]",
        r"\\?%",
        r"\^\\circ|\^\{\\circ\}|°",
        r"\\[,;!]",
    )
)
_MOST_LAYERS = 12

# A whole number with zeros in front, as AIME pads it, or with zeros or a full stop behind.
_PADDED = re.compile(r"(?=\d{3}$)0+(\d+)|(-?\d+)\.0*")
THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")
# LaTeX that changes only how an answer looks: the d of \dfrac, sizes, thin spaces and escapes.
_TYPESETTING = re.compile(
    r"(?<=\\)[dt](?=frac)|\\(left|right)\b|\\[,;!]|\\(?=[$%])|\{(?=,\})|(?<=\{,)\}"
)
_IDLE_SPACE = re.compile(r"(?<!\w) | (?!\w)")  # Not the one in "7 1/2".
_BRACKET_OR_SEPARATOR = re.compile(r"([(\[{])|([)\]}])|[,;](?: and | or )?| and | or ")


class Styled(NamedTuple):
    """An answer, and the characters on each side of it that are only style."""

    before: str
    answer: str
    after: str


def _enclosing(text: str, pairs: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
    """Returns the first of the pairs that encloses all of a text, or None."""
    for opening, closing in pairs:
        if text.startswith(opening) and text.endswith(closing):
            rest = text[len(opening) :]
            if closing_position(rest, closing) == len(rest) - len(closing):
                return opening, closing
    return None


def _outer_layer(text: str, reference: str | None) -> tuple[int, int]:
    """Returns how many characters the outermost layer of style has at each end of a text."""
    if text != text.strip():
        return len(text) - len(text.lstrip()), len(text) - len(text.rstrip())
    is_one_item = "," not in text
    pairs = [*_PAIRS, *(_BRACKETS if is_one_item else ())]
    if reference is not None:
        optional = [*_QUOTES, *(_LISTS if is_one_item else ())]
        pairs += optional if _enclosing(reference, optional) is None else ()
    pair = _enclosing(text, pairs)
    if pair is not None:
        return len(pair[0]), len(pair[1])
    if reference is None:
        return 0, 0
    for suffix in _SUFFIXES:
        found = suffix.search(text)
        if found and not suffix.search(reference):
            return 0, len(found[0])
    for prefix in _PREFIXES:
        found = prefix.match(text)
        if found and not prefix.match(reference):
            return len(found[0]), 0
    return 0, 0


def split_style(text: str, reference: str | None) -> Styled:
    """Takes the style off what a marker holds, layer by layer.

    Quotes, prefixes and suffixes come off only if a reference is given, which must be `plain`.
    """
    start = 0
    end = len(text)
    for _ in range(_MOST_LAYERS):
        left, right = _outer_layer(text[start:end], reference)
        if not 0 < left + right < end - start:
            break
        start += left
        end -= right
    return Styled(text[:start], text[start:end], text[end:])


def plain(text: str) -> str:
    """Returns an answer without what encloses it, such as dollar signs or a font."""
    return split_style(text, None).answer


def without_padding(text: str) -> str:
    """Returns 24 for 024 or 24.0, and any other text as it is."""
    number = _PADDED.fullmatch(text)
    return (number[1] or number[2]) if number else text


def _comparable(text: str, other: str) -> str:
    """Returns an answer without the style that the other lacks, and in one spelling."""
    text = " ".join(_TYPESETTING.sub("", split_style(text, plain(other)).answer).split())
    text = text.replace(",", "") if THOUSANDS.fullmatch(text) else without_padding(text)
    return _IDLE_SPACE.sub("", text).casefold()


def is_same(answer: str, reference: str) -> bool:
    """Exact match, apart from style, case, typesetting, padding zeros and thousands separators."""
    return _comparable(answer, reference) == _comparable(reference, answer)


def items(text: str) -> list[tuple[int, int]]:
    """Returns the start and end of each item of an answer such as "2, 3" or "x=1 or x=2"."""
    edges = [0]
    depth = 0
    for found in () if THOUSANDS.fullmatch(text) else _BRACKET_OR_SEPARATOR.finditer(text):
        if found[1] or found[2]:
            depth += 1 if found[1] else -1
        elif depth == 0:
            edges += found.span()
    edges.append(len(text))
    spans = zip(edges[::2], edges[1::2], strict=True)
    return [(start, end) for start, end in spans if text[start:end].strip()]
