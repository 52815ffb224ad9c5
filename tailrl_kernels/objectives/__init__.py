"""Say what to optimise, and get the weights that ``rank_advantage`` needs for it.

An objective is the expected value of a statistic of k independent rollouts of a prompt, such as the
best of them. Its advantages give an unbiased gradient from any group of more than k rollouts.

>>> from tailrl_kernels import objectives, rank_advantage
>>> objective = objectives.best_of(1) + 0.5 * objectives.best_of(2)
>>> rank_advantage(torch.tensor([0.0, 1.0, 3.0, 7.0]), objective)
tensor([-1.4167, -1.0833, -0.0833,  2.5833])
"""

import ast
import math
import operator
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import arguments as check
from .._core.limits import LARGEST_FLOAT32, LONGEST_OBJECTIVE
from ._hypergeometric import log_probability

__all__ = [
    "Objective",
    "best_of",
    "bottom_mean",
    "order_statistic",
    "tailrl",
    "top_mean",
    "worst_of",
]

_VERSION = 1  # Of a pickle.
_RANKS_AT_ONCE = 16
_SHORT_ROW = 128


def _is_readable(values: Tensor) -> bool:
    """Whether a tensor's values can be read without a wait or a break in a traced graph."""
    return values.is_cpu and type(values) is Tensor and not torch.compiler.is_compiling()


class _Statistic(NamedTuple):
    """The mean of the `first`-th best to the `last`-th best of k."""

    text: str
    first: int
    last: int
    k: int

    def fewest(self) -> int:
        """Returns the smallest group that it can be estimated from."""
        return self.k + 1

    def weights(self, s: Tensor, others: Tensor) -> Tensor:
        """Returns the weight of a gap with s survivors, in a group of `others` + 1.

        That is the chance that the s-th best of the others is drawn, and then has one of those
        ranks.
        """
        total = torch.zeros_like(s)
        k = self.k
        if self.last - self.first > _SHORT_ROW and _is_readable(s) and not (others >= k).any():
            return total + math.nan
        for first in range(self.first, self.last + 1, _RANKS_AT_ONCE):
            end = min(first + _RANKS_AT_ONCE, self.last + 1)
            t = torch.arange(first, end, dtype=s.dtype, device=s.device).view(-1, *[1] * s.dim())
            total = total + log_probability(t - 1, s - t, k - t, others - s - (k - t)).exp().sum(0)
        weights = total * (k / (self.last - self.first + 1)) / others
        return weights.where(others >= k, math.nan)

    def row(self, s: Tensor) -> Tensor:
        """Returns `weights` for s from 1 to n, in a time that does not grow with the number of
        ranks.

        Given that the s-th best is drawn, its rank is at most t unless the t-th best of the other
        k - 1 comes before it. That is a running sum of one order statistic's weights.
        """
        (_, first, last, k) = self
        others = torch.full_like(s, len(s) - 1)
        if len(s) <= max(_SHORT_ROW, k) or first == last:
            return self.weights(s, others) if len(s) > k else s * math.nan
        if last - first + 1 == k:
            chances = torch.ones_like(s)
        else:
            t = last if first == 1 else first - 1
            each = _Statistic("", t, t, k - 1).weights(s, others - 1)
            chances = each.flip(0).cumsum(0).flip(0) if first == 1 else pad(each, (1, -1)).cumsum(0)
        return (chances * (k / (last - first + 1)) / others).where(s <= others, 0)


class _Truncated(NamedTuple):
    """TailRL's series, up to an order."""

    text: str
    order: int

    def fewest(self) -> int:
        """Returns the smallest group that it can be estimated from."""
        return 1

    def weights(self, s: Tensor, others: Tensor) -> Tensor:
        """Returns 1 / s, times the chance that `order` draws take at least one of the best s."""
        order = others.clamp(max=self.order)
        return -log_probability(torch.zeros_like(s), s, order, others - s - order).expm1() / s

    def row(self, s: Tensor) -> Tensor:
        """Returns `weights` for s from 1 to n."""
        return self.weights(s, torch.full_like(s, len(s) - 1))


class Objective:
    """A weighted sum of statistics, as this module's functions make. It never changes.

    Objectives add, subtract, and multiply or divide by numbers. `repr` gives the text that the
    adapters take in a config. Called as ``objective(survivors, n)``, it is a weight function.

    Args:
        terms: Private. Make objectives with :func:`best_of` and the other functions.
    """

    # Up to torch 2.11, Dynamo hashes a blank instance when it traces code that makes an objective.
    _terms: tuple[tuple[float, _Statistic | _Truncated], ...] = ()

    def __init__(self, terms: tuple[tuple[float, _Statistic | _Truncated], ...]) -> None:
        self._terms = terms

    @property
    def _fewest(self) -> int:
        """The smallest group that it can be estimated from."""
        return max([1] + [term.fewest() for factor, term in self._terms if factor != 0])

    @cached_property
    def _spelt_out(self) -> tuple[str, list[float]]:
        """The texts and factors of the terms that count, for an op, which takes no objects."""
        terms = [(term.text, factor) for factor, term in self._terms if factor != 0]
        return ";".join(text for text, _ in terms), [factor for _, factor in terms]

    def __call__(self, survivors: Tensor, n: Tensor) -> Tensor:
        s, others = torch.broadcast_tensors(survivors.double(), n.double() - 1)
        total = torch.zeros_like(s)
        for factor, term in self._terms:
            if factor != 0:
                total = total + factor * term.weights(s, others)
        return total

    def __add__(self, other: Any) -> "Objective":
        if isinstance(other, Objective):
            return Objective(self._terms + other._terms)
        return self if type(other) is int and other == 0 else NotImplemented  # As sum() starts.

    __radd__ = __add__

    def __mul__(self, number: float) -> "Objective":
        if isinstance(number, bool) or not isinstance(number, Real):
            return NotImplemented
        bounds = -LARGEST_FLOAT32, LARGEST_FLOAT32
        name = "an objective's factor"
        terms = [(check.number(name, f * float(number), *bounds), t) for f, t in self._terms]
        return Objective(tuple(terms))

    __rmul__ = __mul__

    def __truediv__(self, number: float) -> "Objective":
        return self * (1 / number) if isinstance(number, Real) else NotImplemented

    def __neg__(self) -> "Objective":
        return self * -1

    def __sub__(self, other: "Objective") -> "Objective":
        return self + -other if isinstance(other, Objective) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objective) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(self._terms)

    def __repr__(self) -> str:
        text = ""
        for factor, term in self._terms:
            times = "" if abs(factor) == 1 else f"{repr(abs(factor)).removesuffix('.0')} * "
            plus, minus = (" + ", " - ") if text else ("", "-")
            text += f"{minus if factor < 0 else plus}{times}{term.text}"
        return text

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "terms": [(f, term.text) for f, term in self._terms]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _VERSION:
            raise ValueError(
                f"this objective has version {state['version']!r}; this release reads {_VERSION}"
            )
        self._terms = tuple((f, _parse(text)._terms[0][1]) for f, text in state["terms"])


def _statistic(text: str, first: int, last: int, k: int) -> Objective:
    """Returns the objective that is one `_Statistic`."""
    return Objective(((1.0, _Statistic(text, first, last, k)),))


def best_of(k: int) -> Objective:
    """The best of k rollouts: Pass@k on 0/1 rewards, and the mean reward for k = 1.

    Args:
        k: How many rollouts. Groups need at least k + 1.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    k = check.integer("k", k, 1)
    return _statistic(f"best_of({k})", 1, 1, k)


def worst_of(k: int) -> Objective:
    """The worst of k rollouts: on 0/1 rewards, the chance that all k succeed.

    Args:
        k: How many rollouts. Groups need at least k + 1.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    k = check.integer("k", k, 1)
    return _statistic(f"worst_of({k})", k, k, k)


def top_mean(m: int, k: int) -> Objective:
    """The mean of the best m of k rollouts.

    Args:
        m: How many count, from 1 to k.
        k: How many rollouts. Groups need at least k + 1.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    k = check.integer("k", k, 1)
    m = check.integer("m", m, 1, k)
    return _statistic(f"top_mean({m}, {k})", 1, m, k)


def bottom_mean(m: int, k: int) -> Objective:
    """The mean of the worst m of k rollouts, which approaches CVaR at level m / k as k grows.

    Args:
        m: How many count, from 1 to k.
        k: How many rollouts. Groups need at least k + 1.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    k = check.integer("k", k, 1)
    m = check.integer("m", m, 1, k)
    return _statistic(f"bottom_mean({m}, {k})", k - m + 1, k, k)


def order_statistic(t: int, k: int) -> Objective:
    """The t-th best of k rollouts. ``order_statistic(2, 3)`` is the median of three.

    Args:
        t: The rank, from 1 for the best to k for the worst.
        k: How many rollouts. Groups need at least k + 1.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    k = check.integer("k", k, 1)
    t = check.integer("t", t, 1, k)
    return _statistic(f"order_statistic({t}, {k})", t, t, k)


def tailrl(order: int) -> Objective:
    """The sum of ``best_of(k) / k`` for k up to `order`: from the mean reward at 1, up to TailRL.

    Args:
        order: The last k. In a group of N, an order above N - 1 counts as N - 1, which is
            ``tailrl_advantage``.

    Returns:
        The objective, for ``rank_advantage`` or an adapter's ``estimator``.
    """
    order = check.integer("order", order, 1)
    return Objective(((1.0, _Truncated(f"tailrl({order})", order)),))


_FUNCTIONS: dict[str, Callable[..., Objective]] = {
    f.__name__: f for f in (best_of, worst_of, top_mean, bottom_mean, order_statistic, tailrl)
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def _read(node: ast.expr) -> Any:
    """Evaluates a node of an objective's text, which may hold only numbers, arithmetic and
    objectives.
    """
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_read(left), _read(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_read(operand))
        case ast.Call(
            ast.Name(name) | ast.Attribute(ast.Name("objectives"), name), given, named
        ) if name in _FUNCTIONS:
            return _FUNCTIONS[name](
                *map(_read, given), **{str(k.arg): _read(k.value) for k in named}
            )
    raise ValueError(
        f"{ast.unparse(node)!r} is not a number, a sum, a product or one of {', '.join(_FUNCTIONS)}"
    )


def _parse(text: str) -> Objective:
    """Returns the objective for a config's text, which can call nothing but the functions above."""
    if len(text) > LONGEST_OBJECTIVE:
        raise ValueError(
            f"an objective's text may have at most {LONGEST_OBJECTIVE:,} characters, "
            f"got {len(text):,}"
        )
    try:
        result = _read(ast.parse(text.strip(), mode="eval").body)
    except (RecursionError, MemoryError):  # Python's parser raises either.
        raise ValueError(f"estimator {text!r:.60}... is nested too deeply") from None
    except (SyntaxError, TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"estimator {text!r} is not an objective: {error}") from None
    if not isinstance(result, Objective):
        raise ValueError(f"estimator {text!r} is not an objective, but a number")
    return result
