"""Every undocumented name of Triton that the library uses.

Where a release lacks one, the library launches by Triton's slower way and warns, or else refuses.
"""

import pkgutil
from operator import attrgetter
from typing import Any

import triton

from ...._core.notices import warn_once


def _lacking(name: str) -> ImportError:
    """Returns the error for a name that this release of Triton lacks."""
    return ImportError(
        f"tailrl_kernels needs {name}, and Triton {triton.__version__} lacks it. Upgrade "
        "tailrl_kernels, or install an earlier Triton"
    )


def _required(path: str) -> Any:
    """Returns an undocumented name of Triton's, or refuses the import."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _lacking(path) from error


constexpr_function = _required("triton:constexpr_function")
driver = _required("triton.runtime:driver")
IS_INTERPRETED = _required("triton:knobs.runtime.interpret")  # As when the kernels were defined.
knobs = triton.knobs.runtime
_HOOKS = "launch_enter_hook", "launch_exit_hook"
# The releases under which the tests watch a direct launch reach the driver. Another might take the
# same arguments in another order, and would then launch a kernel with the wrong ones.
KNOWN_LAUNCHERS = "3.6", "3.7", "3.8", "3.9"
_OF_THE_DRIVER = "get_current_target", "utils.get_device_properties", "get_active_torch_device"


def describe(index: Any) -> tuple[Any, int, bool]:
    """Returns the current device's target and multiprocessors, and whether it is a GPU."""
    try:
        target, properties, device = attrgetter(*_OF_THE_DRIVER)(driver.active)
        return target(), properties(index)["multiprocessor_count"], device().type != "cpu"
    except (AttributeError, KeyError) as error:
        raise _lacking(f"a part of its driver ({error})") from error


def has_known_launcher() -> bool:
    """Whether direct launches have been tested under this release."""
    return ".".join(triton.__version__.split(".")[:2]) in KNOWN_LAUNCHERS


def launcher(code: Any) -> tuple[Any, ...] | None:
    """Returns what launches a compiled kernel directly, or None if it must go through Triton."""
    cause: Any = "this release's launcher has not been tested"
    if has_known_launcher():
        try:
            attrgetter(*_HOOKS)(knobs), driver.active.get_current_stream
            return code.run, code.function, code.packed_metadata
        except AttributeError as error:
            cause = error
    warn_once(f"tailrl_kernels: with Triton {triton.__version__}, calls are slower: {cause}")
    return None
