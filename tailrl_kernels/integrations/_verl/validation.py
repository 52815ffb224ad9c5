"""Best-of-k of verl's validation set, counted as verl counts its own ``val-core`` metrics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from ..._pipeline.batch import Batch
from ..._pipeline.grouping import Grouping
from ..._pipeline.metrics import best_of_k_metrics

ByProblem = dict[str, list[float]]


def _by_source(
    sources: Sequence[Any], uids: Sequence[Any], column: Sequence[Any]
) -> dict[str, ByProblem]:
    """Sorts a column's values, but for None, by their data source and problem."""
    found: dict[str, ByProblem] = defaultdict(lambda: defaultdict(list))
    # A reward function's own key "reward" makes that column longer. verl reads only its start.
    for source, uid, value in zip(sources, uids, column, strict=False):
        if value is not None:
            found[str(source)][str(uid)].append(value)
    return found


def validation_metrics(
    sources: Sequence[Any],
    uids: Sequence[Any],
    columns: Mapping[str, Sequence[Any]],
    expected_counts: Mapping[tuple[str, str], int],
) -> dict[str, float]:
    """Returns Best-of-k for each data source.

    It is of ``acc`` if the source's reward function gives that, and a session that failed then
    counts as 0. Otherwise it is of the reward, which a failed session does not have.

    Args:
        sources: The data source of each session that finished.
        uids: The problem of each.
        columns: Their rewards, and whatever else the reward function gave.
        expected_counts: How many sessions were started, for each data source and problem.
    """
    accuracies = _by_source(sources, uids, columns.get("acc", ()))
    for (source, uid), count in expected_counts.items():
        if source in accuracies:
            finished = accuracies[source][uid]
            finished += [0.0] * (count - len(finished))

    rewards = _by_source(sources, uids, columns.get("reward", ()))
    metrics: dict[str, float] = {}
    for source, problems in (rewards | accuracies).items():
        grouping = Grouping.of_sizes(np.array([len(x) for x in problems.values()], dtype=np.int64))
        scores = np.fromiter(chain.from_iterable(problems.values()), np.float64)
        batch = Batch.of_rollouts(grouping, torch.from_numpy(scores))
        metrics |= best_of_k_metrics(batch, f"val-tailrl/{source}/")
    return metrics
