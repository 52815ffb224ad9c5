"""A row of the benchmark, and the inputs that several sections share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

OURS, PYTORCH, COMPILED, COPY = "tailrl_kernels", "PyTorch", "torch.compile", "copy"
LOOP, DENSE = "loop over groups", "dense uniform"


@dataclass
class Case:
    name: str
    calls: dict[str, Callable[[], Any]]  # The first is the subject; ratios are against it.
    unchecked: tuple[str, ...] = (COPY, DENSE)  # Calls that compute something else.
    work: dict[str, float] = field(default_factory=dict)  # Rewards, as a share of the subject's.
    extra_rounds: bool = False
    with_memory: bool = False


def with_compiled(function: Callable[..., Tensor], *arguments: Any) -> dict[str, Any]:
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return {PYTORCH: partial(function, *arguments), COMPILED: partial(compiled, *arguments)}


def uniform(size: int, width: int, device: str) -> Tensor:
    return torch.rand(max(size // width, 1), width, device=device)


def rlcpr_inputs(size: int, device: str, width: int = 16) -> tuple[Tensor, Tensor]:
    """bfloat16-rounded posteriors, and lengths up to a limit; about a fifth of groups is gated."""
    noise = uniform(size, width, device)
    posteriors = (noise * torch.rand_like(noise[:, :1])).bfloat16().float()
    lengths = torch.rand_like(noise[:, :1]) * 4000 + torch.rand_like(noise) * 800
    return posteriors, lengths.long().clamp(max=4096)
