"""The entry point that verl loads in every process.

verl hides an exception from a plug-in, which would turn a broken install into an unknown estimator.
So this module lies outside the package and imports it only when a setting asks for it. It also
imports nothing of verl: it waits for verl to load the modules that it extends.
"""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from difflib import get_close_matches
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The estimators of tailrl_kernels.ESTIMATORS that verl lacks. A test holds the two together.
_NEW_TO_VERL = ("tailrl", "pkpo", "maxrl", "reinforce")
# The settings under `algorithm`, and whether each needs the policy's posteriors. The names above
# are settings too, which hold those estimators' options.
SETTINGS = {
    "estimator_options": False,
    "tailrl_metrics": False,
    "rlcpr": False,
    "rlcpr_posterior": False,
    "rlcpr_marker": False,
    "rlcpr_sampler": False,
    "rlcpr_score": True,
    "rlcpr_baseline": True,
    "rlcpr_reward_weight": True,
    "rlcpr_format_weight": True,
    "rlcpr_drop_bad_answers": True,
}
CLOSING_TOKENS = "rlcpr_closing_tokens"  # A batch that has these asks where its answers end.
_registered: set[str] = set()
_moved_hooks: list[str] = []
_is_computing: ContextVar[bool] = ContextVar("is_computing", default=False)


def _adapter(name: str, module: str = "verl") -> ModuleType:
    """Imports one of the adapter's modules, or says why the estimator `name` cannot be had."""
    try:
        adapter = importlib.import_module(f"tailrl_kernels.integrations.{module}")
    except Exception as error:
        raise ImportError(
            f"adv_estimator={name} comes from tailrl_kernels, which failed to import: {error}"
        ) from error
    if _moved_hooks:
        versions = importlib.import_module("tailrl_kernels.integrations._versions")
        raise versions.unsupported("verl", f"it lacks {_moved_hooks[0]}")
    return adapter


def _estimate(name: str, *arguments: Any, **keywords: Any) -> Any:
    """What verl's registry holds for each of our estimators."""
    return _adapter(name).compute_advantage(name, *arguments, **keywords)


def _register_estimators(core_algos: ModuleType) -> None:
    """Adds to verl's registry those of our estimators that it lacks."""
    for name in _NEW_TO_VERL:
        if name in core_algos.ADV_ESTIMATOR_REGISTRY:
            warnings.warn(f"verl has its own {name}; tailrl_kernels leaves it alone", stacklevel=1)
        else:
            core_algos.register_adv_est(name)(partial(_estimate, name))
            _registered.add(name)


def meant_for_us(algorithm: Any) -> dict[str, Any]:
    """Returns the settings whose names are ours, or close to ours."""
    return {
        key: algorithm.get(key)
        for key in algorithm or ()
        if key in _NEW_TO_VERL
        or get_close_matches(key.lower().partition("_")[0], ["rlcpr", "tailrl"], cutoff=0.75)
        or get_close_matches(key, ["estimator_options", "tailrl"], cutoff=0.85)
    }


def uses_our_reward(config: Any) -> bool:
    """Whether verl's reward function is this library's format reward."""
    path = config.reward.custom_reward_function.path or ""
    return path.replace("/", ".").removesuffix(".py").endswith("tailrl_kernels.integrations.verl")


def _claim(estimator: Any, algorithm: Any) -> tuple[str, bool, bool]:
    """Returns the estimator's name, whether it is this library's to compute, and whether we are
    needed.
    """
    name = str(getattr(estimator, "value", estimator))
    known = sys.modules["verl.trainer.ppo.core_algos"].ADV_ESTIMATOR_REGISTRY
    is_ours = name in _registered or (name not in known and any(c in name for c in ".:("))
    settings = meant_for_us(algorithm).values()
    return name, is_ours, is_ours or any(x is not None and x is not False for x in settings)


def _replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replaces a function or method of verl's by `wrap` of it, or notes that it is missing."""
    original = getattr(owner, name, None)
    if original is None:
        _moved_hooks.append(f"{owner.__name__}.{name}")
        return
    wrapper = wraps(original)(wrap(original))
    setattr(owner, name, wrapper)
    # A module that verl imported before its plug-ins may have bound the function by name.
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and module.__dict__.get(name) is original:
            setattr(module, name, wrapper)


def _computing(original: Any) -> Any:
    """Wraps a function of verl's that computes advantages, so that our adapter gets its arguments.

    verl tells an estimator neither a rollout's rows nor the group size, and keeps GRPO apart.
    """

    def compute(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **keywords).arguments
        name, is_ours, is_needed = _claim(call["adv_estimator"], call.get("config"))
        as_before = partial(original, *arguments, **keywords)
        if not is_needed or _is_computing.get():  # One of the two functions calls the other.
            return as_before()
        token = _is_computing.set(True)
        try:
            return _adapter(name, "_verl.batch").compute(name, is_ours, call, as_before)
        finally:
            _is_computing.reset(token)

    return compute


def _extend_trainer(trainer_base: ModuleType) -> None:
    """Wraps the default trainer's start, advantage step, validation and checkpoints."""

    def hook(method: str, ours: str) -> None:
        """Has the function `ours`, of _verl/trainer.py, run around one of verl's methods."""

        def wrap(original: Any) -> Any:
            def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
                algorithm = self.config.algorithm
                name, is_ours, is_needed = _claim(algorithm.adv_estimator, algorithm)
                as_before = partial(original, self, *arguments, **keywords)
                if not (is_needed or uses_our_reward(self.config)):
                    return as_before()
                around = getattr(_adapter(name, "_verl.trainer"), ours)
                return around(self, name if is_ours else None, as_before, *arguments, **keywords)

            return call

        _replace(trainer_base.PPOTrainer, method, wrap)

    hook("_init_dataloader", "start")
    hook("_compute_advantage", "around_advantages")
    hook("_val_metrics_update", "around_validation")
    hook("_save_checkpoint", "around_saving")


def _extend_engine(module: ModuleType) -> None:
    """Makes the FSDP engine also return where answers end, for a batch that asks."""

    def wrap(original: Any) -> Any:
        def outputs(
            self: Any, output: Any, output_args: Any, micro_batch: Any, *a: Any, **k: Any
        ) -> Any:
            def call(output: Any, output_args: Any) -> Any:
                return original(self, output, output_args, micro_batch, *a, **k)

            if CLOSING_TOKENS not in micro_batch.keys():  # noqa: SIM118
                return call(output, output_args)
            engine = importlib.import_module("tailrl_kernels.integrations._verl.engine")
            return engine.with_ends(call, output, output_args, micro_batch, CLOSING_TOKENS)

        return outputs

    _replace(module.FSDPEngineWithLMHead, "prepare_model_outputs", wrap)


def _extend_legacy_trainer(ray_trainer: ModuleType) -> None:
    """Wraps the legacy trainer's advantage step, and checks the settings before it starts."""

    def wrap(original: Any) -> Any:
        def init_workers(self: Any) -> Any:
            algorithm = self.config.algorithm
            name, is_ours, is_needed = _claim(algorithm.adv_estimator, algorithm)
            if is_needed or uses_our_reward(self.config):
                _adapter(name, "_verl.settings").check(
                    self.config, name if is_ours else None, False
                )
                _adapter(name, "_verl.rewards").set_up(self.config, self.tokenizer)
            return original(self)

        return init_workers

    _replace(ray_trainer, "compute_advantage", _computing)
    _replace(ray_trainer.RayPPOTrainer, "init_workers", wrap)


_EXTENSIONS: dict[str, Callable[[ModuleType], None]] = {
    "verl.trainer.ppo.core_algos": _register_estimators,
    "verl.trainer.ppo.ray_trainer": _extend_legacy_trainer,
    "verl.trainer.ppo.v1.utils": partial(
        _replace, name="compute_advantage_for_multi_trajectories", wrap=_computing
    ),
    "verl.trainer.ppo.v1.trainer_base": _extend_trainer,
    "verl.workers.engine.fsdp.transformer_impl": _extend_engine,
}


class _ExtendOnImport(MetaPathFinder):
    """Extends each of verl's modules as soon as it has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _EXTENSIONS else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_extend(module: ModuleType) -> None:
                execute(module)
                _EXTENSIONS[name](module)

            loader.exec_module = execute_and_extend
        return spec


sys.meta_path.insert(0, _ExtendOnImport())
for _name, _extend in _EXTENSIONS.items():
    if _name in sys.modules:  # Another plug-in got there first.
        _extend(sys.modules[_name])
