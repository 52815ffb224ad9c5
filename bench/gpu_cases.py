"""The calls whose GPU traffic is counted, and which `make gpu-check` times."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import tailrl_kernels as tk

Call = Callable[..., Any]  # Takes `validate`.


class GpuCase(NamedTuple):
    make: Callable[[int, str], Call]  # From a number of rewards and a device.
    bytes_per_reward: float  # Of the inputs and the results.


def _dense(
    function: Call, n: int, size: int, device: str, dtype: torch.dtype = torch.float32
) -> Call:
    return partial(function, torch.randn(size // n, n, device=device).to(dtype))


def _masked(n: int, size: int, device: str) -> Call:
    mask = torch.rand(size // n, n, device=device) < 0.8
    return partial(_dense(tk.tailrl_advantage, n, size, device), mask=mask)


def _offsets(n: int, size: int, device: str) -> Call:
    offsets = torch.arange(0, size + 1, n, device=device)
    return partial(tk.tailrl_advantage, torch.randn(size, device=device), offsets=offsets)


def _ragged(n: int, size: int, device: str) -> Call:
    sizes = torch.randint(1, n + 1, (size,), device=device)
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).clamp(max=size).unique()
    return partial(tk.tailrl_advantage, torch.randn(size, device=device), offsets=offsets)


def _ids(order: Callable[..., torch.Tensor], step: int, size: int, device: str) -> Call:
    ids = order(size, device=device) // 16 * step
    return partial(tk.tailrl_advantage, torch.randn(size, device=device), group_ids=ids)


def _tails(n: int, size: int, device: str) -> Call:
    threshold = torch.zeros((), device=device)
    return _dense(partial(tk.tail_probability, thresholds=threshold), n, size, device)


def _one_group(make: Callable[[int, int, str], Call], size: int, device: str) -> Call:
    return make(size, size, device)


def _rlcpr(longest_start: int, n: int, size: int, device: str) -> Call:
    lengths = torch.randint(2000, (size // n, n), device=device)
    lengths += torch.randint(longest_start, (size // n, 1), device=device)
    return partial(tk.rlcpr_rewards, torch.rand(lengths.shape, device=device), lengths)


def _combined(size: int, device: str) -> Call:
    return partial(tk.combine_rewards, torch.randn(size // 64, 16, 4, device=device))


def _probabilities(size: int, device: str) -> Call:
    logs = -torch.rand(size // 64, 64, device=device)
    return partial(tk.probability_reward, logs, torch.rand_like(logs) < 0.5)


def _backward(n: int, size: int, device: str) -> Call:
    rewards = torch.randn(size // n, n, device=device, requires_grad=True)
    result, grad = tk.tailrl_advantage(rewards), torch.randn_like(rewards)
    return lambda validate=True: torch.autograd.grad(result, rewards, grad, retain_graph=True)


_tailrl = partial(_dense, tk.tailrl_advantage)
CASES = {
    f"N = {n}": GpuCase(partial(_tailrl, n), 8) for n in (8, 12, 16, 32, 64, 256, 1024, 2048, 4096)
}
for _n in (16, 64):
    CASES |= {
        f"mask, N = {_n}": GpuCase(partial(_masked, _n), 9),
        f"offsets, N = {_n}": GpuCase(partial(_offsets, _n), 8 + 8 / _n),
        f"bfloat16, N = {_n}": GpuCase(partial(_tailrl, _n, dtype=torch.bfloat16), 6),
        f"PKPO, N = {_n}": GpuCase(partial(_dense, partial(tk.pkpo_advantage, k=4), _n), 8),
        f"Best-of-k, N = {_n}": GpuCase(
            partial(_dense, partial(tk.best_of_k, k=4), _n), 4 + 4 / _n
        ),
    }
CASES |= {
    "offsets, N = 1 to 64": GpuCase(partial(_ragged, 64), 8.25),
    "contiguous ids, N = 16": GpuCase(partial(_ids, torch.arange, 1), 16),
    # The estimate is of a small batch, whose ids fit 16 bits. Those of a timed one need 32.
    "shuffled ids, N = 16": GpuCase(partial(_ids, torch.randperm, 1), 16),
    "shuffled 32-bit ids, N = 16": GpuCase(partial(_ids, torch.randperm, 257), 16),
    "shuffled 64-bit ids, N = 16": GpuCase(partial(_ids, torch.randperm, 2**32 + 1), 16),
    "GRPO, N = 16": GpuCase(partial(_dense, tk.grpo_advantage, 16), 8),
    "GRPO, N = 64": GpuCase(partial(_dense, tk.grpo_advantage, 64), 8),
    "RLCPR, N = 16, lengths to 6k": GpuCase(partial(_rlcpr, 4000, 16), 17),
    "RLCPR, N = 16, lengths to 32k": GpuCase(partial(_rlcpr, 30_000, 16), 17),
    **{f"backward, N = {n}": GpuCase(partial(_backward, n), 12) for n in (16, 256, 1024, 4096)},
    **{
        f"float64, N = {n}": GpuCase(partial(_tailrl, n, dtype=torch.float64), 16)
        for n in (16, 1024, 4096)
    },
    **{f"N = {n}": GpuCase(partial(_tailrl, n), 8) for n in (8192, 16384)},
    "GRPO, one group": GpuCase(partial(_one_group, partial(_dense, tk.grpo_advantage)), 8),
    "RLCPR, one group": GpuCase(partial(_one_group, partial(_rlcpr, 4000)), 17),
    "tails, one group": GpuCase(partial(_one_group, _tails), 4),
}
CASES |= {
    "normalize_advantages": GpuCase(partial(_dense, tk.normalize_advantages, 16), 8),
    "combine_rewards, 4 functions, N = 16": GpuCase(_combined, 5),
    "probability_reward, 64 tokens": GpuCase(_probabilities, 5 + 4 / 64),
}
