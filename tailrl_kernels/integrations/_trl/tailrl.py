"""TailRLTrainer: a GRPOTrainer to which this library is attached."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trl
from torch import Tensor

from ..._pipeline.settings import options_of, refuse_unknown_keywords
from .adapter import Adapter
from .config import reads_its_config


def _refuse_a_replaced_base(name: str) -> None:
    """Raises if TRL's class was rebuilt after ours was derived from it, as Unsloth does."""
    current = trl.GRPOTrainer
    if isinstance(current, type) and not issubclass(current, TailRLTrainer.__bases__):
        raise RuntimeError(
            f"trl.GRPOTrainer has become {current.__name__} since tailrl_kernels imported it, and "
            f"{name} would lack its changes. Import what replaced it, such as Unsloth, first. Or "
            "use attach(trl.GRPOTrainer(...))"
        )


class TailRLTrainer(trl.GRPOTrainer):
    """GRPOTrainer with this library's advantages. It takes GRPOTrainer's arguments, and these.

    They are those of `attach`, and each may be a field of a TailRLConfig instead.

    Args:
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, your own
            function or its import path, or ``"native"``, which keeps TRL's advantages.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or a mapping of options, to apply RLCPR's length penalty over the whole batch.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors.
        reward_bounds: The lowest and highest possible score of reward functions, by name.
    """

    _adapter_class = Adapter

    @reads_its_config
    def __init__(
        self,
        *arguments: Any,
        estimator: str | Callable[..., Tensor] = "tailrl",
        estimator_options: Mapping[str, Any] | None = None,
        rlcpr: bool | Mapping[str, Any] = False,
        rlcpr_posterior: str | None = None,
        reward_bounds: Mapping[str, Sequence[float]] | None = None,
        **keywords: Any,
    ) -> None:
        _refuse_a_replaced_base(type(self).__name__)
        inits = [vars(kind).get("__init__") for kind in type(self).__mro__]
        known = [name for init in inits if inspect.isfunction(init) for name in options_of(init, 1)]
        refuse_unknown_keywords(type(self).__name__, keywords, known)
        options = estimator, estimator_options, rlcpr, rlcpr_posterior, reward_bounds
        adapter = self._adapter_class(*options)
        super().__init__(*arguments, **keywords)
        adapter.attach_to(self)
