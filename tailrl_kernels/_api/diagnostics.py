"""A few figures that tell whether a batch's advantages can teach anything."""

from torch import Tensor

from .._core import arguments as check
from .._core.types import Diagnostics, GroupIds
from .._ops.diagnostics import summarize
from .._ops.library import GROUP_KEYWORDS, public_op


@public_op(
    "(Tensor advantages, *, Tensor? rewards=None, Tensor? base_rewards=None, "
    f"{GROUP_KEYWORDS.replace('validate=True', 'validate=False')}) -> (Tensor no_signal_share, "
    "Tensor effective_rollouts, Tensor advantage_rms, Tensor shaped_reward, Tensor mean_penalty)"
)
def diagnostics(
    advantages: Tensor,
    *,
    rewards: Tensor | None = None,
    base_rewards: Tensor | None = None,
    offsets: Tensor | None = None,
    group_ids: GroupIds | None = None,
    mask: Tensor | None = None,
    max_group_size: int | None = None,
    validate: bool = False,
) -> Diagnostics:
    """Sums up a batch, in scalars on its device. It waits for the device only to validate.

    Args:
        advantages: From any estimator, with the group arguments that it was given.
        rewards: RLCPR's rewards, for ``shaped_reward``.
        base_rewards: What they were before the gate, for ``mean_penalty``.
    """
    advantages = check.values("advantages", advantages).detach()
    layout = check.layout(advantages, offsets, group_ids, mask, max_group_size)
    shaped, base = check.shaped_rewards(rewards, base_rewards, advantages)
    figures = summarize(advantages, layout, shaped, base, check.flag("validate", validate))
    return Diagnostics(*figures.unbind())
