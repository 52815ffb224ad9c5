"""The checks of the steps of `normalize_advantages` and `combine_rewards`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...._core.types import Combination, Layout
from ... import cpu
from ..runtime.comparison import largest
from ..runtime.first_use import Check
from ..runtime.launch import BLOCK
from ..runtime.probes import SPARE, MadeUpBatch, Probe, batches, rows

_WEIGHTS = 1.0, -0.5, 2.0, 0.25, 1.5  # For more functions than a tile takes at once.
_FAINT = 1e-290  # The kernels take float64 values this small for subnormal.


def _scales_from(totals: Tensor) -> Sequence[Tensor]:
    """Returns the scales to compare.

    Back ends that agree may split one sum into different limbs.
    """
    return cpu.inverse_scales(totals, 3, False)[0].prod(1).unbind()


def _blocks(dtype: torch.dtype, mask: Tensor | None) -> Iterator[tuple[MadeUpBatch, Tensor]]:
    """Yields batches with whole blocks of values, one of them all zeros, and then a part of one."""
    turns = 2 if dtype is torch.float64 else 1
    for batch in rows(6, 2 * BLOCK + SPARE, is_masked=mask is not None, turns=turns):
        values = batch.values(dtype).masked_fill(batch.group == 0, 0)
        yield batch, values * _FAINT if batch.turn == 1 else values


def _square_probes(values: Tensor, mask: Tensor | None) -> Iterator[Probe]:
    """Yields calls on `_blocks`."""
    for batch, made_up in _blocks(values.dtype, mask):
        yield batch.probe(made_up, batch.layout.mask)


SQUARE_TOTALS = Check("normalize_advantages", _square_probes, _scales_from)


def _inverse_scale_probes(totals: Tensor, limbs: int) -> Iterator[Probe]:
    """Yields calls on the totals of ordinary, faint, bad and zero values."""
    made = list(_blocks(torch.float64, None))
    totals = torch.cat([cpu.square_totals(values, None, False)[0] for _, values in made])
    of_zeros = cpu.square_totals(torch.zeros(3), None, False)[0]
    for limbs in (3, 4):
        yield made[0][0].probe(torch.cat([totals, of_zeros]), limbs)


INVERSE_SCALES = Check(
    "the scale of a batch", _inverse_scale_probes, lambda scales: scales.flatten().unbind()
)


def _rescale_probes(values: Tensor, mask: Tensor | None, scales: Tensor) -> Iterator[Probe]:
    """Yields calls on `_blocks`, each with its own scale."""
    for batch, made_up in _blocks(values.dtype, mask):
        totals = cpu.square_totals(made_up, batch.layout.mask, False)[0]
        yield batch.probe(made_up, batch.layout.mask, cpu.inverse_scales(totals, 3, False)[0])


RESCALE = Check("normalize_advantages", _rescale_probes)


def _functions(
    batch: MadeUpBatch, rewards: Tensor, present: Tensor | None
) -> tuple[Tensor, Layout, Tensor | None]:
    """Returns the rewards of several functions, of which one never varies; the layout; and
    `present`.
    """
    columns = [batch.values(rewards.dtype) for _ in _WEIGHTS[1:]]
    made_up = torch.stack([torch.ones_like(columns[0]), *columns], -1)
    if present is not None:
        is_scored = batch.noise() < 0.9
        present = torch.stack([is_scored & (batch.noise() < 0.8) for _ in _WEIGHTS], -1)
    return made_up, batch.layout, present


def _deviation_probes(rewards: Tensor, layout: Layout, present: Tensor | None) -> Iterator[Probe]:
    """Yields calls in the caller's layout."""
    for batch in batches(rewards.shape[:-1], layout):
        yield batch.probe(*_functions(batch, rewards, present))


DEVIATION_TOTALS = Check("combine_rewards", _deviation_probes, _scales_from)


def _combination_probes(
    rewards: Tensor, layout: Layout, present: Tensor | None, how: Combination
) -> Iterator[Probe]:
    """Yields calls in the caller's layout, centred and not."""
    for batch in batches(rewards.shape[:-1], layout, turns=2):
        functions = _functions(batch, rewards, present)
        scales = cpu.inverse_scales(cpu.deviation_totals(*functions, False)[0], 4, False)[0]
        weights = torch.tensor(_WEIGHTS, dtype=torch.float64)
        yield batch.probe(*functions, Combination(scales, weights, center=batch.turn == 0))


COMBINE = Check(
    "combine_rewards",
    _combination_probes,
    term_size=lambda rewards, layout, present, how: largest(how.weights) / 1000,
)
