"""A user's settings: what the trainer calls them, and how they reach a function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .._core.names import refuse_unknown, suggestion
from .._core.types import Layout
from .._ops.weights import rank_advantage

_SET_BY_THE_ADAPTER = {"posteriors", "lengths", "base_rewards", "validate", *Layout._fields}


class Names(NamedTuple):
    """What a trainer's user calls things, for messages."""

    estimator: str
    group_size: str
    batch_size: str = ""
    batch_scale: str = ""  # The setting, with its value.
    rlcpr: str = ""  # This and the rest are for a trainer that has the length penalty.
    length_limit: str = ""
    posterior_advice: str = ""


def options_of(function: Callable[..., Any], skip: int = 0) -> list[str]:
    """Returns the parameters that can be passed by name, after the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def refuse_unknown_keywords(owner: str, given: Iterable[str], known: list[str]) -> None:
    """Raises Python's TypeError for an unknown keyword, but suggests the nearest known one."""
    unknown = [name for name in given if name not in known]
    if unknown:
        raise TypeError(f"{owner} has no argument {unknown[0]!r}{suggestion(unknown[0], known)}")


def bind(
    function: Callable[..., Any], title: str, options: Mapping[str, Any], *handled: str
) -> partial[Any]:
    """Returns the function with its options bound, but for `handled`, which the caller applies."""
    if not isinstance(options, Mapping):
        raise TypeError(f"the options of {title} must be a mapping, got {options!r}")
    weight_options: list[str] = []
    hidden = _SET_BY_THE_ADAPTER
    if isinstance(function, partial) and function.func is rank_advantage:
        # A weight function's further parameters are options too.
        weights = function.keywords["weights"]
        hidden = hidden | {"weights"}
        weight_options = options_of(weights, 2) if callable(weights) else []
        given = {name: options[name] for name in weight_options if name in options}
        if given:
            function = partial(function, weights=partial(weights, **given))
    known = [name for name in options_of(function, 1) if name not in hidden]
    refuse_unknown(title, options, [*known, *weight_options, *handled], "option")
    parameters = inspect.signature(function).parameters
    for name in known:
        if parameters[name].default is inspect.Parameter.empty and name not in options:
            raise ValueError(f"{title} needs the option {name}")
    # These trainers average over rollouts. A choice that a user's own partial has made stands.
    chosen = {"scale_by_group_size": True} if "scale_by_group_size" in known else {}
    chosen |= function.keywords if isinstance(function, partial) else {}
    return partial(function, **chosen | {k: v for k, v in options.items() if k in known})
