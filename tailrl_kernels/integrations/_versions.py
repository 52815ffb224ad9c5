"""The releases of each trainer that the adapters support. pyproject.toml's extras repeat them."""

import importlib.metadata
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._core.notices import warn_once

RANGES = {"trl": ">=0.22.2,<2", "verl": ">=0.9,<0.10", "skyrl": ">=0.3,<0.5"}


@cache
def installed(trainer: str) -> str | None:
    """Returns a package's version without importing it, or None."""
    found = next(importlib.metadata.distributions(name=trainer), None)  # type: ignore[call-overload]
    return found and found.version


@cache
def is_supported(trainer: str, version: str) -> bool:
    """Whether a version is in the tested range.

    A development build counts as the release it leads to.
    """
    return Version(version).base_version in SpecifierSet(RANGES[trainer])


def unsupported(trainer: str, what: str) -> RuntimeError:
    """Returns the error for a trainer whose installed release lacks something."""
    return RuntimeError(
        f"tailrl_kernels does not support {trainer} {installed(trainer)}: {what}. "
        f"It supports {trainer}{RANGES[trainer]}"
    )


def warn_if_untested(trainer: str) -> None:
    """Warns once if the installed release is outside the tested range."""
    version = installed(trainer)
    if version is not None and not is_supported(trainer, version):
        warn_once(str(unsupported(trainer, "its hooks may have moved, or changed their meaning")))
