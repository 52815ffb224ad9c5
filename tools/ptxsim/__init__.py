"""Executes the PTX of Triton kernels on the CPU, checking and counting every memory access."""

from .hook import Launch, compiling, simulate
from .report import Counts, Fault, Unsupported

__all__ = ["Counts", "Fault", "Launch", "Unsupported", "compiling", "simulate"]
