"""Holds each compiled variant against the CPU kernels when it is first used on a device.

Nothing else sees what ptxas and the driver made of a kernel, and a wrong advantage raises nothing.
A variant is due until a call that launched it has agreed with the CPU on a telling result.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import triton

from ...._core.notices import warn_once
from ...._core.types import Binomial, Harmonic, WeightTable
from ... import cpu
from .evidence import Arguments, Verdict, compare, gradient_of, made_up, on_host, sample

_PUBLIC_NAMES: dict[Any, str] = {
    "rlcpr": "rlcpr_rewards",
    "retention": "retention_probabilities",
    "broadcast": "broadcast_to_tokens",
    "summarize": "diagnostics",
    **dict.fromkeys(("square_totals", "rescale"), "normalize_advantages"),
    **dict.fromkeys(("deviation_totals", "combine"), "combine_rewards"),
    "inverse_scales": "the scale of a batch",
    "mean_probability": "probability_reward",
    "bin_masses": "tail_likelihood",
    "spread_bins": "the gradient of tail_likelihood",
    Harmonic: "tailrl_advantage",
    Binomial: "pkpo_advantage",
    WeightTable: "rank_advantage",
}
_WITH_ROWS = "deviation_totals", "combine", "bin_masses", "spread_bins"


class Variant:
    def __init__(self, is_due: bool) -> None:
        self.is_due, self.fault = is_due, ""

    def enlist(self, is_new: bool = False) -> None:
        """Before each launch of a variant that is due."""
        if self.fault:
            raise RuntimeError(self.fault)
        launched.setdefault(get_ident(), []).append((self, is_new))


launched: dict[int, list[tuple[Variant, bool]]] = {}  # In each thread's current call.


def _public_name(name: str, arguments: Arguments) -> str:
    if name == "moments":
        name = f"{arguments[2].divisor.name.lower()}_advantage"
    name = _PUBLIC_NAMES.get(type(arguments[2].weights) if name == "rank" else name, name)
    return name if gradient_of(arguments) is None else f"the gradient of {name}"


def _is_capturing() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # PyTorch has no GPU, so the kernels are being simulated.
        return False


def check(name: str, run: Callable[..., Any], arguments: Arguments, result: Any) -> None:
    """After ``result = run(*arguments)``. A back end's last argument is `validate`."""
    due, validate = launched.pop(get_ident(), []), arguments[-1]
    if not due or not (validate or any(is_new for _, is_new in due)):
        return
    function, values = _public_name(name, arguments), arguments[0]
    if _is_capturing():
        warn_once(f"{function} was captured in a CUDA graph unchecked: call it once before")
        return
    if (part := sample(arguments, name in _WITH_ROWS)) is not arguments:
        result = run(*part)
    verdict = compare(getattr(cpu, name), on_host(part), on_host(result))
    if verdict is Verdict.UNTELLING and not validate:  # No later call may be allowed to wait.
        part = made_up(part)
        if compare(getattr(cpu, name), on_host(part), on_host(run(*part))) is Verdict.WRONG:
            verdict = Verdict.WRONG
    gpu = torch.cuda.get_device_name(values.device) if values.is_cuda else "a simulated GPU"
    fault = (
        f"{function} gave a wrong result on {gpu} under Triton {triton.__version__}: its compiled "
        "kernel disagrees with the CPU kernels, and will not run again. Restart with another "
        "release of Triton, with TAILRL_KERNELS_GPU=portable (other kernels) or with "
        "TAILRL_KERNELS_BACKEND=reference (plain PyTorch), or pass CPU tensors"
    )
    for variant, _ in due:
        variant.fault = fault if verdict is Verdict.WRONG else variant.fault
        variant.is_due = verdict is not Verdict.RIGHT or bool(variant.fault)
    if verdict is Verdict.WRONG:
        raise RuntimeError(fault)
