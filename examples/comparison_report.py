"""The table and figures of compare_estimators. Spreads are the lowest and highest seed."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"TailRL": "C0", "exact": "black", "GRPO": "C1", "RLOO": "C2", "PKPO": "C3"}
_DASHES = {"4": ":", "16": "--", "64": "-", "256": "-."}


def _colour(method: str) -> str:
    return _COLOURS[method.split()[0].rstrip(",")]


def _band(axes: Any, x: list[int], by_seed: Any, label: str, style: str = "-") -> None:
    values = np.array(by_seed)
    axes.plot(x, values.mean(0), style, color=_colour(label), label=label)
    axes.fill_between(x, values.min(0), values.max(0), color=_colour(label), alpha=0.15, lw=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(x, map(str, x))
    axes.grid(alpha=0.3)


def table(results: dict[str, Any]) -> str:
    columns = ["mean IoU", "IoU >= 0.5", "best of 16", "best of 256"]
    lines = [f"| method | rate | {' | '.join(columns)} |", "| --- " * (len(columns) + 2) + "|"]
    for method, seeds in results["scores"].items():
        values = np.array([[seed[column] for seed in seeds] for column in columns])
        cells = " | ".join(f"{v.mean():.3f} ({v.min():.3f} to {v.max():.3f})" for v in values)
        lines.append(f"| {method} | {results['chosen_rates'][method]:g} | {cells} |")
    return "\n".join(lines)


def draw(results: dict[str, Any], folder: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(results["cosines"]), sharey=True)
    for axes, (stage, seeds) in zip(panels, results["cosines"].items(), strict=True):
        for name in seeds[0]:
            _band(axes, results["group_sizes"], [seed[name] for seed in seeds], name)
        axes.set(title=stage, xlabel="rollouts per image, N")
    panels[0].set_ylabel("cosine with the exact gradient")
    panels[0].legend()
    figure.savefig(folder / "cosines.png", dpi=110)

    figure = Figure(figsize=(12, 4.2), layout="constrained")
    *dots, curves = figure.subplots(1, 3, width_ratios=(1, 1, 2))
    for method, seeds in results["scores"].items():
        for axes, column in zip(dots, ("mean IoU", "IoU >= 0.5"), strict=True):
            axes.plot([s[column] for s in seeds], [method] * len(seeds), "o", color=_colour(method))
            axes.set_xlabel(f"{column}, one dot per seed")
        best = [[seed[f"best of {k}"] for k in results["ks"]] for seed in seeds]
        _band(curves, results["ks"], best, method, _DASHES.get(method.split()[-1], "-"))
    for axes in dots:
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
    dots[1].tick_params(labelleft=False)
    curves.set(xlabel="k", ylabel="Best-of-k IoU")
    curves.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(folder / "scores.png", dpi=110)
