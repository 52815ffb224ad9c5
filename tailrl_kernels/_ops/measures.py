"""The ops with a result per group, and the check of values for composed functions."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import Domain, check, explain
from .._core.types import Layout
from . import batching, fakes
from .library import constant_op


@constant_op(fakes.per_group, batch=batching.as_more_groups, has_a_row_per_group=True)
def best_of_k(rewards: Tensor, layout: Layout, ks: list[int], validate: bool) -> Tensor:
    result, bad = backend_for(rewards).best_of_k(rewards, layout, ks)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=max(ks), empty_is_bad=True)
    return result


@constant_op(fakes.per_group, batch=batching.as_more_groups, has_a_row_per_group=True)
def tail_probability(rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(rewards).tail_probability(rewards, layout, thresholds)
    if validate and bad:
        check(layout, Domain("rewards", rewards))
        explain(Layout(), Domain("thresholds", thresholds))
    return result


def _fake_flags(values: list[Tensor], *_: Any) -> list[Tensor]:
    return [v.new_empty(v.shape, dtype=torch.bool) for v in values]


@constant_op(_fake_flags, batch=batching.elementwise)
def find_bad(
    values: list[Tensor], names: str, lows: list[float], highs: list[float], validate: bool
) -> list[Tensor]:
    """Marks bad values, with one wait for all. `names` are separated by spaces."""
    domains = [Domain(*fields) for fields in zip(names.split(), values, lows, highs, strict=True)]
    flags = [domain.violations().contiguous() for domain in domains]
    if validate and torch.stack([bad.any() for bad in flags]).any():
        explain(Layout(), *domains)
    return flags
