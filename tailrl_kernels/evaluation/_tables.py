"""Results as text."""

import math
import textwrap
from collections.abc import Sequence

from torch import Tensor

_WIDTH = 100


def printable(text: str) -> str:
    """Returns text on one line, in which what a terminal would obey is spelt out."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def wrapped(text: str) -> str:
    """Returns a paragraph in lines that fit a terminal."""
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def notes(*texts: str) -> str:
    """Returns a list with a dash before each text."""
    return "\n".join(
        textwrap.fill(printable(text), _WIDTH, initial_indent="- ", subsequent_indent="  ")
        for text in texts
    )


def cell(value: float, form: str = ".0%") -> str:
    """Returns a number as text, or a dash if it is undefined."""
    return "-" if math.isnan(value) else format(value, form).rstrip(".")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table with its first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def by_k(columns: dict[str, Tensor]) -> str:
    """Returns the fields of a curve or a comparison as a table, with a row for each k."""

    def cell(name: str, value: float) -> str:
        return f"{value:.0f}" if name == "k" or name.endswith("samples") else f"{value:#.4g}"

    cells = ([cell(name, x) for x in column.tolist()] for name, column in columns.items())
    return table([list(columns), *zip(*cells, strict=True)])
