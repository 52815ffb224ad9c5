"""Warnings about a set-up, which would otherwise come again with every training step."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=2)
