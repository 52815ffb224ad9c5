"""The public ops of torch.ops.tailrl_kernels.

A public function is also the body of the public op of its name, so the two cannot differ. It checks
its arguments and calls private ops. It never branches on a tensor's contents or strides, and never
changes an op's result in place: plans.py relies on both.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core import arguments, forks
from .._core.bad_values import GroupError
from .._core.docstrings import with_shared_arguments
from .internals import as_constant, is_exporting
from .plans import planned
from .shortcut import op_calls

public_library = torch.library.Library("tailrl_kernels", "DEF")

# The closing arguments of every public group op.
GROUP_KEYWORDS = (
    "Tensor? offsets=None, Tensor? group_ids=None, Tensor? mask=None, int? max_group_size=None, "
    "bool validate=True"
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _as_op_argument(name: str, value: Any, values: Tensor) -> Any:
    """Returns an argument in a form that the dispatcher takes, for torch.export."""
    if name == "group_ids" and value is not None and not isinstance(value, Tensor):
        return arguments.group_ids(value, values)
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _as_constant(default: Any) -> Any:
    """Returns a float default, or a tuple of them, as a constant of the graph.

    With dynamic=True even a default is a symbol, and so would count as a schedule.
    """
    return tuple(map(as_constant, default)) if isinstance(default, tuple) else as_constant(default)


def _name_a_shortage(error: Exception, name: str, *given: Any) -> None:
    """If the error is a lack of memory, raises one of its type that says which call it was."""
    is_torchs = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
    if is_torchs or type(error) is MemoryError:
        values = next(x for x in given if isinstance(x, Tensor))
        raise type(error)(
            f"{name} ran out of memory on {values.numel():,} values of {values.dtype}, of shape "
            f"{tuple(values.shape)}: {error}"
        ) from error


def public_op(
    *schemas: str, exported: Callable[..., Any] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function as an op. A schema that starts with ``.name`` is an overload.

    torch.export records the op, since private ones may change. `exported` replaces that call where
    the function takes something that the op does not.
    """

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = function.__name__
        run = planned(function)
        fork_safe = forks.on_one_thread(function)

        def body(*given: Any, **named: Any) -> Result:
            """Runs when the op is called through torch.ops."""
            op_calls.append(None)
            try:
                return fork_safe(*given, **named) if forks.is_forked else run(given, named)
            except (MemoryError, RuntimeError) as error:
                _name_a_shortage(error, name, *given, *named.values())
                raise
            finally:
                op_calls.pop()

        for schema in schemas:
            public_library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
            for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
                public_library.impl(name + schema.partition("(")[0], body, key)
        op = exported or getattr(torch.ops.tailrl_kernels, name)
        parameters = inspect.signature(function).parameters
        names = list(parameters)
        returns = function.__annotations__["return"]
        floats = {
            k: p.default for k, p in parameters.items() if isinstance(p.default, float | tuple)
        }

        @wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            """Runs when the Python function is called."""
            if is_exporting():
                named = {**named, **{names[i]: value for i, value in enumerate(given)}}
                result = op(**{k: _as_op_argument(k, v, named[names[0]]) for k, v in named.items()})
                return returns(*result) if isinstance(result, tuple) else result
            if is_compiling():
                defaults = {k: _as_constant(v) for k, v in floats.items() if k not in named}
                return function(*given, **defaults, **named)
            try:
                return fork_safe(*given, **named) if forks.is_forked else run(given, named)
            except GroupError as error:
                raise error.in_terms_of(named.get("group_ids")) from None
            except (MemoryError, RuntimeError) as error:
                _name_a_shortage(error, name, *given, *named.values())
                raise

        # torch.compile caches by code object, and allows each only a few entries.
        wrapper: Any = call
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        call.__module__ = "tailrl_kernels"  # Pickles and checkpoints name it by this.
        return with_shared_arguments(call)

    return register
