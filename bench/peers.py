"""What a good user would write in PyTorch or NumPy without this library."""

import numpy as np
import torch
from torch import Tensor


def _ranks(rewards: Tensor) -> Tensor:
    return torch.arange(rewards.shape[-1], dtype=rewards.dtype, device=rewards.device)


def gaps(ascending: Tensor) -> Tensor:
    return ascending.diff(prepend=torch.zeros_like(ascending[..., :1]))


def tailrl(rewards: Tensor) -> Tensor:
    ascending, order = rewards.sort()
    omega = gaps(ascending).div_(rewards.shape[-1] - _ranks(rewards)).cumsum(-1)
    omega -= omega.mean(-1, keepdim=True)
    return torch.empty_like(omega).scatter_(-1, order, omega)


def tailrl_loop(rewards: Tensor) -> Tensor:
    return torch.stack([tailrl(group) for group in rewards])


def tailrl_numpy(rewards: np.ndarray) -> np.ndarray:
    order = rewards.argsort(-1)
    omega = np.diff(np.take_along_axis(rewards, order, -1), prepend=np.float32(0))
    omega /= np.arange(rewards.shape[-1], 0, -1, dtype=np.float32)
    omega = omega.cumsum(-1)
    omega -= omega.mean(-1, keepdims=True)
    result = np.empty_like(omega)
    np.put_along_axis(result, order, omega, -1)
    return result


def tailrl_masked(rewards: Tensor, mask: Tensor) -> Tensor:
    ascending, order = rewards.masked_fill(~mask, torch.inf).sort()
    n = mask.sum(-1, keepdim=True)
    survivors = n - _ranks(rewards)
    left_out = survivors <= 0
    omega = gaps(ascending).div_(survivors).cumsum(-1).masked_fill_(left_out, 0)
    omega = omega.sub_(omega.sum(-1, keepdim=True) / n).masked_fill_(left_out, 0)
    return torch.empty_like(omega).scatter_(-1, order, omega)


def tailrl_by_ids(rewards: Tensor, ids: Tensor, groups: int) -> Tensor:
    """One sort of packed integer keys, which needs rewards of at least 0 and ids below `groups`."""
    keys, order = (ids << 32 | rewards.view(torch.int32)).sort()
    ids, ascending = keys >> 32, keys.int().view(torch.float32)
    sizes = ids.new_zeros(groups).index_add_(0, ids, torch.ones_like(ids))
    ends = sizes.cumsum(0)
    survivors = ends[ids] - torch.arange(len(ids), device=ids.device)
    sums = gaps(ascending).div_(survivors).cumsum(0, dtype=torch.float64)
    # What earlier groups add to the sums is a constant, which centring removes.
    means = sums.new_zeros(groups).index_add_(0, ids, sums).div_(sizes)
    return torch.empty_like(rewards).scatter_(0, order, sums.sub_(means[ids]).float())


def tailrl_by_offsets(rewards: Tensor, offsets: Tensor) -> Tensor:
    ids = torch.repeat_interleave(offsets.diff(), output_size=len(rewards))
    return tailrl_by_ids(rewards, ids, len(offsets) - 1)


def _binomial_weights(rewards: Tensor, k: int) -> Tensor:
    n, below = rewards.shape[-1], _ranks(rewards).double()
    logs = (below + 1).lgamma() - (below - k + 2).lgamma()
    return ((logs - logs[-1]).exp() * k / n).to(rewards.dtype)


def pkpo(rewards: Tensor, k: int) -> Tensor:
    ascending, order = rewards.sort()
    omega = gaps(ascending).mul_(_binomial_weights(rewards, k)).cumsum_(-1)
    return torch.empty_like(omega).scatter_(-1, order, omega)


def best_of_k(rewards: Tensor, k: int) -> Tensor:
    return rewards.sort().values @ _binomial_weights(rewards, k)


def grpo(rewards: Tensor) -> Tensor:
    std, mean = torch.std_mean(rewards, -1, keepdim=True)
    return (rewards - mean).div_(std + 1e-6)


def _median(values: Tensor) -> Tensor:
    if values.numel() <= 2**24:  # torch.quantile refuses more.
        return values.quantile(0.5)
    ascending = values.flatten().sort().values
    return (ascending[(len(ascending) - 1) // 2] + ascending[len(ascending) // 2]) / 2


def rlcpr(posteriors: Tensor, lengths: Tensor) -> Tensor:
    lengths = lengths.float()
    shortest, longest = lengths.amin(-1, keepdim=True), lengths.amax(-1, keepdim=True)
    ranges = posteriors.amax(-1, keepdim=True) - posteriors.amin(-1, keepdim=True)
    gate = (shortest > _median(lengths)) & (ranges < _median(ranges))
    return posteriors.addcmul(
        lengths.sub_(shortest), gate / (longest - shortest).clamp(min=1), value=-1
    )


def tail_probability(rewards: Tensor, threshold: float) -> Tensor:
    return (rewards > threshold).float().mean(-1)


def cdf(entropies: Tensor) -> Tensor:
    return torch.searchsorted(entropies.sort().values, entropies) / len(entropies)


def retention(entropies: Tensor) -> Tensor:
    below = torch.searchsorted(entropies.sort().values, entropies)
    edges = below.new_tensor([-(-len(below) * percent // 100) for percent in (33, 67)])
    weights = entropies.new_tensor([1.0, 0.7, 0.3])[torch.bucketize(below, edges, right=True)]
    return weights / weights.sum()


def entropy_bins(entropies: Tensor) -> Tensor:
    edges = entropies.sort().values[[-(-len(entropies) * p // 100) - 1 for p in (33, 67)]]
    return torch.bucketize(entropies, edges)


def reinforce(rewards: Tensor) -> Tensor:
    return rewards - rewards.mean(-1, keepdim=True)


def rloo(rewards: Tensor) -> Tensor:
    return reinforce(rewards).mul_(rewards.shape[-1] / (rewards.shape[-1] - 1))


def maxrl(rewards: Tensor) -> Tensor:
    return (rewards / rewards.mean(-1, keepdim=True)).sub_(1)


def weighted_rank(rewards: Tensor, weights: Tensor) -> Tensor:
    ascending, order = rewards.sort()
    omega = gaps(ascending).mul_(weights.flip(0)).cumsum_(-1)
    return torch.empty_like(omega).scatter_(-1, order, omega.sub_(omega.mean(-1, keepdim=True)))


def normalize(advantages: Tensor) -> Tensor:
    return advantages / advantages.square().mean().sqrt()


def combine(rewards: Tensor) -> Tensor:
    deviations = (rewards - rewards.mean(-2, keepdim=True)).flatten(0, -2)
    return (deviations @ deviations.square().mean(0).rsqrt()).view(rewards.shape[:-1])


def probability_reward(log_probs: Tensor, mask: Tensor) -> Tensor:
    return (log_probs.exp() * mask).sum(-1) / mask.sum(-1).clamp(min=1)


def likelihood(log_probs: Tensor, rewards: Tensor) -> Tensor:
    falling, order = rewards.sort(descending=True)
    steps = -falling.diff(append=torch.zeros_like(falling[..., :1]))
    return (steps * log_probs.gather(-1, order).logcumsumexp(-1)).sum(-1)


def binned_likelihood(log_probs: Tensor, rewards: Tensor, thresholds: Tensor) -> Tensor:
    bins = torch.bucketize(rewards, thresholds, right=True)
    masses = log_probs.new_zeros(len(log_probs), len(thresholds) + 1)
    tails = masses.scatter_add(1, bins, log_probs.exp()).flip(1).cumsum(1).flip(1)[:, 1:]
    return tails.log() @ gaps(thresholds)


def diagnostics(advantages: Tensor) -> Tensor:
    squares = advantages.square().sum(-1)
    effective = (advantages.abs().sum(-1).square() / squares).nanmean()
    rms = (squares.mean() / advantages.shape[-1]).sqrt()
    return torch.stack([(squares == 0).float().mean(), effective, rms])


def broadcast(advantages: Tensor, mask: Tensor) -> Tensor:
    return advantages[:, None] * mask
