"""Counts the launches and bytes that PyTorch's own ops would take on a GPU, within our ops too."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_INDEX_BYTES = 8


class TorchOps(TorchDispatchMode):
    """An op is one launch, which reads its inputs and writes its results once. That is a floor."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        if op.namespace == "tailrl_kernels_private":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *given, **named)
        result, name = op(*given, **named), op.__name__
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if op.is_view or "empty" in name:
            return result
        if name.startswith("sort."):  # By radix: a count, the indices, and a pass for each byte.
            size, key = given[0].numel(), given[0].element_size()
            self.launches += 2 + key
            self.bytes += size * (key + _INDEX_BYTES) * (1 + 2 * key)
        else:
            is_fill = name.startswith(("new_", "fill_")) or "_like" in name
            inputs = [] if is_fill else [x for x in tree_leaves(given) if isinstance(x, Tensor)]
            self.launches += 1
            self.bytes += sum(x.nbytes for x in inputs + outputs)
        return result
