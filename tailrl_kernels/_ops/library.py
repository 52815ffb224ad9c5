"""Registration with torch.ops.

A public function is also the body of the public op of its name, so the two cannot differ. It checks
its arguments and calls a private op, which runs a back end and is opaque to torch.compile.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._core import arguments, forks
from .._core.bad_values import GroupError
from .._core.types import Layout
from . import batching, shortcut

public_library = torch.library.Library("tailrl_kernels", "DEF")
private_library = torch.library.Library("tailrl_kernels_private", "DEF")

# The closing arguments of every public group op.
GROUP_KEYWORDS = (
    "Tensor? offsets=None, Tensor? group_ids=None, Tensor? mask=None, int? max_group_size=None, "
    "bool validate=True"
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_COMPLIANT = [torch.Tag.pt2_compliant_tag]
_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    bool: "bool",
    str: "str",
    int: "SymInt",
    int | None: "SymInt?",
    list[int]: "SymInt[]",
    float: "float",
    list[float]: "float[]",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    tuple[Tensor, Tensor, Tensor, Tensor]: "(Tensor, Tensor, Tensor, Tensor)",
}


if torch.__version__ >= "2.12":
    is_exporting = torch.compiler.is_exporting
else:

    def is_exporting() -> bool:
        """In torch 2.11, the public function is also true under torch.compile."""
        return torch.compiler._is_exporting_flag


def _as_op_argument(name: str, value: Any, values: Tensor) -> Any:
    if name == "group_ids" and value is not None and not isinstance(value, Tensor):
        return arguments.group_ids(value, values)
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def _as_constant(default: Any) -> Any:
    """With dynamic=True even a default is a symbol, and so would count as a schedule."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return (
        tuple(map(guard_scalar, default)) if isinstance(default, tuple) else guard_scalar(default)
    )


def _naming_shortages(function: Callable[..., Result]) -> Callable[..., Result]:
    """Running out of memory keeps its type of error, and says which call it was."""

    @wraps(function)
    def call(*given: Any, **named: Any) -> Result:
        try:
            return function(*given, **named)
        except (MemoryError, RuntimeError) as error:
            is_torchs = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
            if not (is_torchs or type(error) is MemoryError):
                raise
            values = next(x for x in (*given, *named.values()) if isinstance(x, Tensor))
            raise type(error)(
                f"{function.__name__} ran out of memory on {values.numel():,} values of "
                f"{values.dtype}, of shape {tuple(values.shape)}: {error}"
            ) from error

    return call


def public_op(
    *schemas: str, exported: Callable[..., Any] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function as an op. A schema that starts with ``.name`` is an overload.

    torch.export records the op, since private ones may change. `exported` replaces that call where
    the function takes something that the op does not.
    """

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name, body = function.__name__, forks.on_one_thread(_naming_shortages(function))
        for schema in schemas:
            public_library.define(name + schema, tags=_COMPLIANT)
            for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
                public_library.impl(name + schema.partition("(")[0], body, key)
        op = exported or getattr(torch.ops.tailrl_kernels, name)
        parameters = inspect.signature(function).parameters
        names, returns = list(parameters), function.__annotations__["return"]
        floats = {
            k: p.default for k, p in parameters.items() if isinstance(p.default, float | tuple)
        }

        @wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            if is_exporting():
                named |= zip(names, given, strict=False)
                result = op(**{k: _as_op_argument(k, v, named[names[0]]) for k, v in named.items()})
                return returns(*result) if isinstance(result, tuple) else result
            if torch.compiler.is_compiling():
                defaults = {k: _as_constant(v) for k, v in floats.items() if k not in named}
                return function(*given, **defaults, **named)
            try:
                return body(*given, **named)
            except GroupError as error:
                raise error.in_terms_of(named.get("group_ids")) from None

        # torch.compile caches by code object, and allows each only a few entries.
        own: Any = call
        own.__code__ = own.__code__.replace(co_name=name)
        return call

    return register


def _is_scheduled(value: Any) -> bool:
    """Whether torch.compile has found that a float option changes from call to call."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    numbers = value if isinstance(value, list) else [value]
    return not all(has_static_value(number) for number in numbers)


def _as_tensor(value: Any) -> Tensor:
    """A product is one of the few uses of a symbolic float that do not recompile for its value."""
    one = torch.ones((), dtype=torch.float64, device="cpu")
    if not isinstance(value, list):
        return one * value
    return torch.stack([one * number for number in value]) if value else one.new_empty(0)


class PrivateOp(Generic[Arguments, Result]):
    """A function behind the dispatcher. Its annotations give the schema; a Layout is spelled out.

    The last argument is `validate`. The op has three variants. A CUDA graph may hold the default
    one only: `waiting` waits for the device, and `scheduled` reads its floats from CPU tensors.
    """

    def __init__(
        self,
        function: Callable[Arguments, Result],
        fake: Callable[..., Any],
        batch: batching.Rule = batching.one_by_one,
        has_a_row_per_group: bool = False,
        suffix: str = "",
    ) -> None:
        kinds = dict(function.__annotations__)
        returns, self.name = _TYPES[kinds.pop("return")], function.__name__ + suffix
        self._has_layout, self._has_a_row_per_group = "layout" in kinds, has_a_row_per_group
        if self._has_layout:
            (first, kind), (second, _), *rest = kinds.items()
            assert second == "layout"
            kinds = {first: kind, **Layout.__annotations__, **dict(rest)}
        self._floats = [i for i, kind in enumerate(kinds.values()) if kind in (float, list[float])]
        self._tensors = [i for i, kind in enumerate(kinds.values()) if "Tensor" in _TYPES[kind]]
        self._function = function

        self.run = forks.on_one_thread(partial(self._with_layout, function))
        self.variants: dict[str, Any] = {}
        for variant in ("default", "waiting", "scheduled"):
            types = [_TYPES[kind] for kind in kinds.values()]
            if variant == "scheduled":
                types = ["Tensor" if i in self._floats else kind for i, kind in enumerate(types)]
            name = self.name if variant == "default" else f"{self.name}_{variant}"
            parameters = ", ".join(f"{kind} {key}" for kind, key in zip(types, kinds, strict=True))
            tags = _COMPLIANT + [torch.Tag.cudagraph_unsafe] * (variant != "default")
            private_library.define(f"{name}({parameters}) -> {returns}", tags=tags)
            op = getattr(torch.ops.tailrl_kernels_private, name).default
            run = self._run_scheduled if variant == "scheduled" else self.run
            private_library.impl(op, run, "CompositeExplicitAutograd")
            torch.library.register_fake(op, partial(self._with_layout, fake), lib=private_library)
            torch.library.register_vmap(op, partial(batch, op), lib=private_library)
            self.variants[variant] = op
        self._default, self._waiting, self._scheduled = self.variants.values()

    def _with_layout(self, function: Callable[..., Any], *flat: Any) -> Any:
        if self._has_layout:
            return function(flat[0], Layout(*flat[1:5]), *flat[5:])
        return function(*flat)

    def _run_scheduled(self, *flat: Any) -> Any:
        return self.run(*(x.tolist() if i in self._floats else x for i, x in enumerate(flat)))

    def __call__(self, *given: Arguments.args, **_: Arguments.kwargs) -> Result:
        """Arguments are positional."""
        flat: Sequence[Any] = (given[0], *given[1], *given[2:]) if self._has_layout else given  # type: ignore[misc]
        if not torch.compiler.is_dynamo_compiling():
            if not forks.is_forked and shortcut.is_plain(flat, self._tensors):
                return self._function(*given, **_)
        elif any(_is_scheduled(flat[i]) for i in self._floats):
            return self._scheduled(
                *(_as_tensor(x) if i in self._floats else x for i, x in enumerate(flat))
            )
        # The number of distinct ids is the shape of a result per group.
        if flat[-1] or (self._has_a_row_per_group and flat[2] is not None):
            return self._waiting(*flat)
        return self._default(*flat)


def constant_op(
    fake: Callable[..., Any], **options: Any
) -> Callable[[Callable[Arguments, Result]], PrivateOp[Arguments, Result]]:
    """Makes a private op whose results carry no gradient. Callers detach its inputs."""

    def register(function: Callable[Arguments, Result]) -> PrivateOp[Arguments, Result]:
        op = PrivateOp(function, fake, **options)
        for variant in op.variants.values():
            private_library.impl(variant, torch.library.fallthrough_kernel, "Autograd")
        return op

    return register
