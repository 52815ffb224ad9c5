"""Rules for torch.vmap. Each takes the op, then what torch.library.register_vmap passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[..., tuple[Any, Any]]


def one_by_one(op: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """For results that depend on a whole batch, which must not mix with its neighbours."""
    if info.batch_size == 0:
        raise ValueError("vmap over a dimension of size 0 is not supported for this function")
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        op(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs))
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def _with_leading(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def as_more_rows(op: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """For ops along the last dimension of tensors of one shape."""
    pairs = zip(arguments, dims, strict=True)
    return op(
        *(_with_leading(x, d, info.batch_size) if torch.is_tensor(x) else x for x, d in pairs)
    ), 0


def as_more_groups(op: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """For ops on independent groups: a dense batch only gains a leading dimension."""
    batched = []
    for parameter, x, dim in zip(op._schema.arguments, arguments, dims, strict=True):
        if parameter.name in ("rewards", "mask", "grad") and x is not None:
            x = _with_leading(x, dim, info.batch_size)
        elif isinstance(dim, int) or (parameter.name in ("offsets", "group_ids") and x is not None):
            return one_by_one(op, info, dims, *arguments)
        batched.append(x)
    return op(*batched), 0


def elementwise(op: Any, info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """For an op whose results have the shapes of its first argument's tensors."""
    return op(*arguments), dims[0]
