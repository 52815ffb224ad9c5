"""Where each estimator would put the learning signal, which is the advantages' magnitude."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core import arguments as check
from .._pipeline.batch import Batch
from .._pipeline.estimator import Estimator
from .._pipeline.pipeline import Pipeline
from .._pipeline.settings import Names
from . import _advice, _group_sizes
from ._preview import DIFFICULTIES, RANKS, Preview
from ._push import SortedGroups, as_batch, moved

_NAMES = Names(estimator="estimators", group_size="the size of the groups")
_BASELINES = ("grpo", "rloo")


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


def measure(batch: Batch, estimators: Sequence[Any] | None) -> Preview:
    """Applies each estimator to the batch, and tells where its advantages fall."""
    groups = SortedGroups.of(batch)
    values, sizes = groups
    batch = as_batch(values, sizes)
    starts = groups.starts()
    if sizes.max() == 1:
        raise ValueError(
            "every group has one rollout, so no estimator has anything to compare. A group is the "
            "rollouts of one prompt in one step: check the ids, or sample each prompt several times"
        )
    place = groups.places()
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
    grpo = results["grpo"][0].numpy()
    unit = results["grpo"][1]["tailrl/advantage_rms"] or np.nan
    for name, (advantages, logged) in shown.items():
        signal = advantages.abs().numpy()
        figures[name] = {
            "by_rank": _shares(signal, place / size, (place + 1) / size, len(RANKS)),
            "by_difficulty": _shares(
                np.add.reduceat(signal, starts), stretch[0], stretch[1], len(DIFFICULTIES)
            ),
            "moved_from_grpo": moved(grpo, advantages.numpy()),
            "no_signal_share": logged["tailrl/no_signal_share"],
            "effective_rollouts": logged["tailrl/effective_rollouts"],
            "scale": logged["tailrl/advantage_rms"] / unit,
            "largest": float(signal.max()),
            **{
                f"cosine_to_{b}": _cosine(advantages.numpy(), results[b][0].numpy())
                for b in _BASELINES
            },
        }

    tailrl = Estimator.of("tailrl", None).advantages(batch, batch.rewards).reshape(-1).numpy()
    verdict = _advice.verdict(groups, grpo, tailrl)
    by_size = _group_sizes.measure(groups)
    return Preview(
        groups=len(sizes),
        rollouts=len(values),
        figures=figures,
        verdict=verdict.text,
        finding=verdict.finding,
        group_sizes=by_size,
        recommended_size=_advice.recommended_size(verdict.finding, by_size),
    )
