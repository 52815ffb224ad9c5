"""Every function in plain PyTorch, written straight from its formula.

These take the same arguments as the functions they check, and share their argument checks but none
of their arithmetic. They compute in float64 on the CPU, return to the input's device, and are slow.
"""

from ._advantages import (
    broadcast_to_tokens,
    grpo_advantage,
    maxrl_advantage,
    pkpo_advantage,
    rank_advantage,
    reinforce_advantage,
    rloo_advantage,
    tailrl_advantage,
)
from ._measures import best_of_k, diagnostics, tail_likelihood, tail_probability
from ._rlcpr import (
    entropy_bins,
    entropy_cdf,
    probability_reward,
    retention_probabilities,
    rlcpr_rewards,
)
from ._scales import combine_rewards, normalize_advantages

__all__ = [
    "best_of_k",
    "broadcast_to_tokens",
    "combine_rewards",
    "diagnostics",
    "entropy_bins",
    "entropy_cdf",
    "grpo_advantage",
    "maxrl_advantage",
    "normalize_advantages",
    "pkpo_advantage",
    "probability_reward",
    "rank_advantage",
    "reinforce_advantage",
    "retention_probabilities",
    "rlcpr_rewards",
    "rloo_advantage",
    "tail_likelihood",
    "tail_probability",
    "tailrl_advantage",
]
