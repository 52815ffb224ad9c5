"""Caches the tables of objectives, which never change, up to a number of bytes.

Each term's weights are cached too, so a schedule, with new factors at each step, only adds them.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from .._core import tables
from .._core.types import WeightTable
from . import Objective, _parse

Sizes = range | tuple[int, ...]  # A range is from 1, and holds only short rows.
Place = tuple[torch.device, int | None]
_HOST: Place = torch.device("cpu"), 0
_OVERHEAD = 1024  # Bytes of a tensor beside its data.


class _Cache:
    """A cache of tensors with `room` bytes.

    It drops what was used longest ago, but never the newest.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._lock = Lock()
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable | None, make: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the cached value, or else ``make(*arguments)``.

        Without a key, nothing is cached.
        """
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            pass
        value = make(*arguments)
        size = sum(x.nbytes + _OVERHEAD for x in (value if isinstance(value, tuple) else [value]))
        with self._lock:
            if key is not None and key not in self._items:
                self._items[key] = (value, size)
                self._room = self._room - size
            while self._room < 0 and len(self._items) > 1:
                self._room += self._items.popitem(last=False)[1][1]
        return value


_terms, _tables = _Cache(2**27), _Cache(2**26)
_term = lru_cache(4096)(lambda text: _parse(text)._terms[0][1])


def _weights(text: str, sizes: range | int, device: torch.device) -> Tensor:
    """Returns one term's row for a size of group, or its rows for a range of sizes."""
    if isinstance(sizes, int):
        return _term(text).row(torch.arange(1, sizes + 1, dtype=torch.float64, device=device))
    survivors, n = tables.entries(torch.arange(1, sizes.stop, device=device), sum(sizes))
    return _term(text).weights(survivors, n - 1) if _term(text).fewest() in sizes else n * math.nan


def rows(texts: str, factors: list[float], sizes: Sizes, place: Place) -> tuple[Tensor, Tensor]:
    """Returns an objective's weights for groups of these sizes, and their `table_sizes`."""
    device = place[0]
    parts = [sizes] if isinstance(sizes, range) else sizes
    total = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
    for text, factor in zip(texts.split(";"), factors, strict=False):
        keys = (None if place[1] is None else (text, part, place) for part in parts)
        term_rows = [
            _terms.get(k, _weights, text, p, device) for k, p in zip(keys, parts, strict=True)
        ]
        total += factor * torch.cat([total[:0], *term_rows])
    if isinstance(sizes, range):
        return total, torch.arange(1, sizes.stop, device=device)
    if len(sizes) == 1:  # With no copy from the host.
        return total, torch.full((1,), sizes[0], device=device)
    return total, torch.tensor(sizes, dtype=torch.int64, device=device)


def place_of(rewards: Tensor) -> Place:
    """Returns the device and stream on which a table for these rewards is cached.

    A table belongs to the stream that made it. A CUDA graph makes its own, and so has None.
    """
    if not rewards.is_cuda:
        return _HOST
    if torch.cuda.is_current_stream_capturing():
        return rewards.device, None
    return rewards.device, torch.cuda.current_stream(rewards.device).cuda_stream


def _indexed(texts: str, factors: list[float], sizes: Sizes, place: Place) -> WeightTable:
    return tables.index_rows(*rows(texts, factors, sizes, place), max(sizes, default=0))


def table(texts: str, factors: list[float], sizes: Sizes, place: Place) -> WeightTable:
    """Returns an objective's table for groups of these sizes, from the cache if it is there."""
    key = None if place[1] is None else (texts, sizes, place, *factors)
    return _tables.get(key, _indexed, texts, factors, sizes, place)


def objective(texts: str, factors: list[float]) -> Objective:
    """Rebuilds an objective from its terms' texts, joined by semicolons, and their factors."""
    return Objective(tuple(zip(factors, map(_term, texts.split(";")), strict=False)))
