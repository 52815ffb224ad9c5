"""TailRL and RLCPR for TRL: `attach`, and drop-in trainers. It also runs as `trl grpo`."""

from typing import Any

from ._trl.adapter import attach
from ._trl.config import RLCPRConfig, TailRLConfig
from ._trl.releases import require_trl
from ._trl.rlcpr import RLCPRTrainer
from ._trl.tailrl import TailRLTrainer

__all__ = ["RLCPRConfig", "RLCPRTrainer", "TailRLConfig", "TailRLTrainer", "attach"]


def __getattr__(name: str) -> Any:
    """AsyncTailRLTrainer is imported when asked for, since TRL's needs more packages."""
    if name != "AsyncTailRLTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_trl("1.20", name, "it uses AsyncGRPOTrainer's hook for advantages")
    from ._trl.asynchronous import AsyncTailRLTrainer

    return AsyncTailRLTrainer


if __name__ == "__main__":
    from ._trl.launcher import main

    main()
