"""Hashes of prompts and settings, which are stored in place of the values."""

import hashlib
import json
from collections.abc import Callable
from typing import Any


def _type_name(value: Any) -> str:
    return type(value).__name__


def digest(*parts: Any, describe: Callable[[Any], Any] = _type_name) -> str:
    """Returns a hash of JSON-like values.

    Any other value, such as an image, counts as what `describe` returns: by default its type.
    """
    text = json.dumps(parts, sort_keys=True, default=describe)
    return hashlib.sha256(text.encode()).hexdigest()
