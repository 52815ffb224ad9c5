"""The ops with a result per group, and the check of values for composed functions."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from .._core.bad_values import Domain, check, explain
from .._core.types import Layout
from . import batching, fakes
from .private import private_op, when_validating
from .schema import LAYOUT


def _when_validating_or_by_id(layout: Layout, validate: bool, **_: Any) -> bool:
    """The number of distinct ids is the shape of the result."""
    return validate or layout.group_ids is not None


@private_op(
    f"(Tensor rewards, {LAYOUT}, SymInt[] ks, bool validate) -> Tensor",
    fake=lambda rewards, layout, ks, **_: fakes.per_group(rewards, layout, len(ks)),
    vmap=batching.as_more_groups("rewards"),
    gradient=None,
    synchronizes=_when_validating_or_by_id,
)
def best_of_k(rewards: Tensor, layout: Layout, ks: list[int], validate: bool) -> Tensor:
    result, bad = backend_for(rewards).best_of_k(rewards, layout, ks, validate)
    if validate and bad:
        explain(layout, Domain("rewards", rewards), k=max(ks), empty_is_bad=True)
    return result


def _fake_shares(rewards: Tensor, layout: Layout, thresholds: Tensor, **_: Any) -> Tensor:
    return fakes.per_group(rewards, layout, thresholds.shape[0])


@private_op(
    f"(Tensor rewards, {LAYOUT}, Tensor thresholds, bool validate) -> Tensor",
    fake=_fake_shares,
    vmap=batching.as_more_groups("rewards"),
    gradient=None,
    synchronizes=_when_validating_or_by_id,
)
def tail_probability(rewards: Tensor, layout: Layout, thresholds: Tensor, validate: bool) -> Tensor:
    result, bad = backend_for(rewards).tail_probability(rewards, layout, thresholds, validate)
    if validate and bad:
        check(layout, Domain("rewards", rewards))
        explain(Layout(), Domain("thresholds", thresholds))
    return result


@private_op(
    "(Tensor[] values, str names, float[] lows, float[] highs, bool validate) -> Tensor[]",
    fake=lambda values, **_: [x.new_empty(x.shape, dtype=torch.bool) for x in values],
    vmap=batching.elementwise("values"),
    gradient=None,
    synchronizes=when_validating,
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
