"""Warnings about a set-up, which would otherwise come again with every training step."""

import warnings

_given: set[str] = set()


def was_given(topic: str) -> bool:
    """Whether `warn_once` has warned of this topic."""
    return topic in _given


def warn_once(message: str, topic: str = "") -> None:
    """Warns, but only once for each topic, which by default is the message."""
    if not was_given(topic or message):
        _given.add(topic or message)
        warnings.warn(message, stacklevel=2)
