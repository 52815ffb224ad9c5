"""Checks that a trainer can take the hooks, and puts them among its classes."""

import inspect
from collections.abc import Callable
from typing import Any

import trl

from .._versions import unsupported
from .hooks import InnerHooks, OuterHooks
from .releases import refuse_an_old_trl

_STEP = "_generate_and_score_completions"
# The private methods that are wrapped or called, with the first parameters that they must have.
_RELIED_ON = {
    _STEP: ["inputs"],
    "_calculate_rewards": ["inputs", "prompts", "completions", "completion_ids_list"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn"],
    "_get_output_dir": ["trial"],
    "_get_train_sampler": ["dataset"],
    "_inner_training_loop": ["batch_size", "args", "resume_from_checkpoint"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_remove_unused_columns": ["dataset", "description"],
    "_save_checkpoint": ["model", "trial"],
    "_set_signature_columns_if_needed": [],
}


def _trls_class(kind: type) -> type:
    """Returns the class among a trainer's that is TRL's GRPOTrainer.

    Unsloth rebuilds that class from its source, and binds TRL's name to the copy. So there may be
    two, and neither derives from the other.
    """
    if trl.GRPOTrainer in kind.__mro__:
        return trl.GRPOTrainer
    for base in reversed(kind.__mro__):
        if base.__name__.endswith("GRPOTrainer") and _STEP in vars(base):
            return base
    raise TypeError(
        f"attach takes an instance of TRL's GRPOTrainer, got {kind.__name__}. For "
        "AsyncGRPOTrainer, there is AsyncTailRLTrainer"
    )


def _takes(method: Callable[..., Any], names: list[str]) -> bool:
    """Whether a method's first parameters have these names, or it passes on whatever it gets."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    is_a_wrapper = bool(parameters) and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    return is_a_wrapper or [parameter.name for parameter in parameters[: len(names)]] == names


def check_hooks_fit(trainer: Any) -> None:
    """Refuses what is no GRPOTrainer, and a release of TRL whose private methods have moved."""
    refuse_an_old_trl()
    base = _trls_class(type(trainer))
    for name, parameters in _RELIED_ON.items():
        if not hasattr(base, name) or not _takes(getattr(base, name), parameters):
            raise unsupported("trl", f"GRPOTrainer has no {name}({', '.join(parameters)})")


def _take_wrappers(trainer: Any, base: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """Removes the wrappers of hooked methods that were set on the instance, and would hide ours.

    Returns them as methods: those that go below the inner hooks, and those that go above. A wrapper
    calls the very method that it found. If that was TRL's own, the call skips the inner hook, which
    must therefore come first. A loss has an outer hook to check it instead.
    """
    kind = type(trainer)
    below: dict[str, Any] = {}
    above: dict[str, Any] = {}
    for name, hook in (vars(InnerHooks) | vars(OuterHooks)).items():
        if inspect.isfunction(hook) and name in vars(trainer):
            needs_the_inner_hook = name not in vars(OuterHooks) and name != "_compute_loss"
            is_below = needs_the_inner_hook and getattr(kind, name) is getattr(base, name)
            (below if is_below else above)[name] = staticmethod(vars(trainer).pop(name))
    return below, above


def install_hooks(trainer: Any) -> None:
    """Changes a trainer's class to a subclass of the same name that has both layers of hooks."""
    kind = type(trainer)
    if issubclass(kind, OuterHooks):  # It was made by `type(other)(...)`.
        return
    base = _trls_class(kind)
    below, above = _take_wrappers(trainer, base)
    inner = type(base.__name__, (InnerHooks, type(base.__name__, (base,), below)), {})
    middle = type(kind.__name__, (inner,) if kind is base else (kind, inner), above)
    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    trainer.__class__ = type(kind.__name__, (OuterHooks, middle), names)
