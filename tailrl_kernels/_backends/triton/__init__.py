"""The GPU back end. Without `validate`, only new kernels and a result per distinct id wait."""

from ..._core.flat import group_by_id
from ..._core.quantiles import gate_keys
from ..._core.tables import index_rows
from ..._core.tails import likelihood
from .combine import *
from .measures import *
from .moments import moments
from .probabilities import *
from .rank import best_of_k, rank
from .rank.cdf import entropy_cdf
from .rlcpr import rlcpr
from .rlcpr.entropy import entropy_bins, retention
from .scales import *
from .summary import summarize
from .tokens import broadcast
