"""Best-of-k and worst-of-k for a trainer's log. On 0/1 rewards they are Pass@k and pass^k."""

import numpy as np
import torch

from .._ops.measures import best_of_ks
from .batch import Batch


def doubling(largest: int) -> list[int]:
    """Returns the powers of two below a number, and that number."""
    return sorted({max(largest, 1), *(1 << i for i in range(largest.bit_length()))})


def best_of_k_metrics(
    batch: Batch, prefix: str = "tailrl/", weigh_by_size: bool = False
) -> dict[str, float]:
    """Returns unbiased estimates, each a mean over the groups that have at least k rollouts.

    Args:
        batch: Its `rewards` are measured.
        prefix: Of the metrics' names.
        weigh_by_size: A group counts by its number of rollouts, so that Best-of-1 is the mean
            reward of all rollouts. By default each group counts once.
    """
    grouping = batch.grouping
    rewards = batch.rewards.detach().double()
    sizes = batch.sizes().numpy()
    if not sizes.any():
        return {}
    ks = doubling(int(sizes.max()))
    weights = sizes.astype(np.float64) if weigh_by_size else np.ones(len(sizes))
    best, worst, total_weight = np.zeros((3, len(ks)))

    # One sort serves all k, but a group must be as large as the last of them. So the groups are
    # taken in classes, by how many of the k they allow. Most batches have one class.
    allowed = np.searchsorted(ks, sizes, side="right")
    for count in np.flatnonzero(np.bincount(allowed)[1:]) + 1:
        chosen = allowed == count
        mask = batch.mask
        if not chosen.all():
            is_in_class = grouping.spread(torch.from_numpy(chosen)).expand(rewards.shape)
            mask = is_in_class if mask is None else is_in_class & mask
        layout = grouping.layout(mask)
        for sums, values in ((best, rewards), (worst, -rewards)):
            scores = best_of_ks(values, layout, ks[:count], False).numpy()
            sums[:count] += np.einsum("g,gk->k", weights[chosen], scores[chosen])
        total_weight[:count] += weights[chosen].sum()

    metrics = {}
    for i, k in enumerate(ks):
        metrics[f"{prefix}best_of_{k}"] = float(best[i] / total_weight[i])
        # The worst reward is minus the best of the negated ones. This way a zero gets no sign.
        metrics[f"{prefix}worst_of_{k}"] = 0.0 - float(worst[i] / total_weight[i])
    return metrics


def answer_metrics(batch: Batch, prefix: str = "rlcpr/") -> dict[str, float]:
    """Returns the shares of rollouts that answer and that answer right, and Pass@k.

    It is empty unless the trainer computes the posteriors, and so reads the answers.
    """
    if batch.answered is None or batch.exact_matches is None:
        return {}
    count = max(int(batch.sizes().sum()), 1)
    metrics = {}
    for name, flags in {
        "answered_share": batch.answered,
        "exact_match": batch.exact_matches,
    }.items():
        counted = flags if batch.mask is None else flags & batch.mask
        metrics[prefix + name] = int(counted.sum()) / count
    for name, value in best_of_k_metrics(batch._replace(rewards=batch.exact_matches), "").items():
        if name.startswith("best_of_"):
            metrics[f"{prefix}pass_at_{name.removeprefix('best_of_')}"] = value
    return metrics
