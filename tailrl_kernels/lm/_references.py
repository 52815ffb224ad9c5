"""Reference answers, as datasets hold them."""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from numbers import Rational
from typing import Any

import numpy as np
from torch import Tensor

from ._markers import Marker, answer_length, marked_answers
from ._styles import THOUSANDS, plain, without_padding

_ROWS_NAMED = 10
_BOXES = Marker(), Marker("\\fbox{")
_BARE_BOX = re.compile(r"\\boxed +([^\s${}]+)")
_LAST_LINE = Marker("#### ", ""), Marker("The answer is: ", "")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PRINTED_LIST = re.compile(rf"\[\s*(?:{_QUOTED}[,\s]*)+\]")
# As in Markdown, a dollar sign closes maths unless a space comes before it or a digit after.
_MATHS = re.compile(
    r"""
    ^\$\$?\s*([^$]+?)\s*\$\$?\.?$ | ^\\[(\[]\s*((?:(?!\\[)\]]).)+?)\s*\\[)\]]\.?$
    | (?<!\\)\$(?=\S)((?:\\.|[^$\\])+)(?<=\S)\$(?!\d)
    """,
    re.VERBOSE | re.DOTALL,
)


class UnclearError(ValueError):
    """A reference that can be read in several ways."""


def _text(value: Any) -> str:
    """Returns a number or a string as text, which is empty for a missing value."""
    if isinstance(value, float | np.floating):  # 25.0 is "25", and 1e-05 is "0.00001".
        return np.format_float_positional(value, trim="-") if math.isfinite(value) else ""
    if isinstance(value, bool) or not isinstance(value, str | Rational | Decimal):
        raise TypeError(
            f"each of answers must be text, a number or a list of those, got {value!r:.80}"
        )
    return str(value).strip()


def _boxed(text: str, marker: Marker) -> list[str]:
    """Returns what the text's markers hold.

    A bracket, or a marker that closes as it opens, may be part of an answer.
    """
    found = _BARE_BOX.findall(text)
    for opening, closing, _ in dict.fromkeys([marker, *_BOXES]):
        for place in re.finditer(re.escape(opening), text) if len(opening) > 1 and closing else ():
            rest = text[place.end() :]
            length = answer_length(rest, Marker(opening, closing))
            is_whole = place.start() == 0 and rest[length:] == closing
            if length and (opening != closing or is_whole):
                found.append(rest[:length].strip())
    return [answer for answer in dict.fromkeys(found) if answer]


def _on_a_marked_line(text: str, marker: Marker) -> str | None:
    """Returns the answer of a worked solution with a line such as "#### 7", or None.

    A box further down is the later word, and overrules it.
    """
    for candidate in _LAST_LINE if marker.closing else (marker, *_LAST_LINE):
        for marked in marked_answers(text, candidate)[-1:]:
            if not text[: marked.start][-1:].strip() and not _boxed(text[marked.end :], marker):
                return text[marked.inside].strip()
    return None


def _read(text: str, marker: Marker) -> str:
    """Returns the answer alone from a dataset's text, which may be a list, a solution or maths."""
    if _PRINTED_LIST.fullmatch(text):
        items = dict.fromkeys(re.findall(_QUOTED, text))
        if len(items) > 1:
            raise UnclearError(
                "a list saved as text: parse it, or put it in \\boxed{} if it is one answer"
            )
        text = re.sub(r"""\\([\\'"])""", r"\1", next(iter(items))[1:-1]).strip()
    line = _on_a_marked_line(text, marker)
    if line:
        text = line.replace(",", "") if THOUSANDS.fullmatch(line) else line
    boxed = _boxed(text, marker)
    if len(boxed) > 1:
        raise UnclearError(f"a solution with {len(boxed)} different marked answers: keep one")
    text = boxed[0] if boxed else _MATHS.sub(lambda found: found[found.lastindex or 0], text)
    return without_padding(plain(text))


def acceptable(answer: Any, marker: Marker) -> list[str]:
    """Returns the distinct answers that one entry of the answer column accepts."""
    if isinstance(answer, Tensor):
        answer = answer.numpy(force=True)
    if isinstance(answer, np.ndarray):
        answer = list(answer.flat)
    given = [x for x in answer if x is not None] if isinstance(answer, list | tuple) else [answer]
    try:
        found = [_read(text, marker) for text in map(_text, given)]
    except UnclearError as error:
        raise UnclearError(f"answers has {answer!r:.80}, which is {error}") from error
    if not any(reference.strip() for reference in found):
        raise ValueError(
            "answers has a blank entry, which would give every rollout the same reward"
        )
    return [reference for reference in dict.fromkeys(found) if reference.strip()]


def fault(answer: Any, marker: Marker) -> str | None:
    """Returns in brief why an entry is of no use, or None if it is good."""
    try:
        acceptable(answer, marker)
    except UnclearError as error:
        return f"{answer!r:.40}, {error.__cause__}"
    except (TypeError, ValueError):
        return f"{answer!r:.40}"
    return None


def usable_rows(
    answers: Iterable[Any],
    marker: Marker,
    column: str,
    drop: bool,
    drop_setting: str,
    fits: Callable[[int, str], bool] = lambda row, answer: True,
) -> list[int] | None:
    """Returns the rows to keep, or None for all. Without `drop`, a bad row is an error."""
    good, bad = [], []
    for row, answer in enumerate(answers):
        cause = fault(answer, marker)
        if cause:
            bad.append(f"{row} ({cause})")
        elif all(fits(row, reference) for reference in acceptable(answer, marker)):
            good.append(row)
        else:
            bad.append(f"{row} (too long to score)")
    if not bad:
        return None
    named = ", ".join(bad if len(bad) <= _ROWS_NAMED else [*bad[:_ROWS_NAMED], "…"])
    found = (
        f"{column} has no usable reference in {len(bad)} of {len(good) + len(bad)} rows: {named}. "
        "A reference is text that is not blank, a finite number, or a list of those"
    )
    if not good:
        raise ValueError(found)
    if not drop:
        raise ValueError(f"{found}. Correct those rows, or drop them with {drop_setting}")
    warnings.warn(f"{found}. Those rows are dropped", stacklevel=2)
    return good
