"""The one list of estimators with their traits, and the ways to name one of your own."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from .._core.names import suggestion
from .._ops import baselines, rank
from .._ops.weights import rank_advantage
from ..objectives import Objective, _parse

AdvantageFunction = Callable[..., Tensor]


class Traits(NamedTuple):
    """What is known of an estimator. The defaults claim nothing, as for a user's own function.

    Attributes:
        least_group: The fewest rollouts that a group must have.
        is_centred: A group's advantages add up to 0, so a group of one gets none.
        ignores_shifts: A constant that is added to a group's rewards changes nothing.
        takes_negative_rewards: False if they are bad values.
        is_baseline: It is a multiple of (reward - mean), as the trainers' own estimators are.
        divides_by_spread: Its advantages have GRPO's scale.
    """

    least_group: int = 1
    is_centred: bool = False
    ignores_shifts: bool = False
    takes_negative_rewards: bool = True
    is_baseline: bool = False
    divides_by_spread: bool = False


_CENTRED = Traits(is_centred=True, ignores_shifts=True)
_BASELINE = _CENTRED._replace(is_baseline=True)
# With the default options. `traits_of` allows for the others.
_BUILT_IN: dict[str, tuple[AdvantageFunction, Traits]] = {
    "tailrl": (rank.tailrl_advantage, _CENTRED),
    "pkpo": (rank.pkpo_advantage, Traits()),
    "maxrl": (baselines.maxrl_advantage, Traits(is_centred=True, takes_negative_rewards=False)),
    "grpo": (baselines.grpo_advantage, _BASELINE._replace(divides_by_spread=True)),
    "rloo": (baselines.rloo_advantage, _BASELINE),
    "reinforce": (baselines.reinforce_advantage, _BASELINE),
}
_TRAITS = (*_BUILT_IN.values(), (rank_advantage, _CENTRED))

ESTIMATORS: Mapping[str, AdvantageFunction] = MappingProxyType(
    {name: function for name, (function, _) in _BUILT_IN.items()}
)


def _default_traits(function: Callable[..., Any]) -> Traits | None:
    """Returns the traits of one of this library's functions, or of a partial of one."""
    plain = getattr(function, "func", function)
    return next((traits for ours, traits in _TRAITS if ours is plain), None)


def is_ours(function: Callable[..., Any]) -> bool:
    """Whether it is this library's, and so is known to compute each group by itself."""
    return _default_traits(function) is not None


def objective_of(function: partial[Any]) -> Objective | None:
    """Returns the objective that is bound to `rank_advantage`, if one is."""
    weights = function.keywords.get("weights")
    return weights if isinstance(weights, Objective) else None


def traits_of(function: partial[Any]) -> Traits:
    """Returns what is known of an estimator with the options that are bound to it."""
    traits = _default_traits(function)
    options = function.keywords
    if traits is None:
        return Traits()
    if not options.get("center", True):
        traits = traits._replace(is_centred=False, ignores_shifts=False)
    objective = objective_of(function)
    least_group = options.get("k", 1) if objective is None else objective._fewest
    return traits._replace(least_group=least_group)


def _import(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"estimator {path!r} could not be imported: {error}") from error


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether a function can be given this keyword argument."""
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def describe(value: Any) -> str:
    """Returns a setting as text, in words that are the same in every process and run."""
    if isinstance(value, partial):
        options = (f"{name}={describe(option)}" for name, option in sorted(value.keywords.items()))
        return f"{describe(value.func)}({', '.join([*map(describe, value.args), *options])})"
    if callable(value) and not isinstance(value, Objective):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}.{named.__qualname__}"
    return repr(value.tolist() if isinstance(value, Tensor) else value)


def resolve(estimator: str | Callable[..., Tensor]) -> AdvantageFunction:
    """Returns a function ``(rewards, *, group_ids, mask, ...)``, from text or a callable.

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
