"""Errors for misspelt settings."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


def suggestion(name: Any, known: Iterable[str]) -> str:
    """Returns ". Did you mean ...?" if a known name is near, and else nothing."""
    nearest = get_close_matches(str(name), list(known), 1)
    return f". Did you mean {nearest[0]!r}?" if nearest else ""


def refuse_unknown(owner: str, given: Iterable[Any], known: Iterable[str], kind: str) -> None:
    """Raises for the first given name that is not known. `kind` is what such names are called."""
    known = list(known)
    unknown = [name for name in given if name not in known]
    if unknown:
        raise ValueError(
            f"{owner} has no {kind} {unknown[0]!r}; it has {known or 'none'}"
            f"{suggestion(unknown[0], known)}"
        )
