"""Tables and plots over seeds: the mean, and a spread from the lowest seed to the highest."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"TailRL": "C0", "GRPO": "C1", "RLOO": "C2", "PKPO": "C3"}
COLOURS |= {"RLOO + entropy": "C8", "TailRL + entropy": "C9", "best_of": "C3"}

Row = dict[str, Any]


def plain(result: Any) -> dict[str, list[float | None]]:
    """Returns a curve or a comparison as JSON's values, which have null in place of infinity."""
    return {
        field: [None if x == np.inf else x for x in column.tolist()]
        for field, column in result._asdict().items()
    }


def by_seed(row: Row, score: str) -> np.ndarray:
    return np.array([run[score] for run in row["runs"]], dtype=float)


def select(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def spread(values: Any, form: str = ".2f") -> str:
    low, high = (format(x, form) for x in (np.min(values), np.max(values)))
    return low if low == high else f"{np.mean(values):{form}} ({low} to {high})"


def name(row: Row) -> str:
    return ", ".join([row["method"], *_tuned(row)])


def _tuned(row: Row) -> list[str]:
    knobs = {"k": row["k"], "β": row.get("bonus")}
    return [f"{knob} = {value}" for knob, value in knobs.items() if value is not None]


def by_method(rows: Sequence[Row], score: str, form: str) -> list[list[str]]:
    """A line for each method, with a cell for each condition that gives its tuned k or bonus."""
    conditions = dict.fromkeys(row["condition"] for row in rows)
    cells = {
        (row["method"], row["condition"]): ", ".join(
            [spread(by_seed(row, score), form), *_tuned(row)]
        )
        for row in rows
    }
    methods = dict.fromkeys(method for method, _ in cells)
    return [[method, *(cells.get((method, c), "") for c in conditions)] for method in methods]


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def panels(
    rows: int, columns: int, width: float = 3.2, height: float = 3.2, **options: Any
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = figure.subplots(rows, columns, **options)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def line(axes: Any, x: Any, seeds: Any, label: str, colour: str = "") -> None:
    """`seeds` is ``[seeds, points]``."""
    colour = colour or COLOURS[label]
    style = "--" if label.startswith("RLOO") else "-"  # It often lies on GRPO's line.
    axes.plot(x, np.mean(seeds, 0), style, color=colour, label=label)
    axes.fill_between(x, np.min(seeds, 0), np.max(seeds, 0), color=colour, alpha=0.15, lw=0)


def legend_below(figure: Figure, columns: int | None = None) -> None:
    """One row for the lines of the first panel."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns or len(labels), frameon=False
    )
