"""Which kernels a large flat batch needs: only the device knows, and asking would be a wait.

So a call that validates expects the traits that its device's recent batches had, and compiles and
launches only what those need. Its kernels note the batch's real traits, which reach the host in the
call's one wait, with the flag for bad values. If there is a new one, the call is made again. No
result depends on the forecast: a group is always computed by the code of its own class.

Traits are bits: one for each class of size in listing.py, and then those of the ids.
"""

import threading
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from ...._core.types import Layout
from .devices import Device
from .listing import BOUNDS, LISTED, STATUS

CLASSES = 2 ** len(BOUNDS.value) - 1
UNSORTED, OVER_16_BITS, OVER_32_BITS = (CLASSES + 1 << i for i in range(3))
EVERYTHING = 2 * OVER_32_BITS - 1


class WrongForecast(Exception):
    """A call launched too few kernels for its batch. It is made again."""


class _Planned(threading.local):
    """The traits that this thread last launched kernels for."""

    traits = EVERYTHING


_planned = _Planned()


def note_planned(traits: int) -> None:
    """Records the traits that this thread is launching kernels for."""
    _planned.traits = traits


def last_planned() -> int:
    """Returns the traits that this thread last launched kernels for. Their probes need them."""
    return _planned.traits


def _bits(flags: list[int]) -> int:
    """Packs flags into an integer, the first as its lowest bit."""
    return sum(1 << i for i, flag in enumerate(flags) if flag)


def _look(layout: Layout, smallest: int) -> int:
    """Finds a batch's traits in PyTorch, which synchronises.

    Groups below `smallest` are left out.
    """
    ids = layout.group_ids
    of_ids = list[Tensor]()
    if ids is None:
        assert layout.offsets is not None
        sizes = layout.offsets.diff()
    else:
        sizes = ids.unique(return_counts=True)[1]
        of_ids = [ids[1:] < ids[:-1], ids != ids.short(), ids != ids.int()]
    lows = smallest - 1, *BOUNDS.value[:-1]
    classes = [
        (sizes > low) & (sizes <= high) for low, high in zip(lows, BOUNDS.value, strict=True)
    ]
    return _bits(torch.stack([flags.any() for flags in classes + of_ids]).tolist())


def expect(device: Device, layout: Layout, smallest: int) -> int:
    """Returns the traits to launch for: those of the recent batches or, at first, of this one."""
    if not device.recent_traits:
        device.recent_traits.append(_look(layout, smallest))
    return reduce(or_, device.recent_traits.copy())


def confirm(
    device: Device, layout: Layout, smallest: int, expected: int, counters: list[int]
) -> None:
    """Raises WrongForecast unless the call, whose counters these are, has covered its batch."""
    found = _bits(counters[LISTED.value : STATUS])
    missed = found & ~expected & (EVERYTHING if (found | expected) & UNSORTED else CLASSES)
    if missed & ~CLASSES:  # The groups were wrong, and so were their classes.
        found = found & ~CLASSES | _look(layout, smallest)
    device.recent_traits.append(found)
    if missed:
        raise WrongForecast
