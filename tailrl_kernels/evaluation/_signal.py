"""Where each estimator would put the learning signal, which is the advantages' magnitude."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._core import arguments as check
from .._pipeline.batch import Batch
from .._pipeline.estimator import Estimator
from .._pipeline.grouping import Grouping
from .._pipeline.pipeline import Pipeline
from .._pipeline.settings import Names
from . import _plots, _tables

_NAMES = Names(estimator="estimators", group_size="the size of the groups")
_RANKS = ("worst", "2nd", "3rd", "best")
_DIFFICULTIES = ("hardest", "middle", "easiest")
_BASELINES = ("grpo", "rloo")
_LITTLE_CHANGE = 0.98  # A cosine: the two updates' weights are then about 11 degrees apart.


def _shares(signal: np.ndarray, low: np.ndarray, high: np.ndarray, parts: int) -> list[float]:
    """Returns the share of the signal in each of `parts` equal parts of [0, 1].

    Each item's signal is spread evenly from its `low` to its `high`.
    """
    edges = np.linspace(0, 1, parts + 1)
    below = [(signal * np.clip((edge - low) / (high - low), 0, 1)).sum() for edge in edges]
    return (np.diff(below) / (below[-1] or np.nan)).tolist()


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the cosine between two vectors, or NaN if one is all zeros."""
    a, b = (x / (np.abs(x).max() or np.nan) for x in (a, b))
    return float((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()))


@dataclass(frozen=True)
class Preview:
    """What :func:`preview` returns. It prints as a table with notes.

    Attributes:
        groups: How many there are.
        rollouts: How many there are in all.
        figures: For each estimator by name, a dictionary of ``by_rank`` (four shares, from the
            worst quarter of a group to the best), ``by_difficulty`` (three, from the third of the
            prompts with the lowest mean reward), ``no_signal_share``, ``effective_rollouts``,
            ``scale`` (RMS over GRPO's), ``largest``, ``cosine_to_grpo`` and ``cosine_to_rloo``.
    """

    groups: int
    rollouts: int
    figures: dict[str, dict[str, Any]]

    def _notes(self) -> list[str]:
        """Returns the sentences below the table."""
        if self.figures["grpo"]["no_signal_share"] == 1:
            return ["Every group's rewards are equal, so switching would change nothing."]
        notes = []
        for name, measured in self.figures.items():
            if name == "grpo":
                continue
            if not measured["scale"]:
                notes.append(f"{name} gives no signal on these rewards.")
                continue
            alike = [
                b for b in _BASELINES if b != name and measured[f"cosine_to_{b}"] >= _LITTLE_CHANGE
            ]
            note = f"Its advantages are {measured['scale']:.2g} times GRPO's."
            if alike:
                origin = " or ".join(map(str.upper, alike))
                note = f"Switching from {origin} would change little but the scale. {note}"
            notes.append(f"{name}: {note}")
        return [
            *notes,
            "With SGD, divide GRPO's learning rate by that scale. With Adam, keep the rate. With "
            "either, multiply the gradient clipping threshold and any KL or entropy coefficient by "
            "it, or use normalize_advantages. PPO's ratio clipping is not affected. A clip on "
            "advantages that is below 'largest' would cut the rollouts that count most.",
            "This shows where the signal would go on these rewards. Whether a model would train "
            "better, only a run can show.",
        ]

    def __repr__(self) -> str:
        header = [
            "",
            "by rank",
            "by difficulty",
            "no signal",
            "effective",
            "scale",
            "largest",
            "cosine",
        ]
        rows = [
            header,
            ["", "worst to best", "hard to easy", "groups", "rollouts", "to GRPO", "", "to GRPO"],
        ]
        for name, measured in self.figures.items():
            shares = (
                " ".join(f"{x:4.0%}" for x in measured[key]) for key in ("by_rank", "by_difficulty")
            )
            rows.append(
                [
                    name,
                    *shares,
                    f"{measured['no_signal_share']:.0%}",
                    f"{measured['effective_rollouts']:.1f}",
                    *(f"{measured[key]:.3g}" for key in ("scale", "largest")),
                    f"{measured['cosine_to_grpo']:.2f}",
                ]
            )
        title = f"Shares of the learning signal, |advantage|, in {self.groups:,} groups of "
        title += f"{self.rollouts / self.groups:.3g} rollouts on average"
        notes = [
            textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  ")
            for note in self._notes()
        ]
        return "\n".join([title, "", *_tables.aligned(rows), "", *notes])

    def plot(self, figure: Any = None) -> Any:
        """Draws the shares by rank and by difficulty. Needs the ``plot`` extra.

        Args:
            figure: Matplotlib's. By default a new pyplot figure.

        Returns:
            The figure.
        """
        if figure is None:
            figure = _plots.pyplot("Preview.plot").figure(figsize=(9, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        width = 0.8 / len(self.figures)
        for axes, key, labels, title in (
            (left, "by_rank", _RANKS, "quarter of the group, by reward"),
            (right, "by_difficulty", _DIFFICULTIES, "third of the prompts, by mean reward"),
        ):
            for i, (name, measured) in enumerate(self.figures.items()):
                places = np.arange(len(labels)) - 0.4 + (i + 0.5) * width
                axes.bar(places, measured[key], width, label=name)
            axes.set(xticks=range(len(labels)), xticklabels=labels, xlabel=title)
        left.set_ylabel("share of the learning signal")
        left.yaxis.set_major_formatter("{x:.0%}")
        _plots.legend(left, left.containers, self.figures)
        return figure


def _ranked(batch: Batch) -> Batch:
    """Returns the rollouts that count, each group's from worst to best. No group is empty."""
    numbers = batch.grouping.numbers().numpy()
    rewards = batch.rewards.reshape(-1).numpy()
    if batch.mask is not None:
        kept = batch.mask.reshape(-1).numpy()
        numbers, rewards = numbers[kept], rewards[kept]
    sizes = batch.sizes().numpy()
    ascending = torch.from_numpy(rewards[np.lexsort((rewards, numbers))])
    return Batch.of_rollouts(Grouping.of_sizes(sizes[sizes > 0]), ascending)


def measure(batch: Batch, estimators: Sequence[Any] | None) -> Preview:
    """Applies each estimator to the batch, and tells where its advantages fall."""
    batch = _ranked(batch)
    values = batch.rewards.reshape(-1).numpy()
    sizes = batch.grouping.sizes.numpy()
    starts = sizes.cumsum() - sizes
    if sizes.max() == 1:
        raise ValueError(
            "every group has one rollout, so no estimator has anything to compare. A group is the "
            "rollouts of one prompt in one step: check the ids, or sample each prompt several times"
        )
    place = np.arange(len(values)) - starts.repeat(sizes)
    size = sizes.repeat(sizes)
    means = np.add.reduceat(values, starts) / sizes
    # Prompts with equal means share one stretch, so that their order does not matter.
    stretch = [np.sort(means).searchsorted(means, side) / len(means) for side in ("left", "right")]

    if estimators is None:
        k = min(4, int(np.median(sizes)) // 2)
        estimators = ["rloo", "tailrl", f"best_of({k})"] if k > 1 else ["rloo", "tailrl"]
    elif not check.is_sequence(estimators):
        raise TypeError(f"estimators must be a list of names or objectives, got {estimators!r}")
    results, shown = {}, {}
    for i, estimator in enumerate([*_BASELINES, *estimators]):
        chosen = Estimator.of(estimator, None)
        pipeline = Pipeline(_NAMES, chosen)
        pipeline.check_group_size(batch.grouping.largest)
        name = chosen.title
        if name in results and not isinstance(estimator, str):  # As two lambdas would be.
            name = f"{name} ({i - 1})"
        if name not in results:
            results[name] = pipeline.advantages(batch, is_training=False)
        if i != _BASELINES.index("rloo"):
            shown[name] = results[name]

    figures = {}
    unit = results["grpo"][1]["tailrl/advantage_rms"] or np.nan
    for name, (advantages, logged) in shown.items():
        signal = advantages.abs().numpy()
        figures[name] = {
            "by_rank": _shares(signal, place / size, (place + 1) / size, len(_RANKS)),
            "by_difficulty": _shares(
                np.add.reduceat(signal, starts), stretch[0], stretch[1], len(_DIFFICULTIES)
            ),
            "no_signal_share": logged["tailrl/no_signal_share"],
            "effective_rollouts": logged["tailrl/effective_rollouts"],
            "scale": logged["tailrl/advantage_rms"] / unit,
            "largest": float(signal.max()),
            **{
                f"cosine_to_{b}": _cosine(advantages.numpy(), results[b][0].numpy())
                for b in _BASELINES
            },
        }
    return Preview(len(sizes), len(values), figures)
