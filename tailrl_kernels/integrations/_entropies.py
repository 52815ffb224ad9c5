"""Keeps a dataset's entropies in a file, since they take a pass of the model over it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._api.sampler import RetentionSampler

FILE = "rlcpr_entropies.pt"
_VERSION = 1
METHOD = 2  # Raise it when `direct_entropies` changes its results, so that they are measured again.
_SAMPLER_OPTIONS = ("quantiles", "filter_rates")


def digest(*parts: Any) -> str:
    """Of JSON-like values. Anything else, such as an image, counts by its type alone."""
    text = json.dumps(parts, sort_keys=True, default=lambda value: type(value).__name__)
    return hashlib.sha256(text.encode()).hexdigest()


def read(folder: str | Path, *, is_resuming: bool = False, **keys: str) -> Tensor | None:
    """The entropies in a folder, if they were saved under these keys.

    A resumed run must go on with the same draws, so it overlooks keys that an older file lacks.
    """
    path = Path(folder, FILE)
    if not path.exists():
        return None
    saved = torch.load(path, weights_only=True)
    if saved.get("version") != _VERSION:
        raise ValueError(
            f"{path} has version {saved.get('version')!r}; this release reads {_VERSION}"
        )
    known = keys | saved if is_resuming else saved
    return saved["entropies"] if all(known.get(k) == v for k, v in keys.items()) else None


def write(folder: str | Path, entropies: Tensor, **keys: str) -> None:
    path = Path(folder, FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    torch.save({"version": _VERSION, "entropies": entropies.cpu(), **keys}, unfinished)
    unfinished.replace(path)


def sampler_maker(name: str, setting: Any) -> Callable[..., RetentionSampler] | None:
    """From a setting that is a flag or the sampler's options. None when it is off."""
    if setting is None or setting is False:
        return None
    options = {} if setting is True else setting
    if not isinstance(options, Mapping):
        raise TypeError(f"{name} must be True, False or a mapping of options, got {setting!r}")
    if unknown := [key for key in options if key not in _SAMPLER_OPTIONS]:
        raise ValueError(f"{name} has no option {unknown[0]!r}; it has {list(_SAMPLER_OPTIONS)}")

    def make(entropies: Tensor, num_samples: int, seed: int) -> RetentionSampler:
        return RetentionSampler(entropies, num_samples, seed=seed, advance_epochs=True, **options)

    make(torch.arange(1000), 0, 0)
    return make
