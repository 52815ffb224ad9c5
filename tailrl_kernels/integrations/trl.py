"""Drop-in replacements for TRL's GRPOTrainer."""

from ._trl.rlcpr import RLCPRTrainer
from ._trl.tailrl import TailRLTrainer

__all__ = ["RLCPRTrainer", "TailRLTrainer"]
