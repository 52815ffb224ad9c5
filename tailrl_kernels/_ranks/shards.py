"""Checks the ranks' shards against each other, and joins them where groups may span ranks.

Everything travels in tensor collectives, on the shards' own device.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._api.registry import describe
from .._core import arguments as check
from .._core.bad_values import layout_fault

_PER_ROLLOUT = ("rewards", "posteriors", "lengths", "base_rewards", "mask", "group_ids")
_HEADER_BYTES = 4096
_SHOWN = 250  # Characters of a description. JSON may take 12 bytes for each.


def _as_bytes(values: Tensor) -> Tensor:
    return values.detach().contiguous().view(-1).view(torch.uint8)


def _encode(value: Any, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)


def _decode(data: Tensor) -> Any:
    return json.loads(data.cpu().numpy().tobytes().rstrip(b"\0"))


def _in_brief(value: Any) -> str:
    text = describe(value)
    if len(text) <= _SHOWN:
        return text
    return f"{text[: _SHOWN - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _option(value: Any) -> Any:
    """Equal numbers are described alike, whatever their types."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else value.tolist()
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Shards:
    """Made by every rank at once. It raises on all if one rank's arguments are bad.

    Attributes:
        are_apart: Whether every group lies within one rank. `own_result` is then what `compute`
            gave for this rank's shard.
    """

    def __init__(
        self,
        function: Any,
        arguments: dict[str, Any],
        compute: Callable[..., Any],
        group: dist.ProcessGroup | None,
    ) -> None:
        self.group, self._rank = group, dist.get_rank(group)
        if self._rank < 0:
            raise ValueError(
                f"rank {dist.get_rank()} is not in process_group; only its members may call"
            )
        self._values = next(iter(arguments.values()))
        self.device = self._collective_device()
        self.own_result: Any = None
        self._pieces: dict[str, Tensor] = {}
        try:
            header = self._describe(function, arguments, compute)
        except Exception as error:  # Raising now would leave the other ranks waiting.
            header = {"error": str(error)[:_SHOWN], "is_type_error": isinstance(error, TypeError)}
        own = _encode(header, self.device)
        self._headers = [_decode(data) for data in self._gather(own, _HEADER_BYTES).cpu()]
        for rank, header in enumerate(self._headers):
            if "error" in header:
                kind = TypeError if header["is_type_error"] else ValueError
                raise kind(f"on rank {rank}: {header['error']}")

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
        self.columns: dict[str, Any] = next(iter((filled or everyone).values()))["columns"]
        self.are_apart = all(header["is_apart"] for header in filled.values())

    def _collective_device(self) -> torch.device:
        """The shard's, unless the group cannot use it, or there is no tensor to tell."""
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        if isinstance(self._values, Tensor) and self._values.device.type in kinds:
            return self._values.device
        return torch.device("cpu" if "cpu" in kinds else kinds[0])

    def _describe(
        self, function: Any, arguments: dict[str, Any], compute: Callable[..., Any]
    ) -> dict[str, Any]:
        """Checks all that joining would hide, such as a mask that is too long on one rank."""
        values = check.values(next(iter(arguments)), self._values)
        given = {key: value for key, value in arguments.items() if value is not None}
        self._options = {k: v for k, v in given.items() if k not in (*_PER_ROLLOUT, "offsets")}
        layout = check.layout(
            values, given.get("offsets"), given.get("group_ids"), given.get("mask"), None
        )
        if layout.offsets is not None and (fault := layout_fault(layout, len(values))):
            raise fault
        columns: dict[str, Any] = {}
        for key in (key for key in _PER_ROLLOUT if key in given):
            column = given[key]
            if key == "group_ids" and not isinstance(column, Tensor):
                labels = [x if isinstance(x, str) else int(x) for x in column]
                self._pieces[key], columns[key] = _encode(labels, self.device), "labels"
                continue
            if key != "group_ids":
                check.values_like(key, column, values)
            given[key] = self._pieces[key] = column.detach()
            columns[key] = [str(column.dtype).removeprefix("torch."), *column.shape[1:]]
        self.arguments, self.layout = given, layout

        is_apart = layout.offsets is not None or values.dim() > 1
        if is_apart or len(values) == 0:
            self.own_result = compute(**given)
        options = {key: _option(value) for key, value in sorted(self._options.items())}
        return {
            "options": _in_brief(
                {"function": describe(function)} | {k: describe(v) for k, v in options.items()}
            ),
            "columns": columns,
            "offsets": layout.offsets is not None,
            "rows": len(values),
            "is_apart": is_apart,
            "bytes": {key: piece.nbytes for key, piece in self._pieces.items()},
        }

    def _gather(self, own: Tensor, size: int) -> Tensor:
        """Each rank's bytes, as a row that zeros fill up."""
        rows = own.new_empty(dist.get_world_size(self.group), size)
        dist.all_gather(list(rows), torch.nn.functional.pad(own, (0, size - len(own))), self.group)
        return rows

    def join(self) -> dict[str, Any]:
        """The arguments for the whole batch, in one collective."""
        sizes = [
            [h["bytes"][key] if h["rows"] else 0 for key in self.columns] for h in self._headers
        ]
        has_rows = self._headers[self._rank]["rows"] > 0
        own = [_as_bytes(self._pieces[key]).to(self.device) for key in self.columns if has_rows]
        rows = self._gather(
            torch.cat([torch.empty(0, dtype=torch.uint8, device=self.device), *own]),
            max(map(sum, sizes)),
        )
        by_rank = [
            row[: sum(own)].split(own) for row, own in zip(rows, sizes, strict=True) if any(own)
        ]
        joined = dict(self._options)
        for (key, kind), pieces in zip(
            self.columns.items(), zip(*by_rank, strict=True), strict=True
        ):
            if kind == "labels":
                joined[key] = [label for piece in pieces for label in _decode(piece)]
            else:
                joined[key] = (
                    torch.cat(pieces).view(getattr(torch, kind[0])).to(self._values.device)
                )
        return joined

    def own_part(self, whole: Tensor) -> Tensor:
        start = sum(header["rows"] for header in self._headers[: self._rank])
        return whole[start : start + len(self._values)].reshape(self._values.shape).clone()
