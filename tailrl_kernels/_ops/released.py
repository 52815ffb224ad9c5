"""The private ops of release 0.1.0, which programs that it exported still name.

torch.export now records public ops only, so this list is closed.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.types import Divisor, Layout
from . import advantages, measures, rlcpr, tokens
from .public import public_library

_LAYOUT = "Tensor? offsets, Tensor? group_ids, Tensor? mask, int? max_group_size"


def _rank(rewards: Tensor, _: None, *rest: Any) -> Tensor:
    layout, (k, floor, center, scale, validate) = Layout(*rest[:4]), rest[4:]
    if k:
        return advantages.binomial_rank(rewards, layout, k, scale, validate)
    return advantages.harmonic_rank(rewards, layout, floor, center, scale, validate)


def _moments(rewards: Tensor, _: None, *rest: Any) -> Tensor:
    return advantages.moments(rewards, Layout(*rest[:4]), Divisor(rest[4]).name, *rest[5:])


def _rlcpr(posteriors: Tensor, *rest: Any) -> Any:
    reordered = *rest[:2], *rest[8:11], *rest[2:4], rest[11]
    return rlcpr.gate(posteriors, Layout(*rest[4:8]), *reordered)


_OPS: dict[str, Any] = {
    f"_rank(Tensor rewards, Tensor? grad, {_LAYOUT}, int k, float floor, bool center, bool scale, "
    "bool validate) -> Tensor": _rank,
    f"_moments(Tensor rewards, Tensor? grad, {_LAYOUT}, int estimator, float eps, "
    "float correction, bool validate) -> Tensor": _moments,
    f"_best_of_k(Tensor rewards, int[] ks, {_LAYOUT}, bool validate) -> Tensor": (
        lambda rewards, ks, *rest: measures.best_of_k(rewards, Layout(*rest[:4]), ks, rest[4])
    ),
    f"_tail_probability(Tensor rewards, Tensor thresholds, {_LAYOUT}, bool validate) -> Tensor": (
        lambda rewards, t, *rest: measures.tail_probability(rewards, Layout(*rest[:4]), t, rest[4])
    ),
    "_rlcpr(Tensor posteriors, Tensor lengths, Tensor? base_rewards, Tensor? length_threshold, "
    f"Tensor? range_threshold, {_LAYOUT}, float length_quantile, float range_quantile, "
    "float strength, bool validate) -> (Tensor, Tensor, Tensor, Tensor)": _rlcpr,
    "_entropy_bins(Tensor entropies, float[] quantiles, bool validate) -> Tensor": (
        rlcpr.entropy_bins
    ),
    "_retention(Tensor entropies, float[] quantiles, float[] filter_rates, bool validate) "
    "-> Tensor": rlcpr.retention,
    "_broadcast(Tensor advantages, Tensor response_mask, bool validate) -> Tensor": (
        tokens.broadcast
    ),
    "_find_bad(Tensor[] values, str names, float[] lows, float[] highs, bool validate) "
    "-> Tensor[]": measures.find_bad,
}
for _schema, _function in _OPS.items():
    _name = public_library.define(_schema, tags=torch.Tag.pt2_compliant_tag)
    public_library.impl(_name, _function, "CompositeImplicitAutograd")
