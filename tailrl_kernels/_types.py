"""Where pickles from release 0.1.0 look for this class."""

from ._core.types import RLCPRResult

__all__ = ["RLCPRResult"]
