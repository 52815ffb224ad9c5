"""Keeps a dataset's entropies in a file, since they take a pass of the model over it."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._core.names import refuse_unknown
from .._sampler import RetentionSampler
from ._stored import write_whole

FILE = "rlcpr_entropies.pt"
_VERSION = 1
METHOD = 3  # Raise it when `direct_entropies` changes its results, so that they are measured again.
_SAMPLER_OPTIONS = ("quantiles", "filter_rates")


class DamagedError(ValueError):
    """A file of entropies cannot be read."""


def _load(folder: str | Path) -> dict[str, Any] | None:
    """Returns the contents of a folder's file of entropies, or None if it has none."""
    path = Path(folder, FILE)
    if not path.exists():
        return None
    try:
        saved = torch.load(path, weights_only=True)
    except Exception as error:  # Which one depends on where the file was cut off.
        raise DamagedError(f"{path} is damaged, as by a full disk") from error
    if saved.get("version") != _VERSION:
        raise ValueError(
            f"{path} has version {saved.get('version')!r}; this release reads {_VERSION}"
        )
    return saved


def cached(folder: str | Path, **keys: str) -> Tensor | None:
    """Returns the entropies in a folder for a new run, if they were saved under these keys."""
    try:
        saved = _load(folder)
    except DamagedError as error:
        warnings.warn(f"{error}, so the entropies are measured again", stacklevel=2)
        return None
    return saved["entropies"] if saved and keys.items() <= saved.items() else None


def resumed(folders: Iterable[str | Path]) -> dict[str, Any] | None:
    """Returns the first file among the folders, with its keys, for a run that is resumed.

    Damage is an error then, since new entropies would give other draws.
    """
    damage = None
    for folder in folders:
        try:
            saved = _load(folder)
            if saved:
                return saved
        except DamagedError as error:
            damage = damage or error
    if damage:
        raise ValueError(f"{damage}. Restore it, or delete it to go on with other draws")
    return None


def write(folder: str | Path, entropies: Tensor, **keys: str) -> None:
    """Saves entropies in a folder, with hashes of what they depend on."""
    data = io.BytesIO()
    torch.save({"version": _VERSION, "entropies": entropies.cpu(), **keys}, data)
    write_whole(Path(folder, FILE), data.getvalue())


def sampler_maker(name: str, setting: Any) -> Callable[..., RetentionSampler] | None:
    """Returns a function that makes the sampler, or None if it is off.

    The setting is a flag or the sampler's options, which are checked now.
    """
    if setting is None or setting is False:
        return None
    options = {} if setting is True else setting
    if not isinstance(options, Mapping):
        raise TypeError(f"{name} must be True, False or a mapping of options, got {setting!r}")
    refuse_unknown(name, options, _SAMPLER_OPTIONS, "option")

    def make(entropies: Tensor, num_samples: int, seed: int) -> RetentionSampler:
        return RetentionSampler(entropies.cpu(), num_samples, seed=seed, **options)

    make(torch.arange(1000), 0, 0)
    return make
