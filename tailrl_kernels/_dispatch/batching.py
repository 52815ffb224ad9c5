"""Rules for torch.vmap. Each returns the op's results, and their batched dimensions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .schema import Schema


class BatchedCall(NamedTuple):
    """A call under vmap, with its arguments in the flat form."""

    op: Any
    size: int
    arguments: dict[str, Any]
    dims: dict[str, Any]  # The batched dimension of each argument, or None.

    def is_batched(self, name: str) -> bool:
        """Whether vmap maps over this argument."""
        return isinstance(self.dims[name], int)

    def run_sample(self, i: int) -> Any:
        """Runs the op on the i-th sample alone."""
        pairs = self.arguments.items()
        return self.op(*(x.select(self.dims[k], i) if self.is_batched(k) else x for k, x in pairs))

    def run_with_leading(self, names: tuple[str, ...]) -> Any:
        """Runs the op once, with the samples as a first dimension of the named tensors."""

        def moved(x: Tensor, dim: int | None) -> Tensor:
            return x.expand(self.size, *x.shape) if dim is None else x.movedim(dim, 0)

        pairs = self.arguments.items()
        return self.op(
            *(moved(x, self.dims[k]) if k in names and x is not None else x for k, x in pairs)
        )


Rule = Callable[[BatchedCall], tuple[Any, Any]]


def for_op(rule: Rule, op: Any, schema: Schema) -> Callable[..., tuple[Any, Any]]:
    """Returns the rule in the form that torch.library.register_vmap takes."""

    def run(info: Any, dims: tuple[Any, ...], *flat: Any) -> tuple[Any, Any]:
        named = (dict(zip(schema.flat_names, x, strict=True)) for x in (flat, dims))
        return rule(BatchedCall(op, info.batch_size, *named))

    return run


def one_by_one(call: BatchedCall) -> tuple[Any, Any]:
    """Runs each sample by itself, and stacks the results.

    This is for results that depend on a whole batch, which must not mix with its neighbours.
    """
    if call.size == 0:
        raise ValueError("vmap over a dimension of size 0 is not supported for this function")
    results = [call.run_sample(i) for i in range(call.size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def as_more_rows(*tensors: str) -> Rule:
    """Returns a rule that makes the samples further rows of these tensors.

    This is for an op along their last dimension, whose other dimensions line up.
    """
    return lambda call: (call.run_with_leading(tensors), 0)


def as_more_groups(*per_rollout: str) -> Rule:
    """Returns a rule that makes the samples further groups, for an op on independent groups.

    In a dense batch, these tensors and the mask gain a dimension. Other batches run one by one.
    """
    names = (*per_rollout, "mask")

    def rule(call: BatchedCall) -> tuple[Any, Any]:
        is_dense = call.arguments["offsets"] is None and call.arguments["group_ids"] is None
        if is_dense and not any(call.is_batched(k) for k in call.dims if k not in names):
            return call.run_with_leading(names), 0
        return one_by_one(call)

    return rule
