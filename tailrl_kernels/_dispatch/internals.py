"""Every private name of PyTorch that the library uses. Each is looked up here, once, at import.

Where a release lacks one, the library takes a slower path and warns, or else refuses to import.
"""

import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad


def _required(path: str, purpose: str) -> Any:
    """Returns a private name of PyTorch's, or refuses the import if this release lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"tailrl_kernels needs {path} {purpose}, and torch {torch.__version__} lacks it. "
            "Upgrade tailrl_kernels, or install an earlier torch"
        ) from error


def _warn(error: Exception, consequence: str) -> None:
    """Says what is lost because this release lacks a private name."""
    message = f"with torch {torch.__version__}, {consequence}: {error}"
    warnings.warn(f"tailrl_kernels: {message}", stacklevel=2)


_WHY = "for correct gradients"
SingleLevelFunction = _required("torch.autograd.function._SingleLevelFunction", _WHY)
allow_single_level = _required("torch._functorch.utils.enable_single_level_autograd_function", _WHY)
set_forward_mode = _required("torch.autograd.forward_ad._set_fwd_grad_enabled", _WHY)
below_autograd = _required("torch._C._AutoDispatchBelowAutograd", _WHY)
KEYS_BELOW_AUTOGRAD = _required("torch._C._after_autograd_keyset", _WHY)

_IS_BEFORE_2_8 = torch.__version__ < "2.8"

if torch.__version__ >= "2.12":
    is_exporting = torch.compiler.is_exporting
elif not _IS_BEFORE_2_8:
    _required("torch.compiler._is_exporting_flag", "for torch.export")

    def is_exporting() -> bool:
        """Whether torch.export is tracing.

        In torch 2.11, the public function is also true under torch.compile.
        """
        return torch.compiler._is_exporting_flag
else:

    def _is_dynamo_exporting() -> bool:
        """Whether Dynamo traces for a strict export. Dynamo runs this, and does not trace it."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return InstructionTranslator.current_tx().export

    # As torch.compiler.assume_constant_result does, which would take seconds to import Dynamo.
    vars(_is_dynamo_exporting)["_dynamo_marked_constant"] = True

    def is_exporting() -> bool:
        """Whether torch.export is tracing. Here, nothing else compiles without Dynamo."""
        if torch.compiler.is_dynamo_compiling():
            return _is_dynamo_exporting()
        return torch.compiler.is_compiling()


# Releases without the tag bring no Triton that the GPU kernels could run on.
NOT_FOR_CUDA_GRAPHS = [] if _IS_BEFORE_2_8 else [torch.Tag.cudagraph_unsafe]


@dataclass(frozen=True, slots=True)
class Dispatcher:
    """What tells whether a call may skip PyTorch's dispatcher. Key sets are compared as bits."""

    keys_of_tensor: Callable[[torch.Tensor], Any]
    keys_of_thread: Callable[[], Any]
    is_profiling: Callable[[], bool]
    forward_level: Callable[[], int]  # Negative outside forward mode, as far as Python knows.
    unpack_dual: Callable[[torch.Tensor, int], Any]
    plain: frozenset[int]  # The key sets of plain tensors and threads, in inference mode or not.
    tensor_type: type = torch.Tensor
    has_torch_function: Callable[[torch.Tensor], bool] = torch.overrides.has_torch_function_unary
    is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled


def _bits(*names: str) -> int:
    """Returns the set of these dispatch keys as an integer."""
    first, *others = (getattr(torch._C.DispatchKey, name) for name in names)
    keys = torch._C.DispatchKeySet(first)
    for key in others:
        keys = keys.add(key)
    return keys.raw_repr()


def _find_dispatcher() -> Dispatcher | None:
    """Looks up what the shortcut needs. Warns and returns None if any of it is missing."""
    try:
        forward_level = partial(getattr, forward_ad, "_current_level")
        forward_level()
        plain = [_bits("BackendSelect"), _bits("BackendSelect", "ADInplaceOrView")]
        for device in ("CPU", "CUDA"):
            keys = device, f"Autocast{device}"
            plain += _bits(*keys), _bits(*keys, "ADInplaceOrView", f"Autograd{device}")
        return Dispatcher(
            torch._C._dispatch_keys,
            keys_of_thread=torch._C._dispatch_tls_local_include_set,
            is_profiling=torch.autograd._profiler_enabled,
            forward_level=forward_level,
            unpack_dual=torch._unpack_dual,
            plain=frozenset(plain),
        )
    except AttributeError as error:
        _warn(error, "small calls are slower, since each goes through the dispatcher")
        return None


dispatcher = _find_dispatcher()


def name_for_export(result_type: type, name: str) -> None:
    """Lets a saved program of torch.export return this named tuple."""
    try:
        register = pkgutil.resolve_name("torch.utils._pytree._register_namedtuple")
    except (ImportError, AttributeError) as error:
        _warn(error, f"exported programs that return {name} cannot be saved or loaded")
    else:
        register(result_type, serialized_type_name=name)


# These two are experimental, and load SymPy. So they are looked up on use, which is in tracing.
def is_static(number: Any) -> bool:
    """Whether a traced number has one known value, and so is no symbol."""
    if _IS_BEFORE_2_8:  # Its Dynamo cannot tell.
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def as_constant(number: Any) -> Any:
    """Returns a traced number's present value, and makes the graph depend on it."""
    if _IS_BEFORE_2_8:  # Its Dynamo cannot trace the call.
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
