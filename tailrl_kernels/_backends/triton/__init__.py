"""The GPU back end. Without `validate`, only new kernels and a result per distinct id wait."""

from ..._core.flat import group_by_id
from .cdf import entropy_cdf
from .entropy import entropy_bins, retention
from .moments import moments
from .rank import best_of_k, rank
from .rlcpr import rlcpr
from .summary import summarize
from .tails import tail_probability
from .tokens import broadcast

__all__ = [
    "best_of_k",
    "broadcast",
    "entropy_bins",
    "entropy_cdf",
    "group_by_id",
    "moments",
    "rank",
    "retention",
    "rlcpr",
    "summarize",
    "tail_probability",
]
