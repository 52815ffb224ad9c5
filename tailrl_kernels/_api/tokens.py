"""From one advantage per rollout to one per token."""

from torch import Tensor

from .._core import arguments as check
from .._ops.public import public_op
from .._ops.tokens import broadcast


@public_op("(Tensor advantages, Tensor response_mask, *, bool validate=True) -> Tensor")
def broadcast_to_tokens(
    advantages: Tensor, response_mask: Tensor, *, validate: bool = True
) -> Tensor:
    """Gives each token its rollout's advantage: ``advantages[:, None] * response_mask``, fused.

    Args:
        advantages: ``[B]``, one per rollout.
        response_mask: ``[B, T]``: bool, integer or float. Where it is 0 the result is 0, even if
            the advantage is NaN.
        validate: {shared}

    Returns:
        ``[B, T]``, differentiable in `advantages`: float64 if they are, and else float32.

    Example:
        >>> broadcast_to_tokens(torch.tensor([2.0, 3.0]), torch.tensor([[1, 1], [1, 0]]))
        tensor([[2., 2.],
                [3., 0.]])
    """
    advantages = check.values("advantages", advantages, dims=1)
    mask = check.response_mask(response_mask, advantages).detach()
    return broadcast(advantages, mask, check.flag("validate", validate))
