"""Fused kernels for TailRL advantages, the estimators it is compared with, and RLCPR.

Group functions share these keyword arguments:

- no layout argument: dense ``[..., N]``, where the last dimension is the group;
- ``offsets``: flat ``[M]`` values with ``[G + 1]`` integer bounds from 0 to M;
- ``group_ids``: flat ``[M]`` values with one integer or string per rollout, in any order;
- ``mask``: bool; False leaves a rollout out, and its result is 0;
- ``max_group_size``: an optional bound on flat groups, which speeds up large batches on a GPU;
- ``validate``: raise on bad values (the default), or give their group NaN without waiting for the
  device.

Results are float64 for float64 input and float32 for all else.
"""

from torch.utils import _pytree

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
from ._core.types import Diagnostics, RLCPRResult
from ._ops import released as _released  # noqa: F401

__version__ = "0.3.0"

# What is stored names these classes by their public paths. torch.export has no public way to ask.
Diagnostics.__module__ = RLCPRResult.__module__ = RetentionSampler.__module__ = __name__
for _result in (Diagnostics, RLCPRResult):
    _pytree._register_namedtuple(_result, serialized_type_name=f"{__name__}.{_result.__name__}")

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
