"""The CPU back end: allocates results and hands addresses to the kernels in csrc/."""

from .advantages import best_of_k, broadcast, moments, rank
from .rlcpr import entropy_bins, retention, rlcpr

__all__ = ["best_of_k", "broadcast", "entropy_bins", "moments", "rank", "retention", "rlcpr"]
