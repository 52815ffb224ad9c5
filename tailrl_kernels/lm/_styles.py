"""Tells an answer from the style that it is written in, such as the ``\\text{ }`` around a B."""

import re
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
# These are style unless the reference has them too, as "x = 3" or "Inc." do.
_PREFIXES = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"\*\*",
        r"[\"“]",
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
        r"[\"”]",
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
_IDLE_SPACE = re.compile(r"(?<!\w) | (?!\w)")  # Not the one in "7 1/2".
_BRACKET_OR_SEPARATOR = re.compile(r"([(\[{])|([)\]}])|[,;](?: and | or )?| and | or ")


class Styled(NamedTuple):
    """An answer, and the characters on each side of it that are only style."""

    before: str
    answer: str
    after: str


def _enclosing_layer(text: str) -> tuple[int, int]:
    """Returns how many characters at a text's two ends are space, or a pair around all of it."""
    if text != text.strip():
        return len(text) - len(text.lstrip()), len(text) - len(text.rstrip())
    for opening, closing in _PAIRS if "," in text else (*_PAIRS, *_BRACKETS):
        if text.startswith(opening) and text.endswith(closing):
            rest = text[len(opening) :]
            if closing_position(rest, closing) == len(rest) - len(closing):
                return len(opening), len(closing)
    return 0, 0


def _affix(text: str, reference: str) -> tuple[int, int]:
    """Returns how many characters at a text's two ends are an affix that the reference lacks."""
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

    Prefixes and suffixes come off only if a reference is given, which must be `plain`.
    """
    start = 0
    end = len(text)
    for _ in range(_MOST_LAYERS):
        left, right = _enclosing_layer(text[start:end])
        if left + right == 0 and reference is not None:
            left, right = _affix(text[start:end], reference)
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
    text = " ".join(split_style(text, plain(other)).answer.split())
    text = text.replace(",", "") if THOUSANDS.fullmatch(text) else without_padding(text)
    return _IDLE_SPACE.sub("", text).replace("\\$", "$").replace("\\%", "%").casefold()


def is_same(answer: str, reference: str) -> bool:
    """Exact match, apart from style, case, spacing, padding zeros and thousands separators."""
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
