"""Backward passes that only the CPU has kernels for. Elsewhere, the ops compose them."""

from torch import Tensor, get_num_threads

from ..._core.types import Layout
from . import extension
from .combine import readable
from .results import per_value, shaped


def of_rescale(grad: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the gradient in the values, which have been divided by their own scale."""
    result = per_value(values)
    extension.kernels.rescale_backward(values, mask, grad, result, get_num_threads())
    return result


def of_combine(
    grad: Tensor,
    rewards: Tensor,
    layout: Layout,
    present: Tensor | None,
    weights: Tensor | None,
    center: bool,
) -> Tensor:
    """Returns the gradient in the rewards, which have been divided by their own scales."""
    result = per_value(rewards)
    inputs = readable(rewards, layout), present, grad, layout, weights, center
    extension.kernels.combine_backward(*inputs, result, get_num_threads())
    return result


def of_broadcast(grad: Tensor, response_mask: Tensor) -> Tensor:
    """Returns the gradient in the advantages."""
    result = shaped(grad.shape[:1], grad)
    extension.kernels.broadcast_backward(grad, response_mask, result, get_num_threads())
    return result
