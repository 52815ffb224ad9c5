"""For trainers that hold rewards in lists or arrays. docs/trainers/others.md has recipes."""

from collections.abc import Callable, Mapping
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.bad_values import Domain, first_of
from .._core.types import result_dtype
from .._pipeline.batch import Batch
from .._pipeline.estimator import Estimator
from .._pipeline.grouping import Grouping
from .._pipeline.pipeline import Pipeline
from .._pipeline.settings import Names

__all__ = ["advantages"]

_NAMES = Names(
    estimator="estimator",
    group_size="the size of the groups",
    batch_size="the number of groups in a call",
)
_LARGEST_EXACT = 2**53  # Above it, float64 lacks some integers.


def _read_group(name: Any, group: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a group's rewards in float64, and which of them are there."""
    if isinstance(group, Tensor):
        group = group.detach().cpu()
        group = (group.double() if group.is_floating_point() else group).numpy()
    given: Any = np.ma.asarray(group, dtype=object if isinstance(group, list | tuple) else None)
    if given.ndim != 1 or given.dtype.kind not in "biufO":
        raise TypeError(
            f"groups[{name!r}] must be a list or a 1-D array of rewards, got {group!r:.80}"
        )
    kept = ~np.ma.getmaskarray(given)
    values = given.data
    if values.dtype.kind == "O":
        kept &= np.array([reward is not None for reward in values], dtype=bool)
        for reward in values[kept]:
            if not isinstance(reward, int | float | np.number | np.bool_ | Tensor):
                raise TypeError(f"groups[{name!r}] must hold numbers or None, got {reward!r:.80}")
    rewards = np.where(kept, values, 0).astype(np.float64)
    for at in np.flatnonzero(np.abs(rewards) >= _LARGEST_EXACT):
        if isinstance(values[at], int | np.integer) and int(rewards[at]) != int(values[at]):
            raise ValueError(
                f"groups[{name!r}][{at}] is {values[at]}, which float64 would round. "
                "Subtract a constant from the group's rewards"
            )
    return rewards, kept


def _read_at_once(groups: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the flat float64 rewards and the groups' sizes, if they are a table of plain numbers.

    Anything else gives None, and is read group by group, which is some 20 times slower.
    """
    if isinstance(groups, Tensor):
        groups = groups.detach().cpu().double().numpy()
    if type(groups) is np.ndarray and groups.ndim == 2 and groups.dtype.kind in "biuf":
        rewards = groups.astype(np.float64).ravel()
        sizes = np.full(len(groups), groups.shape[1])
    elif isinstance(groups, list | tuple) and set(map(type, groups)) <= {list, tuple}:
        flat = list(chain.from_iterable(groups))
        if not set(map(type, flat)) <= {float, int, bool}:
            return None
        rewards = np.fromiter(flat, np.float64, len(flat))
        sizes = np.fromiter(map(len, groups), np.int64, len(groups))
    else:
        return None
    return (rewards, sizes) if (np.abs(rewards) < _LARGEST_EXACT).all() else None


def _batch(groups: Any) -> Batch:
    """Reads and checks the caller's groups of rewards."""
    table = _read_at_once(groups)
    if table is not None:
        return Batch.of_rollouts(Grouping.of_sizes(table[1]), torch.from_numpy(table[0]))
    named = groups.items() if isinstance(groups, Mapping) else enumerate(groups)
    parts = {name: _read_group(name, group) for name, group in named}
    sizes = np.array([len(values) for values, _ in parts.values()], dtype=np.int64)
    rewards = torch.from_numpy(np.concatenate([np.empty(0), *(x for x, _ in parts.values())]))
    mask = torch.from_numpy(np.concatenate([np.empty(0, bool), *(x for _, x in parts.values())]))
    if Domain("rewards", rewards).violations().any():
        for name, (values, _) in parts.items():
            bad = Domain("rewards", torch.from_numpy(values)).violations()
            if bad.any():
                raise ValueError(
                    f"groups[{name!r}][{first_of(bad)}] is {values[first_of(bad)]}; "
                    "expected a finite number, or None for a rollout without a reward"
                )
    return Batch.of_rollouts(Grouping.of_sizes(sizes), rewards, mask=mask)


def _like(given: Any, values: np.ndarray) -> Any:
    """Returns the values in the same kind of container as `given`."""
    if isinstance(given, (list, tuple)):
        return tuple(values.tolist()) if isinstance(given, tuple) else values.tolist()
    if isinstance(given, Tensor):
        return torch.from_numpy(values).to(result_dtype(given)).to(given.device)
    is_wide = np.asarray(given).dtype in (np.float64, object)
    return values.astype(np.float64 if is_wide else np.float32)


def advantages(
    groups: Any, estimator: str | Callable[..., Tensor] = "tailrl", **options: Any
) -> Any:
    """Each rollout's advantage, scaled for a loss that averages over rollouts.

    Args:
        groups: The rewards of each prompt's rollouts: a list, tuple or dictionary of lists, arrays
            or tensors, which may differ in length, or one ``[G, N]`` array or tensor. A reward of
            None is left out of its group, and gets 0.
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, or your own.
        **options: The estimator's. ``scale_by_group_size`` defaults to True.
            ``batch_scale=True`` divides by the root mean square of all the groups' advantages.

    Returns:
        The advantages, in the same kinds of container. They carry no gradient.

    Example:
        >>> advantages([[0, 1, 3], [True, False]])
        [[-3.0, -1.5, 4.5], [1.0, -1.0]]
    """
    pipeline = Pipeline(_NAMES, Estimator.of(estimator, options))
    if not isinstance(groups, list | tuple | Mapping | np.ndarray | Tensor):
        raise TypeError(f"groups must be a list of groups of rewards, got {type(groups).__name__}")
    batch = _batch(groups)
    pipeline.check_batch_size(batch.grouping.count)
    pipeline.check_groups_of(batch)
    flat = pipeline.advantages(batch)[0].numpy()

    if isinstance(groups, Tensor) or (isinstance(groups, np.ndarray) and groups.ndim == 2):
        return _like(groups, flat.reshape(groups.shape))
    given = groups.values() if isinstance(groups, Mapping) else groups
    bounds = pairwise([0, *batch.grouping.sizes.cumsum(0).tolist()])
    results = [_like(group, flat[a:b]) for group, (a, b) in zip(given, bounds, strict=True)]
    if isinstance(groups, Mapping):
        return dict(zip(groups, results, strict=True))
    if isinstance(groups, np.ndarray):  # Of objects, as a column of lists is.
        return np.fromiter(results, object, len(results))
    return tuple(results) if isinstance(groups, tuple) else results
