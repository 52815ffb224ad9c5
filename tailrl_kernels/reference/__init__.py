"""Every function in plain PyTorch, written straight from its formula.

These take the same arguments as the functions they check, and share their argument checks but none
of their arithmetic. They compute in float64 on the CPU, return to the input's device, and are slow.
"""

from . import _advantages, _measures, _rlcpr, _scales
from ._advantages import *
from ._measures import *
from ._rlcpr import *
from ._scales import *

__all__ = sorted(_advantages.__all__ + _measures.__all__ + _rlcpr.__all__ + _scales.__all__)
