"""Runs a command as if the machine had two H100s. It needs a CPU build of PyTorch, and g++."""

import argparse
import os

from . import machine_variables

parser = argparse.ArgumentParser(prog="python -m tools.stand_in", description=__doc__)
parser.add_argument(
    "--kernels",
    choices=["ptxsim", "cpu"],
    default="ptxsim",
    help="ptxsim executes the compiled kernels. With cpu, which is far quicker, only the launchers "
    "run, and results come from the CPU kernels",
)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
environment = os.environ | machine_variables(options.kernels)
os.execvpe(options.program, [options.program, *options.arguments], environment)
