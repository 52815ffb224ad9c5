"""Made-up batches that get the same compiled kernels as a caller's batch, and give them all work.

Types, the kind of layout and the classes of group size choose the kernels, so those are kept. Sizes
and values are not: every class gets groups at both its ends, and more than one tile of them.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._core.types import Layout
from . import forecast, pieces, small
from .batch import WIDEST
from .forecast import CLASSES, OVER_16_BITS, OVER_32_BITS, UNSORTED
from .listing import BOUNDS

SPARE = 77  # Added to a size, so that no tile, warp or sector ends where the batch does.
_WIDEST = WIDEST.value
_LARGE_SIZES = _WIDEST + SPARE, 2 * pieces.SHORTEST.value + SPARE  # Of one piece, and of two.
_SMALL_BATCH_SIZES = 1, 2, 3, 5, 13, 70, 128, 300, 600  # A program takes 128 slots at a time.
_LARGE_CLASS = (CLASSES + 1) // 2
# In one all values are equal, and in one none is kept.
_EQUAL_GROUP = 3
_MASKED_GROUP = 4


class Probe(NamedTuple):
    """A made-up call of a launcher."""

    arguments: tuple[Any, ...]  # On the CPU, without the device and `validate`.
    forecast: int  # The traits that the device is to expect.
    surprises: int  # Those that it has besides, which the kernels must report.
    has_result: bool  # Otherwise only its flag is defined.


class _Plan(NamedTuple):
    """A batch's groups."""

    sizes: Sequence[int]
    id_traits: int = 0
    forecast: int = forecast.EVERYTHING
    surprises: int = 0


def scale_of(dtype: torch.dtype) -> int:
    """Returns what a made-up 1 becomes in this type. Integers use their upper bits too."""
    if dtype.is_floating_point or dtype is torch.bool:
        return 1
    return min(torch.iinfo(dtype).max, 2**40)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts made-up values to a type, rounding them for an integer one."""
    return (values if dtype.is_floating_point else values.round()).to(dtype)


class MadeUpBatch:
    """A layout, and values for it. The caller's random numbers stay as they are.

    Attributes:
        turn: Which of its sets of options the launcher is to get.
        has_bad_values: Whether `poison` puts a bad value into every second group.
        has_result: As in a Probe.
        group, slot, is_kept: For each rollout, in the shape of the values.
    """

    def __init__(
        self, like: Layout, plan: _Plan, turn: int, fewest: int, has_empty_groups: bool
    ) -> None:
        self.turn = turn
        self.has_bad_values = False
        self.has_result = True
        self._plan = plan
        self._random = torch.Generator().manual_seed(turn)

        sizes = torch.tensor([max(size, fewest) for size in plan.sizes])
        ends = sizes.cumsum(0)
        group = torch.repeat_interleave(sizes)
        slot = torch.arange(len(group)) - (ends - sizes)[group]
        offsets = ids = None
        if like.is_dense:
            group, slot = group.view(len(sizes), -1), slot.view(len(sizes), -1)
        elif like.offsets is not None:
            empty_group = [0] if has_empty_groups else []
            offsets = torch.cat([torch.tensor([0, *empty_group]), ends])
        else:
            if plan.id_traits & UNSORTED:
                order = torch.randperm(len(group), generator=self._random)
                group, slot = group[order], slot[order]
            step = 2**16 if plan.id_traits & OVER_16_BITS else 1  # Cut short, they would merge.
            ids = (group - len(sizes) // 2) * (2**32 if plan.id_traits & OVER_32_BITS else step)
        self.group = group
        self.slot = slot

        self.is_kept = torch.ones_like(group, dtype=torch.bool)
        if like.mask is not None:
            self.is_kept = (self.noise() < 0.75) | (slot < max(fewest, 1))
            if has_empty_groups:
                self.is_kept &= group != _MASKED_GROUP
        self.layout = Layout(offsets, ids, None if like.mask is None else self.is_kept)

    def noise(self) -> Tensor:
        """Returns a float64 in [0, 1) for each rollout."""
        return torch.rand(self.group.shape, dtype=torch.float64, generator=self._random)

    def fractions(self) -> Tensor:
        """Returns a float64 in [0, 1] for each rollout, with ties and an all-equal group."""
        noise = self.noise()
        tied = torch.where(self.noise() < 0.5, (8 * noise).round() / 8, noise)
        return tied.masked_fill(self.group == _EQUAL_GROUP, 0.75)

    def values(self, dtype: torch.dtype, *, is_signed: bool = True) -> Tensor:
        """Returns rewards or the like, which are negative too where that is allowed."""
        fractions = self.fractions() - (0.375 if is_signed and dtype.is_signed else 0)
        return self.poison(cast(fractions * scale_of(dtype), dtype))

    def gradient(self, like: Tensor | None) -> Tensor | None:
        """Returns a made-up incoming gradient, if the caller passed a real one."""
        return None if like is None else cast(2 * self.noise() - 0.75, like.dtype)

    def poison(self, values: Tensor, bad_integer: int = -1) -> Tensor:
        """Puts NaN where the mask hides it, and the bad values if this batch is to have them."""
        is_bad = (self.group % 2 == 1) & (self.slot == 0) & self.has_bad_values
        if values.is_floating_point():
            bad = torch.tensor([math.nan, math.inf, -math.inf])[self.group % 3].to(values)
            return torch.where(is_bad, bad, values).masked_fill(~self.is_kept, math.nan)
        return values.masked_fill(is_bad, bad_integer) if values.dtype.is_signed else values

    def probe(self, *arguments: Any) -> Probe:
        """Returns a call with these arguments, under this batch's forecast."""
        return Probe(arguments, self._plan.forecast, self._plan.surprises, self.has_result)


def _dense_plans(shape: torch.Size, widest_class: int, keeps_small: bool) -> list[_Plan]:
    """Returns dense batches whose widths get the kernels of the caller's.

    Classes end at powers of two, up to `widest_class`. All wider groups share their kernels.
    """
    if shape[-1] > widest_class:
        widths = sorted({widest_class + SPARE, max(widest_class + SPARE, _LARGE_SIZES[-1])})
    else:
        full = max(1 << (shape[-1] - 1).bit_length(), 4)
        widths = [full * 3 // 4 | 1, full]
    rollouts = math.prod(shape)
    if not keeps_small:
        return [_Plan([width] * (4 * _WIDEST // width + 3)) for width in widths]
    if not small.fits(rollouts, 0):
        return [_Plan([width] * (max(small.SMALL_BATCH, _WIDEST) // width + 3)) for width in widths]
    widths = [min(width, small.SMALL_BATCH) for width in widths]
    return [_Plan([w] * min(4 * _WIDEST // w + 3, small.SMALL_BATCH // w)) for w in widths]


def _sizes_in(classes: int) -> list[int]:
    """Returns sizes of groups: for each class whose bit is set, more than one tile holds."""
    sizes: list[int] = []
    for index, (low, high) in enumerate(zip((0, *BOUNDS.value), BOUNDS.value, strict=False)):
        if classes >> index & 1 and high > _WIDEST:
            sizes += _LARGE_SIZES
        elif classes >> index & 1:
            sizes += islice(cycle([high, low + 1, low + 2, high - 3]), _WIDEST // high + 3)
    return sizes


def _beyond_a_small_batch(sizes: list[int]) -> list[int]:
    """Adds groups until the batch is too large for the single launch."""
    missing = max(small.SMALL_BATCH + 1 - sum(sizes), 0)
    return sizes + [max(sizes)] * math.ceil(missing / max(sizes))


def _listed_plans(rollouts: int, has_ids: bool) -> list[_Plan]:
    """Returns large flat batches that get the kernels which the caller's batch was planned for."""
    planned = forecast.last_planned()
    classes = planned & (CLASSES if rollouts > _WIDEST else CLASSES - _LARGE_CLASS) or 1
    id_traits = planned & ~CLASSES
    sizes = _sizes_in(classes)
    main = _Plan(_beyond_a_small_batch(sizes), id_traits, classes | id_traits)
    plans = [main]
    if classes != _LARGE_CLASS:  # Groups of one size are listed by a shorter way.
        plans.append(main._replace(sizes=_beyond_a_small_batch(sizes[:1] * 3)))

    # The kernels must also report what was not forecast, or it would be left out in silence.
    other_classes = CLASSES - classes
    if other_classes:
        bits = (1 << index for index in range(CLASSES.bit_length()))
        strays = [_sizes_in(bit)[0] for bit in bits if other_classes & bit]
        plans.append(main._replace(sizes=[*plans[-1].sizes, *strays], surprises=other_classes))
    wider = [trait for trait in (UNSORTED, OVER_16_BITS, OVER_32_BITS) if not id_traits & trait]
    if has_ids and wider:
        plans.append(main._replace(id_traits=id_traits | wider[0], surprises=wider[0]))
    return plans


def batches(
    shape: torch.Size,
    layout: Layout,
    *,
    turns: int = 1,
    bad_turns: int = 1,
    fewest: int = 0,
    per_group: bool = False,
    widest_class: int = _WIDEST,
    keeps_small: bool = False,
) -> Iterator[MadeUpBatch]:
    """Yields batches like the one that this thread has just launched, good ones and then bad ones.

    Args:
        shape, layout: The caller's.
        turns: How many sets of options the launcher has for the same kernels.
        bad_turns: How many of those, from the last, also get bad values.
        fewest: The fewest rollouts that a good group keeps, unless it is empty.
        per_group: As in a Schedule. Empty groups then are in a class, and below `fewest`.
        widest_class: The widest dense group with a kernel for its own class of size.
        keeps_small: Whether a dense batch has other kernels if it is small.
    """
    rollouts = math.prod(shape)
    has_ids = layout.group_ids is not None
    groups = rollouts if layout.offsets is None else len(layout.offsets) - 1
    is_small = small.fits(rollouts, groups)
    if layout.is_dense:
        plans = _dense_plans(shape, widest_class, keeps_small)
    elif is_small:
        plans = [_Plan(_SMALL_BATCH_SIZES, UNSORTED | OVER_32_BITS)]
    else:
        plans = _listed_plans(rollouts, has_ids)
    main, *others = plans
    classes = main.forecast & CLASSES
    has_empty_groups = not per_group or (fewest == 0 and classes & 1 == 1)

    for turn in range(turns):
        yield MadeUpBatch(layout, main, turn, fewest, has_empty_groups)
    for turn, plan in zip(cycle(range(turns)), others):
        yield MadeUpBatch(layout, plan, turn, fewest, has_empty_groups and layout.is_dense)
    for turn in range(turns - bad_turns, turns):
        batch = MadeUpBatch(layout, main, turn, 0, has_empty_groups)
        batch.has_bad_values = True
        yield batch

    # Last, a bad layout. Ids can only break a bound, and a bound plans for every class up to it.
    batch = MadeUpBatch(layout, main, 0, fewest, has_empty_groups)
    if batch.layout.offsets is not None:
        batch.layout.offsets[-1] += 1
        # The tiles' kernels write the NaN. Only a call that validates, and so raises, has none.
        batch.has_result = classes != _LARGE_CLASS
        yield batch
    elif has_ids and classes & (classes + 1) == 0:
        batch.layout = batch.layout._replace(max_group_size=max(main.sizes) - 1)
        batch.has_result = per_group or not is_small  # See `Schedule.poison`.
        yield batch


def rows(count: int, width: int, *, is_masked: bool = False, turns: int = 1) -> list[MadeUpBatch]:
    """Returns dense batches of one shape, for kernels that no size chooses.

    The last has bad values.
    """
    like = Layout(mask=torch.empty(0) if is_masked else None)
    plan = _Plan([width] * count)
    made = [MadeUpBatch(like, plan, turn, 0, True) for turn in (*range(turns), 0)]
    made[-1].has_bad_values = True
    return made
