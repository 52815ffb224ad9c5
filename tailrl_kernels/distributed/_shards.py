"""Checks the ranks' shards against each other, and joins them where nothing less will do.

Everything travels in tensor collectives. The first is on a device that the group alone decides, and
the rest on the shards' own, if all ranks have theirs on the same kind.
"""

import hashlib
import json
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._core import arguments as check
from .._core.bad_values import PlacedError, layout_fault
from .._core.collectives import device_for, gather, kinds_of_device
from .._core.types import Layout
from .._pipeline.registry import describe

Result = TypeVar("Result")

PER_ROLLOUT = (
    "rewards",
    "advantages",
    "posteriors",
    "lengths",
    "base_rewards",
    "mask",
    "group_ids",
)
_HEADER_BYTES = 4096
_SHOWN = 250  # Characters of a description. JSON may take 12 bytes for each.


def _as_bytes(values: Tensor) -> Tensor:
    """Returns a tensor's bytes.

    It copies, since a single row counts as contiguous with any stride, which a view refuses.
    """
    return (
        values.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )


def _encode(value: Any, device: torch.device) -> Tensor:
    """Returns a value as the bytes of its JSON, for a collective."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)


def _decode(data: Tensor) -> Any:
    """Undoes `_encode`. Zeros at the end are padding."""
    return json.loads(data.cpu().numpy().tobytes().rstrip(b"\0"))


def plain_labels(labels: Any) -> list[str | int]:
    """Group ids as Python's own strings and integers, which print alike on every rank."""
    return [str.__str__(label) if isinstance(label, str) else int(label) for label in labels]


def _in_brief(value: Any) -> str:
    """Describes a value in a limited number of characters, with a hash if it is cut."""
    text = describe(value)
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _option(value: Any) -> Any:
    """Returns an option in a form in which equal numbers of any type are described alike."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else value.tolist()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _failure(error: Exception) -> dict[str, Any]:
    """Describes an error, so that every rank can raise it."""
    described: dict[str, Any] = {"is_type_error": isinstance(error, TypeError)}
    if isinstance(error, PlacedError) and error.counts in (*PER_ROLLOUT, "groups"):
        half = _SHOWN // 2
        place = error.before[:half], error.index, error.after[:half], error.counts
        return described | {"error": place}
    return described | {"error": str(error)[:_SHOWN] or type(error).__name__}


def _may_overlap(ranges: list[Any]) -> bool:
    """Whether two ranks' ranges of ids overlap. Labels have no range, and so always may."""
    return None in ranges or any(a[1] >= b[0] for a, b in pairwise(sorted(ranges)))


class Shards:
    """What the ranks know of each other's shards.

    Every rank makes one at the same time, and all raise if one rank's arguments are bad.

    Attributes:
        are_apart: Whether every group lies within one rank. `own_result` is then what `compute`
            gave for this rank's shard.
        is_broken: Whether a rank has bad offsets or a group above `max_group_size`, without
            validation. That poisons the whole batch, so `arguments` then has bad offsets on all.
    """

    def __init__(
        self,
        function: Any,
        arguments: dict[str, Any],
        compute: Callable[..., Any],
        group: dist.ProcessGroup | None,
        has_functions: bool = False,
        has_groups: bool = True,
    ) -> None:
        """Exchanges the shards' descriptions, and checks that they fit together.

        With `has_functions`, the values have a last dimension of reward functions.
        """
        self._has_functions = has_functions
        self._has_groups = has_groups
        self.group = group
        self._rank = dist.get_rank(group)
        if self._rank < 0:
            raise ValueError(
                f"rank {dist.get_rank()} is not in process_group; only its members may call"
            )
        self._values = next(iter(arguments.values()))
        local = self._values.device if isinstance(self._values, Tensor) else None
        self.device = device_for(group, local)
        self.own_result: Any = None
        self._pieces: dict[str, Tensor] = {}
        self._headers: list[dict[str, Any]] = []
        self._headers = self._exchange(lambda: self._describe(function, arguments, compute))
        kinds = {header["device"] for header in self._headers}
        if len(kinds) == 1 and kinds <= set(kinds_of_device(group)):
            self.device = self._values.device

        everyone = dict(enumerate(self._headers))
        filled = {rank: header for rank, header in everyone.items() if header["rows"]}
        for key, headers in (("options", everyone), ("columns", filled), ("offsets", filled)):
            first = min(headers, default=0)
            for rank, header in headers.items():
                if header[key] != headers[first][key]:
                    raise ValueError(
                        f"ranks disagree on their {key}: rank {first} has {headers[first][key]}, "
                        f"rank {rank} {header[key]}"
                    )
        if len({header["label_type"] for header in filled.values()}) > 1:
            types = (f"{header['label_type']} on rank {rank}" for rank, header in filled.items())
            raise TypeError(
                f"group_ids must be all strings or all integers, got {', '.join(types)}"
            )
        self.columns: dict[str, Any] = next(iter((filled or everyone).values()))["columns"]
        self.are_apart = all(header["is_apart"] for header in filled.values())
        ranges = {rank: header["ids"] for rank, header in filled.items()}
        self.has_ids = "group_ids" in self.columns and bool(filled)
        self.others_id_ranges = [local for rank, local in ranges.items() if rank != self._rank]
        self.may_share_ids = self.has_ids and _may_overlap(list(ranges.values()))
        self.is_broken = any(header["is_broken"] for header in self._headers)
        if self.is_broken:
            self.arguments["offsets"] = self._values.new_ones(1, dtype=torch.int64)
            self.are_apart, self.own_result = True, compute(**self.arguments)

    def _exchange(self, describe_own: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns every rank's description. If one rank cannot make its own, all raise."""
        try:
            header = describe_own()
        except Exception as error:  # Raising now would leave the other ranks waiting.
            header = _failure(error)
        encoded = _encode(header, self.device)
        rows = gather(
            torch.nn.functional.pad(encoded, (0, _HEADER_BYTES - len(encoded))), self.group
        )
        headers = [_decode(data) for data in rows.cpu()]
        for rank, header in enumerate(headers):
            message = header.get("error")
            if isinstance(message, list):  # Its place counts from the start of the joined batch.
                before, (first, *rest), after, counts = message
                key = "groups" if counts == "groups" else "rows"
                first += sum(earlier[key] for earlier in (self._headers or headers)[:rank])
                message = PlacedError.at(before, (first, *rest), after, counts)
            if message is not None:
                kind = TypeError if header["is_type_error"] else ValueError
                raise kind(f"on rank {rank}: {message}")
        return headers

    def together(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on every rank, and raises on all if it fails on one.

        Any work between collectives needs this, since it may fail if only for lack of memory.
        """
        failure: Exception | None = None
        try:
            result = work()
        except Exception as error:
            failure = error

        def describe_own() -> dict[str, Any]:
            return {} if failure is None else _failure(failure)

        if self.any_rank(failure is not None):
            self._exchange(describe_own)
        return result

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """Returns the sum, or another reduction, over all ranks. It may overwrite `values`."""
        moved = values.to(self.device)
        dist.all_reduce(moved, operation, self.group)
        return moved.to(values.device)

    def add_up(self, count: Callable[[], Tensor], length: int) -> Tensor:
        """Returns the sum over all ranks of ``count()``, an int64 vector of this length.

        It is `together` and `reduce` in one collective: a last entry counts the ranks that failed.
        """
        totals = torch.zeros(length + 1, dtype=torch.int64, device=self.device)
        failure: dict[str, Any] = {}
        try:
            totals[:length] = count()
        except Exception as error:
            failure = _failure(error)
            totals[length] = 1
        if self.reduce(totals)[length]:
            self._exchange(lambda: failure)
        return totals[:length]

    def any_rank(self, flag: bool) -> bool:
        """Whether any rank passes True."""
        return bool(self.reduce(torch.tensor([int(flag)], device=self.device)))

    def _describe(
        self, function: Any, arguments: dict[str, Any], compute: Callable[..., Any]
    ) -> dict[str, Any]:
        """Checks this rank's arguments, and returns what the others must know of them.

        It checks all that joining would hide, such as a mask that is too long on one rank.
        """
        values = check.values(next(iter(arguments)), self._values)
        given = {key: value for key, value in arguments.items() if value is not None}
        self._options = {k: v for k, v in given.items() if k not in (*PER_ROLLOUT, "offsets")}
        groups = Layout(given.get("offsets"), given.get("group_ids"), given.get("mask"))
        if self._has_functions:
            layout = check.several_rewards(values, given.get("weights"), groups)[2]
        else:
            layout = check.layout(values, *groups)
        is_broken = False
        if layout.offsets is not None:
            bound = given.get("max_group_size")
            bound = None if bound is None else check.integer("max_group_size", bound, 0)
            fault = layout_fault(layout._replace(max_group_size=bound), len(values))
            if fault and given.get("validate", True):
                raise fault
            is_broken = fault is not None
        columns: dict[str, Any] = {}
        label_type = None
        for key in (key for key in PER_ROLLOUT if key in given):
            column = given[key]
            if key == "group_ids" and not isinstance(column, Tensor):
                labels = plain_labels(column)
                label_type = type(labels[0]).__name__ if labels else None
                self._pieces[key] = _encode(labels, self.device)
                columns[key] = "labels"
                continue
            if key not in ("group_ids", "mask"):
                check.values_like(key, column, values)
            given[key] = self._pieces[key] = column.detach()
            columns[key] = [str(column.dtype).removeprefix("torch."), *column.shape[1:]]
        self.arguments = given
        self.layout = layout

        is_apart = layout.offsets is not None or values.dim() > 1 + self._has_functions
        is_apart |= not self._has_groups
        if is_apart or len(values) == 0:
            self.own_result = compute(**given)
        has_range = isinstance(given.get("group_ids"), Tensor) and len(values) > 0
        options = {key: _option(value) for key, value in sorted(self._options.items())}
        return {
            "options": _in_brief(
                {"function": describe(function)} | {k: describe(v) for k, v in options.items()}
            ),
            "columns": columns,
            "label_type": label_type,
            "device": values.device.type,
            "offsets": layout.offsets is not None,
            "ids": [*map(int, layout.group_ids.aminmax())] if has_range else None,  # type: ignore[union-attr]
            "rows": len(values),
            "groups": len(values) if layout.offsets is None else len(layout.offsets) - 1,
            "is_apart": is_apart,
            "is_broken": is_broken,
            "bytes": {key: piece.nbytes for key, piece in self._pieces.items()},
        }

    def own_arguments(self) -> dict[str, Any]:
        """Returns this rank's arguments, with ids as a tensor.

        An empty shard takes the others' types.
        """
        if len(self._values):
            return self.arguments | {"group_ids": self.layout.group_ids}
        empty = dict(self._options)
        for key, kind in self.columns.items():
            dtype, *shape = ["int64"] if key == "group_ids" else kind
            empty[key] = self._values.new_empty((0, *shape), dtype=getattr(torch, dtype))
        return empty

    def join(self) -> dict[str, Any]:
        """Gathers the shards, which must have no offsets, and returns the arguments for the whole
        batch.
        """
        columns = self.columns
        sizes = [[h["bytes"][key] if h["rows"] else 0 for key in columns] for h in self._headers]

        def pack() -> tuple[Tensor, Tensor]:
            rows = torch.zeros(
                len(sizes) + 1, max(map(sum, sizes)), dtype=torch.uint8, device=self.device
            )
            if any(sizes[self._rank]):
                rows[-1, : sum(sizes[self._rank])] = torch.cat(
                    [_as_bytes(self._pieces[key]).to(self.device) for key in columns]
                )
            return rows[:-1], rows[-1]

        rows, packed = self.together(pack)
        dist.all_gather(list(rows), packed, self.group)
        by_rank = [
            row[: sum(lengths)].split(lengths)
            for row, lengths in zip(rows, sizes, strict=True)
            if any(lengths)
        ]
        joined = dict(self._options)
        for (key, kind), pieces in zip(columns.items(), zip(*by_rank, strict=True), strict=True):
            if kind == "labels":
                joined[key] = [label for piece in pieces for label in _decode(piece)]
            else:
                dtype, *shape = kind
                flat = torch.cat(pieces).view(getattr(torch, dtype))
                joined[key] = flat.view(-1, *shape).to(self._values.device)
        return joined

    def own_part(self, whole: Tensor) -> Tensor:
        """Returns this rank's rows of a result for the whole batch."""
        start = sum(header["rows"] for header in self._headers[: self._rank])
        shape = self._values.shape[: self._values.dim() - self._has_functions]
        return whole[start : start + len(self._values)].reshape(shape).clone()
