"""The CPU back end: allocates results, and hands tensors to the kernels in csrc/."""

from .advantages import *
from .combine import *
from .entropy import *
from .groups import *
from .probabilities import *
from .rlcpr import *
from .scales import *
