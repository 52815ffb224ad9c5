"""The checks of RLCPR's rewards, and of the functions of entropies."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...._core.types import GateOptions, Layout
from ..runtime.batch import WIDEST
from ..runtime.first_use import Check
from ..runtime.launch import BLOCK
from ..runtime.probes import SPARE, Probe, batches, cast, rows, scale_of

# Integer lengths of one digit in the selection, of two that still fit 16 bits, and of more.
_LONGEST = 8000, 60_000, 2**40
_QUANTILES = 0.0, 0.3, 0.7


def _reward_probes(
    posteriors: Tensor, lengths: Tensor, base: Tensor | None, layout: Layout, options: GateOptions
) -> Iterator[Probe]:
    """Yields calls in which each group in turn is penalised, spared for its range, and for its
    length.
    """
    for batch in batches(posteriors.shape, layout, turns=3, bad_turns=2, keeps_small=True):
        kind = (batch.group + batch.turn) % 3
        is_spread, is_short = kind == 1, kind == 2
        chances = torch.where(is_spread, batch.noise(), 0.75 + batch.noise() / 8)
        longest = _LONGEST[0]
        if not lengths.is_floating_point():
            longest = min(_LONGEST[batch.turn], scale_of(lengths.dtype))
        sizes = longest * (0.4 * batch.fractions() + torch.where(is_short, 0, 0.6))

        own_chances, own_lengths = cast(chances, posteriors.dtype), cast(sizes, lengths.dtype)
        own_base = None if base is None else batch.poison(cast(batch.noise(), base.dtype))
        if batch.turn == 2:  # A bad base poisons its group alone, so it has a turn without these.
            own_chances, own_lengths = batch.poison(own_chances), batch.poison(own_lengths)

        # The length quantile falls among the short rollouts, or between them and the long ones.
        short = int((is_short & batch.is_kept).sum())
        kept = int(batch.is_kept.sum())
        place = max(short - 0.5, 0) * (0.7 if batch.turn == 0 else 1)
        given = (options.length_threshold, longest // 2), (options.range_threshold, 0.25)
        thresholds = [None if x is None else torch.tensor(at, dtype=x.dtype) for x, at in given]
        made_up = GateOptions(min(place / (kept - 1), 1.0), 0.9, 1.5, *thresholds)
        yield batch.probe(own_chances, own_lengths, own_base, batch.layout, made_up)


REWARDS = Check("rlcpr_rewards", _reward_probes)


def _entropy_probes(dtype: torch.dtype, size: int, *options: Sequence[float]) -> Iterator[Probe]:
    """Yields calls with `size` entropies, good and then bad."""
    for batch in rows(size, 1):
        yield batch.probe(batch.values(dtype, is_signed=False).view(-1), *options)


def _cdf_probes(entropies: Tensor) -> Iterator[Probe]:
    """Yields calls that need merging only if the caller's did. One run of prompts needs none."""
    size = WIDEST.value - SPARE if len(entropies) <= WIDEST.value else 2 * BLOCK + SPARE
    return _entropy_probes(entropies.dtype, size)


ENTROPY_CDF = Check("entropy_cdf", _cdf_probes)
ENTROPY_BINS = Check(
    "entropy_bins",
    lambda entropies, quantiles: _entropy_probes(entropies.dtype, 2 * BLOCK + SPARE, _QUANTILES),
)
RETENTION = Check(
    "retention_probabilities",
    lambda entropies, quantiles, filter_rates: _entropy_probes(
        entropies.dtype, 2 * BLOCK + SPARE, _QUANTILES, (0.9, 0.0, 0.3, 0.7)
    ),
)
