"""Builds batches in every layout, and holds results to the library's accuracy."""

from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise

import torch

import tailrl_kernels as tk

from . import exact

DTYPES = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
]
LAYOUTS = ["dense", "dense_masked", "offsets", "offsets_masked", "ids", "ids_masked"]
MEAN_BASED = ["reinforce_advantage", "rloo_advantage", "grpo_advantage", "maxrl_advantage"]


@dataclass
class Batch:
    shape: tuple
    keywords: dict
    groups: list  # The kept flat positions of each group, in the order of per-group results.

    def rand(self, device, dtype=torch.float32):
        return torch.rand(self.shape, dtype=dtype).to(device)


def make_batch(layout, sizes, device, always_kept=0):
    """Dense layouts have one row for each of `sizes`, as wide as the last."""
    if layout.startswith("dense"):
        sizes = [sizes[-1]] * len(sizes)
    bounds = [0, *accumulate(sizes)]
    positions = torch.randperm(bounds[-1]) if layout.startswith("ids") else torch.arange(bounds[-1])
    groups = [positions[a:b].sort().values for a, b in pairwise(bounds)]
    shape, keywords = (bounds[-1],), {}
    if layout.startswith("dense"):
        shape = (len(sizes), sizes[-1])
    elif layout.startswith("offsets"):
        keywords["offsets"] = torch.tensor(bounds)
    else:
        groups = [group for group in groups if len(group)]
        keywords["group_ids"] = torch.empty(shape, dtype=torch.int64)
        for number, group in enumerate(groups):
            keywords["group_ids"][group] = (number - 3) * 1_000_000_007
    if layout.endswith("masked"):
        mask = torch.rand(bounds[-1]) < 0.7
        for group in groups:
            mask[group[:always_kept]] = True
        keywords["mask"] = mask.view(shape)
        groups = [group[mask[group]] for group in groups]
    keywords = {name: value.to(device) for name, value in keywords.items()}
    return Batch(shape, keywords, [group.tolist() for group in groups])


def rows(values):
    """The batch of a dense tensor."""
    groups = torch.arange(values.numel()).view(-1, values.shape[-1]).tolist()
    return Batch(values.shape, {}, groups)


def decimals(values):
    return [Decimal(x) for x in values.detach().flatten().tolist()]


def assert_accurate(got, want, dtype):
    """Within 1e-5, or 1e-12 in float64, of the group's largest exact result."""
    allowed = max(map(abs, want)) * Decimal("1e-12" if dtype is torch.float64 else "1e-5")
    error = max(abs(g - w) for g, w in zip(got, want, strict=True))
    assert error <= allowed + Decimal("1e-100"), f"{float(error)} against {float(allowed)} allowed"


def assert_groups(result, batch, expected):
    """`expected` maps a group's positions to its exact results. All other rollouts must get 0."""
    assert result.shape == batch.shape
    got, unseen = decimals(result), set(range(result.numel()))
    for group in filter(None, batch.groups):
        assert_accurate([got[i] for i in group], expected(group), result.dtype)
        unseen -= set(group)
    assert all(got[i] == 0 for i in unseen)


def check_advantage(name, rewards, batch=None, **options):
    """Accuracy, the result's type, identical ties, and an untouched input."""
    batch = batch or rows(rewards)
    before = rewards.clone()
    result = getattr(tk, name)(rewards, **options, **batch.keywords)
    torch.testing.assert_close(rewards, before, rtol=0, atol=0, equal_nan=True)
    assert result.dtype is (torch.float64 if rewards.dtype is torch.float64 else torch.float32)
    assert result.device == rewards.device
    values, formula = decimals(rewards), partial(getattr(exact, name), **options)
    assert_groups(result, batch, lambda group: formula([values[i] for i in group]))
    got = result.flatten().tolist()
    for group in batch.groups:
        assert len({(values[i], got[i].hex()) for i in group}) == len({values[i] for i in group})


def check_gradient(name, rewards, batch, **options):
    rewards = rewards.detach().requires_grad_()
    incoming = torch.randn(batch.shape, dtype=rewards.dtype).to(rewards.device)
    getattr(tk, name)(rewards, **options, **batch.keywords).backward(incoming)
    values, pulls = decimals(rewards), decimals(incoming)
    formula = partial(getattr(exact, name), **options)
    assert_groups(
        rewards.grad,
        batch,
        lambda group: exact.gradient(
            formula, [values[i] for i in group], [pulls[i] for i in group]
        ),
    )


def assert_close(got, want):
    want = torch.as_tensor(want, dtype=got.dtype).to(got.device)
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-7, equal_nan=True)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
