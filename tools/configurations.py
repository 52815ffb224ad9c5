"""Calls that between them launch every Triton kernel at every tile size that is shipped.

Layouts, types and options also specialise a kernel. Each of those appears in some call here, but
not in every combination.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tailrl_kernels._backends import triton as _triton
from tailrl_kernels._backends.triton.rank import FLOAT32_TILES
from tailrl_kernels._backends.triton.schedule import WIDTHS
from tailrl_kernels._core.types import GRPO, Layout

_TAILRL = (0, 0.0, True, False)


def calls() -> dict[str, Callable[[], Any]]:
    flat, mask = torch.zeros(4096), torch.ones(4096, dtype=torch.bool)
    offsets = Layout(offsets=torch.tensor([0, 4096]))
    ids = Layout(group_ids=flat.long(), mask=mask)
    rank, moments, rlcpr = _triton.rank, _triton.moments, _triton.rlcpr
    found: dict[str, Callable[[], Any]] = {
        f"TailRL, dense float32, N = {n}": partial(rank, flat.view(-1, n), None, Layout(), *_TAILRL)
        for n in FLOAT32_TILES
    }
    for dtype in (torch.bfloat16, torch.float16, torch.bool, torch.int16, torch.int32):
        rewards = torch.zeros(4, 6, dtype=dtype)
        found[f"TailRL, dense {str(dtype)[6:]}, N = 6"] = partial(
            rank, rewards, None, Layout(), *_TAILRL
        )
    rows, limit = flat.view(-1, 16), torch.zeros((), dtype=torch.float64)
    quantiles = 0.5, 0.5, 1.0
    masked = Layout(mask=mask.view(-1, 16))
    found |= {
        "TailRL, masked float32, N = 16": partial(rank, rows, None, masked, *_TAILRL),
        "TailRL, dense float32, N = 4096": partial(rank, flat, None, Layout(), *_TAILRL),
        "TailRL with a floor, masked ids": partial(rank, flat, None, ids, 0, 0.1, True, False),
        "TailRL backward, offsets": partial(rank, flat, flat, offsets, *_TAILRL),
        "PKPO, float64 offsets": partial(rank, flat.double(), None, offsets, 4, 0.0, False, False),
        "PKPO backward, N = 16": partial(rank, rows, rows, Layout(), 4, 0.0, False, False),
        "Best-of-k, int64 offsets": partial(_triton.best_of_k, flat.long(), offsets, [1, 2]),
        "mean-based, masked ids": partial(moments, flat, None, ids, GRPO, 0.0, 1.0),
        "mean-based, N = 4096": partial(moments, flat, None, Layout(), GRPO, 0.0, 1.0),
        "mean-based backward, N = 16": partial(
            moments, rows.double(), rows.double(), Layout(), GRPO, 0.0, 1.0
        ),
        "RLCPR, masked ids": partial(rlcpr, flat, flat.long(), None, None, None, ids, *quantiles),
        "RLCPR, given thresholds": partial(
            rlcpr, rows, rows.int(), rows, limit, limit, Layout(), *quantiles
        ),
        "retention": partial(_triton.retention, flat, [0.5], [0.0, 0.5]),
        "bins, many quantiles": partial(_triton.entropy_bins, flat.double(), [0.5] * 20),
    }
    for n in WIDTHS:
        found[f"tokens, T = {n}"] = partial(
            _triton.broadcast, flat[: 4096 // n], flat.long().view(-1, n)
        )
    return found
