"""The private paths by which earlier releases' pickles and checkpoints name public things."""

import importlib
import re
import sys
from types import ModuleType
from typing import Any

_FAMILIES = (
    "advantages",
    "diagnostics",
    "entropy",
    "measures",
    "rank",
    "rlcpr",
    "scales",
    "tokens",
)
_OF_0_1_0 = ("_advantages", "_entropy", "_measures", "_rlcpr", "_tokens", "_types")
_HOMES = dict.fromkeys([*_OF_0_1_0, "_api", *(f"_api.{name}" for name in _FAMILIES)], "")
_HOMES["_core.text"] = ".lm"


class _Moved(ModuleType):
    """Stands in for a module that a stored pickle names, and finds its names where they are now."""

    def __getattr__(self, name: str) -> Any:
        path = _HOMES[self.__name__.partition(".")[2]]
        # Tools go through all modules with other names, and must not import transformers.
        if name.startswith("_") or (path and name != "Marker"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"tailrl_kernels{path}"), name)


def with_public_paths(text: str) -> str:
    """Replaces the private paths in a checkpoint's settings by the public ones."""
    return re.sub(r"tailrl_kernels\._api\.\w+\.", "tailrl_kernels.", text)


for _path in _HOMES:
    sys.modules[f"{__package__}.{_path}"] = _Moved(f"{__package__}.{_path}")
