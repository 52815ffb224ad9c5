"""The entry point that verl loads in every process.

verl hides an exception from a plug-in, which would turn a broken install into an unknown estimator.
So this module lies outside the package and imports it only when an estimator is called. It also
imports nothing of verl: it waits for verl to load the two modules that it extends.
"""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MULTI_ROW = "compute_advantage_for_multi_trajectories"
_registered: set[str] = set()
_moved_hooks: list[str] = []


def _adapter(name: str) -> ModuleType:
    if _moved_hooks:
        raise RuntimeError(f"adv_estimator={name} needs {_moved_hooks[0]}, which this verl lacks")
    try:
        return importlib.import_module("tailrl_kernels.integrations.verl")
    except Exception as error:
        raise ImportError(
            f"adv_estimator={name} comes from tailrl_kernels, which failed to import: {error}"
        ) from error


def _estimate(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _adapter(name).compute_advantage(name, *arguments, **keywords)


def _register_estimators(core_algos: ModuleType) -> None:
    for name in ("tailrl", "pkpo", "maxrl"):
        if name in core_algos.ADV_ESTIMATOR_REGISTRY:
            warnings.warn(f"verl has its own {name}; tailrl_kernels leaves it alone", stacklevel=1)
        else:
            core_algos.register_adv_est(name)(partial(_estimate, name))
            _registered.add(name)


def _count_rollouts_once(utils: ModuleType) -> None:
    """verl counts a rollout of several rows once only for GRPO, and tells no estimator the rows."""
    original = getattr(utils, _MULTI_ROW, None)
    if original is None:
        _moved_hooks.append(f"{utils.__name__}.{_MULTI_ROW}")
        return

    @wraps(original)
    def compute(data: Any, batch_keys: Any, adv_estimator: Any, *rest: Any, **keywords: Any) -> Any:
        if adv_estimator not in _registered:
            return original(data, batch_keys, adv_estimator, *rest, **keywords)
        call = inspect.signature(original).bind(data, batch_keys, adv_estimator, *rest, **keywords)
        config = call.arguments.get("config")
        return _adapter(adv_estimator)._for_multi_row_rollouts(
            adv_estimator, data, batch_keys, config
        )

    setattr(utils, _MULTI_ROW, compute)


_EXTENSIONS: dict[str, Callable[[ModuleType], None]] = {
    "verl.trainer.ppo.core_algos": _register_estimators,
    "verl.trainer.ppo.v1.utils": _count_rollouts_once,
}


class _ExtendOnImport(MetaPathFinder):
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
