"""Private ops, which run a back end and are opaque to torch.compile. They may change freely."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import forks
from . import batching, derivatives, fakes, plans
from .derivatives import NO_SECOND_DERIVATIVE, Gradient, Refusal
from .internals import NOT_FOR_CUDA_GRAPHS, is_static
from .schema import Schema
from .shortcut import DIRECT, TRACKED, route_of

_library = torch.library.Library("tailrl_kernels_private", "DEF")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _when_validating(validate: bool, **_: Any) -> bool:
    return validate


def _is_scheduled(value: Any) -> bool:
    """Whether torch.compile has found that a float option changes from call to call."""
    return not all(is_static(x) for x in (value if isinstance(value, list) else [value]))


def _as_tensor(value: Any) -> Tensor:
    """Returns a float, or a list of them, as a CPU tensor.

    It multiplies, since that is one of the few uses of a symbolic float that do not recompile.
    """
    one = torch.ones((), dtype=torch.float64, device="cpu")
    if not isinstance(value, list):
        return one * value
    return torch.stack([one * number for number in value]) if value else one.new_empty(0)


class PrivateOp(Generic[Arguments, Result]):
    """What `private_op` makes of a function. It is called as that function would be.

    A call skips the dispatcher where that would only pass it on. Inside another op, call `body`.

    The dispatcher has it in up to three variants, and a CUDA graph may hold the first only: the
    plain one; `_synchronizing`; and `_scheduled`, which reads its floats from CPU tensors, so that
    a new value each step needs no recompilation.
    """

    def __init__(
        self,
        function: Callable[Arguments, Result],
        schema: Schema,
        fake: Callable[..., Any],
        vmap: batching.Rule,
        gradient: list[Gradient] | Refusal | None,
        synchronizes: Callable[..., bool] | None = None,
    ) -> None:
        synchronizes = synchronizes or (_when_validating if "validate" in schema.names else None)
        self.body = function
        self._schema = schema
        self._synchronizes = synchronizes
        self._record = None
        if gradient is not None:
            self._record = derivatives.recorder(gradient, function.__name__, schema, schema.tensors)
        run: Callable[..., Result] = forks.on_one_thread(function)

        def define(variant: str) -> Any:
            """Registers the variant with this suffix, and returns its op."""
            name = function.__name__ + variant
            floats = schema.floats if variant == "_scheduled" else []
            tags = [torch.Tag.pt2_compliant_tag]
            if variant:
                tags += NOT_FOR_CUDA_GRAPHS
            _library.define(name + schema.text(floats_as_tensors=bool(floats)), tags=tags)
            op = getattr(torch.ops.tailrl_kernels_private, name).default

            def kernel(*flat: Any) -> Result:
                given = [x.tolist() if i in floats else x for i, x in enumerate(flat)]
                return run(*schema.unflatten(given))

            _library.impl(op, kernel, "CompositeExplicitAutograd")
            torch.library.register_fake(op, lambda *x: fake(**schema.by_name(x)), lib=_library)
            torch.library.register_vmap(op, batching.for_op(vmap, op, schema), lib=_library)
            if gradient is None:
                _library.impl(op, torch.library.fallthrough_kernel, "Autograd")
            else:
                inputs = [*schema.tensors, *floats]
                record = derivatives.recorder(gradient, name, schema, inputs)
                autograd = derivatives.kernel(record, op, inputs)
                _library.impl(op, autograd, "Autograd", with_keyset=True)
            return op

        self._plain = define("")
        self._synchronizing: Any = define("_synchronizing") if synchronizes else None
        self._scheduled: Any = define("_scheduled") if schema.floats else None

    def __call__(self, *given: Arguments.args, **named: Arguments.kwargs) -> Result:
        arguments: Any = given
        if named:
            arguments = (*given, *[named[name] for name in self._schema.names[len(given) :]])
        if is_dynamo_compiling():
            return self._dispatch(arguments)
        is_differentiable = self._record is not None
        route = route_of(self._schema.tensors_among(arguments), is_differentiable)
        run: Any
        if route is DIRECT:
            run = self.body
        elif route is TRACKED and is_differentiable:
            run = self._run_tracked
        else:
            return self._dispatch(arguments)
        result = run(*arguments)
        if plans.watched:
            plans.note(plans.OpCall(run, arguments, result, is_differentiable))
        return result

    def _run_tracked(self, *given: Any) -> Tensor:
        """Runs the body, and records the call for autograd."""
        body: Any = self.body
        assert self._record is not None
        return self._record(partial(body, *given), self._schema.flatten(given))

    def _dispatch(self, given: Sequence[Any]) -> Result:
        """Calls the variant that suits these arguments, through PyTorch's dispatcher."""
        flat = self._schema.flatten(given)
        if self._record is None:
            flat = [x.detach() if isinstance(x, Tensor) else x for x in flat]
        floats = self._schema.floats
        if any(isinstance(flat[i], Tensor) for i in floats):  # The gradient of a scheduled call.
            return self._scheduled(*flat)
        if is_dynamo_compiling() and any(_is_scheduled(flat[i]) for i in floats):
            return self._scheduled(
                *(_as_tensor(x) if i in floats else x for i, x in enumerate(flat))
            )
        if self._synchronizes is not None and self._synchronizes(**self._schema.by_name(flat)):
            return self._synchronizing(*flat)
        return self._plain(*flat)


def private_op(
    *,
    fake: Callable[..., Any],
    vmap: batching.Rule,
    gradient: list[Gradient] | Refusal | None,
    synchronizes: Callable[..., bool] | None = None,
) -> Callable[[Callable[Arguments, Result]], PrivateOp[Arguments, Result]]:
    """Registers an annotated function as an op. The callbacks get its arguments by name.

    Args:
        fake: Returns empty tensors like the results, for tracing and for the meta device.
        vmap: A rule from `batching`.
        gradient: None if the results carry no gradient.
        synchronizes: Tells whether a call synchronises with the GPU; by default, if it validates.
    """
    return lambda function: PrivateOp(
        function, Schema(function.__annotations__), fake, vmap, gradient, synchronizes
    )


def fused_in_rewards(function: Callable[..., Tensor]) -> PrivateOp[..., Tensor]:
    """Registers ``function(rewards, layout, ..., validate, grad=None)`` and its backward op.

    It has a result per rollout. Given the incoming `grad`, it returns the gradient in the rewards.
    """

    def fake(rewards: Tensor, **_: Any) -> Tensor:
        return fakes.per_value(rewards)

    def backward(grad: Tensor, *given: Any) -> Tensor:
        return function(*given, validate=False, grad=grad)

    def in_rewards(grad: Tensor, validate: bool, **named: Any) -> Tensor:
        return op(grad, *named.values())

    backward.__name__ = f"{function.__name__}_backward"
    kinds = {name: kind for name, kind in function.__annotations__.items() if name != "grad"}
    schema = Schema({"grad": Tensor} | {k: v for k, v in kinds.items() if k != "validate"})
    vmap = batching.as_more_groups("grad", "rewards")
    op = PrivateOp(backward, schema, fake, vmap, NO_SECOND_DERIVATIVE)
    gradient = Gradient("rewards", in_rewards, jvp=None)
    return PrivateOp(function, Schema(kinds), fake, batching.as_more_groups("rewards"), [gradient])
