"""A private op's schema, from its annotations, and the two forms of its arguments.

Python passes a `Layout` as one argument, named `layout`. The dispatcher knows no such type, so it
gets the layout's four fields: the flat form.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

from .._core.types import PLAIN_ROWS, Layout

_TYPES: dict[Any, str] = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}


def _text(kind: Any) -> str:
    """Returns a Python annotation as a type of PyTorch's schemas."""
    if kind in _TYPES:
        return _TYPES[kind]
    if get_origin(kind) is tuple:
        return f"({', '.join(map(_text, get_args(kind)))})"
    return _text(get_args(kind)[0]) + ("[]" if get_origin(kind) is list else "?")


class Schema:
    """The names and types of an op's arguments, in both forms."""

    def __init__(self, annotations: dict[str, Any]) -> None:
        flat: dict[str, Any] = {}
        for name, kind in annotations.items():
            flat |= get_type_hints(Layout) if kind is Layout else {name: kind}
        self._returns = _text(flat.pop("return"))
        self._types = [*map(_text, flat.values())]
        self.flat_names = list(flat)
        self.names = [name for name in annotations if name != "return"]
        self.layout_at = self.names.index("layout") if "layout" in self.names else None
        # Indices in the flat form.
        self.tensors = [i for i, kind in enumerate(self._types) if kind.startswith("Tensor")]
        self.floats = [i for i, kind in enumerate(self._types) if kind.startswith("float")]
        tensor_names = {self.flat_names[i] for i in self.tensors}
        first, *others = (i for i, name in enumerate(self.names) if name in tensor_names)
        self._pick = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))

    def tensors_among(self, given: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        """Returns a call's tensors, those of its layout too. Absent ones may be there as None."""
        tensors = self._pick(given)
        at = self.layout_at
        return tensors if at is None or given[at] is PLAIN_ROWS else tensors + given[at][:3]

    def flatten(self, given: Sequence[Any]) -> Sequence[Any]:
        """Returns the arguments in the flat form."""
        at = self.layout_at
        return given if at is None else (*given[:at], *given[at], *given[at + 1 :])

    def text(self, floats_as_tensors: bool) -> str:
        """Returns the schema as torch.library defines it, without the op's name."""
        arguments = (
            f"{'Tensor' if floats_as_tensors and i in self.floats else kind} {self.flat_names[i]}"
            for i, kind in enumerate(self._types)
        )
        return f"({', '.join(arguments)}) -> {self._returns}"

    def unflatten(self, flat: Sequence[Any]) -> Sequence[Any]:
        """Returns flat arguments with the layout as one again."""
        at = self.layout_at
        return flat if at is None else (*flat[:at], Layout(*flat[at : at + 4]), *flat[at + 4 :])

    def by_name(self, flat: Sequence[Any]) -> dict[str, Any]:
        """Returns the same by name."""
        return dict(zip(self.names, self.unflatten(flat)))  # noqa: B905 (strict is slow)
