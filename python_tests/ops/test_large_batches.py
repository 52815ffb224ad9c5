"""The CPU's paths for large input: buckets for shuffled ids, a counting sort for large groups."""

import numpy as np
import pytest
import torch

import tailrl_kernels as tk

from ..batches import assert_same_bits

SIZE = 2**18 + 77  # Just enough to be partitioned, with a last tile of 77.


def with_one(ids, value):
    ids[12_345] = value
    return ids


IDS = {
    "near": lambda ids: ids - 9_000,
    "at the top of int64": lambda ids: 2**63 - 1 - ids,
    "near but for one": lambda ids: with_one(ids, 2**40),
    "multiples of the buckets": lambda ids: ids // 4 * 16,
    "hashes": lambda ids: torch.randint(-(2**63), 2**63 - 1, (len(ids),))[ids],
    "few": lambda ids: ids % 5,
    "one huge group": lambda ids: ids * (ids % 3 == 0),
    "all distinct but for one": lambda ids: with_one(torch.randperm(len(ids)), 7),
}


def by_offsets(function, ids, *columns):
    """The same call on the batch sorted by NumPy, with the results put back."""
    order = torch.from_numpy(np.argsort(ids.cpu().numpy(), kind="stable")).to(ids.device)
    sizes = ids.unique(return_counts=True)[1]
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    results = function(*(column[order] for column in columns), offsets=offsets)
    return [torch.empty_like(result).index_copy(0, order, result) for result in results]


@pytest.mark.parametrize("pattern", IDS)
def test_shuffled_ids_give_what_offsets_do(fast_device, pattern):
    def call(rewards, mask, incoming, **layout):
        rewards = rewards.detach().requires_grad_()
        result = tk.tailrl_advantage(rewards, mask=mask, **layout)
        return result.detach(), *torch.autograd.grad(result, rewards, incoming)

    ids = IDS[pattern](torch.randint(20_000, (SIZE,))).to(fast_device)
    rewards, mask = torch.randint(9, (SIZE,)) / 8, torch.rand(SIZE) < 0.8  # Ties show the order.
    columns = [x.to(fast_device) for x in (rewards, mask, torch.randn(SIZE))]
    torch.testing.assert_close(
        call(*columns, group_ids=ids), by_offsets(call, ids, *columns), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int32, torch.half, torch.bool])
def test_shuffled_ids_with_strides_and_every_width(fast_device, dtype):
    ids = torch.randint(20_000, (SIZE, 2), device=fast_device)[:, 0]
    rewards = torch.randint(3, (SIZE, 3), device=fast_device).to(dtype)[:, 1]
    totals = torch.zeros(20_000, device=fast_device).double().index_add(0, ids, rewards.double())
    expected = rewards.double() - (totals / ids.bincount())[ids]
    result = tk.reinforce_advantage(rewards, group_ids=ids)
    torch.testing.assert_close(result, expected.to(result.dtype))


def test_shuffled_ids_with_bad_input(fast_device):
    ids = (torch.randperm(SIZE) // 16).to(fast_device)
    rewards = with_one(torch.rand(SIZE, device=fast_device), torch.nan)
    with pytest.raises(ValueError, match="position 12345: nan"):
        tk.tailrl_advantage(rewards, group_ids=ids)
    spoiled = tk.tailrl_advantage(rewards, group_ids=ids, max_group_size=16, validate=False)
    assert spoiled.isnan().equal(ids == ids[12_345])

    layout = {"group_ids": with_one(ids, (ids[12_345] + 1) % 999), "max_group_size": 16}
    with pytest.raises(ValueError, match="has 17 rollouts"):
        tk.grpo_advantage(rewards.nan_to_num(), **layout)
    assert tk.grpo_advantage(rewards.nan_to_num(), **layout, validate=False).isnan().all()


def test_shuffled_ids_give_the_same_bits_on_any_threads(fast_device, threads):
    ids, rewards = (x.to(fast_device) for x in (torch.randint(9_000, (SIZE,)), torch.rand(SIZE)))
    threads(1)
    expected = tk.tailrl_advantage(rewards, group_ids=ids)
    threads(5)
    assert_same_bits(tk.tailrl_advantage(rewards, group_ids=ids), expected)


# The later ones mislead the estimate of ranks, some so far that the network has to take over.
REWARDS = {
    "normal": torch.randn,
    "heavy-tailed": lambda n: torch.empty(n).cauchy_(),
    "equal": torch.ones,
    "few values": lambda n: torch.randint(-2, 2, (n,)).float(),
    "clipped": lambda n: torch.randn(n).clamp(-0.5, 1),
    "descending": lambda n: -torch.arange(n).float(),
    "the widest range": lambda n: torch.randn(n).sign() * 10 ** (torch.rand(n) * 60 - 30),
    "small clusters": lambda n: torch.randint(n // 20, (n,)) + torch.rand(n) / 100,
    "a cluster and an outlier": lambda n: torch.cat([1 + torch.rand(n - 1) / 999, -torch.ones(1)]),
    "hidden from the sample": lambda n: torch.rand(n) + (torch.arange(n) % 3 > 0),
}


@pytest.mark.parametrize("size", [4097, 8192, 40_000])
@pytest.mark.parametrize("kind", REWARDS)
def test_a_large_group_of_any_distribution(fast_device, kind, size):
    rewards, mask = REWARDS[kind](size), torch.rand(size) < (0.7 if size == 8192 else 1)
    kept, incoming = rewards[mask].double().numpy(), torch.randn(size)
    order, survivors = kept.argsort(kind="stable"), np.arange(len(kept), 0, -1)
    above = incoming[mask].double().numpy()[order][::-1].cumsum()[::-1] / survivors
    omega, gradient = np.empty_like(kept), np.empty_like(kept)
    omega[order] = (np.diff(kept[order], prepend=0) / survivors).cumsum()
    gradient[order] = -np.diff(above, append=0)

    given = rewards.to(fast_device, copy=True).requires_grad_()
    result = tk.tailrl_advantage(given, center=False, mask=mask.to(fast_device))
    result.backward(incoming.to(fast_device))
    for got, want in ((result.detach().cpu(), omega), (given.grad.cpu(), gradient)):
        np.testing.assert_allclose(got[mask], want, rtol=0, atol=1e-6 * np.abs(want).max())
        assert not got[~mask].any()

    # Unlike the above, these counts show a swap of the closest neighbours.
    values = rewards.abs()
    below = np.searchsorted(np.sort(values.numpy()), values.numpy())
    assert (tk.entropy_cdf(values.to(fast_device)).cpu() * size).round().tolist() == below.tolist()
