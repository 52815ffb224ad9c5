"""What is timed. Each section yields cases for a batch of `size` float32 rewards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tailrl_kernels as tk

from . import peers
from .case import COPY, DENSE, LOOP, OURS, PYTORCH, Case, rlcpr_inputs, uniform, with_compiled
from .functions import against_the_sort, functions, repeated

_LOOPED_GROUPS = 1000


def _ragged(size: int, widest: int, device: str) -> tuple[Tensor, Tensor]:
    """Rewards and offsets, for sizes that are uniform from 1 to `widest`."""
    sizes = torch.randint(1, widest + 1, (max(2 * size // (widest + 1), 1),), device=device)
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    return torch.rand(int(offsets[-1]), device=device), offsets


def _fresh_copy(values: Tensor) -> Tensor:
    """The floor of a call. NumPy asks for huge pages, as the CPU kernels do and torch does not."""
    if not values.is_cpu:
        return values.clone()
    return torch.from_numpy(np.empty(values.shape, np.float32)).copy_(values)


def dense(size: int, device: str) -> Iterator[Case]:
    for width in (w for w in (8, 16, 32, 64, 256, 1024, 4096, 16_384, 262_144) if w * 64 <= size):
        rewards = uniform(size, width, device)
        calls = {
            OURS: partial(tk.tailrl_advantage, rewards),
            **with_compiled(peers.tailrl, rewards),
        }
        if device == "cpu":
            calls["NumPy"] = partial(peers.tailrl_numpy, rewards.numpy())
        else:
            calls["validate=False"] = partial(tk.tailrl_advantage, rewards, validate=False)
        looped = rewards[:_LOOPED_GROUPS]
        calls[LOOP] = partial(peers.tailrl_loop, looped)
        calls[COPY] = partial(_fresh_copy, rewards)
        yield Case(f"N = {width}", calls, work={LOOP: len(looped) / len(rewards)})


def layouts(size: int, device: str) -> Iterator[Case]:
    def case(name: str, peer: dict[str, Any], rewards: Tensor, **layout: Any) -> Case:
        ours = partial(tk.tailrl_advantage, rewards, **layout)
        return Case(name, {OURS: ours, **peer, COPY: partial(_fresh_copy, rewards)})

    rewards = uniform(size, 16, device)
    mask, flat = torch.rand_like(rewards) < 0.8, rewards.flatten()
    peer = with_compiled(peers.tailrl_masked, rewards, mask)
    yield case("mask, N = 16", peer, rewards, mask=mask)
    for name, numbers in (
        ("contiguous ids", torch.randperm(len(rewards), device=device).repeat_interleave(16)),
        ("shuffled ids", torch.randperm(len(flat), device=device) // 16),
    ):
        peer = with_compiled(peers.tailrl_by_ids, flat, numbers, len(rewards))
        yield case(f"{name}, N = 16", peer, flat, group_ids=numbers)
    flat, offsets = _ragged(size, 64, device)
    peer = with_compiled(peers.tailrl_by_offsets, flat, offsets)
    yield case("offsets, N = 1 to 64", peer, flat, offsets=offsets)
    small = torch.rand(64, 16, device=device)
    one = case("one [64, 16] batch", with_compiled(peers.tailrl, small), small)
    yield replace(one, extra_rounds=True)


def ids(size: int, device: str) -> Iterator[Case]:
    """Groups of 16 by id, against the same groups by offsets."""
    groups = size // 16
    rewards, offsets = torch.rand(16 * groups, device=device), torch.arange(groups + 1) * 16
    hashes = torch.randint(-(2**63), 2**63 - 1, (groups,))
    patterns = {
        "contiguous, ascending": torch.arange(groups).repeat_interleave(16),
        "contiguous, in any order": torch.randperm(groups).repeat_interleave(16),
        "contiguous 64-bit hashes": hashes.repeat_interleave(16),
        "shuffled": torch.randperm(16 * groups) // 16,
    }
    patterns["shuffled 64-bit hashes"] = hashes[patterns["shuffled"]]
    for name, pattern in patterns.items():
        calls: dict[str, Any] = {
            "offsets": partial(tk.tailrl_advantage, rewards, offsets=offsets.to(device)),
            "ids": partial(tk.tailrl_advantage, rewards, group_ids=pattern.to(device)),
        }
        yield Case(name, calls, ("ids",) if "shuffled" in name else (), extra_rounds=True)


def cliffs(size: int, device: str) -> Iterator[Case]:
    """Against our own time on dense uniform rewards, at the next power of two."""

    def case(name: str, width: int, rewards: Tensor, **layout: Any) -> Case:
        plain = uniform(size, 1 << (width - 1).bit_length(), device)
        calls: dict[str, Any] = {
            DENSE: partial(tk.tailrl_advantage, plain),
            OURS: partial(tk.tailrl_advantage, rewards, **layout),
        }
        return Case(name, calls, (OURS,), {OURS: rewards.numel() / plain.numel()}, True)

    for width in (5, 12, 24, 100, 1000):
        yield case(f"N = {width}", width, uniform(size, width, device))
    for width in (w for w in (16, 64, 1024, 16_384) if w <= max(size // 64, 1024)):
        x = uniform(size, width, device)
        yield case(f"mask, N = {width}", width, x, mask=torch.rand_like(x) < 0.8)
        flat, offsets = _ragged(size, width, device)
        yield case(f"offsets, N = 1 to {width}", width, flat, offsets=offsets)
        yield case(f"binary, N = {width}", width, x.round())
        yield case(f"sorted, N = {width}", width, x.sort().values)
        yield case(f"all equal, N = {width}", width, torch.full_like(x, 0.7))
        yield case(f"heavy-tailed, N = {width}", width, (1 - x) ** -3)
        # This defeats the CPU's quantised keys.
        crowded = (1 + x / 1000).index_fill(1, torch.zeros(1, dtype=torch.int64, device=device), -1)
        yield case(f"a cluster and an outlier, N = {width}", width, crowded)

    tiny, offsets = _ragged(size // 2, 16, device)
    huge = torch.rand(size // 16, device=device)
    both, after = torch.cat([huge, tiny]), torch.cat([offsets[:1], offsets + len(huge)])
    calls: dict[str, Any] = {
        "sum of the parts": lambda: (
            tk.tailrl_advantage(huge),
            tk.tailrl_advantage(tiny, offsets=offsets),
        ),
        OURS: partial(tk.tailrl_advantage, both, offsets=after),
    }
    yield Case("one huge group among tiny ones", calls, (OURS,), extra_rounds=True)


def backward(size: int, device: str) -> Iterator[Case]:
    def both_passes(function: Callable[[Tensor], Tensor], rewards: Tensor, grad: Tensor) -> Tensor:
        return torch.autograd.grad(function(rewards), rewards, grad)[0]

    for width in (16, 256):
        # Without ties, at which the gradient depends on how a sort breaks them.
        ranks = uniform(size, width, device).argsort()
        rewards = ((ranks + torch.rand(ranks.shape, device=device) / 2) / width).requires_grad_()
        functions: dict[str, Any] = {OURS: tk.tailrl_advantage, PYTORCH: peers.tailrl}
        grad = torch.randn_like(rewards)
        calls: dict[str, Any] = {
            n: partial(both_passes, f, rewards, grad) for n, f in functions.items()
        }
        yield Case(f"forward and backward, N = {width}", calls)


def scaling(size: int, device: str) -> Iterator[Case]:
    """Half the usual batch, against ten times that. Both are well beyond the caches."""

    def with_ids(make: Callable[[int], Tensor]) -> Callable[[int], Callable[[], Tensor]]:
        return lambda n: partial(
            tk.tailrl_advantage, torch.rand(n, device=device), group_ids=make(n).to(device)
        )

    def colliding_runs(n: int) -> Tensor:
        """All share one bit of the filter that looks for an id with two runs."""
        inverse = pow(0x9E3779B97F4A7C15, -1, 2**64) - 2**64
        return (torch.randperm(n // 16 + 1) * inverse).repeat_interleave(16)[:n]

    makers: dict[str, Callable[[int], Callable[[], Any]]] = {
        "tailrl_advantage": lambda n: partial(tk.tailrl_advantage, uniform(n, 16, device)),
        "shuffled ids": with_ids(lambda n: torch.randperm(n) // 16),
        "contiguous ids, chosen to collide": with_ids(colliding_runs),
        "ids at every scale": with_ids(
            lambda n: torch.randint(2**62, (n,)) >> torch.randint(50, (n,))
        ),
        "rlcpr_rewards": lambda n: partial(tk.rlcpr_rewards, *rlcpr_inputs(n, device)),
        "retention_probabilities": lambda n: partial(
            tk.retention_probabilities, torch.empty(n, device=device).exponential_()
        ),
    }
    for name, make in makers.items():
        calls: dict[str, Any] = {f"{n}x": make(n * size // 2) for n in (1, 10)}
        yield Case(name, calls, ("10x",), with_memory=True)


def verl(size: int, device: str) -> Iterator[Case]:
    """The whole estimator call. This section needs verl."""
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn

    rows = max(size // 2048, 16)
    last = torch.randint(2048, (rows, 1), device=device)
    places = torch.arange(2048, device=device)
    batch = {
        "token_level_rewards": (places == last) * torch.rand(rows, 1, device=device),
        "response_mask": (places <= last).long(),
        "index": np.array([f"prompt-{i}" for i in (torch.randperm(rows) // 16).tolist()], object),
    }
    names = {OURS: "tailrl", "verl's vectorised GRPO": "grpo_vectorized"}
    calls: dict[str, Any] = {k: partial(get_adv_estimator_fn(v), **batch) for k, v in names.items()}
    yield Case(f"{rows} rollouts of 2048 tokens", calls, tuple(calls), extra_rounds=True)


SECTIONS = {
    section.__name__: section
    for section in (
        *(dense, layouts, ids, cliffs, backward, functions),
        *(against_the_sort, repeated, scaling, verl),
    )
}
