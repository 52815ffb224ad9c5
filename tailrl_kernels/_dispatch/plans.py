"""Remembers what a public function's checks came to, so that a like call checks nothing twice.

The checks read no tensor's contents or strides. So they depend on the call's signature alone: each
tensor's type, shape, device and need of a gradient, and the value of every other argument. Most
functions then hand their tensors to one private op, and return its result. The first call with a
signature is watched, and if it did just that, later ones go straight to the op's body:

    tailrl_advantage(x, mask=m)  ->  harmonic_rank(x, Layout(mask=m), 0.0, True, False, True)

Any other call, such as one that converts a tensor or reshapes the result, runs as it is written.
A plan holds no tensor of the caller's, and the kernels check the values of every call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.constants import is_constant
from .._core.types import PLAIN_ROWS, Layout
from . import shortcut

_MOST_PLANS = 256  # Of each function.


class OpCall(NamedTuple):
    """A call of a private op that skipped the dispatcher."""

    run: Callable[..., Any]
    arguments: Sequence[Any]
    result: Any
    is_differentiable: bool


# By thread, the op calls of the public call that is being watched. It is nearly always empty.
watched: dict[int, list[OpCall]] = {}


def note(call: OpCall) -> None:
    """Adds an op call to this thread's list, if it has one."""
    watched.get(get_ident(), []).append(call)


@dataclass(frozen=True, slots=True)
class Plan:
    """An op call, whose arguments are picked from: the caller's, the constants, and the layout."""

    run: Callable[..., Any]
    constants: tuple[Any, ...]
    pick_layout: Callable[[tuple[Any, ...]], Any] | None
    pick_arguments: Callable[[tuple[Any, ...]], Any]
    is_differentiable: bool


def _plan(inputs: tuple[Any, ...], calls: list[OpCall], result: Any) -> Plan | None:
    """Returns what repeats a watched call on other inputs, or None if no single op call does."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    places = {id(x): i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
    if len(calls) != 1 or calls[0].result is not result or len(places) < len(tensors):
        return None
    run, arguments, _, is_differentiable = calls[0]
    constants: list[Any] = []

    def place_of(value: Any) -> int:
        if type(value) is Layout and value is not PLAIN_ROWS:
            return -1
        if id(value) in places:
            return places[id(value)]
        constants.append(value)
        return len(inputs) + len(constants) - 1

    pick_arguments = itemgetter(*map(place_of, arguments))
    layouts = (x for x in arguments if type(x) is Layout and x is not PLAIN_ROWS)
    pick_layout = next((itemgetter(*map(place_of, layout)) for layout in layouts), None)
    if any(isinstance(x, Tensor) and not is_constant(x) for x in constants):
        return None
    return Plan(run, tuple(constants), pick_layout, pick_arguments, is_differentiable)


def planned(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Returns ``run(given, named)``, which does what ``function(*given, **named)`` would."""
    plans: dict[bytes | None, Plan | None] = {}

    def watch(signature: bytes, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Runs the function, and stores a plan for calls like this one."""
        calls = watched[get_ident()] = []
        try:
            result = function(*given, **named)
        finally:
            watched.pop(get_ident(), None)
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[signature] = _plan((*given, *named.values()), calls, result)
        return result

    def run(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if is_dynamo_compiling():  # It may start to trace at any frame.
            return function(*given, **named)
        signature = shortcut.signature_of(given, named)
        plan = plans.get(signature)
        if plan is None:
            is_new = signature is not None and signature not in plans
            return watch(signature, given, named) if is_new else function(*given, **named)
        inputs = (*given, *named.values()) if named else given
        if shortcut.op_calls and plan.is_differentiable and shortcut.has_tangent(inputs):
            return function(*given, **named)
        values = inputs + plan.constants
        if plan.pick_layout is not None:
            values += (Layout._make(plan.pick_layout(values)),)
        return plan.run(*plan.pick_arguments(values))

    return run
