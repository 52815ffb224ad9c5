"""TailRL for Axolotl: ``plugins: [tailrl_kernels.integrations.axolotl.TailRLPlugin]``.

Axolotl only logs an ImportError in a plug-in's module, and then trains without the plug-in. So this
one imports TRL's adapter later, where an error ends the run.
"""

from typing import Any

import pydantic
from axolotl.integrations.base import BasePlugin

from .._pipeline.settings import options_of, refuse_unknown_keywords

__all__ = ["TailRLPlugin"]

_ASYNCHRONOUS = ("async_prefetch", "use_data_producer")


class TailRLPluginArgs(pydantic.BaseModel):
    """The key that the plug-in adds to the YAML file. It holds the options of ``trl.attach``."""

    tailrl: dict[str, Any] | None = None


class TailRLPlugin(BasePlugin):
    """Attaches this library to Axolotl's own GRPO trainer, which keeps its mixins."""

    def get_input_args(self) -> str:
        """Names the plug-in's settings. Axolotl drops any key that it has not been told of."""
        return f"{__name__}.{TailRLPluginArgs.__name__}"

    def pre_model_load(self, cfg: Any) -> None:
        """Refuses what cannot work, before the model is loaded."""
        from .trl import attach

        if cfg.rl not in ("grpo", "gdpo"):
            raise ValueError("TailRLPlugin changes GRPO's advantages, so it needs `rl: grpo`")
        for name in _ASYNCHRONOUS:
            if cfg.trl and cfg.trl.get(name):
                raise ValueError(
                    f"TailRLPlugin does not support trl.{name}: Axolotl's asynchronous trainer "
                    "computes its own advantages, and would train plain GRPO"
                )
        refuse_unknown_keywords("tailrl", cfg.tailrl or {}, options_of(attach, 1))

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """Attaches to the trainer that Axolotl has built."""
        from .trl import attach

        attach(trainer, **cfg.tailrl or {})
