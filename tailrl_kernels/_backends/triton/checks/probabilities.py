"""The checks of the kernels that read log-probabilities."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...._core.types import Bins, Layout
from ... import cpu
from ..runtime.first_use import Check
from ..runtime.launch import BLOCK
from ..runtime.probes import SPARE, MadeUpBatch, Probe, batches, cast, rows, scale_of


def _log_probs(batch: MadeUpBatch, dtype: torch.dtype) -> Tensor:
    """Returns made-up log-probabilities. A few are so low that they underflow in float32."""
    logs = torch.where(batch.noise() < 0.05, -120, -4 * batch.fractions())
    return batch.poison(cast(logs if dtype.is_signed else 0 * logs, dtype), bad_integer=1)


def _mean_probes(log_probs: Tensor, layout: Layout) -> Iterator[Probe]:
    """Yields calls in the caller's layout."""
    for batch in batches(log_probs.shape, layout):
        yield batch.probe(_log_probs(batch, log_probs.dtype), batch.layout)


MEAN_PROBABILITY = Check("probability_reward", _mean_probes)


def _mass_probes(log_probs: Tensor, rewards: Tensor, bins: Bins) -> Iterator[Probe]:
    """Yields rows of more than a block, with rewards of their own and then shared.

    One bin is empty.
    """
    levels = torch.tensor([0.125, 0.25, 0.5, 2], dtype=torch.float64) * scale_of(rewards.dtype)
    for batch in rows(3, BLOCK + SPARE, turns=2):
        values = batch.values(rewards.dtype)
        values = values[0] if batch.turn == 1 else values
        yield batch.probe(_log_probs(batch, log_probs.dtype), values, Bins(levels))


def _probabilities(masses: Tensor) -> Sequence[Tensor]:
    """Returns the bins' probabilities to compare, with all of a bad row NaN.

    An empty bin's logarithm is infinite. Which bins a bad value reaches is not defined.
    """
    return [masses.exp().masked_fill(masses.isnan().any(-1, keepdim=True), math.nan)]


BIN_MASSES = Check("tail_likelihood", _mass_probes, _probabilities)


def _spread_probes(
    log_probs: Tensor, rewards: Tensor, bins: Bins, masses: Tensor, grad: Tensor
) -> Iterator[Probe]:
    """Yields the good calls of `_mass_probes`, with their masses and an incoming gradient."""
    for probe in _mass_probes(log_probs, rewards, bins):
        log_probs, rewards, bins = probe.arguments
        masses = cpu.bin_masses(log_probs, rewards, bins, False)[0]
        if not masses.isnan().any():  # A bad row has no defined gradient.
            incoming = torch.arange(masses.numel(), dtype=grad.dtype).view_as(masses) - 2
            yield probe._replace(arguments=(*probe.arguments, masses, incoming))


SPREAD_BINS = Check("tail_likelihood", _spread_probes, is_gradient=lambda *arguments: True)
