"""A preview's result, as text and as a figure."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _plots, _tables

RANKS = ("worst", "second", "third", "best")
DIFFICULTIES = ("hardest", "middle", "easiest")
_LIKE_RLOO = 0.98  # A cosine: the two updates' weights are then about 11 degrees apart.

# The key, the heading and the format of each column of the first table, and row of the second.
_BY_SIZE = (
    ("signal_share", "groups with a signal", ".0%"),
    ("best_share", "groups with a best rollout", ".0%"),
    ("moved_from_grpo", "push that TailRL moves", ".0%"),
)
_BY_ESTIMATOR = (
    ("moved_from_grpo", "push moved from GRPO's", ".0%"),
    ("no_signal_share", "groups without a signal", ".0%"),
    ("effective_rollouts", "effective rollouts in a group", ".1f"),
    ("scale", "size of the advantages, with GRPO's as 1", "#.3g"),
    ("largest", "largest advantage", "#.3g"),
)


@dataclass(frozen=True)
class Preview:
    """What :func:`preview` returns. It prints as a verdict with its tables.

    Attributes:
        groups: How many there are.
        rollouts: How many there are in all.
        figures: For each estimator by name, a dictionary of ``by_rank`` (four shares, from the
            worst quarter of a group to the best), ``by_difficulty`` (three, from the third of the
            prompts with the lowest mean reward), ``moved_from_grpo``, ``no_signal_share``,
            ``effective_rollouts``, ``scale`` (RMS over GRPO's), ``largest``, ``cosine_to_grpo`` and
            ``cosine_to_rloo``.
        verdict: Whether TailRL is worth a run and why, in words.
        finding: The same as ``"no signal"``, ``"little change"``, or one of two reasons for a run:
            ``"mediocre answer"`` and ``"rare gains"``.
        group_sizes: For each size up to the logged one, a dictionary of ``signal_share``,
            ``best_share`` and TailRL's ``moved_from_grpo``.
        recommended_size: One of those sizes, or None if there is no signal.
    """

    groups: int
    rollouts: int
    figures: dict[str, dict[str, Any]]
    # A stored preview may lack these.
    verdict: str | None = None
    finding: str | None = None
    group_sizes: dict[int, dict[str, float]] | None = None
    recommended_size: int | None = None

    def _on_group_sizes(self) -> list[str]:
        """Returns the paragraphs that recommend a size."""
        if not self.group_sizes or self.recommended_size is None:
            return []
        rows = [["group size", *(heading for _, heading, _ in _BY_SIZE)]]
        for size, row in self.group_sizes.items():
            rows.append([str(size), *(_tables.cell(row[key], form) for key, _, form in _BY_SIZE)])
        advice = f"Recommended group size: {self.recommended_size}."
        if self.recommended_size == max(self.group_sizes):
            advice += " That is all that was logged, so a larger one may be better still."
        return [
            _tables.wrapped(advice),
            _tables.table(rows),
            _tables.notes(
                "Push is positive advantage: what makes a rollout more likely.",
                "A group has a signal if its rewards differ. A best rollout has its prompt's "
                "highest logged reward; that column counts only prompts whose rewards differ.",
            ),
        ]

    def _on_estimators(self) -> list[str]:
        """Returns the table with a column for each estimator, and its notes."""
        columns = self.figures.values()
        rows = [["estimator", *map(_tables.printable, self.figures)]]
        for key, parts, heading in (
            ("by_rank", RANKS, "signal on the {} quarter of a group"),
            ("by_difficulty", DIFFICULTIES, "signal on the {} third of the prompts"),
        ):
            for i, part in enumerate(parts):
                rows.append([heading.format(part), *(_tables.cell(x[key][i]) for x in columns)])
        for key, heading, form in _BY_ESTIMATOR:
            if key in self.figures["grpo"]:
                rows.append([heading, *(_tables.cell(x[key], form) for x in columns)])

        notes = ["Signal is the absolute advantage, here as a share of the estimator's total."]
        for name, measured in self.figures.items():
            if not measured["scale"]:
                notes.append(f"{name} gives no signal on these rewards.")
            elif name not in ("grpo", "rloo") and measured["cosine_to_rloo"] >= _LIKE_RLOO:
                notes.append(f"Apart from its scale, {name} is nearly RLOO on these rewards.")
        notes.append(
            "When you switch, multiply the gradient clipping threshold and any KL or entropy "
            "coefficient by the size of the advantages. Keep Adam's learning rate, or divide SGD's "
            "by that size. A clip on advantages must be above the largest."
        )
        return [_tables.table(rows), _tables.notes(*notes)]

    def __repr__(self) -> str:
        paragraphs = [_tables.wrapped(self.verdict)] if self.verdict else []
        paragraphs += self._on_group_sizes()
        if self.figures["grpo"]["no_signal_share"] < 1 or not self.verdict:
            size = self.rollouts / self.groups
            paragraphs.append(f"In the {self.groups:,} logged groups, of {size:,.4g} rollouts:")
            paragraphs += self._on_estimators()
        return "\n\n".join(paragraphs)

    def plot(self, figure: Any = None) -> Any:
        """Draws the signal by rank and by difficulty, and the table of group sizes.

        Needs the ``plot`` extra.

        Args:
            figure: Matplotlib's. By default a new pyplot figure.

        Returns:
            The figure.
        """
        if figure is None:
            figure = _plots.pyplot("Preview.plot").figure(figsize=(12, 4), layout="constrained")
        panels = figure.subplots(1, 3 if self.group_sizes else 2)
        width = 0.8 / len(self.figures)
        for axes, key, labels, title in (
            (panels[0], "by_rank", RANKS, "quarter of the group, by reward"),
            (panels[1], "by_difficulty", DIFFICULTIES, "third of the prompts, by mean reward"),
        ):
            for i, (name, measured) in enumerate(self.figures.items()):
                places = np.arange(len(labels)) - 0.4 + (i + 0.5) * width
                axes.bar(places, measured[key], width, label=name)
            axes.set(xticks=range(len(labels)), xticklabels=labels, xlabel=title)
            axes.set_ylabel("share of the learning signal")
        _plots.legend(panels[0], panels[0].containers, self.figures)
        if self.group_sizes:
            self._plot_group_sizes(panels[2], self.group_sizes)
        for axes in panels:
            axes.yaxis.set_major_formatter("{x:.0%}")
        if self.verdict:
            figure.suptitle(self.verdict.partition(". ")[0])
        return figure

    def _plot_group_sizes(self, axes: Any, by_size: dict[int, dict[str, float]]) -> None:
        """Draws each column of the table of group sizes as a line. Colours stand for estimators."""
        for (key, heading, _), style in zip(_BY_SIZE, ("o-", "s--", "^:"), strict=True):
            shares = [row[key] for row in by_size.values()]
            axes.plot(list(by_size), shares, style, color="black", markersize=4, label=heading)
        if self.recommended_size is not None:
            axes.axvline(self.recommended_size, color="0.85", lw=6, zorder=0, label="recommended")
        _plots.doubling_axis(axes)
        axes.set(xlabel="group size", ylabel="share", ylim=(0, 1.05))
        axes.legend()
