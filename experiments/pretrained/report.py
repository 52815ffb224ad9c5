"""The tables and the figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..harness import report
from ..tasks.addition import NO_PARTIAL_CREDIT
from .measures import UNTRAINED
from .protocol import KS, LEVELS, LONGER

_TASKS = ("rarely right", NO_PARTIAL_CREDIT, LONGER, "often right")


def _percent(result: dict[str, Any], middle: str, form: str) -> list[str]:
    columns = [result["k"].index(k) for k in KS]
    found = ([100 * result[field][i] for field in (middle, "low", "high")] for i in columns)
    return [f"{x:{form}} ({low:{form}} to {high:{form}})" for x, low, high in found]


def _steps(seeds: list[int | None]) -> str:
    cells = ["never" if step is None else str(step) for step in seeds]
    return cells[0] if len(set(cells)) == 1 else ", ".join(cells)


def _table(results: dict[str, Any], task: str) -> str:
    curves, levels = results["curves"][task], LEVELS[task]
    blank = [""] * len(levels)
    untrained = [UNTRAINED, *_percent(curves[UNTRAINED], "mean", ".1f"), *blank]
    lines = [] if task in (LONGER, NO_PARTIAL_CREDIT) else [untrained]
    for row in report.select(results["rows"], condition=task):
        curve = curves[row["method"]]
        label = f"{report.name(row)}, rate {row['rate']:g}"
        lines.append([label, *_percent(curve, "mean", ".1f"), *map(_steps, curve["steps"])])
    for other, lead in results["leads"][task].items():
        lines.append([f"TailRL minus {other}", *_percent(lead, "difference", "+.1f"), *blank])
    head = [task, *(f"Pass@{k}, %" for k in KS), *(f"steps to {x:.0%}" for x in levels)]
    return report.table(head, lines)


def tables(results: dict[str, Any]) -> list[str]:
    return [_table(results, task) for task in _TASKS]


def draw(results: dict[str, Any]) -> Figure:
    figure, panels = report.panels(2, len(_TASKS), 2.9, 2.7, sharey="row")
    for course, final, task in zip(*panels, _TASKS, strict=True):
        for row in report.select(results["rows"], condition=task):
            runs = [run["evaluations"] for run in row["runs"]]
            seeds = [[100 * np.mean(x["successes"]) / x["samples"] for x in run] for run in runs]
            report.line(course, [x["step"] for x in runs[0]], seeds, row["method"])
        for method, curve in results["curves"][task].items():
            colour = report.COLOURS.get(method, "grey")
            mean, low, high = (100 * np.array(curve[field]) for field in ("mean", "low", "high"))
            style = {UNTRAINED: ":", "RLOO + entropy": "--"}.get(method, "-")
            final.plot(curve["k"], mean, style, color=colour)
            final.fill_between(curve["k"], low, high, color=colour, alpha=0.12, lw=0)
        course.plot([], [], ":", color="grey", label=UNTRAINED)
        course.set(title=task.capitalize(), xlabel="steps (shaded: range of the seeds)")
        final.set(xlabel="k (shaded: 95% interval)", ylim=(0, 100))
        final.set_xscale("log", base=2)
        final.xaxis.set_major_formatter("{x:g}")
    panels[0, 0].set(ylabel="Pass@1 during training, %", ylim=(0, 100))
    panels[1, 0].set(ylabel="Pass@k after training, %")
    report.legend_below(figure)
    return figure
