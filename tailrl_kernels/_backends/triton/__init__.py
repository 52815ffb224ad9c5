"""The GPU back end. No launcher waits for the device, except to size a result per distinct id."""

from .entropy import entropy_bins, retention
from .moments import moments
from .rank import best_of_k, rank
from .rlcpr import rlcpr
from .tokens import broadcast

__all__ = ["best_of_k", "broadcast", "entropy_bins", "moments", "rank", "retention", "rlcpr"]
