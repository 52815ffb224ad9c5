"""Fused kernels for TailRL advantages, the estimators it is compared with, and RLCPR.

Group functions share these keyword arguments:

- no layout argument: dense ``[..., N]``, where the last dimension is the group;
- ``offsets``: flat ``[M]`` values with ``[G + 1]`` integer bounds from 0 to M;
- ``group_ids``: flat ``[M]`` values with one integer or string per rollout, in any order;
- ``mask``: bool; False leaves a rollout out, and its result is 0;
- ``max_group_size``: an optional bound on flat groups, which saves the GPU launches and memory;
- ``validate``: raise on bad values (the default), or give their group NaN without waiting for the
  device.

Results are float64 for float64 input and float32 for all else.
"""

from . import reference
from ._api.advantages import (
    grpo_advantage,
    maxrl_advantage,
    pkpo_advantage,
    reinforce_advantage,
    rloo_advantage,
    tailrl_advantage,
)
from ._api.entropy import entropy_bins, entropy_cdf, retention_probabilities
from ._api.measures import best_of_k, tail_likelihood, tail_probability
from ._api.rlcpr import probability_reward, rlcpr_rewards
from ._api.sampler import RetentionSampler
from ._api.tokens import broadcast_to_tokens
from ._core.types import RLCPRResult

__version__ = "0.1.0"

__all__ = [
    "RLCPRResult",
    "RetentionSampler",
    "best_of_k",
    "broadcast_to_tokens",
    "entropy_bins",
    "entropy_cdf",
    "grpo_advantage",
    "maxrl_advantage",
    "pkpo_advantage",
    "probability_reward",
    "reference",
    "reinforce_advantage",
    "retention_probabilities",
    "rlcpr_rewards",
    "rloo_advantage",
    "tail_likelihood",
    "tail_probability",
    "tailrl_advantage",
]
