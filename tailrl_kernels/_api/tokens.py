"""From one advantage per rollout to one per token."""

from torch import Tensor

from .._core import arguments as check
from .._ops.library import public_op
from .._ops.tokens import broadcast


@public_op("(Tensor advantages, Tensor response_mask, *, bool validate=True) -> Tensor")
def broadcast_to_tokens(
    advantages: Tensor, response_mask: Tensor, *, validate: bool = True
) -> Tensor:
    """``advantages[:, None] * response_mask`` in one pass, from ``[B]`` and ``[B, T]``.

    The mask may be bool, integer or float. Where it is 0 the result is 0, so a row without tokens
    may have any advantage. The result's type follows ``advantages``, in which it is differentiable.
    """
    advantages = check.values("advantages", advantages, dims=1)
    mask = check.response_mask(response_mask, advantages).detach()
    return broadcast(advantages, mask, check.flag("validate", validate))
