"""Fused kernels for TailRL advantages, the estimators it is compared with, and RLCPR.

A group is the rollouts of one prompt. Start with ``help(tailrl_advantage)``, which also shows the
ways to pass groups: dense, masked, ragged, or by id.
"""

from . import objectives, reference
from ._api.advantages import (
    grpo_advantage,
    maxrl_advantage,
    pkpo_advantage,
    reinforce_advantage,
    rloo_advantage,
    tailrl_advantage,
)
from ._api.diagnostics import diagnostics
from ._api.entropy import entropy_bins, entropy_cdf, retention_probabilities
from ._api.measures import best_of_k, tail_likelihood, tail_probability
from ._api.rank import rank_advantage
from ._api.registry import ESTIMATORS
from ._api.rlcpr import probability_reward, rlcpr_rewards
from ._api.sampler import RetentionSampler
from ._api.scales import combine_rewards, normalize_advantages
from ._api.tokens import broadcast_to_tokens
from ._core import docstrings as _docstrings
from ._core.types import Diagnostics, RLCPRResult
from ._ops import internals as _internals
from ._ops import released as _released  # noqa: F401

__version__ = "0.3.0"

# What is stored names these classes by their public paths.
Diagnostics.__module__ = RLCPRResult.__module__ = RetentionSampler.__module__ = __name__
for _result in (Diagnostics, RLCPRResult):
    _internals.name_for_export(_result, f"{__name__}.{_result.__name__}")

for _name in reference.__all__:
    _docstrings.with_arguments_of(globals()[_name])(getattr(reference, _name))

__all__ = [
    "ESTIMATORS",
    "Diagnostics",
    "RLCPRResult",
    "RetentionSampler",
    "best_of_k",
    "broadcast_to_tokens",
    "combine_rewards",
    "diagnostics",
    "entropy_bins",
    "entropy_cdf",
    "grpo_advantage",
    "maxrl_advantage",
    "normalize_advantages",
    "objectives",
    "pkpo_advantage",
    "probability_reward",
    "rank_advantage",
    "reference",
    "reinforce_advantage",
    "retention_probabilities",
    "rlcpr_rewards",
    "rloo_advantage",
    "tail_likelihood",
    "tail_probability",
    "tailrl_advantage",
]
