"""Best-of-k and worst-of-k for a trainer's log: Pass@k and pass^k on 0/1 rewards."""

import torch

from .._ops.measures import best_of_k
from .rollouts import Arrangement, Rollouts


def doubling(largest: int) -> list[int]:
    """The powers of two below a number, and that number."""
    return sorted({max(largest, 1), *(1 << i for i in range(largest.bit_length()))})


def pass_figures(rollouts: Rollouts, prefix: str = "tailrl/") -> dict[str, float]:
    """Unbiased, and each a mean over the groups that have at least k rollouts."""
    rewards = rollouts.rewards.detach().cpu().double()
    groups = Arrangement(rollouts.groups, rewards.device)
    kept = None if rollouts.kept is None else groups.gather(rollouts.kept.cpu())
    rewards, figures = groups.gather(rewards), {}
    sizes = groups.counts(torch.ones_like(rewards, dtype=torch.bool) if kept is None else kept)
    largest = int(sizes.max()) if sizes.numel() else 0  # A trainer's padding does not count.
    # A call for each k: a group that is too small for one k of a list gets NaN for all of them.
    for k in doubling(largest) if largest else ():
        is_enough = sizes >= k
        counted = is_enough.new_zeros(int(groups.ids[-1]) + 1).index_put_(
            (groups.ids,), is_enough.flatten()
        )
        for name, sign in (("best", 1), ("worst", -1)):
            scores = best_of_k(sign * rewards, k, mask=kept, validate=False, **groups.layout)
            figures[f"{prefix}{name}_of_{k}"] = sign * scores[counted].mean().item() + 0.0
    return figures
