"""A private op's schema, and the two forms of its arguments.

Python passes a `Layout` as one argument, named `layout`. The dispatcher knows no such type, so it
gets the four arguments of `LAYOUT`: the flat form.
"""

from collections.abc import Sequence
from typing import Any

from .._core.types import Layout

LAYOUT = "Tensor? offsets, Tensor? group_ids, Tensor? mask, SymInt? max_group_size"


class Schema:
    def __init__(self, text: str) -> None:
        arguments, self._returns = text.removeprefix("(").split(") -> ")
        pairs = [argument.split() for argument in arguments.split(", ")]
        self._types, self.flat_names = [kind for kind, _ in pairs], [name for _, name in pairs]
        self.names = [x.split()[-1] for x in arguments.replace(LAYOUT, "layout").split(", ")]
        self.layout_at = self.names.index("layout") if LAYOUT in arguments else None
        # Indices in the flat form.
        self.tensors = [i for i, kind in enumerate(self._types) if kind.startswith("Tensor")]
        self.floats = [i for i, kind in enumerate(self._types) if kind.startswith("float")]

    def flatten(self, given: Sequence[Any]) -> Sequence[Any]:
        at = self.layout_at
        return given if at is None else (*given[:at], *given[at], *given[at + 1 :])

    def text(self, floats_as_tensors: bool) -> str:
        arguments = (
            f"{'Tensor' if floats_as_tensors and i in self.floats else kind} {self.flat_names[i]}"
            for i, kind in enumerate(self._types)
        )
        return f"({', '.join(arguments)}) -> {self._returns}"

    def by_name(self, flat: Sequence[Any]) -> dict[str, Any]:
        if (at := self.layout_at) is not None:
            flat = (*flat[:at], Layout(*flat[at : at + 4]), *flat[at + 4 :])
        return dict(zip(self.names, flat, strict=True))
