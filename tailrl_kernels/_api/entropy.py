"""RLCPR's entropy bins, which decide how often each prompt is trained on."""

from collections.abc import Sequence

from torch import Tensor

from .._core import arguments as check
from .._ops import rlcpr as ops
from .._ops.library import public_op


@public_op("(Tensor entropies, *, bool validate=True) -> Tensor")
def entropy_cdf(entropies: Tensor, *, validate: bool = True) -> Tensor:
    """For each of ``[n]`` entropies, the share that is strictly smaller, so that ties agree."""
    entropies = check.values("entropies", entropies, dims=1).detach()
    return ops.entropy_cdf(entropies, check.flag("validate", validate))


@public_op("(Tensor entropies, *, float[] quantiles=[0.33, 0.67], bool validate=True) -> Tensor")
def entropy_bins(
    entropies: Tensor, *, quantiles: Sequence[float] = (0.33, 0.67), validate: bool = True
) -> Tensor:
    """For each of ``[n]`` entropies, how many of the quantiles are at most its :func:`entropy_cdf`.

    The result is int64. With ``validate=False``, a bad value makes all of it -1.
    """
    entropies = check.values("entropies", entropies, dims=1).detach()
    return ops.entropy_bins(entropies, check.quantiles(quantiles), check.flag("validate", validate))


@public_op(
    "(Tensor entropies, *, float[] quantiles=[0.33, 0.67], float[] filter_rates=[0.0, 0.3, 0.7], "
    "bool validate=True) -> Tensor"
)
def retention_probabilities(
    entropies: Tensor,
    *,
    quantiles: Sequence[float] = (0.33, 0.67),
    filter_rates: Sequence[float] = (0.0, 0.3, 0.7),
    validate: bool = True,
) -> Tensor:
    """The chance of drawing each prompt: ``1 - filter_rates[bin]``, normalised to sum to 1."""
    entropies = check.values("entropies", entropies, dims=1).detach()
    edges = check.quantiles(quantiles)
    rates = check.filter_rates(filter_rates, len(edges) + 1)
    return ops.retention(entropies, edges, rates, check.flag("validate", validate))
