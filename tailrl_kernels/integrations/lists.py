"""For trainers that hold rewards in lists or arrays. docs/trainers/others.md has recipes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.bad_values import Domain, first_of
from .._recipe.recipe import Recipe
from .._recipe.rollouts import Rollouts
from .._recipe.settings import Names

__all__ = ["advantages"]

_NAMES = Names(
    estimator="estimator",
    group_size="the size of the groups",
    batch_size="the number of groups in a call",
)


def _read(name: Any, group: Any) -> tuple[np.ndarray, np.ndarray]:
    """A group's rewards in float64, and which of them are there."""
    if isinstance(group, Tensor):
        group = group.detach().cpu().double().numpy()
    given: Any = np.ma.asarray(group, dtype=object if isinstance(group, list | tuple) else None)
    if given.ndim != 1 or given.dtype.kind not in "biufO":
        raise TypeError(
            f"groups[{name!r}] must be a list or a 1-D array of rewards, got {group!r:.80}"
        )
    kept, values = ~np.ma.getmaskarray(given), given.data
    if values.dtype.kind == "O":
        kept &= np.array([reward is not None for reward in values], dtype=bool)
        for reward in values[kept]:
            if not isinstance(reward, int | float | np.number | np.bool_ | Tensor):
                raise TypeError(f"groups[{name!r}] must hold numbers or None, got {reward!r:.80}")
    return np.where(kept, values, 0).astype(np.float64), kept


def _like(given: Any, values: np.ndarray) -> Any:
    if isinstance(given, list | tuple):
        return tuple(values.tolist()) if isinstance(given, tuple) else values.tolist()
    if isinstance(given, Tensor):
        dtype = torch.float64 if given.dtype is torch.float64 else torch.float32
        return torch.from_numpy(values).to(dtype).to(given.device)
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
    recipe = Recipe(_NAMES, estimator, options, None)
    if not isinstance(groups, list | tuple | Mapping | np.ndarray | Tensor):
        raise TypeError(f"groups must be a list of groups of rewards, got {type(groups).__name__}")
    named = dict(groups.items() if isinstance(groups, Mapping) else enumerate(groups))
    parts = [_read(*item) for item in named.items()]
    recipe.check_batch_size(len(parts))
    rewards = torch.from_numpy(np.concatenate([np.empty(0), *(values for values, _ in parts)]))
    kept = torch.from_numpy(np.concatenate([np.empty(0, bool), *(own for _, own in parts)]))
    sizes = np.array([len(values) for values, _ in parts], dtype=np.int64)
    numbers, ends = np.arange(len(parts)).repeat(sizes), sizes.cumsum()
    if (bad := Domain("rewards", rewards).violations()).any():
        at = first_of(bad)
        group = numbers[at]
        place = f"groups[{list(named)[group]!r}][{at - ends[group] + sizes[group]}]"
        raise ValueError(
            f"{place} is {rewards[at].item()}; "
            "expected a finite number, or None for a rollout without a reward"
        )
    flat = recipe.advantages(Rollouts(rewards, numbers.tolist(), kept))[0].numpy()
    if isinstance(groups, Tensor) or (isinstance(groups, np.ndarray) and groups.ndim == 2):
        return _like(groups, flat.reshape(groups.shape))
    results = [
        _like(g, flat[end - n : end]) for g, n, end in zip(named.values(), sizes, ends, strict=True)
    ]
    if isinstance(groups, Mapping):
        return dict(zip(named, results, strict=True))
    if isinstance(groups, np.ndarray):  # Of objects, as a column of lists is.
        return np.fromiter(results, object, len(results))
    return tuple(results) if isinstance(groups, tuple) else results
