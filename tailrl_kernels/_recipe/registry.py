"""The one list of estimators, and the ways to name one of your own."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor

from .._core.names import suggestion
from .._ops import baselines, rank
from .._ops.weights import rank_advantage
from ..objectives import Objective, _parse

Estimator = Callable[..., Tensor]

ESTIMATORS: Mapping[str, Estimator] = MappingProxyType(
    {
        "tailrl": rank.tailrl_advantage,
        "pkpo": rank.pkpo_advantage,
        "maxrl": baselines.maxrl_advantage,
        "grpo": baselines.grpo_advantage,
        "rloo": baselines.rloo_advantage,
        "reinforce": baselines.reinforce_advantage,
    }
)


def _import(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"estimator {path!r} could not be imported: {error}") from error


def is_ours(function: Callable[..., Any]) -> bool:
    """Then, with or without its options, it is known to compute each group by itself."""
    return getattr(function, "func", function) in (*ESTIMATORS.values(), rank_advantage)


def takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def describe(value: Any) -> str:
    """A setting, in words that are the same in every process and run."""
    if isinstance(value, partial):
        options = (f"{name}={describe(option)}" for name, option in sorted(value.keywords.items()))
        return f"{describe(value.func)}({', '.join([*map(describe, value.args), *options])})"
    if callable(value) and not isinstance(value, Objective):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}.{named.__qualname__}"
    return repr(value.tolist() if isinstance(value, Tensor) else value)


def resolve(estimator: str | Callable[..., Tensor]) -> Estimator:
    """A function ``(rewards, *, group_ids, mask, ...)``, from text or a callable.

    Text is a name, an objective or an import path.
    A callable that needs two positional arguments and takes no `group_ids` by name is a weight
    function for `rank_advantage`.
    """
    if isinstance(estimator, str):
        if estimator in ESTIMATORS:
            return ESTIMATORS[estimator]
        if "(" in estimator:
            return partial(rank_advantage, weights=_parse(estimator))
        if "." not in estimator and ":" not in estimator:
            raise ValueError(
                f"estimator must be one of {', '.join(ESTIMATORS)}, an objective such as "
                f"'best_of(4)', an import path or a callable, got {estimator!r}"
                f"{suggestion(estimator, ESTIMATORS)}"
            )
        estimator = _import(estimator)
    if not callable(estimator):
        raise TypeError(f"estimator must be a name or a callable, got {type(estimator).__name__}")
    parameters = inspect.signature(estimator).parameters
    needed = [
        p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty
    ]
    if len(needed) == 2 and "group_ids" not in parameters:
        return partial(rank_advantage, weights=estimator)
    if not (takes(estimator, "group_ids") and takes(estimator, "mask")):
        raise TypeError(
            "estimator must be a function weights(survivors, n), or an advantage function that "
            f"takes group_ids and mask, got one with the signature {inspect.signature(estimator)}"
        )
    return estimator
