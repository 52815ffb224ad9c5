"""A few figures that tell whether a batch's advantages can teach anything."""

from torch import Tensor

from .._core import arguments as check
from .._core.types import Diagnostics, GroupIds
from .._ops.diagnostics import summarize
from .._ops.public import GROUP_KEYWORDS, public_op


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
    """Metrics that show how much learning signal a batch's advantages carry.

    Args:
        advantages: ``[..., N]`` or ``[M]``, from any estimator. Pass the same group arguments that
            the estimator got.
        rewards: RLCPR's rewards, in the same shape, for ``shaped_reward``.
        base_rewards: The rewards before RLCPR's penalty, in the same shape, for ``mean_penalty``.
        offsets, group_ids, mask, max_group_size, validate: {shared}

    Returns:
        A :class:`Diagnostics` of scalars on the input's device.

    Example:
        >>> advantages = tailrl_advantage(torch.tensor([[0, 0, 0, 1], [1, 1, 1, 1]]))
        >>> diagnostics(advantages).no_signal_share.item()
        0.5
    """
    advantages = check.values("advantages", advantages).detach()
    layout = check.layout(advantages, offsets, group_ids, mask, max_group_size)
    shaped, base = check.shaped_rewards(rewards, base_rewards, advantages)
    figures = summarize(advantages, layout, shaped, base, check.flag("validate", validate))
    return Diagnostics(*figures.unbind())
