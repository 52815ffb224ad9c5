"""`tailrl-kernels`: runs a command, or checks the installation against the reference."""

import argparse
import platform
import sys
from typing import NoReturn

import torch

import tailrl_kernels

from . import _backends, _selfcheck
from ._backends import cpu
from ._backends.cpu import extension
from .evaluation import _command
from .evaluation._tables import printable
from .integrations import _versions

# TRL's parser reads these commands' arguments, and importing it takes seconds.
_WITH_TRL = {
    "evaluate": "sample a model's rewards with TRL, without training",
    "train": "train with TRL, from a YAML file",
}


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are safe to print. A shell may have put files' names into them."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _check(device: torch.device) -> bool:
    """Runs every op's quick cases on a device, prints a line for each op, and returns whether all
    passed.
    """
    try:
        _backends.on_backend(cpu.rank, torch.empty(0, device=device))
    except RuntimeError as error:  # Triton is missing or too old, which every case would repeat.
        print(f"  FAILED: {error}. The trainers' adapters do not need these kernels")
        return False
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


def _check_installation() -> int:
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


def _parser() -> argparse.ArgumentParser:
    """Builds the parser of all commands."""
    parser = _Parser("tailrl-kernels", description="Without a command, checks the installation.")
    version = f"tailrl-kernels {tailrl_kernels.__version__}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, text in _WITH_TRL.items():
        commands.add_parser(name, help=text)
    _command.add_commands(commands)
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        return _check_installation()
    if arguments[0] not in _WITH_TRL:
        return _command.run(_parser().parse_args(arguments))
    if not _versions.installed("trl"):
        _parser().error(f"{arguments[0]} needs TRL: pip install 'tailrl-kernels[trl]'")
    from .integrations._trl import launcher

    launcher.main(arguments[1:], command=arguments[0])
    return 0


if __name__ == "__main__":
    sys.exit(main())
