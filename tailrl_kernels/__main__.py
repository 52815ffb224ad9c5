"""`python -m tailrl_kernels`: reports the installation, and checks it against the reference."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tailrl_kernels

from . import _backends, reference
from ._backends.cpu import extension
from .integrations import _versions

_Case = tuple[str, tuple[Any, ...], dict[str, Any]]


def _cases(device: torch.device) -> Iterator[_Case]:
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([0, 3, 16, 40, 200, 1000, 1500])
    flat = (torch.rand(int(sizes.sum()), generator=generator) * 256).round().div(256).to(device)
    dense = flat[:1024].view(64, 16)
    ragged = {"offsets": sizes.cumsum(0).to(device)}
    yield "tailrl_advantage", (dense,), {}
    yield "tailrl_advantage", (flat,), {**ragged, "mask": flat != 0.5}
    yield "tailrl_advantage", (dense.double(),), {"scale_by_group_size": True}
    yield "pkpo_advantage", (dense, 4), {}
    yield "rank_advantage", (dense, dense[0] + 1), {}
    yield "best_of_k", (dense, [1, 8]), {}
    yield "grpo_advantage", (flat,), {"group_ids": torch.arange(len(flat), device=device) % 300}
    yield "rlcpr_rewards", (dense, (dense[:, :1] * 900 + dense.flip(0) * 50).long()), {}
    yield "tail_probability", (flat, [0.25, 0.9]), ragged
    yield "entropy_cdf", (flat,), {}
    yield "retention_probabilities", (flat,), {}
    yield "broadcast_to_tokens", (dense[:, 0], dense > 0.5), {}


def _run(module: Any, case: _Case) -> list[Tensor]:
    name, (values, *rest), keywords = case
    differentiate = name.endswith("advantage") and not keywords
    values = values.detach().requires_grad_(differentiate)
    result = getattr(module, name)(values, *rest, **keywords)
    if differentiate:
        return [result, *torch.autograd.grad(result, values, values.detach().flip(0))]
    return list(result) if isinstance(result, tuple) else [result]


def _error(got: Tensor, want: Tensor) -> float:
    """The largest error, as a multiple of what is allowed."""
    allowed = (1e-12 if want.dtype is torch.float64 else 1e-5) * want.double().abs().max()
    return ((got.double() - want.double()).abs().max() / allowed).item()


def _check(device: torch.device) -> bool:
    passed = True
    for case in _cases(device):
        name, (values, *_), keywords = case
        try:
            pairs = zip(_run(tailrl_kernels, case), _run(reference, case), strict=True)
            verdict = "ok" if all(_error(*pair) <= 1 for pair in pairs) else "MISMATCH"
        except Exception as error:
            verdict = f"FAILED: {error!r}"
        passed &= verdict == "ok"
        call = ", ".join([f"{str(values.dtype)[6:]}{list(values.shape)}", *keywords])
        print(f"  {f'{name}({call})':<58}{verdict}", flush=True)
    return passed


def _main() -> int:
    print(
        f"tailrl_kernels {tailrl_kernels.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {_versions.installed('triton') or 'not installed'}"
    )
    for trainer in _versions.RANGES:
        if version := _versions.installed(trainer):
            verdict = "" if _versions.is_supported(trainer, version) else "NOT "
            print(
                f"{trainer} {version} is {verdict}in the supported range, "
                f"{_versions.requirement(trainer)}"
            )
    available = ", ".join(extension.native.instruction_sets)
    print(f"instruction set: {extension.instruction_set} (available: {available})")
    devices = {torch.device("cpu"): f"{torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        devices[torch.device("cuda", index)] = torch.cuda.get_device_name(index)
    passed = True
    for device, description in devices.items():
        print(f"{device} ({description}), back end: {_backends.name_for(device.type)}")
        passed &= _check(device)
    print("All checks passed." if passed else "Some checks failed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(_main())
