"""Results as text."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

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


def _format_for(scores: Sequence[float], low: Sequence[float], high: Sequence[float]) -> str:
    """Returns one format for a table's scores.

    It shows three digits of the largest, and two of the narrowest interval's width.
    """

    def decimals(values: Sequence[float], choose: Any, digits: int) -> int:
        size = choose((abs(x) for x in values if x and math.isfinite(x)), default=1)
        return digits - math.ceil(math.log10(size))

    widths = [above - below for below, above in zip(low, high, strict=True)]
    for_scores = decimals(scores, max, 3)
    needed = min(max(for_scores, decimals(widths, min, 2)), for_scores + 3)
    return f".{max(needed, 0)}f" if abs(for_scores) < 9 else ".3e"


def _intervals(low: Sequence[float], high: Sequence[float], form: str) -> list[str]:
    """Returns each interval as text, or a dash if it is undefined."""
    return [
        "-" if math.isnan(below) else f"{below:{form}} to {above:{form}}"
        for below, above in zip(low, high, strict=True)
    ]


def of_curve(curve: Any, interval: str = "interval") -> str:
    """Returns a `Curve` as a table, with a row for each k. `interval` heads the last column."""
    ks, means, low, high = (column.tolist() for column in curve)
    form = _format_for(means, low, high)
    columns = [
        ["k", *(f"{k:.0f}" for k in ks)],
        ["Best-of-k", *(cell(x, form) for x in means)],
        [interval, *_intervals(low, high, form)],
    ]
    return table(list(zip(*columns, strict=True)))


def _savings(result: Any) -> list[str]:
    """Returns a cell for each k. It is empty unless the first run is ahead and needs fewer."""
    columns = (
        x.tolist() for x in (result.low, result.saving, result.samples, result.other_samples)
    )
    return [
        f"{saving:.3g}x ({samples:.0f} for {others:.0f})" if low > 0 and saving > 1 else ""
        for low, saving, samples, others in zip(*columns, strict=True)
    ]


def of_comparison(
    result: Any, names: Sequence[str] = ("first run", "other run"), interval: str = "interval"
) -> str:
    """Returns a `Comparison` as a table, in which `names` head the two runs' scores."""
    differences, low, high = (x.tolist() for x in (result.difference, result.low, result.high))
    scores = [] if result.mean is None else [result.mean.tolist(), result.other_mean.tolist()]
    form = _format_for([x for side in [*scores, differences] for x in side], low, high)
    columns = [["k", *(f"{k:.0f}" for k in result.k.tolist())]]
    for name, side in zip(names, scores, strict=False):
        columns.append([name, *(cell(x, form) for x in side)])
    columns.append(["difference", *(cell(x, f"+{form}") for x in differences)])
    columns.append([interval, *_intervals(low, high, f"+{form}")])
    savings = _savings(result)
    if not any(savings):
        return table(list(zip(*columns, strict=True)))
    columns.append(["saving in samples", *savings])
    note = (
        '"2 for 8" would mean that the first run needs 2 samples for the score that the other '
        "reaches with 8. The 8 may be below k, if more would keep the other within its interval. A "
        "saving is shown where the first run is ahead, and has no interval of its own."
    )
    return f"{table(list(zip(*columns, strict=True)))}\n\n{notes(note)}"
