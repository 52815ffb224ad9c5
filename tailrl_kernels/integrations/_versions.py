"""The releases of each trainer that the adapters support. pyproject.toml's extras repeat them."""

import importlib.metadata
import re
from functools import cache

from .._core.notices import warn_once

# From the first, up to but not including the second.
RANGES = {"trl": ("1.20", "2"), "verl": ("0.9", "0.10"), "skyrl": ("0.3", "0.5")}


def requirement(trainer: str) -> str:
    return "{}>={},<{}".format(trainer, *RANGES[trainer])


@cache
def installed(trainer: str) -> str | None:
    found = next(importlib.metadata.distributions(name=trainer), None)  # type: ignore[call-overload]
    return found and found.version


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def is_supported(trainer: str, version: str) -> bool:
    low, high = map(_numbers, RANGES[trainer])
    return low <= _numbers(version) < high


def unsupported(trainer: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"tailrl_kernels does not support {trainer} {installed(trainer)}: {what}. "
        f"It supports {requirement(trainer)}"
    )


def warn_if_untested(trainer: str) -> None:
    version = installed(trainer)
    if version is not None and not is_supported(trainer, version):
        warn_once(str(unsupported(trainer, "its hooks may have moved, or changed their meaning")))
