"""Three real gloo ranks. Each runs `main`, and the first wrong result or hang fails the test."""

import math
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import tailrl_kernels as tk
from tailrl_kernels import distributed

from .batches import MEAN_BASED, assert_same_bits
from .processes import on_ranks


def test_three_gloo_ranks():
    assert on_ranks(3, __name__).stdout.count("rank finished") == 3


def check_shards(own):
    rewards, ids, mask = torch.rand(24), torch.randperm(24) % 4 - 1, torch.arange(24) != 5
    for name, arguments in [("tailrl_advantage", []), ("pkpo_advantage", [2])] + [
        (name, []) for name in MEAN_BASED
    ]:
        whole = getattr(tk, name)(rewards, *arguments, group_ids=ids, mask=mask)
        part = getattr(distributed, name)(
            rewards[own], *arguments, group_ids=ids[own], mask=mask[own]
        )
        assert_same_bits(part, whole[own])

    labels = [f"prompt {i}" for i in ids.tolist()]
    part = distributed.tailrl_advantage(rewards[own], group_ids=labels[own], center=False)
    assert_same_bits(part, tk.tailrl_advantage(rewards, group_ids=ids, center=False)[own])

    posteriors, lengths = torch.rand(24, 2), torch.randint(99, (24, 2))
    whole = tk.rlcpr_rewards(posteriors, lengths, length_quantile=0.25)
    assert whole.gated.any()
    part = distributed.rlcpr_rewards(posteriors[own], lengths[own], length_quantile=0.25)
    assert_same_bits(part, (whole.rewards[own], whole.gated[own], *whole[2:]))
    offsets = torch.arange(len(posteriors[own]) + 1) * 2
    flat = distributed.rlcpr_rewards(
        posteriors[own].flatten(), lengths[own].flatten(), offsets=offsets, length_quantile=0.25
    )
    assert_same_bits(flat.rewards, part.rewards.flatten())


def check_errors(is_culprit):
    good = torch.ones(2)
    for error, message, rewards, options in [
        (ValueError, "bad value at position 3: nan", torch.tensor([1, math.nan]), {}),
        (TypeError, "on rank 1: rewards must be a tensor", [1.0], {}),
        (ValueError, "on rank 1: mask must have shape", good, {"mask": torch.ones(3) > 0}),
        (ValueError, "on rank 1: offsets must end", good, {"offsets": torch.tensor([0, 1])}),
        (ValueError, "on rank 1: .*", good, {"center": lambda: None}),
        (ValueError, "ranks disagree", good, {"center": False}),
        (ValueError, "ranks disagree", good.double(), {}),
    ]:
        own_rewards, own_options = (rewards, options) if is_culprit else (good, {})
        with pytest.raises(error, match=message):
            distributed.tailrl_advantage(own_rewards, **own_options)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = dist.get_rank()
    torch.manual_seed(0)
    for bounds in ([0, 8, 16, 24], [0, 1, 1, 24], [0, 0, 0, 24]):
        check_shards(slice(*list(pairwise(bounds))[rank]))
    check_errors(rank == 1)
    assert distributed.tailrl_advantage(torch.empty(0)).shape == (0,)

    pair = dist.new_group([1, 2])
    if rank > 0:
        result = distributed.tailrl_advantage(torch.tensor([float(rank)]), process_group=pair)
        assert result.tolist() == [rank - 1.5]
    dist.destroy_process_group()
    print("rank finished", flush=True)


if __name__ == "__main__":
    main()
