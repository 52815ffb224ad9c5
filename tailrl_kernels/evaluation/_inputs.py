"""Reads rewards, masks and ids from the containers that people save results in."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_REWARD_NAMES = {"reward", "rewards", "score", "passed"}


class Samples(NamedTuple):
    """One run's input as the group functions take it, but ids may be any labels that sort."""

    rewards: Tensor
    offsets: Tensor | None
    labels: Tensor | list[Any] | None
    mask: Tensor | None
    ids: list[Any] | None = None  # Of the rows, or of the groups that the offsets bound.
    is_numbered: bool = False


class Numbered(list[Any]):
    """A list from a column whose index is 0, 1, 2 and so on.

    Beside ids those are ids, and else places.
    """


def _is_null(value: Any) -> bool:
    """Whether a value is None or pandas' NA."""
    return value is None or type(value).__name__ == "NAType"  # pandas' NA, without importing it.


def _is_row(value: Any) -> bool:
    """Whether a value holds several entries."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _without_tensors(given: Any) -> Any:
    """Turns nested tensors into lists.

    NumPy takes none in bfloat16, on a GPU or with a gradient.
    """
    if isinstance(given, list | tuple) and any(isinstance(x, Tensor | list | tuple) for x in given):
        return [*map(_without_tensors, given)]
    return given.tolist() if isinstance(given, Tensor) else given


def _array(given: Any) -> np.ndarray:
    """Returns a NumPy array, numeric if it can be. pandas keeps some numbers as objects."""
    array = np.array(_without_tensors(given))
    return np.array(array.tolist()) if array.dtype == object else array


def _numbers(name: str, given: Any, mask: Tensor | None = None) -> Tensor:
    """Returns any container of numbers as a tensor.

    Nulls are allowed where the mask leaves them out.
    """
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
        hint = ""
        if _is_null(found):
            hint = ". Leave missing samples out with mask=rewards.notna(), or give them a reward"
        raise TypeError(f"{name} must hold numbers, got {found!r:.80}{hint}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _with_messages_as_text(label: Any) -> Any:
    """Turns any chat in an id into JSON text. Parquet gives a chat as an array."""
    label = label.tolist() if isinstance(label, np.ndarray) else label
    parts = label if isinstance(label, list | tuple) else [label]
    if parts and all(isinstance(part, Mapping) for part in parts):
        return json.dumps(label, sort_keys=True, default=np.ndarray.tolist)
    return [*map(_with_messages_as_text, label)] if parts is label else label


def _labels(name: str, given: Any) -> Tensor | list[Any]:
    """Returns group ids as a tensor, or as a list of strings, integers or tuples that sort."""
    if isinstance(given, Tensor):
        return given
    # As objects, since NumPy would turn a missing id among strings into "nan".
    is_list = isinstance(given, list | tuple)
    labels = list(given) if is_list else np.array(given, dtype=object).tolist()
    if not isinstance(labels, list):
        raise ValueError(f"{name} must have one id for each sample, got {given!r:.80}")
    if not any(issubclass(x, list | tuple | np.ndarray | Mapping) for x in {*map(type, labels)}):
        return labels
    labels = [*map(_with_messages_as_text, labels)]
    if all(isinstance(label, str) for label in labels):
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


def _index(given: Any) -> Any:
    """Returns the index of a pandas column or table, and None for anything else."""
    return given.index if hasattr(given, "iloc") else None


def is_numbered(given: Any) -> bool:
    """Whether a column has pandas' default index, or was made from one that has."""
    index = _index(given)
    if index is None:
        return isinstance(given, Numbered)
    return index.name is None and index.tolist() == [*range(len(index))]


def by_problem(given: Any) -> tuple[list[Any], list[Any] | None]:
    """Returns a container's entries, and their ids if it is a dictionary or has an index."""
    if not hasattr(given, "items") or is_numbered(given):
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
    """Joins each problem's samples into one list.

    Also returns their numbers, and any sorted ids.
    """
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
        entries = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(entries, list | tuple) or any(
            isinstance(x, str) or _is_row(x) for x in entries
        ):
            raise TypeError(
                f"{name}[{problem!r}] must list that problem's rewards, got {row!r:.60}. For a "
                "table with a row per sample, pass its reward column, and its ids as group_ids"
            )
        samples += entries
        sizes.append(len(entries))
    return samples, sizes, ids


def _aligned(name: str, given: Any, like: Any) -> Any:
    """Puts a pandas column in the order of the rewards' index, since pandas pairs by index."""
    index, wanted = _index(given), _index(like)
    if index is None or wanted is None or index.equals(wanted):
        return given
    if not (index.is_unique and wanted.is_unique and wanted.isin(index).all()):
        raise ValueError(
            f"{name} and the rewards have different indexes, which do not pair their rows. To pair "
            "them by position, pass both with .to_numpy()"
        )
    return given.loc[wanted]


def _check_columns(name: str, table: Any) -> None:
    """Refuses a table with one row per sample.

    Columns count as samples only if their names differ just in digits.
    """
    if isinstance(table, Mapping):
        names = [key for key in table if isinstance(key, str)]
        is_table = len(table) > 1 and bool(_REWARD_NAMES & {*map(str.lower, names)})
    else:
        names = list(table.columns)
        is_table = len({re.sub(r"\d+", "", str(column)) for column in names}) > 1
    if is_table:
        raise ValueError(
            f"{name} has the columns {names!r:.80}. For a table with a row per sample, pass its "
            "reward column, and its ids as group_ids. If each column is a sample, pass its values"
        )


def read(name: str, rewards: Any, offsets: Any, group_ids: Any, mask: Any) -> Samples:
    """Reads one run's rewards and group arguments, from any of the containers that are accepted."""
    prefix = "" if name == "rewards" else f"{name}_"
    ids = None
    is_table = hasattr(rewards, "columns")
    has_numbers = is_numbered(rewards)
    if is_table or isinstance(rewards, Mapping):
        _check_columns(name, rewards)
    if is_table and not has_numbers and rewards.index.is_unique:
        rewards = rewards.sort_index()
        ids = rewards.index.tolist()
    group_ids = _aligned(f"{prefix}group_ids", group_ids, rewards)
    mask = _aligned(f"{prefix}mask", mask, rewards)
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
        offsets=None if offsets is None else _numbers(f"{prefix}offsets", offsets),
        labels=None if group_ids is None else _labels(f"{prefix}group_ids", group_ids),
        mask=mask,
        ids=ids,
        is_numbered=has_numbers and group_ids is None,
    )
