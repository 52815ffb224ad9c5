"""The CPU back end: allocates results and hands addresses to the kernels in csrc/."""

from .advantages import *
from .arrays import group_by_id
from .combine import *
from .probabilities import *
from .rlcpr import *
from .scales import *
