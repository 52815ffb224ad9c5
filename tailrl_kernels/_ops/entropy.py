"""RLCPR's entropy bins, which decide how often each prompt is trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends import cpu, on_backend
from .._core import arguments as check
from .._core.bad_values import NOTHING_RETAINED, Domain, check_domain, explain
from .._core.types import Layout
from .._dispatch import batching, fakes
from .._dispatch.private import private_op
from .._dispatch.public import public_op


@public_op("(Tensor entropies, *, bool validate=True) -> Tensor")
def entropy_cdf(entropies: Tensor, *, validate: bool = True) -> Tensor:
    """The empirical CDF of the prompts' entropies.

    Args:
        entropies: ``[P]``, one per prompt, at least 0, as from ``lm.direct_entropies``.
        validate: {shared}

    Returns:
        ``[P]``: the fraction of prompts with a strictly smaller entropy. Ties get the same value.

    Example:
        >>> entropy_cdf(torch.tensor([0.9, 0.1, 0.5, 0.5]))
        tensor([0.7500, 0.0000, 0.2500, 0.2500])
    """
    entropies = check.values("entropies", entropies, dims=1)
    return cdf(entropies, check.flag("validate", validate))


@private_op(
    fake=lambda entropies, **_: fakes.per_value(entropies),
    vmap=batching.one_by_one,
    gradient=None,
)
def cdf(entropies: Tensor, validate: bool) -> Tensor:
    """Runs the back end's `entropy_cdf`."""
    result, bad = on_backend(cpu.entropy_cdf, entropies)(entropies, validate)
    if validate and bad:
        explain(Layout(), Domain("entropies", entropies, 0))
    return result


@public_op("(Tensor entropies, *, float[] quantiles=[0.33, 0.67], bool validate=True) -> Tensor")
def entropy_bins(
    entropies: Tensor, *, quantiles: Sequence[float] = (0.33, 0.67), validate: bool = True
) -> Tensor:
    """Bins the prompts by the quantile of their entropy.

    Args:
        entropies: ``[P]``, one per prompt, at least 0, as from ``lm.direct_entropies``.
        quantiles: The edges between the bins, ascending, in [0, 1].
        validate: Raise a ValueError on a bad value, which synchronises with the GPU. With False,
            one makes every bin -1.

    Returns:
        ``[P]`` int64: how many of the quantiles are at most the prompt's :func:`entropy_cdf`.

    Example:
        >>> entropy_bins(torch.tensor([0.9, 0.1, 0.5, 0.3]))
        tensor([2, 0, 1, 0])
    """
    entropies = check.values("entropies", entropies, dims=1)
    return bins(entropies, check.quantiles(quantiles), check.flag("validate", validate))


@private_op(
    fake=lambda entropies, **_: entropies.new_empty(entropies.shape, dtype=torch.int64),
    vmap=batching.one_by_one,
    gradient=None,
)
def bins(entropies: Tensor, quantiles: list[float], validate: bool) -> Tensor:
    """Runs the back end's `entropy_bins`."""
    result, bad = on_backend(cpu.entropy_bins, entropies)(entropies, quantiles, validate)
    if validate and bad:
        explain(Layout(), Domain("entropies", entropies, 0))
    return result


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
    """RLCPR's sampling distribution, which favours the prompts that the model is sure about.

    Args:
        entropies: ``[P]``, one per prompt, at least 0, as from ``lm.direct_entropies``.
        quantiles: The edges between the bins, ascending, in [0, 1].
        filter_rates: For each bin, from the lowest entropy up, how much less often it is drawn.
        validate: {shared}

    Returns:
        ``[P]`` probabilities: ``1 - filter_rates[bin]``, normalised to sum to 1.

    Example:
        >>> retention_probabilities(torch.tensor([0.9, 0.1, 0.5, 0.3]))
        tensor([0.1000, 0.3333, 0.2333, 0.3333])
    """
    entropies = check.values("entropies", entropies, dims=1)
    edges = check.quantiles(quantiles)
    rates = check.filter_rates(filter_rates, len(edges) + 1)
    return retention(entropies, edges, rates, check.flag("validate", validate))


@private_op(
    fake=lambda entropies, **_: fakes.per_value(entropies),
    vmap=batching.one_by_one,
    gradient=None,
)
def retention(
    entropies: Tensor, quantiles: list[float], filter_rates: list[float], validate: bool
) -> Tensor:
    """Runs the back end for `retention_probabilities`."""
    result, bad = on_backend(cpu.retention, entropies)(entropies, quantiles, filter_rates, validate)
    if validate and bad:
        check_domain(Domain("entropies", entropies, 0))
        raise ValueError(NOTHING_RETAINED)
    return result
