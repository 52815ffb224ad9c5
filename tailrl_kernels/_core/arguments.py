"""Checks of types, shapes, devices and options. None of them reads a tensor's contents.

Each raises for a bad argument, under the `name` that the user knows it by, and returns a good one
in the form that the ops take.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import constants
from .limits import (
    LARGEST_EMPTY,
    LARGEST_FLOAT32,
    LARGEST_FLOAT64,
    LARGEST_INT64,
    LONGEST_LIST,
    MOST_BINS,
)
from .types import PLAIN_ROWS, GroupIds, Layout, float64_device, result_dtype

_NARROW_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16})
_FLOATS = _NARROW_FLOATS | {torch.float64}
_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
_NATIVE = _FLOATS | _INTEGERS | {torch.bool}
_STRIDED = torch.strided
_INT64_MIN = -LARGEST_INT64 - 1
_INTEGER_TYPES = (int, np.integer, torch.SymInt)
_NUMBER_TYPES = (float, np.floating, torch.SymFloat, *_INTEGER_TYPES)


def tensor(name: str, value: Any) -> Tensor:
    """Checks that a value is an ordinary strided tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not _STRIDED or value.is_nested:
        raise TypeError(f"{name} must be an ordinary strided tensor, not a sparse or nested one")
    return value


def _check_empty(name: str, value: Tensor) -> None:
    """Refuses an empty tensor with huge other dimensions.

    It takes no memory itself, but a result or a table for each of its groups would.
    """
    if math.prod(max(n, 1) for n in value.shape) > LARGEST_EMPTY:
        raise ValueError(
            f"{name} is empty, but its other dimensions multiply to more than {LARGEST_EMPTY:,}: "
            f"it has shape {tuple(value.shape)}"
        )


def values(name: str, value: Any, *, dims: int | None = None) -> Tensor:
    """Returns a real tensor with `dims` dimensions, or at least one, in a type that the kernels
    read.
    """
    found = tensor(name, value).ndim
    if found == 0 if dims is None else found != dims:
        expected = "at least 1" if dims is None else dims
        raise ValueError(
            f"{name} must have {expected} dimension(s), got shape {tuple(value.shape)}"
        )
    size = None if is_dynamo_compiling() else value.numel()
    if type(size) is int and not size:
        _check_empty(name, value)
    return _in_a_native_type(name, value)


def _in_a_native_type(name: str, value: Tensor) -> Tensor:
    """Returns a tensor in a type that the kernels read, converted only where that is exact."""
    if value.dtype in _NATIVE:
        return value
    if value.dtype is torch.uint64:
        raise TypeError(f"{name} has type uint64, which no kernel holds exactly; use int64")
    if value.dtype in _WIDE_UNSIGNED:
        return value.long()
    raise TypeError(
        f"{name} must be float64, float32, bfloat16, float16, integer or bool, got {value.dtype}"
    )


def same_device(name: str, value: Tensor, like: Tensor) -> None:
    """Checks that a tensor is on the device of `like`."""
    if not (value.is_cpu and like.is_cpu) and value.device != like.device:
        raise ValueError(f"{name} must be on {like.device} like the values, got {value.device}")


def values_like(name: str, value: Any, like: Tensor) -> Tensor:
    """Checks `values` that must have the shape and the device of `like`."""
    if tensor(name, value).shape != like.shape:
        raise ValueError(f"{name} must have shape {tuple(like.shape)}, got {tuple(value.shape)}")
    same_device(name, value, like)
    return _in_a_native_type(name, value)


def flag(name: str, value: Any) -> bool:
    """Checks that a value is True or False itself, and not merely truthy."""
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def number(name: str, value: Any, low: float = 0.0, high: float = LARGEST_FLOAT32) -> float:
    """Returns a number from `low` to `high` as a float."""
    if type(value) is float and low <= value <= high:
        return value
    if isinstance(value, bool) or not isinstance(value, _NUMBER_TYPES):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be in [{low:g}, {high:g}], got {value}")
    return float(value)


def integer(name: str, value: Any, low: int, high: int = LARGEST_INT64) -> int:
    """Returns an integer from `low` to `high` as an int."""
    if isinstance(value, bool) or not isinstance(value, _INTEGER_TYPES):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value <= high:
        bound = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{name} must be {bound}, got {value}")
    return int(value)


def is_sequence(value: Any) -> bool:
    """Whether a value is a list, a tuple, a range or a NumPy array with a dimension."""
    return isinstance(value, (list, tuple, range)) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _within(name: str, given: Any, limit: int = LONGEST_LIST) -> Any:
    """Checks that a sequence has at most `limit` entries."""
    if len(given[: limit + 1]) > limit:  # A range may be too long to have a length.
        raise ValueError(f"{name} may have at most {limit:,} entries")
    return given


def _fractions(name: str, given: Any) -> list[float]:
    """Returns a sequence of numbers in [0, 1] as a list."""
    if not is_sequence(given):
        raise TypeError(f"{name} must be a sequence of numbers, got {type(given).__name__}")
    return [number(f"{name}[{i}]", value, high=1.0) for i, value in enumerate(_within(name, given))]


def quantiles(given: Sequence[float]) -> list[float]:
    """Returns ascending quantiles as a list."""
    checked = _fractions("quantiles", given)
    for before, after in pairwise(checked):
        if after < before:
            raise ValueError(f"quantiles must be ascending, got {after} after {before}")
    return checked


def filter_rates(given: Sequence[float], bins: int) -> list[float]:
    """Returns the sampler's rates as a list, with one for each of the `bins`."""
    checked = _fractions("filter_rates", given)
    if len(checked) != bins:
        raise ValueError(
            f"filter_rates must have {bins} entries, one more than quantiles, got {len(checked)}"
        )
    return checked


def ks(k: int | Sequence[int]) -> list[int]:
    """Returns one k, or a sequence of them, as a list."""
    given: Any = _within("k", k) if is_sequence(k) else [k]
    if len(given) == 0:
        raise ValueError("k must be an integer or a sequence of at least one integer")
    return [integer("k", value, 1) for value in given]


def _is_int64(value: Any) -> bool:
    """Whether a value is an integer, not a bool, that int64 holds."""
    is_integer = isinstance(value, _INTEGER_TYPES) and not isinstance(value, bool)
    return is_integer and _INT64_MIN <= value <= LARGEST_INT64


def threshold(name: str, value: float | Tensor | None, like: Tensor) -> Tensor | None:
    """Returns one of RLCPR's thresholds as a scalar: int64 for an integer length, else float64."""
    if value is None:
        return None
    exact = torch.int64 if name == "length_threshold" else torch.float64
    if not isinstance(value, Tensor):
        if _is_int64(value):
            return constants.scalar(int(value), like, exact)
        return constants.scalar(number(name, value, -LARGEST_FLOAT64, LARGEST_FLOAT64), like)
    if tensor(name, value).numel() != 1:
        raise ValueError(f"{name} must hold one number, got shape {tuple(value.shape)}")
    if value.device.type != "cpu":
        same_device(name, value, like)
    scalar = values(name, value.detach().reshape(1)).reshape(()).to(float64_device(like))
    return scalar.to(torch.float64 if scalar.is_floating_point() else exact)


def thresholds(given: float | Sequence[float] | Tensor, rewards: Tensor) -> Tensor:
    """Returns tail thresholds as a scalar or a vector, which compares with the rewards exactly."""
    if isinstance(given, Tensor):
        same_device("thresholds", tensor("thresholds", given), rewards)
        if given.dim() > 1:
            raise ValueError(f"thresholds must have at most 1 dimension, got {tuple(given.shape)}")
        return _in_a_native_type("thresholds", given.detach())
    # A typed 0.7 has to equal a float32 reward of 0.7, as it does in torch's own comparisons.
    is_narrow = rewards.dtype in _NARROW_FLOATS
    many: Any = _within("thresholds", given) if is_sequence(given) else [given]
    if all(_is_int64(value) for value in many):
        numbers = constants.vector([int(value) for value in many], rewards, torch.int64)
    else:
        numbers = constants.vector([_float_threshold(value, is_narrow) for value in many], rewards)
        if is_narrow and any(_is_int64(value) for value in many):
            is_whole = constants.vector(
                [int(_is_int64(value)) for value in many], rewards, torch.int64
            )
            numbers = numbers.where(is_whole != 0, numbers.float().double())
        elif is_narrow:
            numbers = numbers.float().double()
    return constants.marked(numbers if is_sequence(given) else numbers[0])


def _float_threshold(value: Any, is_narrow: bool) -> float:
    """Returns a threshold as a float. `is_narrow` says that the rewards are not float64."""
    if _is_int64(value) and abs(value) > 2**53 and int(float(value)) != value:
        raise ValueError(f"thresholds has floats beside {value}, which float64 would round")
    limit = LARGEST_FLOAT32 if is_narrow else LARGEST_FLOAT64
    return number("thresholds", value, -limit, limit)


def bin_edges(given: Sequence[float] | Tensor, rewards: Tensor) -> Tensor:
    """Returns the thresholds of `tail_likelihood` as a float64 vector."""
    edges = thresholds(given, rewards)
    if edges.dim() == 0 or not 0 < edges.shape[0] <= MOST_BINS:
        raise ValueError(
            f"thresholds must list from 1 to {MOST_BINS:,} reward levels, such as "
            f"torch.linspace(0, 1, 101), got shape {tuple(edges.shape)}"
        )
    return _in_float64(edges)


def weight_function(weights: Any, table_sizes: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Checks rank weights that are given as a function."""
    if not callable(weights):
        kind = type(weights).__name__
        raise TypeError(f"weights must be a function of (survivors, n) or a tensor, got {kind}")
    if table_sizes is not None:
        raise ValueError("table_sizes describes a table, but weights is a function")
    return weights


def weight_table(weights: Tensor, sizes: Any, rewards: Tensor) -> tuple[Tensor, Tensor | None]:
    """Checks rank weights that are given as a table, and returns it with its rows' sizes."""
    same_device("weights", weights, rewards)
    weights = values("weights", weights, dims=1)
    return weights, None if sizes is None else _index_vector("table_sizes", sizes, weights)


def label_ids(labels: Sequence[Any]) -> list[int]:
    """Numbers strings, or integers of any size, in their sorted order."""
    if not any(all(isinstance(x, kind) for x in labels) for kind in (str, (int, np.integer))):
        kinds = ", ".join(sorted({type(label).__name__ for label in labels}))
        raise TypeError(f"group_ids must be all strings or all integers, got {kinds}")
    numbers = {label: i for i, label in enumerate(sorted(set(labels)))}
    return [numbers[label] for label in labels]


def _index_vector(name: str, index: Any, like: Tensor) -> Tensor:
    """Returns offsets, ids or sizes for flat values as an int64 vector."""
    if tensor(name, index).dtype not in _INTEGERS and index.dtype not in _WIDE_UNSIGNED:
        raise TypeError(f"{name} must have an integer type, got {index.dtype}")
    if index.dim() != 1:
        raise ValueError(f"{name} must have 1 dimension, got shape {tuple(index.shape)}")
    if like.dim() != 1:
        raise ValueError(f"with {name} the values must be flat, got shape {tuple(like.shape)}")
    same_device(name, index, like)
    return index if index.dtype is torch.int64 else index.long()


def group_ids(ids: Any, like: Tensor) -> Tensor:
    """Returns ids of any accepted kind as an int64 tensor that sorts as they do."""
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim > 0:
        ids = torch.from_numpy(ids.astype(f"{ids.dtype.kind}8")).to(like.device)
    elif is_sequence(ids):
        labels = ids.tolist() if isinstance(ids, np.ndarray) else ids
        ids = torch.tensor(label_ids(labels), dtype=torch.int64, device=like.device)
    checked = _index_vector("group_ids", ids, like)
    if checked.shape != like.shape:
        raise ValueError(f"group_ids must have {like.shape[0]} entries, got {checked.shape[0]}")
    # Ids of 2^63 and above have wrapped round; this restores their order.
    return checked ^ _INT64_MIN if ids.dtype is torch.uint64 else checked


def layout(
    like: Tensor,
    offsets: Tensor | None,
    labels: GroupIds | None,
    mask: Tensor | None,
    max_group_size: int | None,
) -> Layout:
    """Checks the group arguments of a call on the values `like`, and returns them as a Layout."""
    if offsets is None and labels is None and mask is None and max_group_size is None:
        return PLAIN_ROWS
    ids = None
    if offsets is not None:
        if labels is not None:
            raise ValueError("pass either offsets or group_ids, not both")
        offsets = _index_vector("offsets", offsets, like)
        if offsets.shape[0] == 0:
            raise ValueError("offsets must have G + 1 entries, so at least one")
    elif labels is not None:
        ids = group_ids(labels, like)
    if mask is not None:
        if tensor("mask", mask).dtype is not torch.bool:
            raise TypeError(f"mask must have type bool, got {mask.dtype}")
        values_like("mask", mask, like)
    if max_group_size is not None:
        max_group_size = integer("max_group_size", max_group_size, 0)
        if offsets is None and ids is None and like.shape[-1] > max_group_size:
            raise ValueError(
                f"max_group_size is {max_group_size}, but groups have {like.shape[-1]}"
            )
    return Layout(offsets, ids, mask, max_group_size)


def several_rewards(
    rewards: Any, weights: Any, given: Layout
) -> tuple[Tensor, Tensor | None, Layout, Tensor | None]:
    """Checks the arguments of `combine_rewards`.

    Returns the rewards, float64 weights if there are any, the layout of the rollouts, and a mask in
    the shape of the rewards.
    """
    rewards = values("rewards", rewards)
    shape = rewards.shape
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(
            "rewards must have a last dimension of at least one reward function, after that of the "
            f"rollouts, got shape {tuple(shape)}"
        )
    offsets, labels, mask, max_group_size = given
    checked = PLAIN_ROWS
    present = None
    if isinstance(mask, Tensor) and mask.dim() == len(shape):
        present = layout(rewards, offsets=None, labels=None, mask=mask, max_group_size=None).mask
        mask = mask.any(-1)
    if not (offsets is None and labels is None and mask is None and max_group_size is None):
        checked = layout(rewards.select(-1, 0), offsets, labels, mask, max_group_size)
    if present is None and mask is not None:
        present = mask.unsqueeze(-1).expand_as(rewards)
    return rewards, None if weights is None else _weights(weights, rewards), checked, present


def _weights(weights: Any, rewards: Tensor) -> Tensor:
    """Returns the weights of several reward functions as a float64 vector."""
    if is_sequence(weights):
        bounds = -LARGEST_FLOAT32, LARGEST_FLOAT32
        listed = _within("weights", weights)
        weights = constants.vector(
            [number("weights", weight, *bounds) for weight in listed], rewards
        )
    else:
        same_device("weights", tensor("weights", weights), rewards)
        weights = _in_float64(values("weights", weights, dims=1))
    count = rewards.shape[-1]
    if weights.shape[0] != count:
        raise ValueError(
            f"weights must have {count} entries, one per reward function, got {weights.shape[0]}"
        )
    return weights


def _in_float64(given: Tensor) -> Tensor:
    """Converts to float64, on a device that holds it."""
    return given if given.dtype is torch.float64 else given.to(float64_device(given)).double()


def response_mask(mask: Any, advantages: Tensor) -> Tensor:
    """Checks a ``[B, T]`` mask against ``[B]`` advantages."""
    mask = values("response_mask", mask, dims=2)
    same_device("response_mask", mask, advantages)
    if mask.shape[0] != advantages.shape[0]:
        raise ValueError(
            f"response_mask must have {advantages.shape[0]} rows, one per advantage, "
            f"got {mask.shape[0]}"
        )
    return mask


def broadcast_to(name: str, value: Any, like: Tensor) -> Tensor:
    """Checks `values` whose shape must broadcast to that of `like`."""
    shape = tensor(name, value).shape
    same_device(name, value, like)
    pairs = zip(reversed(shape), reversed(like.shape), strict=False)
    fits = shape == like.shape or all(size == full or size == 1 for size, full in pairs)
    if len(shape) > like.dim() or not fits:
        raise ValueError(f"{name} must broadcast to {tuple(like.shape)}, got {tuple(shape)}")
    return _in_a_native_type(name, value)


def _optional_floats(name: str, value: Any, like: Tensor) -> Tensor | None:
    """Returns values that are shaped as `like`, as floats without a gradient, or None for None."""
    if value is None:
        return None
    return values_like(name, value, like).detach().to(result_dtype(value))


def shaped_rewards(rewards: Any, base: Any, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Returns the rewards after and before RLCPR's length penalty, as floats."""
    after = _optional_floats("rewards", rewards, like)
    before = _optional_floats("base_rewards", base, like)
    if after is None and before is not None:
        raise ValueError("base_rewards are compared with rewards, which are missing")
    return after, before


def baseline(given: Tensor | float | None, scores: Tensor) -> Tensor:
    """Returns the baseline of `probability_reward` as a tensor, which is 0 by default."""
    if isinstance(given, Tensor):
        return broadcast_to("baseline", given, scores).detach()
    return constants.scalar(0.0 if given is None else number("baseline", given, high=1.0), scores)
