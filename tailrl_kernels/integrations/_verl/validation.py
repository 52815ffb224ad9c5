"""Best-of-k of verl's validation set."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._pipeline.batch import Batch
from ..._pipeline.grouping import Grouping
from ..._pipeline.metrics import best_of_k_metrics


def validation_metrics(
    sources: Sequence[Any], uids: Sequence[Any], columns: Mapping[str, Sequence[Any]]
) -> dict[str, float]:
    """Returns Best-of-k for each data source, from verl's lists with an entry for each session."""
    by_source: dict[str, list[tuple[Any, float]]] = {}
    for source, uid, score in zip(sources, uids, columns.get("reward", ()), strict=True):
        by_source.setdefault(str(source), []).append((uid, score))
    metrics: dict[str, float] = {}
    for source, sessions in by_source.items():
        ids, scores = zip(*sessions, strict=True)
        batch = Batch.of_rollouts(Grouping.of_ids(ids), torch.tensor(scores, dtype=torch.float64))
        metrics |= best_of_k_metrics(batch, f"val-tailrl/{source}/")
    return metrics
