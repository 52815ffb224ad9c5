"""The hypergeometric distribution, elementwise and to nearly all of float64's digits.

Differences of lgamma lose five digits at 5,000 rollouts. So, as in Loader's saddle-point method
(2000), each log x! is split into x log x - x, half of log 2 pi x, and a small remainder. The large
parts are then cancelled against each other before anything is rounded.
"""

import math

import torch
from torch import Tensor

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_SERIES_FROM = 16


def _remainder(x: Tensor) -> Tensor:
    """Returns what Stirling's formula leaves of log x!, and 0 for 0."""
    is_zero = x == 0
    x = x.clamp(min=1)
    y = 1 / (x * x)
    series = (1 / 12 - y * (1 / 360 - y * (1 / 1260 - y * (1 / 1680 - y / 1188)))) / x
    direct = torch.lgamma(x + 1) - (x + 0.5) * x.log() + x - _HALF_LOG_2PI
    return torch.where(x < _SERIES_FROM, direct, series).masked_fill(is_zero, 0)


def log_probability(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Returns the log of the chance that a + c draws take a of a + b items, and c of c + d others.

    The counts are float64. It is -inf where one is negative.
    """
    cells = torch.stack(torch.broadcast_tensors(a, b, c, d))
    is_possible = (cells >= 0).all(0)
    cells = cells.where(is_possible, 0)
    a, b, c, d = cells
    margins = torch.stack([a + b, c + d, a + c, b + d])
    below = torch.cat([cells, (a + b + c + d)[None]])  # The factorials of the denominator.
    roots = (margins > 0).sum(0) - (below > 0).sum(0)
    remainders = _remainder(margins).sum(0) - _remainder(below).sum(0)
    margins, below = margins.clamp(min=1), below.clamp(min=1)

    # A cell exceeds its expectation, row * column / total, by +-(ad - bc) / total.
    (top, bottom, left, right) = margins
    excess = a * d - b * c
    shares = torch.stack([top * left, -top * right, -bottom * left, bottom * right])
    deviance = torch.special.xlog1py(cells, excess / shares).sum(0)
    over, under = margins.prod(0), below.prod(0)
    log_ratio = torch.where(
        2 * over > under, ((over - under) / under).log1p(), (over / under).log()
    )
    result = log_ratio / 2 + roots.double() * _HALF_LOG_2PI + remainders - deviance
    return result.where(is_possible, -math.inf)
