"""Reads rewards, masks and ids from the containers that people save results in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Samples(NamedTuple):
    """As the group functions take them, but for ids, which may be any labels that sort."""

    rewards: Tensor
    offsets: Tensor | None
    labels: Tensor | list[Any] | None
    mask: Tensor | None
    ids: list[Any] | None = None  # Of the groups that the offsets bound, if they came with any.


def _is_null(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType"  # pandas' NA, without importing it.


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _array(given: Any) -> np.ndarray:
    """Of a numeric type if it can be. pandas keeps some numbers as objects."""
    array = np.array(given.numpy(force=True) if isinstance(given, Tensor) else given)
    return np.array(array.tolist()) if array.dtype == object else array


def _numbers(name: str, given: Any, mask: Tensor | None = None) -> Tensor:
    """Nulls are allowed where the mask leaves them out."""
    if isinstance(given, Tensor):
        return given.detach()
    try:
        array = _array(given)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths, or of different depths") from error
    if array.dtype == object and mask is not None and mask.shape == array.shape:
        array = _array(np.where(mask.numpy(force=True), array, 0))
    if array.dtype.kind not in "biuf":
        found = next((x for x in array.ravel().tolist() if not isinstance(x, int | float)), given)
        hint = ". Leave missing samples out with mask=rewards.notna(), or give them a reward"
        raise TypeError(f"{name} must hold numbers, got {found!r:.80}{hint * _is_null(found)}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _labels(name: str, given: Any) -> Tensor | list[Any]:
    if isinstance(given, Tensor):
        return given
    # As objects, since NumPy would turn a missing id among strings into "nan".
    is_list = isinstance(given, list | tuple)
    labels = list(given) if is_list else np.array(given, dtype=object).tolist()
    if not isinstance(labels, list):
        raise ValueError(f"{name} must have one id for each sample, got {given!r:.80}")
    if not any(isinstance(label, list | tuple) for label in labels):
        return labels
    kinds = {
        tuple(
            str if isinstance(x, str) else int if isinstance(x, int | np.integer) else None
            for x in label
        )
        if isinstance(label, list | tuple)
        else (None,)
        for label in labels
    }
    if len(kinds) > 1 or None in kinds.pop():
        raise TypeError(
            f"the tuples of {name} must be alike, with a string or an integer in each place"
        )
    return [tuple(label) for label in labels]


def by_problem(given: Any) -> tuple[list[Any], list[Any] | None]:
    """A container's entries, and their ids if it is a dictionary or a column with an index."""
    is_indexed = (
        hasattr(given, "items") and type(getattr(given, "index", None)).__name__ != "RangeIndex"
    )
    if not is_indexed:
        return list(given), None
    pairs = list(given.items())
    ids = [key for key, _ in pairs]
    if len(set(ids)) < len(ids):
        raise ValueError(
            "a column with an entry for each problem must have an index without repeats"
        )
    return [value for _, value in pairs], ids


def _is_ragged(given: Any) -> bool:
    """Whether it lists each problem's samples, and is no rectangle that could be dense."""
    if isinstance(given, Mapping):
        return True
    is_column = isinstance(given, list | tuple) or (
        getattr(given, "ndim", 0) == 1 and getattr(given, "dtype", None) == np.dtype(object)
    )
    if not is_column or not len(given) or not all(map(_is_row, given)):
        return False
    return not isinstance(given, list | tuple) or len({len(row) for row in given}) > 1


def _flattened(name: str, given: Any) -> tuple[Any, list[int], list[Any] | None]:
    rows, ids = by_problem(given)
    if ids is not None:  # In sorted order, as with group_ids, so that two runs pair by id.
        try:
            order = sorted(range(len(ids)), key=ids.__getitem__)
        except TypeError:
            raise TypeError(f"the ids in {name} must be of one kind, so that they sort") from None
        rows, ids = [rows[i] for i in order], [ids[i] for i in order]
    if rows and all(type(x) is np.ndarray and x.ndim == 1 and x.dtype.kind in "biuf" for x in rows):
        return np.concatenate(rows), [*map(len, rows)], ids
    samples: list[Any] = []
    sizes = []
    for problem, row in zip(ids or range(len(rows)), rows, strict=True):
        own = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(own, list | tuple) or any(isinstance(x, str) or _is_row(x) for x in own):
            raise TypeError(
                f"{name}[{problem!r}] must list that problem's rewards, got {row!r:.60}. For a "
                "table with a row per sample, pass its reward column, and its ids as group_ids"
            )
        samples += own
        sizes.append(len(own))
    return samples, sizes, ids


def read(name: str, rewards: Any, offsets: Any, group_ids: Any, mask: Any) -> Samples:
    prefix, ids = "" if name == "rewards" else f"{name}_", None
    if isinstance(rewards, np.ma.MaskedArray):
        if mask is not None:
            raise ValueError(f"{name} is a masked array, so {prefix}mask would be a second mask")
        rewards, mask = rewards.data, ~np.ma.getmaskarray(rewards)
    if _is_ragged(rewards):
        if offsets is not None or group_ids is not None:
            raise ValueError(
                f"{name} is already grouped by problem, so it takes no {prefix}offsets or "
                f"{prefix}group_ids"
            )
        rewards, sizes, ids = _flattened(name, rewards)
        offsets = np.cumsum([0, *sizes])
        if mask is not None:
            is_grouped = isinstance(mask, Mapping) or all(map(_is_row, mask))
            mask, *shape = _flattened(f"{prefix}mask", mask) if is_grouped else (mask, None, None)
            if shape != [sizes, ids]:
                raise ValueError(f"{prefix}mask must have the same problems and samples as {name}")
    mask = None if mask is None else _numbers(f"{prefix}mask", mask)
    return Samples(
        _numbers(name, rewards, mask),
        None if offsets is None else _numbers(f"{prefix}offsets", offsets),
        None if group_ids is None else _labels(f"{prefix}group_ids", group_ids),
        mask,
        ids,
    )
