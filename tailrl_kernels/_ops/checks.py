"""Checks that several families of ops make of their values."""

import torch
from torch import Tensor

from .._core.bad_values import Domain, explain
from .._core.notices import warn_once
from .._core.types import Layout
from .._dispatch import batching
from .._dispatch.private import private_op


def warn_of_a_column(rewards: Tensor, layout: Layout) -> None:
    """Here, where torch.compile does not look."""
    if rewards.shape[-1] == 1 and layout.is_dense and rewards.numel() > 1:
        warn_once(
            "rewards has a last dimension of 1, so every group has one rollout and gets an "
            "advantage of 0. For a reward model's [B, 1], use rewards.view(-1, group_size)"
        )


@private_op(
    fake=lambda values, **_: [x.new_empty(x.shape, dtype=torch.bool) for x in values],
    vmap=batching.elementwise("values"),
    gradient=None,
)
def find_bad(
    values: list[Tensor], names: str, lows: list[float], highs: list[float], validate: bool
) -> list[Tensor]:
    """Marks bad values, with one synchronisation for all. `names` are separated by spaces."""
    domains = [Domain(*fields) for fields in zip(names.split(), values, lows, highs, strict=True)]
    flags = [domain.violations().contiguous() for domain in domains]
    if validate and torch.stack([bad.any() for bad in flags]).any():
        explain(Layout(), *domains)
    return flags
