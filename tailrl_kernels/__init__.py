"""Fused kernels for TailRL advantages, the estimators it is compared with, and RLCPR.

A group is the rollouts of one prompt. Start with ``help(tailrl_advantage)``, which also shows the
ways to pass groups: dense, masked, ragged, or by id.
"""

from . import _stored_paths, objectives, reference  # noqa: F401
from ._core import docstrings as _docstrings
from ._core.types import Diagnostics, RLCPRResult
from ._dispatch import internals as _internals
from ._ops.baselines import grpo_advantage, maxrl_advantage, reinforce_advantage, rloo_advantage
from ._ops.combine import combine_rewards
from ._ops.diagnostics import diagnostics
from ._ops.entropy import entropy_bins, entropy_cdf, retention_probabilities
from ._ops.likelihood import tail_likelihood
from ._ops.measures import best_of_k, tail_probability
from ._ops.rank import pkpo_advantage, tailrl_advantage
from ._ops.rlcpr import probability_reward, rlcpr_rewards
from ._ops.scales import normalize_advantages
from ._ops.tokens import broadcast_to_tokens
from ._ops.weights import rank_advantage
from ._pipeline.registry import ESTIMATORS
from ._sampler import RetentionSampler

__version__ = "0.4.0"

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
