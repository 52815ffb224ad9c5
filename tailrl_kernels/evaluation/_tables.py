"""Results as text."""

from collections.abc import Sequence

from torch import Tensor


def printable(text: str) -> str:
    """Returns text on one line, in which what a terminal would obey is spelt out."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table's lines, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def by_k(columns: dict[str, Tensor]) -> str:
    """Returns the fields of a curve or a comparison as a table, with a row for each k."""

    def cell(name: str, value: float) -> str:
        return f"{value:.0f}" if name == "k" or name.endswith("samples") else f"{value:#.4g}"

    cells = ([cell(name, x) for x in column.tolist()] for name, column in columns.items())
    return "\n".join(aligned([list(columns), *zip(*cells, strict=True)]))
