"""Drop-in replacements for TRL's GRPOTrainer and AsyncGRPOTrainer. It also runs as `trl grpo`."""

from typing import Any

from ._trl.config import RLCPRConfig, TailRLConfig
from ._trl.rlcpr import RLCPRTrainer
from ._trl.tailrl import TailRLTrainer

__all__ = ["RLCPRConfig", "RLCPRTrainer", "TailRLConfig", "TailRLTrainer"]


def __getattr__(name: str) -> Any:
    """AsyncTailRLTrainer is imported when asked for, since TRL's needs more packages."""
    if name != "AsyncTailRLTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._trl.asynchronous import AsyncTailRLTrainer

    return AsyncTailRLTrainer


if __name__ == "__main__":
    from ._trl.launcher import main

    main()
