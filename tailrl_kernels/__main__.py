"""`python -m tailrl_kernels`: checks the installation against the reference, or runs a command."""

import platform
import sys

import torch

import tailrl_kernels

from . import _backends, _selfcheck
from ._backends.cpu import extension
from .evaluation import _command
from .integrations import _versions


def _check(device: torch.device) -> bool:
    """Runs every op's quick cases on a device, prints a line for each op, and returns whether all
    passed.
    """
    passed = True
    for op in _selfcheck.OPS:
        cases = list(_selfcheck.quick_cases(op))
        faults = []
        for case in cases:
            try:
                fault = _selfcheck.fault(case, device)
            except Exception as error:
                fault = f"FAILED: {error!r}"
            faults += [f"    {case}: {fault}"] if fault else []
        passed &= not faults
        verdict = f"{len(cases) - len(faults)} of {len(cases)} cases ok"
        print(f"  {op:<26}{verdict}", *faults, sep="\n", flush=True)
    return passed


def _main() -> int:
    """Describes the installation, checks it on every device, and returns the exit status."""
    print(
        f"tailrl_kernels {tailrl_kernels.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {_versions.installed('triton') or 'not installed'}"
    )
    for trainer in _versions.RANGES:
        version = _versions.installed(trainer)
        if version:
            verdict = "" if _versions.is_supported(trainer, version) else "NOT "
            print(
                f"{trainer} {version} is {verdict}in the supported range, "
                f"{trainer}{_versions.RANGES[trainer]}"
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
    sys.exit(_command.main(sys.argv[1:]) if sys.argv[1:] else _main())
