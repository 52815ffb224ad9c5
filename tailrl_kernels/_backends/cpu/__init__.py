"""The CPU back end: allocates results and hands addresses to the kernels in csrc/."""

from .advantages import best_of_k, broadcast, moments, rank, summarize, tail_probability
from .arrays import group_by_id
from .rlcpr import entropy_bins, entropy_cdf, retention, rlcpr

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
